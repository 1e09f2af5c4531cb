"""Random changes to a batch of whole images."""

import numpy as np
import torch
from torch.nn import functional

from voxsight.scalar.plan import ScalarPlan
from voxsight.training.augmentation import jitter_intensity, random_poses

_LARGEST_SHIFT = 0.08
_CHANGED_SHARE = 0.85
# Size and brightness may be the very thing that a number measures.
_REGRESSION_JITTER = 0.3


def augment_images(images_BCZYX: torch.Tensor, plan: ScalarPlan, rng: np.random.Generator) -> torch.Tensor:
    assert plan.image_format is not None
    count, size = len(images_BCZYX), np.array(images_BCZYX.shape[2:])
    if not count or not (plan.augmentation_strength or plan.mirror_axes):
        return images_BCZYX
    is_regression = any(target.kind == "regression" for target in plan.targets)
    strength_B = plan.augmentation_strength * (rng.random(count) < _CHANGED_SHARE)
    spacing = np.divide(plan.image_format.extent_mm or size, size)
    poses_B33 = random_poses(rng, size, spacing, strength_B, can_zoom=not is_regression)
    for axis in plan.mirror_axes:
        poses_B33[rng.random(count) < 0.5, :, axis] *= -1
    shifts_B3 = rng.uniform(-2, 2, (count, 3)) * _LARGEST_SHIFT * strength_B[:, None] * (size > 1)
    # affine_grid counts from -1 to 1 along each side, in (X, Y, Z) order.
    theta_B34 = np.dstack([(poses_B33 * size / size[:, None])[:, ::-1, ::-1], shifts_B3[:, ::-1]])
    images = images_BCZYX
    if size[0] == 1:
        images, theta_B34 = images[:, :, 0], theta_B34[:, :2, [0, 1, 3]]
    grid = functional.affine_grid(images.new_tensor(theta_B34), list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False).view(images_BCZYX.shape)
    jitter_B = strength_B * (_REGRESSION_JITTER if is_regression else 1.0)
    jitter_intensity(images[:, : sum(plan.image_format.channels)], rng, jitter_B)
    return images
