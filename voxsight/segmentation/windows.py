"""Running a network over a whole image in overlapping, blended windows.

Windows have the training patch's size, because instance normalisation makes a network depend on it.
MONAI's inferer gives the same result, but importing MONAI takes about as long as testing a small data set.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from types import EllipsisType

import numpy as np
import torch
from torch.nn import functional

TEST_OVERLAP, VALIDATION_OVERLAP = 0.5, 0.1
_WINDOWS_PER_BATCH = 2


def window_starts(shape_zyx: Sequence[int], window: Sequence[int], overlap: float) -> list[tuple[int, ...]]:
    per_axis = [
        np.linspace(0, spare := max(side - size, 0), math.ceil(spare / max(size * (1 - overlap), 1)) + 1).round()
        for side, size in zip(shape_zyx, window, strict=True)
    ]
    return list(itertools.product(*(starts.astype(int).tolist() for starts in per_axis)))


@torch.no_grad()
def blended_logits(
    model: Callable[[torch.Tensor], torch.Tensor], image_CZYX: torch.Tensor, window: Sequence[int], overlap: float
) -> torch.Tensor:
    """Logits (K, Z, Y, X). Each window counts most at its centre, where it has the most context."""
    shape = image_CZYX.shape[1:]
    missing = [max(size - side, 0) for side, size in zip(shape, window, strict=True)]
    padded_CZYX = functional.pad(image_CZYX, [n for gap in missing[::-1] for n in (gap // 2, gap - gap // 2)])
    z, y, x = (torch.signal.windows.gaussian(size, std=size / 6, device=image_CZYX.device) for size in window)
    bell_ZYX = z[:, None, None] * y[:, None] * x
    boxes = [_box(starts, window) for starts in window_starts(shape, window, overlap)]
    total_KZYX, weight_ZYX = None, torch.zeros_like(padded_CZYX[0])
    for first in range(0, len(boxes), _WINDOWS_PER_BATCH):
        batch = boxes[first : first + _WINDOWS_PER_BATCH]
        # Always a full batch: a single small volume leaves oneDNN for a kernel that is four times slower.
        inputs = [padded_CZYX[box] for box in itertools.islice(itertools.cycle(batch), _WINDOWS_PER_BATCH)]
        for box, logits_KZYX in zip(batch, model(torch.stack(inputs)).float(), strict=False):
            if total_KZYX is None:
                total_KZYX = weight_ZYX.new_zeros(len(logits_KZYX), *weight_ZYX.shape)
            total_KZYX[box].addcmul_(logits_KZYX, bell_ZYX)
            weight_ZYX[box] += bell_ZYX
    assert total_KZYX is not None
    return total_KZYX.div_(weight_ZYX)[_box([gap // 2 for gap in missing], shape)]


def _box(starts: Sequence[int], sizes: Sequence[int]) -> tuple[EllipsisType | slice, ...]:
    return ..., *(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
