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
from voxsight.segmentation.windows import TEST_OVERLAP, blended_logits, window_for

_VALUES_PER_SLAB = 2**24


def segment(model: nn.Module, plan: SegmentationPlan, scan: Scan) -> np.ndarray:
    """The class of each voxel of the scan, in its standard orientation."""
    working = preprocess(scan, plan)
    window = window_for(working.image_CZYX.shape[1:], plan.crop_size, plan.levels)
    logits_KZYX = blended_logits(model, working.image_CZYX.to(device_of(model)), window, TEST_OVERLAP)
    classes_ZYX = np.zeros(scan.image.grid.shape_zyx, np.min_scalar_type(plan.labels.class_count))
    _write_likeliest(logits_KZYX.softmax(0), into=classes_ZYX[working.box])
    if scan.mask_ZYX is not None:
        classes_ZYX *= scan.mask_ZYX
    for structure in plan.largest_connected_component_foreground_classes:
        _remove_small_pieces(classes_ZYX, plan.labels.mask_of(structure, classes_ZYX))
    return classes_ZYX


def _write_likeliest(posteriors_KZYX: torch.Tensor, *, into: np.ndarray) -> None:
    """Posteriors are enlarged, not labels, which keeps edges smooth; and slab by slab, which bounds the memory."""
    depth, height, width = into.shape
    thickness = max(_VALUES_PER_SLAB // (len(posteriors_KZYX) * height * width), 1)
    for start in range(0, depth, thickness):
        part = slice(start, start + thickness)
        slab_KZYX = resize_axis(posteriors_KZYX, -3, depth, part)
        into[part] = resize(slab_KZYX, (slab_KZYX.shape[1], height, width)).max(0).indices.cpu().numpy()


def _remove_small_pieces(classes_ZYX: np.ndarray, mask_ZYX: np.ndarray) -> None:
    if not mask_ZYX.any():
        return
    box = bounding_box(mask_ZYX)
    inside_ZYX = mask_ZYX[box]
    pieces_ZYX, count = ndimage.label(inside_ZYX, np.ones((3, 3, 3)))
    if count > 1:
        classes_ZYX[box][inside_ZYX & (pieces_ZYX != np.bincount(pieces_ZYX[inside_ZYX]).argmax())] = 0
