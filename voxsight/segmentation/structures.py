"""Finding out which structures label files hold, where no dataset.json declares them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from voxsight.data.cache import ArrayCache
from voxsight.data.tables import name_some
from voxsight.data.workers import map_in_threads
from voxsight.errors import FileError, UserError
from voxsight.imaging.alignment import read_labels, structure_file
from voxsight.imaging.formats import image_file_digest
from voxsight.imaging.paths import select, spelling_key, split_selector
from voxsight.segmentation.catalogue import Drawn, SubjectFiles, renamed
from voxsight.segmentation.config import SegmentationModelBase
from voxsight.segmentation.labels import Labels

_MOST_VALUES = 250
_WHITE = 255


def structures_in(path: Path, config: SegmentationModelBase, channel: str | None = None) -> list[Drawn] | None:
    """Those of an RT structure set or a DICOM segmentation, or None for any other file. A table's `channel` that
    names one of them takes only that."""
    place, parts = split_selector(path)
    if not (file := structure_file(place)):
        return None
    numbers = [file.number_of("|".join(parts))] if parts else list(file.names)
    found = [
        Drawn(file.names[number], select(file.path, f"#{number}"), is_a_part=file.header.modality == "SEG")
        for number in numbers
        if file.is_drawn(number) or config.empty_structures_are_absent
    ]
    if channel is None:
        return found
    if parts or (len(numbers) == 1 and channel in (config.ground_truth_ids or [])):
        return [one._replace(name=channel) for one in found]
    return [one for one in found if spelling_key(renamed(one.name, config)) == spelling_key(channel)] or found


def usual_structures(
    subjects: Mapping[str, SubjectFiles], config: SegmentationModelBase, warnings: list[str]
) -> Labels:
    """Those that at least half of the subjects have: a structure set also holds one patient's helper contours."""
    spellings: dict[str, Counter[str]] = {}
    for files in subjects.values():
        own = {spelling_key(name): name for name in (renamed(one.name, config) for one in files.structure_masks)}
        for key, name in own.items():
            spellings.setdefault(key, Counter())[name] += 1
    counts = {max(sorted(names), key=names.__getitem__): names.total() for names in spellings.values()}
    least = 2 if config.allow_incomplete_labels and len(subjects) > 4 else len(subjects) / 2
    usual = [name for name, count in counts.items() if count >= least]
    if (rare := [name for name in counts if name not in usual]) and not config.ground_truth_ids:
        warnings.append(
            f"Few subjects have {name_some(rare)}, so these are not learned. "
            "Name them in ground_truth_ids, or match them to other names with structure_names."
        )
    return Labels.numbering(usual)


def labels_in_maps(paths: Iterable[Path], config: SegmentationModelBase, cache: ArrayCache, name: str) -> Labels:
    """A structure for each value that the label maps hold. `name` is for an only one, and begins that of others."""

    def values_in(path: Path) -> set[int]:
        with suppress(FileError):  # The check of all subjects reports it.
            key = "label values", image_file_digest(path)
            return set(cache.get(key, lambda: {"values": pd.unique(read_labels(path).ravel("K"))})["values"].tolist())
        return set()

    found = [values - {0} for values in map_in_threads(values_in, paths)]
    values = sorted(set().union(*found))
    if len(values) > _MOST_VALUES:
        raise UserError(f"The labels hold {len(values)} different values. Are the images and the labels swapped?")
    if values == [1, _WHITE] and max(map(len, found)) == 1:
        values = [1]
    wanted = config.ground_truth_ids or []
    numbered = {f"{name}_{value}": value for value in values}
    numbered |= {
        one: int(one[len(name) + 1 :]) for one in wanted if one.removeprefix(f"{name}_").isdigit() and "_" in one
    }
    if any(old.isdigit() for old in config.structure_names):
        names = {int(old): new for old, new in config.structure_names.items() if old.isdigit()}
        names = {value: f"{name}_{value}" for value in values} | names
    elif wanted and not numbered.keys() & set(wanted):
        if len(values) != len(wanted) and not set(values) <= set(range(1, len(wanted) + 1)):
            raise UserError(f'The labels hold the values {values}. Name them as --structure_names={{"1":"liver"}}.')
        names = dict(zip(values if len(values) == len(wanted) else range(1, len(wanted) + 1), wanted, strict=True))
    else:
        names = (
            {values[0]: name} if len(values) == 1 and not wanted else {value: one for one, value in numbered.items()}
        )
    by_name = pd.Series(names, dtype=object).sort_index()
    return Labels(structures={one: np.array(by_name.index[by_name == one]).tolist() for one in by_name.unique()})
