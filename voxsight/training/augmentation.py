"""Random changes of pose and intensity that image models share."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

_LARGEST_TURN_RADIANS = 0.25
_OUT_OF_PLANE_SHARE = 0.4
_LARGEST_LOG_ZOOM = 0.2


def random_poses(
    rng: np.random.Generator,
    shape_zyx: ArrayLike,
    spacing_zyx: ArrayLike,
    strength_B: ArrayLike,
    *,
    can_zoom: bool = True,
) -> np.ndarray:
    """Rotations and zooms in millimetres, as 3 x 3 matrices on voxel offsets. A flat image stays in its plane."""
    spacing, is_flat, strength_B1 = np.array(spacing_zyx), np.array(shape_zyx) == 1, np.array(strength_B)[:, None]
    turns = np.full(3, 0.0 if is_flat.any() else _OUT_OF_PLANE_SHARE)
    turns[np.argmax(is_flat) if is_flat.any() else np.argmax(spacing)] = 1.0
    draws_B7 = rng.uniform(-1, 1, (len(strength_B1), 7)) * strength_B1
    rotations_B33 = Rotation.from_rotvec(draws_B7[:, :3] * turns * _LARGEST_TURN_RADIANS).as_matrix()
    log_zooms_B3 = (draws_B7[:, 3:4] + draws_B7[:, 4:] / 3) * _LARGEST_LOG_ZOOM * can_zoom * ~is_flat
    return rotations_B33 * np.exp(log_zooms_B3)[:, None] * spacing / spacing[:, None]


def jitter_intensity(values: torch.Tensor, rng: np.random.Generator, strengths: ArrayLike) -> None:
    """Change the curve, contrast and brightness of standardised images in place, each along the first axis alone."""
    draws = values.new_tensor(rng.uniform(-1, 1, (3, len(values))) * np.array(strengths))
    bend, log_gain, shift = draws.view(3, -1, *[1] * (values.ndim - 1))
    values.mul_(values.clamp(-3, 3).mul_(0.08 * bend).add_(1)).mul_((0.3 * log_gain).exp()).add_(0.3 * shift)
