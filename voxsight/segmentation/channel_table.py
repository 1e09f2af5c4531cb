"""InnerEye's dataset.csv: a row for each file, with its subject and its channel."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from voxsight.data.cache import ArrayCache
from voxsight.data.cells import canonical
from voxsight.data.splits import GROUP
from voxsight.data.tables import SUBJECT, path_in, read_table, require_filled, require_no_summary
from voxsight.errors import Fault, FileError
from voxsight.imaging.alignment import structure_file
from voxsight.imaging.formats import read_volume
from voxsight.segmentation.catalogue import Catalogue, Drawn, SubjectFiles, chosen
from voxsight.segmentation.config import SegmentationModelBase
from voxsight.segmentation.labels import Labels
from voxsight.segmentation.structures import labels_in_maps, structures_in, usual_structures

Rows = dict[str, list[Path]]

_PATH, _CHANNEL = "filePath", "channel"
_MOST_LABEL_VALUES = 16
_LABEL_NAMES = ("label", "labels", "seg", "segmentation")
_DICOM_STRUCTURES = 0


def read_channel_table(path: Path, config: SegmentationModelBase | None = None) -> tuple[pd.DataFrame, dict[str, Rows]]:
    """A dataset.csv, and its files by subject and channel."""
    table = read_table(path, [SUBJECT, _PATH, _CHANNEL], optional=[GROUP])
    table = config.edited(table) if config else table
    require_no_summary(path, table, SUBJECT)
    for column in (SUBJECT, _PATH, _CHANNEL):
        require_filled(path, table, column)
    table[_CHANNEL] = table[_CHANNEL].groupby(table[_CHANNEL].map(canonical)).transform("first")
    files: dict[str, Rows] = {}
    for subject, channel, cell in zip(table[SUBJECT], table[_CHANNEL], table[_PATH], strict=True):
        files.setdefault(subject, {}).setdefault(channel, []).append(path_in(path.parent, cell))
    return table, files


def rows_faults(subject: str, rows: Rows, wanted: Sequence[str], path: Path) -> list[Fault]:
    counts = {name: len(rows.get(name, [])) for name in wanted}
    fix = "Give it one row per channel."
    return [Fault(subject, path, f"It has {n} rows for channel '{name}'.", fix) for name, n in counts.items() if n != 1]


def from_table(path: Path, config: SegmentationModelBase, cache: ArrayCache) -> Catalogue:
    table, files = read_channel_table(path, config)
    paths = {name: [one for rows in files.values() for one in rows.get(name, [])] for name in table[_CHANNEL].unique()}
    looks = {name: _look_at(name, own) for name, own in paths.items()}
    images, structures, mask_id = _assign_roles(config, {name: is_label for name, (is_label, _) in looks.items()}, path)
    plain = [name for name in structures if looks[name][1] != _DICOM_STRUCTURES]
    labels, maps = Labels.numbering(plain), []
    if len(structures) == len(plain) == 1 and plain[0] not in (config.ground_truth_ids or []):
        in_maps = labels_in_maps(paths[plain[0]], config, cache, plain[0])
        if list(in_maps.structures) not in ([], plain):
            labels, maps, structures = in_maps, plain, []
    subjects, faults, warnings = {}, [], list[str]()
    for subject, rows in files.items():
        if problems := rows_faults(subject, rows, [*images, *maps, *filter(None, [mask_id])], path):
            faults += problems
            continue
        try:
            masks = [Drawn(name, file) for name in structures if name in plain for file in rows.get(name, [])]
            listed = ((name, file) for name in structures if name not in plain for file in rows.get(name, []))
            masks += dict.fromkeys(one for name, file in listed for one in _structures(file, config, name))
        except FileError as error:
            faults.append(Fault.from_error(subject, error))
            continue
        label_map, mask = (rows[name][0] if name else None for name in (next(iter(maps), None), mask_id))
        subjects[subject] = SubjectFiles([rows[name][0] for name in images], label_map, masks, mask)
    if len(plain) < len(structures):
        labels = Labels.numbering(dict.fromkeys([*plain, *usual_structures(subjects, config, warnings).structures]))
    stored = [name for name in images for _ in range(looks[name][1])]
    return Catalogue(subjects, table, images, stored, labels, mask_id, faults, warnings)


def _structures(path: Path, config: SegmentationModelBase, channel: str) -> list[Drawn]:
    found = structures_in(path, config, channel)
    return [Drawn(channel, path)] if found is None else found


def _look_at(name: str, paths: Sequence[Path]) -> tuple[bool | None, int]:
    """Whether a channel's first readable file looks like labels, and how many channels that file holds."""
    for path in paths:
        try:
            if structure_file(path):
                return True, _DICOM_STRUCTURES
            voxels = read_volume(path).voxels_CZYX
        except FileError:
            continue  # The check of all subjects reports it.
        is_label = name.casefold() in _LABEL_NAMES or len(pd.unique(voxels.ravel(order="K"))) <= _MOST_LABEL_VALUES
        return is_label, len(voxels)
    return None, 1


def _assign_roles(
    config: SegmentationModelBase, is_label: dict[str, bool | None], path: Path
) -> tuple[list[str], list[str], str | None]:
    """The image channels, the label channels and the mask: as the config names them, or else by their content."""
    present, mask_id, wanted = list(is_label), config.mask_id, config.ground_truth_ids or []
    chosen("mask_id", [mask_id] if mask_id else None, present)
    free = [name for name in present if name not in (*(config.image_channels or []), mask_id)]
    structures = [name for name in free if is_label[name] or name in wanted]
    if "mask" in structures and len(structures) > 1 and not (mask_id or wanted):
        structures.remove(mask_id := "mask")
    images = [name for name in free if name not in (*structures, mask_id)]
    images = chosen("image_channels", config.image_channels, present) if config.image_channels else images
    if not images or not structures:
        unreadable = [name for name in present if is_label[name] is None]
        cause = f"No file of {unreadable} can be read." if unreadable else f"Its channels are {present}."
        fix = "Check the paths, which start at the data set's folder." if unreadable else ""
        raise FileError(path, cause, fix or "Say which are which with --image_channels and --ground_truth_ids.")
    return images, structures, mask_id
