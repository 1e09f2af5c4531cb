"""Masks from RT structure sets and DICOM segmentations, placed by position and never by the slices' UIDs."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from pydicom import Dataset

from voxsight.errors import FileError
from voxsight.imaging.contours import fill_outlines
from voxsight.imaging.dicom_files import Header, read_datasets, reading_dicom
from voxsight.imaging.dicom_pixels import stored_frame
from voxsight.imaging.dicom_series import Frame, frames_of, grid_of, require_one_plane
from voxsight.imaging.geometry import LPS_TO_RAS, Grid, Volume
from voxsight.imaging.limits import check_size
from voxsight.imaging.paths import spelling_key

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
# In slices.
_OFF_PLANE = 0.25
_FEWEST_STRIPES = 5
_OTHER_SERIES = "Pair it with the series that it was drawn on."


class StructureFile(ABC):
    def __init__(self, header: Header) -> None:
        self.header, self.path = header, header.path
        with reading_dicom(self.path):
            [self.dataset] = read_datasets([header])
            self.names = self._names()

    @classmethod
    def open(cls, header: Header) -> "StructureFile":
        return (_Segmentation if header.modality == "SEG" else _StructureSet)(header)

    def number_of(self, name: str) -> int:
        """By `#number`, by the exact name, or by the name in another spelling. No name means the only structure."""
        for is_meant in (
            lambda number, own: name in (f"#{number}", own, ""),
            lambda number, own: spelling_key(own) == spelling_key(name),
        ):
            if len(numbers := [number for number, own in self.names.items() if is_meant(number, own)]) == 1:
                return numbers[0]
        cause = (
            f"It has {'no single' if name else 'more than one'} structure {name!r}; it has {[*self.names.values()]}."
        )
        raise FileError(self.path, cause.replace(" ''", ""), f"Choose one as '{self.path.name}|NAME'.")

    def is_drawn(self, number: int) -> bool:
        """A planning system's template leaves structures that no one has drawn."""
        return True

    def mask(self, number: int, onto: Grid) -> np.ndarray:
        own = self.header.frame_uids | self.header.referenced_series
        if not onto.is_placed:
            raise FileError(self.path, "Its image has no position in the patient.", _OTHER_SERIES)
        if own and onto.dicom_uids and not own & onto.dicom_uids:
            raise FileError(self.path, "It belongs to another series and frame of reference.", _OTHER_SERIES)
        with reading_dicom(self.path):
            return self._mask(number, onto)

    @abstractmethod
    def _names(self) -> dict[int, str]:
        """Of the structures that have a volume, by their number."""

    @abstractmethod
    def _mask(self, number: int, onto: Grid) -> np.ndarray: ...

    def _refuse(self, number: int, cause: str, fix: str = _OTHER_SERIES) -> FileError:
        return FileError(self.path, f"'{self.names[number]}' {cause}.", fix)


class _StructureSet(StructureFile):
    def is_drawn(self, number: int) -> bool:
        return bool(self._contours.get(number))

    @cached_property
    def _contours(self) -> dict[int, list[Dataset]]:
        contours: dict[int, list[Dataset]] = {}
        for item in self.dataset.ROIContourSequence:
            contours.setdefault(int(item.ReferencedROINumber), []).extend(item.get("ContourSequence", []))
        return contours

    def _names(self) -> dict[int, str]:
        names = {
            int(roi.ROINumber): str(roi.get("ROIName") or roi.ROINumber) for roi in self.dataset.StructureSetROISequence
        }
        if names.keys() - self._contours.keys() and "RTROIObservationsSequence" not in self.dataset:
            raise EOFError("it ends within the contours")
        return {number: name for number, name in names.items() if self._closed(number) or not self.is_drawn(number)}

    def _closed(self, number: int) -> list[Dataset]:
        return [one for one in self._contours.get(number, []) if one.ContourGeometricType in _CLOSED]

    def _mask(self, number: int, onto: Grid) -> np.ndarray:
        mask_ZYX, to_index = np.zeros(onto.shape_zyx, bool), np.linalg.solve(onto.index_zyx_to_ras_mm, LPS_TO_RAS)
        contours = [_points(one) @ to_index[:3, :3].T + to_index[:3, 3] for one in self._closed(number)]
        if not contours:
            return mask_ZYX
        # The image may be stored in any axis order.
        offsets_3 = np.max([np.abs(points - points[0].round()).max(0) for points in contours], axis=0)
        depths_3 = np.max([np.ptp(points, axis=0) for points in contours], axis=0)
        axis = int((offsets_3 + depths_3).round(2).argmin())
        if offsets_3[axis] > _OFF_PLANE:
            raise self._refuse(number, "has contours that do not lie on the image's slices")
        planes, by_slice = np.moveaxis(mask_ZYX, axis, 0), {}  # type: ignore[var-annotated]
        for points in contours:
            by_slice.setdefault(round(points[0, axis]), []).append(np.delete(points, axis, 1))
        strides = set(np.diff(sorted(by_slice)).tolist())
        if len(by_slice) >= _FEWEST_STRIPES and len(strides) == 1 and min(strides) > 1:
            cause = f"is drawn on one slice in {min(strides)} only"
            raise self._refuse(number, cause, "Interpolate it before the export, or pair it with its own series.")
        for index, outlines in by_slice.items():
            if 0 <= index < len(planes):
                planes[index] = fill_outlines(outlines, planes.shape[1:])
        if onto.contains(np.concatenate(contours).round(3), of=onto).mean() < 0.5 and not mask_ZYX.any():
            raise self._refuse(number, "lies outside the image")
        if sum(0 <= index < len(planes) for index in by_slice) < len(by_slice) / 2:
            raise self._refuse(number, "lies mostly outside the image")
        return mask_ZYX


class _Segmentation(StructureFile):
    def _names(self) -> dict[int, str]:
        self._frames = self._checked_frames()
        segments = self.dataset.SegmentSequence
        return {
            one.SegmentNumber: str(one.get("SegmentLabel") or one.SegmentNumber)
            for one in segments
            if one.SegmentNumber
        }

    def _checked_frames(self) -> list[Frame]:
        check_size(self.path, (self.dataset.Rows, self.dataset.Columns))
        if int(self.dataset.get("NumberOfFrames") or 1) != len(self.dataset.PerFrameFunctionalGroupsSequence):
            raise EOFError("not all its frames are described")
        return frames_of(self.dataset)

    def _mask(self, number: int, onto: Grid) -> np.ndarray:
        dataset, is_label_map = self.dataset, self.dataset.SegmentationType == "LABELMAP"
        frames = [
            frame
            for frame in self._frames
            if is_label_map or frame.get("SegmentIdentificationSequence", "ReferencedSegmentNumber") == number
        ]
        if not frames:
            return np.zeros(onto.shape_zyx, bool)
        require_one_plane(frames, self.path)
        places, grid = self._stack(frames, number, onto)
        check_size(self.path, grid.shape_zyx)
        own_ZYX, half = np.zeros(grid.shape_zyx, bool), (dataset.get("MaximumFractionalValue") or 1) / 2
        for place, frame in zip(places, frames, strict=True):
            plane = stored_frame(dataset, frame.number)
            own_ZYX[place] |= plane == number if is_label_map else plane > half
        own = Volume(own_ZYX[None].view(np.uint8), grid)
        if own.share_within(onto) < 0.5:
            raise self._refuse(number, "lies mostly outside the image")
        return own.resampled(onto=onto, nearest=True).voxels_CZYX[0].view(bool)

    def _stack(self, frames: list[Frame], number: int, onto: Grid) -> tuple[np.ndarray, Grid]:
        """Each frame's slice, and the grid. Empty frames are left out of a file, so its gaps do not tell the step."""
        positions_N3, normal = np.array([frame.position for frame in frames], float), frames[0].normal
        lowest, highest = (heights := positions_N3 @ normal).argmin(), heights.argmax()
        heights -= heights[lowest]
        image_mm = np.abs(normal @ (LPS_TO_RAS @ onto.index_zyx_to_ras_mm)[:3, :3]).max()
        stated, thickness = (frames[0].slice_mm(name) for name in ("SpacingBetweenSlices", "SliceThickness"))
        is_on_image = bool(self.header.referenced_series & onto.dicom_uids)
        gaps = np.diff(np.unique(heights.round(2)))
        for slice_mm in filter(None, (stated, is_on_image * image_mm, thickness, image_mm, min(gaps, default=0))):
            if np.abs(heights / slice_mm - (places := (heights / slice_mm).round().astype(int))).max() < _OFF_PLANE:
                span = positions_N3[highest] - positions_N3[lowest]
                step = span / places.max() if places.any() else normal * slice_mm
                return places, grid_of(frames[lowest], step, int(places.max()) + 1)
        raise self._refuse(number, "has unevenly spaced frames", "Export it again.")


def _points(contour: Dataset) -> np.ndarray:
    """From the stored text: pydicom would make an object of each of a body outline's million numbers."""
    value = contour.get_item("ContourData").value
    return np.array(value.rstrip(b"\0 ").split(b"\\") if isinstance(value, bytes) else value, float).reshape(-1, 3)
