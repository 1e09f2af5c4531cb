"""A plain DICOM export as a data set: each series that a structure set or a segmentation refers to is a subject."""

import os
from collections import Counter
from pathlib import Path

import pandas as pd

from voxsight.data.fixed_split import SPLITS_FILE
from voxsight.data.splits import GROUP
from voxsight.data.tables import SUBJECT, name_some
from voxsight.errors import Fault, FileError, UserError
from voxsight.files import digest
from voxsight.imaging.dicom_files import Header, headers_in, series_in
from voxsight.imaging.formats import image_stem
from voxsight.imaging.paths import is_litter, select
from voxsight.segmentation.catalogue import Catalogue, SubjectFiles
from voxsight.segmentation.config import SegmentationModelBase
from voxsight.segmentation.structures import structures_in, usual_structures

Series = list[Header]

_LOOSE_FILES = "series"


def from_dicom_export(folder: Path, config: SegmentationModelBase) -> Catalogue | None:
    """None if the folder holds no DICOM."""
    faults: list[Fault] = []
    patients = _patient_folders(folder, faults)
    if not patients and not faults:
        return None
    if not (folder / SPLITS_FILE).exists():
        patients = _without_patient_names(patients)
    pairs = {name: _labelled_series(name, headers, faults) for name, headers in patients.items()}
    modalities = Counter(series[0].modality for found in pairs.values() for series, _ in found)
    channels = config.image_channels or [name for name, _ in modalities.most_common(1)]
    if modalities and not {name.upper() for name in channels} & modalities.keys():
        raise UserError(f"image_channels names {channels}, but the labelled series are {list(modalities)}.")
    subjects, owners, warnings = {}, {}, []
    for patient, found in pairs.items():
        wanted = [pair for pair in found if pair[0][0].modality in map(str.upper, channels)]
        if len(wanted) < len(found):
            warnings.append(f"{patient} has labels on a series that is not {channels[0]}. That series is left out.")
        if not found and patient not in {fault.subject for fault in faults}:
            cause = "It has no RT structure set or DICOM segmentation."
            faults.append(Fault(patient, None, cause, "Add one, or move the patient out of the data set."))
        numbers = [series[0].series_number for series, _ in wanted]
        for series, label_files in wanted:
            is_numbered = all(numbers) and len(set(numbers)) == len(numbers)
            ending = series[0].series_number if is_numbered else digest(series[0].series_uid)[:6]
            subject = patient if len(wanted) == 1 else f"{patient}_{ending}"
            owners[subject] = patient, series[0].patient_digest
            try:
                images = [_channel(name.upper(), series, patients[patient]) for name in channels]
                masks = [one for file in label_files for one in structures_in(file.path, config) or []]
                subjects[subject] = SubjectFiles(images, structure_masks=masks)
            except FileError as error:
                faults.append(Fault.from_error(subject, error))
    owners |= {fault.subject: (fault.subject, "") for fault in faults if fault.subject not in owners}
    table = pd.DataFrame({SUBJECT: list(owners), GROUP: _groups(list(owners.values()), warnings)})
    labels = usual_structures(subjects, config, warnings)
    return Catalogue(subjects, table, channels, channels, labels, faults=faults, warnings=warnings)


def _patient_folders(folder: Path, faults: list[Fault]) -> dict[str, list[Header]]:
    """The headers below each sub-folder or zip, at the first level that tells patients apart."""
    patients: dict[str, list[Header]] = {}
    children = {}
    for child in sorted(folder.iterdir()):
        name = image_stem(child) if child.is_dir() or child.suffix.lower() == ".zip" else _LOOSE_FILES
        try:
            if not is_litter(child.name) and (headers := headers_in(child, into_zips=True)):
                patients.setdefault(name, []).extend(headers)
                children[name] = child
        except FileError as error:
            faults.append(Fault.from_error(name, error))
    everything = [header for headers in patients.values() for header in headers]
    if len(children) == 1 and not faults and (only := next(iter(children.values()))).is_dir():
        return _patient_folders(only, faults)
    # Images and structure sets may be kept in folders of their own.
    is_apart = any(not series_in(headers) for headers in patients.values()) and not any(
        series_in(headers) and any(one.is_labels for one in headers) for headers in patients.values()
    )
    return {_LOOSE_FILES: everything} if is_apart else patients


def _without_patient_names(patients: dict[str, list[Header]]) -> dict[str, list[Header]]:
    """Subject ids go into reports, so folders that are named after their patients are numbered instead."""
    if not any(name in part for name, headers in patients.items() for part in headers[0].parts_with_name):
        return patients
    return {f"patient_{number:03}": headers for number, headers in enumerate(patients.values(), start=1)}


def _labelled_series(patient: str, headers: list[Header], faults: list[Fault]) -> list[tuple[Series, list[Header]]]:
    """Paired by the series that a file names, or, since anonymisers break that link, by its frame of reference."""
    series, label_files = series_in(headers), dict[str, list[Header]]()
    for file in filter(lambda header: header.is_labels, headers):
        uids = [uid for uid in series if uid in file.referenced_series]
        uids = uids or [uid for uid, images in series.items() if images[0].frame_uids & file.frame_uids]
        # A scout shares the frame, but is never contoured.
        uids = [uid for uid in uids if len(series[uid]) > 2] or uids
        if len(uids) == 1:
            label_files.setdefault(uids[0], []).append(file)
        else:
            numbers = name_some([series[uid][0].series_number for uid in uids])
            cause = f"It could belong to the series {numbers}." if uids else "The series that it refers to is not here."
            faults.append(
                Fault(patient, file.path, cause, "Keep only its own series beside it, or write a dataset.csv.")
            )
    return [(series[uid], files) for uid, files in label_files.items()]


def _channel(modality: str, labelled: Series, headers: list[Header]) -> Path:
    """The labelled series, or the one of this modality in its frame of reference."""
    beside = [one for one in series_in(headers).values() if one[0].frame_uids & labelled[0].frame_uids]
    found = [labelled] if labelled[0].modality == modality else [one for one in beside if one[0].modality == modality]
    if len(found) != 1:
        cause = f"{len(found)} {modality} series share its frame of reference."
        raise FileError(labelled[0].path.parent, cause, "Keep one, or write a dataset.csv.")
    return select(Path(os.path.commonpath([header.path for header in found[0]])), found[0][0].series_uid)


def _groups(owners: list[tuple[str, str]], warnings: list[str]) -> list[str]:
    """Folders with one patient id are one group, named after the first and never by that id."""
    folders_of: dict[str, list[str]] = {}
    for folder, patient in owners:
        folders_of.setdefault(patient, []).append(folder)
    if len(folders_of.keys() - {""}) == 1 and len(set(folders_of[max(folders_of)])) > 2:
        warnings.append("All folders have the same patient id, as after anonymising. Each is taken as one patient.")
        return [folder for folder, _ in owners]
    names = {patient: f"{_LOOSE_FILES}_group_{number}" for number, patient in enumerate(folders_of, start=1)}
    return [
        names[patient] if folder == _LOOSE_FILES else folders_of[patient][0] if patient else folder
        for folder, patient in owners
    ]
