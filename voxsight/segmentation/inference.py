"""From a scan to a label map with a saved model. Testing and prediction share this path."""

import numpy as np
import torch
from scipy import ndimage
from torch import nn

from voxsight.imaging.geometry import bounding_box
from voxsight.imaging.resizing import resize, resize_axis
from voxsight.parallel.placement import device_of
from voxsight.segmentation.plan import SegmentationPlan
from voxsight.segmentation.preprocessing import preprocess
from voxsight.segmentation.subjects import Scan
from voxsight.segmentation.windows import TEST_OVERLAP, blended_logits

_VALUES_PER_SLAB = 2**24


def segment(model: nn.Module, plan: SegmentationPlan, scan: Scan) -> np.ndarray:
    """The class of each voxel of the scan, in its standard orientation."""
    working = preprocess(scan, plan)
    logits_KZYX = blended_logits(model, working.image_CZYX.to(device_of(model)), plan.crop_size, TEST_OVERLAP)
    classes_ZYX = np.zeros(scan.image.grid.shape_zyx, np.min_scalar_type(plan.labels.class_count))
    classes_ZYX[working.box], confidence_ZYX = _likeliest(logits_KZYX.softmax(0), classes_ZYX[working.box].shape)
    if scan.mask_ZYX is not None:
        classes_ZYX *= scan.mask_ZYX
    for structure in plan.largest_connected_component_foreground_classes:
        inside_ZYX = classes_ZYX[working.box]
        _keep_main_piece(inside_ZYX, plan.labels.mask_of(structure, inside_ZYX), confidence_ZYX)
    return classes_ZYX


def _likeliest(posteriors_KZYX: torch.Tensor, shape_zyx: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's class, and its probability from 0 to 255.

    Posteriors are enlarged, not labels, which keeps edges smooth; and slab by slab, which bounds the memory.
    """
    depth, height, width = shape_zyx
    classes_ZYX = np.empty(shape_zyx, np.min_scalar_type(len(posteriors_KZYX)))
    confidence_ZYX = np.empty(shape_zyx, np.uint8)
    thickness = max(_VALUES_PER_SLAB // (len(posteriors_KZYX) * height * width), 1)
    for start in range(0, depth, thickness):
        part = slice(start, start + thickness)
        slab_KZYX = resize_axis(posteriors_KZYX, -3, depth, part)
        probability, likeliest = resize(slab_KZYX, (slab_KZYX.shape[1], height, width)).max(0)
        classes_ZYX[part], confidence_ZYX[part] = likeliest.cpu().numpy(), (255 * probability).round().cpu().numpy()
    return classes_ZYX, confidence_ZYX


def _keep_main_piece(classes_ZYX: np.ndarray, mask_ZYX: np.ndarray, confidence_ZYX: np.ndarray) -> None:
    """Voxels count by their odds, so that a large, hesitant blob does not displace the organ."""
    if not mask_ZYX.any():
        return
    box = bounding_box(mask_ZYX)
    inside_ZYX = mask_ZYX[box]
    pieces_ZYX, count = ndimage.label(inside_ZYX, np.ones((3, 3, 3)))
    if count > 1:
        confidence = confidence_ZYX[box][inside_ZYX]
        main = np.bincount(pieces_ZYX[inside_ZYX], confidence / (260.0 - confidence)).argmax()
        classes_ZYX[box][inside_ZYX & (pieces_ZYX != main)] = 0
