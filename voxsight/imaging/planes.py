"""Single slices, for pictures."""

from collections.abc import Sequence

import numpy as np

from voxsight.imaging.geometry import Grid
from voxsight.imaging.resizing import resize_nearest

_THUMBNAIL_PIXELS = 96


def middle_slice(shape_zyx: Sequence[int]) -> tuple[int, int]:
    """The axis to cut, which is Z unless the image is flat along another, and the index along it."""
    axis = list(shape_zyx).index(1) if 1 in shape_zyx else 0
    return axis, shape_zyx[axis] // 2


def fullest_slice(mask_ZYX: np.ndarray, axis: int) -> int:
    areas = np.count_nonzero(mask_ZYX, axis=tuple(other for other in range(3) if other != axis))
    return int(areas.argmax()) if areas.any() else len(areas) // 2


def small_plane(voxels_ZYX: np.ndarray, grid: Grid, axis: int, index: int) -> np.ndarray:
    """One slice, to scale."""
    plane = np.moveaxis(voxels_ZYX, axis, 0)[index]
    extent_mm = plane.shape * np.delete(grid.spacing_zyx, axis)
    return resize_nearest(plane[None], [1, *np.ceil(extent_mm / extent_mm.max() * _THUMBNAIL_PIXELS).astype(int)])[0]
