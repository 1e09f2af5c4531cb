"""Random changes of pose and intensity that image models share."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation

_LARGEST_TURN_RADIANS = 0.25
_OUT_OF_PLANE_SHARE = 0.4
_LARGEST_LOG_ZOOM = 0.2


def random_pose(
    rng: np.random.Generator, shape_zyx: Sequence[int], spacing_zyx: Sequence[float], strength: float
) -> np.ndarray:
    """A rotation and zoom in millimetres, as a 3 x 3 matrix on voxel offsets. A flat image stays in its plane."""
    spacing, is_flat = np.array(spacing_zyx), np.array(shape_zyx) == 1
    turns = np.full(3, 0.0 if is_flat.any() else _OUT_OF_PLANE_SHARE)
    turns[np.argmax(is_flat) if is_flat.any() else np.argmax(spacing)] = 1.0
    rotation = Rotation.from_rotvec(rng.uniform(-1, 1, 3) * turns * _LARGEST_TURN_RADIANS * strength).as_matrix()
    log_zoom = (rng.uniform(-1, 1) + rng.uniform(-1, 1, 3) / 3) * _LARGEST_LOG_ZOOM * strength
    return rotation * np.exp(log_zoom * ~is_flat) * spacing / spacing[:, None]


def sampling_grid(
    matrix: np.ndarray, centre: np.ndarray, shape_zyx: Sequence[int], device: torch.device
) -> torch.Tensor:
    """`grid_sample`'s grid (1, Z, Y, X, 3) for the points `matrix @ offset + centre`, given in (Z, Y, X) order."""
    columns = torch.tensor(np.vstack([matrix.T, centre])[:, ::-1].copy(), dtype=torch.float32, device=device)
    z, y, x = (
        (torch.arange(count, device=device) - (count - 1) / 2)[:, None] * column
        for count, column in zip(shape_zyx, columns, strict=False)
    )
    return ((z + columns[3])[:, None, None] + (y[:, None] + x))[None]


def jitter_intensity(values: torch.Tensor, rng: np.random.Generator, strength: float) -> None:
    """Change one standardised channel's curve, contrast and brightness, in place."""
    bend, log_gain, shift = rng.uniform(-1, 1, 3) * strength
    values.mul_(values.clamp(-3, 3).mul_(0.08 * bend).add_(1)).mul_(math.exp(0.3 * log_gain)).add_(0.3 * shift)
