"""Running a network over a whole image in overlapping, blended windows.

Windows have the training patch's size, because instance normalisation makes a network depend on it.
MONAI's inferer gives the same result, but cannot compute a part alone, and takes seconds to import.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn import functional

from voxsight.imaging.geometry import Box

TEST_OVERLAP, VALIDATION_OVERLAP = 0.5, 0.1
_WINDOWS_PER_BATCH = 2


def window_starts(shape_zyx: Sequence[int], window: Sequence[int], overlap: float) -> list[tuple[int, ...]]:
    """Evenly spread. A window that is larger than the image is centred on it, and starts before zero."""
    per_axis = [
        np.linspace(0, side - size, math.ceil((side - size) / max(size * (1 - overlap), 1)) + 1)
        .round()
        .astype(int)
        .tolist()
        if side >= size
        else [-((size - side) // 2)]
        for side, size in zip(shape_zyx, window, strict=True)
    ]
    return list(itertools.product(*per_axis))


@torch.no_grad()
def blended_logits(
    model: Callable[[torch.Tensor], torch.Tensor],
    image_CZYX: torch.Tensor,
    window: Sequence[int],
    overlap: float,
    region: Box | None = None,
) -> torch.Tensor:
    """Logits (K, Z, Y, X) of the image, or of a region. Each window counts most at its centre."""
    whole = tuple(slice(0, side) for side in image_CZYX.shape[1:])
    region = region or whole
    boxes = [
        tuple(slice(start, start + size) for start, size in zip(starts, window, strict=True))
        for starts in window_starts(image_CZYX.shape[1:], window, overlap)
    ]
    boxes = [box for box in boxes if all(part.stop > part.start for part in _shared(box, region))]
    z, y, x = (torch.signal.windows.gaussian(size, std=size / 6, device=image_CZYX.device) for size in window)
    bell_ZYX = z[:, None, None] * y[:, None] * x
    total_KZYX, weight_ZYX = None, torch.zeros_like(image_CZYX[0][region])
    for first in range(0, len(boxes), _WINDOWS_PER_BATCH):
        batch = boxes[first : first + _WINDOWS_PER_BATCH]
        # Always a full batch: a single small volume leaves oneDNN for a kernel that is four times slower.
        inputs = [_cut(image_CZYX, box, whole) for box in itertools.islice(itertools.cycle(batch), _WINDOWS_PER_BATCH)]
        for box, logits_KZYX in zip(batch, model(torch.stack(inputs)), strict=False):
            if total_KZYX is None:
                total_KZYX = weight_ZYX.new_zeros(len(logits_KZYX), *weight_ZYX.shape)
            there, here = _shared(region, box), _shared(box, region)
            total_KZYX[:, *there].addcmul_(logits_KZYX[:, *here].float(), bell_ZYX[here])
            weight_ZYX[there] += bell_ZYX[here]
    assert total_KZYX is not None
    return total_KZYX.div_(weight_ZYX)


def _shared(box: Box, other: Box) -> Box:
    """The part of `box` that `other` covers too, counted from the start of `box`."""
    pairs = zip(box, other, strict=True)
    return tuple(slice(max(b.start - a.start, 0), min(a.stop, b.stop) - a.start) for a, b in pairs)


def _cut(image_CZYX: torch.Tensor, box: Box, whole: Box) -> torch.Tensor:
    margins = [
        n for a, b in zip(box[::-1], whole[::-1], strict=True) for n in (max(-a.start, 0), max(a.stop - b.stop, 0))
    ]
    return functional.pad(image_CZYX[:, *_shared(whole, box)], margins)
