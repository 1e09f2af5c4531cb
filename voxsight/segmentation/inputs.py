"""Finding the scans that `predict` is given."""

from collections.abc import Sequence
from pathlib import Path

from voxsight.errors import Fault, FileError, UserError
from voxsight.imaging.formats import image_stem
from voxsight.segmentation.catalogue import SubjectFiles
from voxsight.segmentation.channel_table import read_channel_table, rows_faults
from voxsight.segmentation.layouts import numbered_channels
from voxsight.segmentation.plan import SegmentationPlan
from voxsight.training.inputs import Inputs


def find_scans(inputs: Inputs, plan: SegmentationPlan) -> tuple[dict[str, SubjectFiles], list[Fault]]:
    found: list[tuple[str, SubjectFiles]] = []
    faults: list[Fault] = []
    for table in inputs.tables:
        wanted = [*plan.image_channels, *filter(None, [plan.mask_id])]
        for subject, row in read_channel_table(table)[1].items():
            if problems := rows_faults(subject, row, wanted, table):
                faults += problems
            else:
                mask = row[plan.mask_id][0] if plan.mask_id else None
                found.append(
                    (subject, SubjectFiles([row[name][0] for name in plan.image_channels], mask=mask, are_chosen=True))
                )
    if (inputs.images or inputs.channel_files) and plan.mask_id:
        raise UserError(
            f"This model needs each scan's '{plan.mask_id}'. Give a table with subject, filePath and channel."
        )
    if paths := inputs.channel_files:
        found.append((image_stem(paths[0]), SubjectFiles(paths, are_chosen=len(paths) == len(plan.image_channels))))
    found += [
        (subject, SubjectFiles(paths)) for subject, paths in _by_subject(inputs.images, len(plan.stored_channels))
    ]
    scans: dict[str, SubjectFiles] = {}
    for subject, files in found:
        if scans.setdefault(subject, files) != files:
            cause = f"It has the same name as {scans[subject].images[0]}, so one result would overwrite the other."
            raise FileError(files.images[0], cause, "List them in a table, with a subject id for each.")
    return scans, faults


def _by_subject(images: Sequence[Path], channels: int) -> list[tuple[str, list[Path]]]:
    """Each file is a subject, except that a model with several channels joins CASE_0000, CASE_0001 and so on."""
    if channels == 1:
        return [(image_stem(path), [path]) for path in images]
    joined = [
        pair
        for folder in dict.fromkeys(path.parent for path in images)
        for pair in numbered_channels([path for path in images if path.parent == folder]).items()
    ]
    names = {subject for subject, _ in joined}
    return joined + [(image_stem(path), [path]) for path in images if image_stem(path)[:-5] not in names]
