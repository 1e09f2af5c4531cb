"""Changing the number of voxels that cover a box, without moving the box."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch.nn import functional


def resize(values: torch.Tensor, shape_zyx: Sequence[int]) -> torch.Tensor:
    """Linear interpolation of the last three axes that averages, rather than skips, voxels when it shrinks."""
    # Shrinking axes go first, so that the later products are small.
    for axis in sorted((-3, -2, -1), key=lambda axis: shape_zyx[axis] / values.shape[axis]):
        values = resize_axis(values, axis, shape_zyx[axis])
    return values.contiguous()


def resize_axis(values: torch.Tensor, axis: int, length: int, part: slice = slice(None)) -> torch.Tensor:
    """Resize one of the last three axes, computing only `part` of the result along it."""
    if values.shape[axis] == length:
        return values.movedim(axis, 0)[part].movedim(0, axis)
    weights = _weights(values.shape[axis], length)[part].to(values.device)
    if axis == -1:
        return values @ weights.T
    if axis == -2:
        return weights @ values
    return (weights @ values.flatten(-2)).unflatten(-1, values.shape[-2:])


def resize_nearest(voxels_ZYX: np.ndarray, shape_zyx: Sequence[int]) -> np.ndarray:
    for axis, (old, new) in enumerate(zip(voxels_ZYX.shape, shape_zyx, strict=True)):
        if old != new:
            voxels_ZYX = voxels_ZYX.take(((np.arange(new) + 0.5) * old / new).astype(int), axis=axis)
    return np.ascontiguousarray(voxels_ZYX)


@lru_cache(maxsize=64)
def _weights(old: int, new: int) -> torch.Tensor:
    # torch anti-aliases in 2D only. Resizing an identity matrix reads its filter out, for use along any axis.
    with torch.inference_mode(False):
        return functional.interpolate(torch.eye(old)[None, None], (new, old), mode="bilinear", antialias=True)[0, 0]
