"""From a scan to what the network sees. Training and prediction both come through here."""

import numpy as np
import torch
from scipy import ndimage

from voxsight.imaging.intensities import robust_mean_and_spread, sample_of, standardise
from voxsight.imaging.resizing import resize, resize_nearest
from voxsight.segmentation.config import PhotometricNormalizationMethod as Method
from voxsight.segmentation.plan import Normalisation, SegmentationPlan
from voxsight.segmentation.subjects import Scan

_LOCATIONS_PER_CLASS = 500


def preprocess(scan: Scan, plan: SegmentationPlan) -> torch.Tensor:
    """The content box of the scan, normalised and at the working spacing: (C, Z, Y, X)."""
    box = scan.content_box
    mask_ZYX = None if scan.mask_ZYX is None else scan.mask_ZYX[box]
    channels = [channel[box] for channel in scan.image.voxels_CZYX]
    sides = zip(channels[0].shape, scan.image.grid.spacing_zyx, plan.working_spacing, strict=True)
    shape = [max(round(count * mm / working_mm), 1) if count > 1 else 1 for count, mm, working_mm in sides]
    normalised = (_normalise(*pair, mask_ZYX) for pair in zip(channels, plan.normalisation, strict=True))
    return torch.stack([resize(channel, shape) for channel in normalised])


def training_arrays(scan: Scan, classes_ZYX: np.ndarray, plan: SegmentationPlan) -> dict[str, np.ndarray]:
    """What the cache holds for one subject."""
    working_CZYX = preprocess(scan, plan)
    classes_ZYX = classes_ZYX[scan.content_box]
    if scan.mask_ZYX is not None:
        classes_ZYX = np.where(scan.mask_ZYX[scan.content_box], classes_ZYX, plan.labels.class_count)
    # Labels stay up to twice as fine as the image, so that a rotated patch has true edges and not staircases.
    classes_ZYX = resize_nearest(classes_ZYX, np.minimum(classes_ZYX.shape, 2 * np.array(working_CZYX.shape[1:])))
    locations = [np.empty((0, 4))]
    for index, box in enumerate(ndimage.find_objects(classes_ZYX, plan.labels.class_count - 1), start=1):
        if box is not None:
            inside_ZYX = classes_ZYX[box] == index
            chosen = np.unravel_index(sample_of(np.flatnonzero(inside_ZYX), _LOCATIONS_PER_CLASS), inside_ZYX.shape)
            shares_N3 = (np.transpose(chosen) + [part.start + 0.5 for part in box]) / classes_ZYX.shape
            locations.append(np.insert(shares_N3, 0, index, axis=1))
    is_bounded = all(channel.method is not Method.Unchanged for channel in plan.normalisation)
    image_CZYX = (working_CZYX.half() if is_bounded else working_CZYX).numpy()
    return {"image": image_CZYX, "classes": classes_ZYX, "locations": np.concatenate(locations)}


def _normalise(voxels_ZYX: np.ndarray, how: Normalisation, mask_ZYX: np.ndarray | None) -> torch.Tensor:
    values = torch.from_numpy(voxels_ZYX.astype(np.float32, order="C"))
    if how.method is Method.SimpleNorm:
        return standardise(values, *robust_mean_and_spread(voxels_ZYX if mask_ZYX is None else voxels_ZYX[mask_ZYX]))
    if how.mean is not None and how.spread is not None:
        return values.clamp_(how.low, how.high).sub_(how.mean).div_(how.spread)
    return values
