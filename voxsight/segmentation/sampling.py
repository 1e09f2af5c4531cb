"""Cutting augmented training patches from cached volumes."""

import numpy as np
import torch
from torch.nn import functional

from voxsight.data.cache import CacheEntry
from voxsight.segmentation.config import PhotometricNormalizationMethod as Method
from voxsight.segmentation.plan import SegmentationPlan
from voxsight.training.augmentation import jitter_intensity, random_poses, sampling_grid

_POSE_CHANCE = 0.8
# Shares of the patch: how far off centre the chosen voxel may lie, and how far the patch may overhang the image.
_OFF_CENTRE, _OVERHANG = 0.25, 0.08
# CT values mean the same in every scan, so they are disturbed far less than those of MRI.
_JITTER = {Method.SimpleNorm: 1.5, Method.CtWindow: 0.3, Method.Unchanged: 0.0}


def draw_patch(
    entry: CacheEntry, plan: SegmentationPlan, rng: np.random.Generator, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """An image patch (C, Z, Y, X) and its classes (Z, Y, X)."""
    image_CZYX = entry["image"]
    shape, patch = np.array(image_CZYX.shape[1:]), np.array(plan.crop_size)
    centre = _draw_centre(entry["locations"], plan.class_weights, shape, patch, rng)
    pose = np.eye(3)
    if rng.random() < _POSE_CHANCE:
        pose = random_poses(rng, np.minimum(shape, patch), plan.working_spacing, [plan.augmentation_strength])[0]
    if plan.mirror_left_right and rng.random() < 0.5:
        pose[:, 2] *= -1
    where = pose / shape[:, None], centre / shape, patch
    image = _cut(image_CZYX, *where, "bilinear", device)
    classes = _cut(entry["classes"][None], *where, "nearest", device)[0].long()
    jitter_intensity(image, rng, [plan.augmentation_strength * _JITTER[one.method] for one in plan.normalisation])
    return image, classes


def _draw_centre(
    locations_N4: np.ndarray, class_weights: list[float], shape: np.ndarray, patch: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    present = np.array([0, *np.unique(locations_N4[:, 0])], dtype=int)
    chances = np.array(class_weights)[present]
    if chances.any() and (index := rng.choice(present, p=chances / chances.sum())):
        shares = rng.choice(locations_N4[locations_N4[:, 0] == index, 1:])
        centre = shares * shape + rng.uniform(-_OFF_CENTRE, _OFF_CENTRE, 3) * patch
    else:
        centre = rng.random(3) * shape
    nearest_edge = np.minimum(patch, shape) / 2 - _OVERHANG * patch * (shape > 1)
    centre = np.clip(centre, np.maximum(nearest_edge, 0), np.minimum(shape - nearest_edge, shape))
    # On whole voxels, so that a patch that is not rotated is as sharp as the images at test time.
    return np.round(centre - patch / 2) + patch / 2


def _cut(
    voxels_CZYX: np.ndarray, pose: np.ndarray, centre: np.ndarray, patch: np.ndarray, mode: str, device: torch.device
) -> torch.Tensor:
    """Sample a patch whose place is given in shares of the volume. Only the box around it is read from disk."""
    shape = np.array(voxels_CZYX.shape[1:])
    pose, centre = pose * shape[:, None], centre * shape
    reach = np.abs(pose) @ (patch - 1) / 2 + 1
    low = np.clip(np.floor(centre - reach), 0, shape - 1).astype(int)
    high = np.clip(np.ceil(centre + reach), low + 1, shape).astype(int)
    box = torch.from_numpy(np.array(voxels_CZYX[:, low[0] : high[0], low[1] : high[1], low[2] : high[2]]))
    scale = 2 / (high - low)
    grid = sampling_grid(pose * scale[:, None], (centre - low) * scale - 1, patch.tolist(), device)
    return functional.grid_sample(box.to(device).float()[None], grid, mode=mode, align_corners=False)[0]
