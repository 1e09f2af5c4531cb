"""A DICOM series as a volume. Slices are ordered by their position, and must form an even stack."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, pixels

from voxsight.errors import FileError
from voxsight.imaging.dicom_files import Header, find_series, read_datasets, reading_dicom
from voxsight.imaging.dicom_pixels import stored_frames
from voxsight.imaging.geometry import LPS_TO_RAS, Grid, Volume
from voxsight.imaging.limits import check_size

# How far from an even stack a slice may lie, as a share of the step: scanners round their positions.
_ROUNDING = 0.2
_EXPORT_AGAIN = "Export the whole series again."


@dataclass(frozen=True)
class Frame:
    """One slice, with its geometry in LPS millimetres."""

    dataset: Dataset
    number: int

    def get(self, group: str, keyword: str) -> Any:
        """An enhanced file keeps a tag in a functional group, for each frame or for all."""
        own = self.dataset.get("PerFrameFunctionalGroupsSequence")
        holders = [*([own[self.number]] if own else []), *self.dataset.get("SharedFunctionalGroupsSequence", [])]
        items = [holder[group][0] for holder in holders if holder.get(group)]
        return next((item[keyword].value for item in (*items, self.dataset) if item.get(keyword) is not None), None)

    @property
    def position(self) -> Any:
        return self.get("PlanePositionSequence", "ImagePositionPatient")

    @property
    def pixel_mm(self) -> np.ndarray:
        given = self.get("PixelMeasuresSequence", "PixelSpacing") or self.dataset.get("ImagerPixelSpacing")
        return np.array(given or (1, 1), float)

    @property
    def steps_32(self) -> np.ndarray | None:
        """From one row to the next, and from one column to the next."""
        cosines = self.get("PlaneOrientationSequence", "ImageOrientationPatient")
        return np.array(cosines, float).reshape(2, 3)[::-1].T * self.pixel_mm if cosines and self.position else None

    @property
    def normal(self) -> np.ndarray:
        assert self.steps_32 is not None
        normal = np.cross(*self.steps_32.T[::-1])
        return normal / np.linalg.norm(normal)

    def slice_mm(self, keyword: str) -> float:
        return abs(float(self.get("PixelMeasuresSequence", keyword) or 0))


@dataclass(frozen=True)
class Series:
    datasets: list[Dataset]
    frames: list[Frame]
    """In the order of the grid's Z axis."""
    grid: Grid


def open_series(path: Path, *, with_pixels: bool = False) -> Series:
    headers = find_series(path)
    with reading_dicom(path):
        datasets = []
        for dataset in read_datasets(headers, with_pixels=with_pixels):
            count = len(headers) * int(dataset.get("NumberOfFrames") or 1)
            check_size(path, (count, dataset.Rows, dataset.Columns, dataset.get("SamplesPerPixel") or 1))
            datasets.append(dataset)
        return Series(datasets, *_stack([frame for one in datasets for frame in frames_of(one)], headers[0], path))


def read_series(path: Path) -> Volume:
    series = open_series(path, with_pixels=True)
    places: dict[int, dict[int, int]] = {}
    for place, frame in enumerate(series.frames):
        places.setdefault(id(frame.dataset), {})[frame.number] = place
    planes: list[Any] = [None] * len(series.frames)
    for header, dataset in zip(find_series(path), series.datasets, strict=True):
        with reading_dicom(header.path):
            for number, stored in zip(range(len(places[id(dataset)])), stored_frames(dataset), strict=False):
                planes[places[id(dataset)][number]] = _values(stored, Frame(dataset, number))
            del dataset.PixelData
    if any(plane is None for plane in planes):
        raise EOFError("frames are missing")
    return Volume(np.stack(planes, axis=1), series.grid)


def frames_of(dataset: Dataset) -> list[Frame]:
    return [Frame(dataset, number) for number in range(int(dataset.get("NumberOfFrames") or 1))]


def grid_of(first: Frame, step: np.ndarray, count: int, uids: frozenset[str] = frozenset()) -> Grid:
    """`step` leads from one slice to the next. With a tilted gantry it is not at right angles to them."""
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([step, first.steps_32, np.array(first.position, float)])  # type: ignore[list-item]
    return Grid((count, first.dataset.Rows, first.dataset.Columns), LPS_TO_RAS @ matrix, dicom_uids=uids)


def require_one_plane(frames: Sequence[Frame], path: Path) -> None:
    steps = [frame.steps_32 for frame in frames]
    if any(one is None for one in steps):
        raise FileError(path, "Its slices have no position in the patient.", "Convert it to NIfTI.")
    sizes = {(frame.dataset.Rows, frame.dataset.Columns) for frame in frames}
    drift_pixels = np.ptp(np.array(steps), axis=0).max() * max(max(sizes)) / frames[0].pixel_mm.min()
    if drift_pixels > 0.5 or len(sizes) > 1:
        normals = np.array([frame.normal for frame in frames])
        degrees = np.degrees(np.arccos(np.abs(normals @ normals[0]).min().clip(0, 1)))
        what = f"orientations, up to {degrees:.1f} degrees apart" if degrees > 0.05 else "sizes or rotations"
        raise FileError(path, f"Its slices have mixed {what}.", "Keep only the slices of one stack, without scouts.")


def _stack(frames: list[Frame], header: Header, path: Path) -> tuple[list[Frame], Grid]:
    first, uids = frames[0], header.frame_uids | {header.series_uid}
    if "MOSAIC" in (first.dataset.get("ImageType") or []):
        raise FileError(path, "It is a mosaic, with many slices in one picture.", "Convert it to NIfTI.")
    if len(frames) == 1 and first.steps_32 is None:
        shape = 1, first.dataset.Rows, first.dataset.Columns
        return frames, Grid.axial(shape, (1.0, first.pixel_mm[0], first.pixel_mm[1]), is_placed=False)
    require_one_plane(frames, path)
    positions_N3 = np.array([frame.position for frame in frames], float)
    order = np.argsort(heights := positions_N3 @ first.normal)
    frames, positions_N3, heights = [frames[index] for index in order], positions_N3[order], heights[order]
    if len(frames) == 1:
        return frames, grid_of(first, first.normal * (first.slice_mm("SliceThickness") or 1), 1, uids)
    gaps = np.diff(heights)
    if len(repeated := heights[:-1][gaps < 1e-3]):
        cause = f"{len(repeated)} slices are duplicated, the first at {repeated[0]:.1f} mm."
        raise FileError(path, cause, "Remove the copies, or keep only one echo or time point.")
    step = (positions_N3[-1] - positions_N3[0]) / (len(frames) - 1)
    errors_N3 = positions_N3 - np.linspace(positions_N3[0], positions_N3[-1], len(frames))
    if np.abs(errors_N3 @ first.normal).max() > _ROUNDING * gaps.mean():
        usual = np.percentile(gaps, 50, method="lower")
        at = np.abs(gaps - usual).argmax()
        cause = (
            f"Slices are missing or unevenly spaced: there is a gap of {gaps[at]:.3g} mm between those at "
            f"{heights[at]:.1f} and {heights[at + 1]:.1f} mm, where most are {usual:.3g} mm apart."
        )
        raise FileError(path, cause, _EXPORT_AGAIN)
    if np.abs(errors_N3 @ (first.steps_32 / first.pixel_mm**2)).max() > 0.5:
        raise FileError(path, "Its slices are shifted against each other.", "Keep only the slices of one stack.")
    return frames, grid_of(frames[0], step, len(frames), uids)


def _values(stored: np.ndarray, frame: Frame) -> np.ndarray:
    """(C, Y, X) in the modality's units, such as Hounsfield's. Whole numbers stay whole, which halves the memory."""
    dataset = frame.dataset
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        stored = pixels.apply_color_lut(stored, dataset)
    if stored.ndim == 3:
        return np.moveaxis(stored, -1, 0)
    if dataset.get("ModalityLUTSequence"):
        values = pixels.apply_modality_lut(stored, dataset)
    else:
        slope, intercept = (
            frame.get("PixelValueTransformationSequence", f"Rescale{x}") for x in ("Slope", "Intercept")
        )
        slope, intercept = float(slope or 1), float(intercept or 0)
        values = stored if (slope, intercept) == (1, 0) else stored * np.float32(slope) + np.float32(intercept)
        if values is not stored and slope.is_integer() and intercept.is_integer() and np.abs(values).max() < 2**15:
            values = values.astype(np.int16)
    # An X-ray may be stored as a negative.
    is_negative = dataset.PhotometricInterpretation == "MONOCHROME1" and frame.steps_32 is None
    return (2**dataset.BitsStored - 1 - values.astype(np.float32) if is_negative else values)[None]
