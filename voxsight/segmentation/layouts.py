"""Telling how a data set is laid out, and reading the layouts that are folders of images and labels."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from voxsight.data.cache import ArrayCache
from voxsight.data.sources import DataSource
from voxsight.data.tables import SUBJECT, path_in
from voxsight.errors import Fault, FileError, UserError, refuse
from voxsight.files import read_json
from voxsight.imaging.formats import image_stem, list_images, read_volume
from voxsight.imaging.paths import is_litter
from voxsight.segmentation.catalogue import Catalogue, Drawn, SubjectFiles, chosen, join_catalogues
from voxsight.segmentation.channel_table import from_table
from voxsight.segmentation.config import SegmentationModelBase
from voxsight.segmentation.dicom_export import from_dicom_export
from voxsight.segmentation.labels import Labels
from voxsight.segmentation.structures import labels_in_maps, structures_in, usual_structures

_FOLDER_PAIRS = (("images", "labels"), ("images", "masks"), ("imagestr", "labelstr"))
_LABEL_ENDING = r"(?i)[_.-](mask|seg|segmentation|labels?|gt)$"


def read_catalogue(sources: Sequence[DataSource], config: SegmentationModelBase, cache: ArrayCache) -> Catalogue:
    def read(source: DataSource) -> Catalogue:
        try:
            return _read_any_layout(source, config, cache)
        except UserError:
            if len(config.image_channels or []) != 1 or (config.train and source is sources[0]):
                raise
        # Another site may have another name for a model's only channel.
        return _read_any_layout(source, config.model_copy(update={"image_channels": None}), cache)

    parts = {source: read(source) for source in sources}
    refuse(fault for part in parts.values() if not part.subjects for fault in part.faults)
    return join_catalogues(parts, config)


def numbered_channels(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """nnU-Net's files: CASE_0000, CASE_0001 and so on. After a gap, the first missing file is listed."""
    cases: dict[str, list[Path]] = {}
    for path in sorted(paths):
        if match := re.fullmatch(r"(.+)_(\d{4})", stem := image_stem(path)):
            files = cases.setdefault(match[1], [])
            files.append(path.with_name(f"{match[1]}_{len(files):04}{path.name[len(stem) :]}"))
    return cases


def masks_in_folder(folder: Path, config: SegmentationModelBase) -> list[Drawn]:
    """A file for each structure, named after it; or DICOM files with structures in them."""
    return [
        one for path in list_images(folder) for one in structures_in(path, config) or [Drawn(image_stem(path), path)]
    ]


def _read_any_layout(source: DataSource, config: SegmentationModelBase, cache: ArrayCache) -> Catalogue:
    folder, description = source.folder, source.folder / "dataset.json"
    table_path = folder / config.dataset_csv if source.path == description else source.table_path
    if table_path.is_file() or config.dataset_csv != "dataset.csv":
        return from_table(table_path, config, cache)
    if config.mask_id:
        raise UserError("mask_id names a channel of a dataset.csv, and this data set has none.")
    if description.is_file():
        try:
            return _from_description(folder, read_json(description), config)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            fix = "It needs modality, labels and training (Decathlon), or channel_names and labels (nnU-Net)."
            raise FileError(description, f"An entry is missing or malformed ({error!r}).", fix) from error
    folders = {path.name.casefold(): path for path in folder.iterdir() if path.is_dir()}
    for images, labels in _FOLDER_PAIRS:
        if images in folders and labels in folders:
            return _from_folders(folders[images], folders[labels], config, cache)
    if catalogue := from_dicom_export(folder, config):
        return catalogue
    raise UserError(
        f"{folder} has no {config.dataset_csv}, no dataset.json, no images and labels folders, and no DICOM. "
        "Check --local_dataset."
    )


def _from_description(folder: Path, description: dict[str, Any], config: SegmentationModelBase) -> Catalogue:
    numbered = numbered_channels(list_images(folder / "imagesTr"))
    values: dict[str, list[int]] = {}
    if "channel_names" in description:
        channels = description["channel_names"]
        values = {name: np.atleast_1d(own).astype(int).tolist() for name, own in description["labels"].items()}
        label_maps = {image_stem(path): path for path in list_images(folder / "labelsTr")}
        ending = description.get("file_ending", ".nii.gz")
        pairs = [
            (folder / "imagesTr" / f"{name}{ending}", label_maps.get(name, folder / "labelsTr" / f"{name}{ending}"))
            for name in sorted(numbered.keys() | label_maps.keys())
        ]
    else:
        channels = description["modality"]
        for value, name in description["labels"].items():
            values.setdefault(name, []).append(int(value))
        pairs = [(path_in(folder, case["image"]), path_in(folder, case["label"])) for case in description["training"]]
    subjects: dict[str, SubjectFiles] = {}
    faults = []
    for image, label_map in pairs:
        if is_litter(subject := image_stem(image)):
            continue
        if subject in subjects:
            faults.append(Fault(subject, image, "dataset.json lists it twice.", "Keep one entry."))
        subjects[subject] = SubjectFiles([image] if image.exists() else numbered.get(subject, [image]), label_map)
    if not subjects:
        raise FileError(folder, "It holds no training cases.", "Check imagesTr, labelsTr and dataset.json.")
    stored = [str(channels[key]) for key in sorted(channels, key=int)]
    image_channels = chosen("image_channels", config.image_channels, list(dict.fromkeys(stored)))
    ignore_value = values.pop("ignore", [None])[0]
    structures = {name: [value for value in own if value] for name, own in values.items() if any(own)}
    if not structures:
        raise FileError(folder / "dataset.json", "It declares no structure.", "List them under 'labels'.")
    labels = Labels(structures=structures, ignore_value=ignore_value)
    return Catalogue(subjects, pd.DataFrame({SUBJECT: list(subjects)}), image_channels, stored, labels, faults=faults)


def _from_folders(images: Path, labels: Path, config: SegmentationModelBase, cache: ArrayCache) -> Catalogue:
    """Paired by name. A subject's labels are a label map, a DICOM file of structures, or a folder of masks."""
    faults, warnings = list[Fault](), list[str]()
    scans = {subject: [path] for subject, path in _by_name(list_images(images), faults).items()}
    entries = {*list_images(labels), *(path for path in labels.iterdir() if path.is_dir() and list_images(path))}
    drawn = _by_name(sorted(entries), faults)
    drawn = {name if name in scans else re.sub(_LABEL_ENDING, "", name): path for name, path in drawn.items()}
    if not scans.keys() & drawn.keys():
        scans = numbered_channels(list_images(images)) or scans
    subjects = {}
    for subject in sorted(scans.keys() | drawn.keys()):
        try:
            if subject not in scans or subject not in drawn:
                path, other = (drawn[subject], images) if subject in drawn else (scans[subject][0], labels)
                raise FileError(path, f"{other.name} has nothing of its name.", "Add that, or move this one away.")
            masks = masks_in_folder(path, config) if (path := drawn[subject]).is_dir() else structures_in(path, config)
            subjects[subject] = SubjectFiles(scans[subject], path if masks is None else None, masks or [])
        except FileError as error:
            faults.append(Fault.from_error(subject, error))
    if not subjects and not faults:
        raise FileError(images, "It holds no image.", "Check --local_dataset.")
    maps = [files.label_map for files in subjects.values() if files.label_map]
    found = labels_in_maps(maps, config, cache, "label") if maps else usual_structures(subjects, config, warnings)
    stored = _channel_names(list(subjects.values()), config)
    table = pd.DataFrame({SUBJECT: sorted(scans.keys() | drawn.keys())})
    channels = chosen("image_channels", config.image_channels, list(dict.fromkeys(stored)))
    return Catalogue(subjects, table, channels, stored, found, faults=faults, warnings=warnings)


def _by_name(paths: Sequence[Path], faults: list[Fault]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        if (other := found.setdefault(name := image_stem(path), path)) != path:
            faults.append(Fault(name, path, f"{other.name} has the same name.", "Keep one."))
    return found


def _channel_names(subjects: Sequence[SubjectFiles], config: SegmentationModelBase) -> list[str]:
    """Such folders do not name their channels, so the config may."""
    count = 1
    for files in subjects:
        with suppress(FileError):  # The check of all subjects reports it.
            count = sum(len(read_volume(path).voxels_CZYX) for path in files.images)
            break
    if len(config.image_channels or []) == count:
        return config.image_channels or []
    return ["image"] if count == 1 else [f"image_{number}" for number in range(count)]
