"""Reading every image once, to find its faults and the facts that the planner needs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from voxsight.data.tables import path_in
from voxsight.data.workers import map_in_threads
from voxsight.errors import Fault, FileError
from voxsight.files import digest
from voxsight.imaging.geometry import Shape, Spacing, Volume
from voxsight.imaging.intensities import sample_of
from voxsight.imaging.resizing import resize
from voxsight.scalar.dataset import Cases
from voxsight.scalar.images import Files, ImageReader, form_of

_THUMBNAIL_SIDE = 6
_SAMPLED_VALUES = 64


@dataclass(frozen=True)
class ImageFacts:
    """The images of one visit. Geometry and thumbnail are the first one's."""

    fingerprint: str
    digest: str
    channels: list[int]
    shape_zyx: Shape
    spacing_zyx: Spacing | None
    lowest: list[float]
    is_8_bit: bool
    values: list[np.ndarray]
    """Per file, a sample of each channel."""
    thumbnail_ZYX: np.ndarray

    @property
    def form(self) -> str:
        return form_of(self.shape_zyx, self.channels)


def survey_images(
    cases: Cases, read: ImageReader, folder: Path, faults: list[Fault], *, has_mask: bool
) -> dict[Files, ImageFacts]:
    """The facts of each visit whose images can be read. The others add to `faults`."""

    def survey(files: Files) -> ImageFacts | FileError:
        try:
            return _survey_visit(read(files), has_mask=has_mask)
        except FileError as error:
            return error

    wanted = [files for files in dict.fromkeys(cases.image_files) if files and all(files)]
    results = dict(zip(wanted, map_in_threads(survey, wanted), strict=True))
    facts = {files: result for files, result in results.items() if isinstance(result, ImageFacts)}
    usual = Counter(one.form for one in facts.values()).most_common(1)
    for index, subject in enumerate(cases.subjects):
        for files in filter(results.__contains__, cases.files_of(index)):
            if isinstance(result := results[files], FileError):
                faults.append(Fault.from_error(subject, result))
            elif result.form != usual[0][0]:
                cause = f"Its images are {result.form}, but most are {usual[0][0]}."
                faults.append(Fault(subject, path_in(folder, files[0]), cause, "Export all alike."))
    return facts


def _survey_visit(volumes: Sequence[Volume], *, has_mask: bool) -> ImageFacts:
    images, grid = volumes[:-1] if has_mask else volumes, volumes[0].grid
    digests = [volume.digest() for volume in volumes]
    first_ZYX = torch.from_numpy(images[0].voxels_CZYX[0].astype(np.float32, order="C"))
    return ImageFacts(
        fingerprint=digest(digests, [(volume.grid.spacing_zyx, volume.grid.is_placed) for volume in volumes]),
        digest=digest(digests[: len(images)]),
        channels=[len(volume.voxels_CZYX) for volume in images],
        shape_zyx=grid.shape_zyx,
        spacing_zyx=grid.spacing_zyx if grid.is_placed else None,
        lowest=[float(volume.voxels_CZYX.min()) for volume in images],
        is_8_bit=all(volume.voxels_CZYX.itemsize == 1 for volume in images),
        values=[np.array([sample_of(one, _SAMPLED_VALUES) for one in volume.voxels_CZYX], float) for volume in images],
        thumbnail_ZYX=resize(first_ZYX, [_THUMBNAIL_SIDE] * 3).numpy(),
    )
