"""Reading every subject once, to find its faults and the facts that the planner needs."""

import numpy as np
from pydantic import BaseModel
from scipy import ndimage

from voxsight.data.cache import ArrayCache
from voxsight.errors import Fault, FileError
from voxsight.files import digest
from voxsight.imaging.formats import image_file_digest, read_volume
from voxsight.imaging.geometry import Shape, Spacing, shape_of
from voxsight.imaging.intensities import sample_of
from voxsight.segmentation.familiarity import Looks
from voxsight.segmentation.layouts import Catalogue
from voxsight.segmentation.subjects import load_subject

_INTENSITY_SAMPLES = 100


class ClassFacts(BaseModel):
    """One class in one subject. Positions are in mm from the centre of the image's content."""

    low_mm: Spacing
    high_mm: Spacing
    centre_mm: Spacing
    thickness_mm: float
    largest_piece_share: float
    intensities: list[list[float]]
    """A sample for each channel."""


class SubjectFacts(BaseModel):
    fingerprint: str
    image_digest: str
    spacing_zyx: Spacing
    content_shape: Shape
    lowest_values: list[float]
    looks: Looks
    classes: dict[int, ClassFacts]


def survey_subject(catalogue: Catalogue, cache: ArrayCache, subject: str) -> SubjectFacts | list[Fault]:
    paths = catalogue.subjects[subject].paths
    try:
        meaning = catalogue.labels.model_dump(), catalogue.stored_channels, catalogue.channel_indices
        fingerprint = digest([image_file_digest(path) for path in paths], catalogue.labels.class_values, meaning)

        key = "survey", fingerprint, [*SubjectFacts.model_fields, *ClassFacts.model_fields]

        def compute() -> dict[str, np.ndarray]:
            return {"json": np.frombuffer(_facts(catalogue, subject, fingerprint).model_dump_json().encode(), np.uint8)}

        return SubjectFacts.model_validate_json(cache.get(key, compute)["json"].tobytes())
    except FileError as first:
        errors = [first]
        for path in set(paths) - {first.path}:
            try:
                read_volume(path)
            except FileError as error:
                errors.append(error)
        return [Fault.from_error(subject, error) for error in errors]


def _facts(catalogue: Catalogue, subject: str, fingerprint: str) -> SubjectFacts:
    scan, classes_ZYX = load_subject(catalogue, subject)
    content = scan.content_box
    voxels_CZYX, classes_ZYX = scan.image.voxels_CZYX[(slice(None), *content)], classes_ZYX[content]
    spacing = np.array(scan.image.grid.spacing_zyx)
    classes = {}
    for index, box in enumerate(ndimage.find_objects(classes_ZYX, catalogue.labels.class_count - 1), start=1):
        if box is None:
            continue
        mask_ZYX = classes_ZYX[box] == index
        low_mm = (np.array([part.start for part in box]) - np.array(classes_ZYX.shape) / 2) * spacing
        pieces = np.bincount(ndimage.label(mask_ZYX, np.ones((3, 3, 3)))[0][mask_ZYX])
        classes[index] = ClassFacts(
            low_mm=low_mm.tolist(),
            high_mm=(low_mm + mask_ZYX.shape * spacing).tolist(),
            centre_mm=(low_mm + (np.array(ndimage.center_of_mass(mask_ZYX)) + 0.5) * spacing).tolist(),
            thickness_mm=_thickness_mm(mask_ZYX, spacing, [n > 1 for n in classes_ZYX.shape]),
            largest_piece_share=pieces.max() / pieces.sum(),
            intensities=[sample_of(channel[box][mask_ZYX], _INTENSITY_SAMPLES).tolist() for channel in voxels_CZYX],
        )
    return SubjectFacts(
        fingerprint=fingerprint,
        image_digest=scan.image.digest(),
        spacing_zyx=scan.image.grid.spacing_zyx,
        content_shape=shape_of(classes_ZYX),
        lowest_values=[float(channel.min()) for channel in scan.image.voxels_CZYX],
        looks=Looks.of(voxels_CZYX, scan.image.grid.spacing_zyx),
        classes=classes,
    )


def _thickness_mm(mask_ZYX: np.ndarray, spacing: np.ndarray, has_depth: list[bool]) -> float:
    """The side of a cube (or square) with the same ratio of volume to surface."""
    faces_per_mm = [
        np.count_nonzero(np.diff(mask_ZYX, axis=axis, prepend=False, append=False)) / spacing[axis]
        for axis in np.flatnonzero(has_depth)
    ]
    return 2 * len(faces_per_mm) * np.count_nonzero(mask_ZYX) / sum(faces_per_mm)
