"""Finding the subjects of a Decathlon folder, an nnU-Net raw folder or a dataset.csv."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from voxsight.data.splits import GROUP
from voxsight.data.tables import SUBJECT, path_in, read_table, require_filled
from voxsight.errors import Fault, FileError, UserError, did_you_mean
from voxsight.files import read_json
from voxsight.imaging.formats import image_stem, list_images, read_volume
from voxsight.segmentation.config import SegmentationModelBase
from voxsight.segmentation.plan import Labels

_PATH, _CHANNEL = "filePath", "channel"
_MOST_LABEL_VALUES = 16


@dataclass(frozen=True)
class SubjectFiles:
    images: list[Path]
    label_map: Path | None = None
    structure_masks: list[Path] = field(default_factory=list)
    mask: Path | None = None
    are_chosen: bool = False
    """Whether the images are just the channels that the network sees, and not all that the data set stores."""

    @property
    def paths(self) -> list[Path]:
        return [*self.images, *self.structure_masks, *filter(None, (self.label_map, self.mask))]


@dataclass(frozen=True)
class Catalogue:
    """What a data set holds. No subject's voxels are checked yet."""

    subjects: dict[str, SubjectFiles]
    table: pd.DataFrame
    image_channels: list[str]
    stored_channels: list[str]
    """The name of each channel in a subject's image files. A 4D file may repeat one."""
    labels: Labels
    mask_id: str | None = None
    faults: list[Fault] = field(default_factory=list)

    @property
    def channel_indices(self) -> list[int]:
        return indices_of(self.image_channels, self.stored_channels)


def indices_of(wanted: list[str], stored: list[str]) -> list[int]:
    return [index for name in wanted for index in range(len(stored)) if stored[index] == name]


def read_catalogue(folder: Path, table_path: Path, config: SegmentationModelBase) -> Catalogue:
    try:
        return _read_any_layout(folder, table_path, config)
    except UserError:
        if config.train or len(config.image_channels or []) != 1:
            raise
    # Another site may have another name for a trained model's only channel.
    return _read_any_layout(folder, table_path, config.model_copy(update={"image_channels": None}))


def _read_any_layout(folder: Path, table_path: Path, config: SegmentationModelBase) -> Catalogue:
    description = folder / "dataset.json"
    if table_path == description:
        table_path = folder / config.dataset_csv
    if table_path.is_file() or config.dataset_csv != "dataset.csv":
        return _from_table(table_path, config)
    if not description.is_file():
        raise UserError(
            f"{folder} has neither {config.dataset_csv} nor dataset.json. "
            "Give the folder of a Decathlon task, of an nnU-Net raw data set, or of a dataset.csv."
        )
    if config.mask_id:
        raise UserError("mask_id names a channel of a dataset.csv, and this data set has a dataset.json.")
    try:
        return _from_description(folder, read_json(description), config)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        fix = "It needs modality, labels and training (Decathlon), or channel_names and labels (nnU-Net)."
        raise FileError(description, f"An entry is missing or malformed ({error!r}).", fix) from error


def _from_description(folder: Path, description: dict[str, Any], config: SegmentationModelBase) -> Catalogue:
    numbered = numbered_channels(list_images(folder / "imagesTr"))
    if "channel_names" in description:
        channels = description["channel_names"]
        values_by_name = {name: np.atleast_1d(values).astype(int) for name, values in description["labels"].items()}
        label_maps = {image_stem(path): path for path in list_images(folder / "labelsTr")}
        ending = description.get("file_ending", ".nii.gz")
        pairs = [
            (folder / "imagesTr" / f"{name}{ending}", label_maps.get(name, folder / "labelsTr" / f"{name}{ending}"))
            for name in sorted(numbered.keys() | label_maps.keys())
        ]
    else:
        channels = description["modality"]
        values_by_name = {}
        for value, name in description["labels"].items():
            values_by_name[name] = np.append(values_by_name.get(name, []), int(value)).astype(int)
        pairs = [(path_in(folder, case["image"]), path_in(folder, case["label"])) for case in description["training"]]
    subjects: dict[str, SubjectFiles] = {}
    faults = []
    for image, label_map in pairs:
        if (subject := image_stem(image)).startswith("._"):
            continue
        if subject in subjects:
            faults.append(Fault(subject, image, "dataset.json lists it twice.", "Keep one entry."))
        subjects[subject] = SubjectFiles([image] if image.exists() else numbered.get(subject, [image]), label_map)
    if not subjects:
        raise FileError(folder, "It holds no training cases.", "Check imagesTr, labelsTr and dataset.json.")
    stored = [str(channels[key]) for key in sorted(channels, key=int)]
    image_channels = _chosen("image_channels", config.image_channels, list(dict.fromkeys(stored)))
    labels = _labels({name: values.tolist() for name, values in values_by_name.items()}, config.ground_truth_ids)
    if not labels.structures:
        raise FileError(folder / "dataset.json", "It declares no structure.", "List them under 'labels'.")
    return Catalogue(subjects, pd.DataFrame({SUBJECT: list(subjects)}), image_channels, stored, labels, faults=faults)


def numbered_channels(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """nnU-Net's files: CASE_0000, CASE_0001 and so on. After a gap, the first missing file is listed."""
    cases: dict[str, list[Path]] = {}
    for path in sorted(paths):
        if match := re.fullmatch(r"(.+)_(\d{4})", stem := image_stem(path)):
            files = cases.setdefault(match[1], [])
            files.append(path.with_name(f"{match[1]}_{len(files):04}{path.name[len(stem) :]}"))
    return cases


def _labels(values_by_name: dict[str, list[int]], wanted: Sequence[str] | None) -> Labels:
    ignore_value = values_by_name.pop("ignore", [None])[0]
    declared = {name: [value for value in values if value] for name, values in values_by_name.items() if any(values)}
    structures = {name: declared[name] for name in _chosen("ground_truth_ids", wanted, list(declared))}
    unused = set().union(*declared.values()) - set().union(*structures.values())
    return Labels(structures=structures, unused_values=sorted(unused), ignore_value=ignore_value)


def _chosen(setting: str, wanted: Sequence[str] | None, present: list[str]) -> list[str]:
    for name in wanted or []:
        if name not in present:
            raise UserError(f"{setting} names '{name}', but the data set has {present}.{did_you_mean(name, present)}")
    return list(wanted or present)


def read_channel_table(path: Path) -> tuple[pd.DataFrame, dict[str, dict[str, list[Path]]]]:
    """A dataset.csv, and its files by subject and channel."""
    table = read_table(path, [SUBJECT, _PATH, _CHANNEL], optional=[GROUP])
    for column in (SUBJECT, _PATH, _CHANNEL):
        require_filled(path, table, column)
    files: dict[str, dict[str, list[Path]]] = {}
    for subject, channel, cell in zip(table[SUBJECT], table[_CHANNEL], table[_PATH], strict=True):
        files.setdefault(subject, {}).setdefault(channel, []).append(path_in(path.parent, cell))
    return table, files


def rows_faults(subject: str, row: dict[str, list[Path]], wanted: Sequence[str], path: Path) -> list[Fault]:
    fix = "Give it one row per channel. A structure that is absent needs an empty mask."
    counts = {name: len(row.get(name, [])) for name in wanted}
    return [Fault(subject, path, f"It has {n} rows for channel '{name}'.", fix) for name, n in counts.items() if n != 1]


def _from_table(path: Path, config: SegmentationModelBase) -> Catalogue:
    table, files = read_channel_table(path)
    present = list(table[_CHANNEL].unique())
    looks = {name: _look_at([row[name][0] for row in files.values() if name in row]) for name in present}
    images, structures, mask_id = _assign_roles(config, {name: is_label for name, (is_label, _) in looks.items()}, path)
    subjects, faults = {}, []
    for subject, row in files.items():
        if problems := rows_faults(subject, row, [*images, *structures, *filter(None, [mask_id])], path):
            faults += problems
        else:
            subjects[subject] = SubjectFiles(
                images=[row[name][0] for name in images],
                structure_masks=[row[name][0] for name in structures],
                mask=row[mask_id][0] if mask_id else None,
            )
    stored = [name for name in images for _ in range(looks[name][1])]
    labels = Labels(structures={name: [value] for value, name in enumerate(structures, start=1)})
    return Catalogue(subjects, table, images, stored, labels, mask_id, faults)


def _look_at(paths: Sequence[Path]) -> tuple[bool | None, int]:
    """Whether a channel's first readable file looks like labels, and how many channels that file holds."""
    for path in paths:
        try:
            voxels = read_volume(path).voxels_CZYX
        except FileError:
            continue  # The check of all subjects reports it.
        return len(pd.unique(voxels.ravel(order="K"))) <= _MOST_LABEL_VALUES, len(voxels)
    return None, 1


def _assign_roles(
    config: SegmentationModelBase, is_label: dict[str, bool | None], path: Path
) -> tuple[list[str], list[str], str | None]:
    """The image channels, the structures and the mask: as the config names them, or else by their content."""
    present, mask_id = list(is_label), config.mask_id
    _chosen("mask_id", [mask_id] if mask_id else None, present)
    named = {*(config.image_channels or []), *(config.ground_truth_ids or []), mask_id}
    images = [name for name in present if name not in named and not is_label[name]]
    structures = [name for name in present if name not in named and is_label[name]]
    if "mask" in structures and len(structures) > 1 and not (mask_id or config.ground_truth_ids):
        structures.remove(mask_id := "mask")
    images = _chosen("image_channels", config.image_channels, present) if config.image_channels else images
    if config.ground_truth_ids:
        structures = _chosen("ground_truth_ids", config.ground_truth_ids, present)
    if not images or not structures:
        unreadable = [name for name in present if is_label[name] is None]
        cause = f"No file of {unreadable} can be read." if unreadable else f"Its channels are {present}."
        fix = "Check the paths, which start at the data set's folder." if unreadable else ""
        raise FileError(path, cause, fix or "Say which are which with --image_channels and --ground_truth_ids.")
    return images, structures, mask_id
