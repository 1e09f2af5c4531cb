"""The U-Net that the planner sizes. Axes: B batch, C channels, K classes, ZYX voxels."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from voxsight.imaging.geometry import Shape
from voxsight.segmentation.plan import Level

_BACKGROUND_HEAD_START = 2.0


class InstanceNorm(nn.Module):
    """Instance normalisation as batch normalisation of each sample alone, which stays fast with channels last."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, features_BCZYX: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_exporting():
            return functional.instance_norm(features_BCZYX, weight=self.weight, bias=self.bias)
        samples = features_BCZYX.split(1)
        return torch.cat([functional.batch_norm(one, None, None, self.weight, self.bias, True) for one in samples])


class UNet(nn.Module):
    """Skips are added, not concatenated. A first level with a stride works below the input's resolution, and the
    last layer then predicts each voxel of the block that it stands for."""

    def __init__(self, in_channels: int, classes: int, levels: Sequence[Level]) -> None:
        super().__init__()
        first = levels[0]
        widths = [in_channels, *(level.channels for level in levels)]
        self.encoder = nn.ModuleList(
            nn.Sequential(
                _block(before, level.channels, _entry_kernel(level, level is first), level.stride),
                *(_block(level.channels, level.channels, level.kernel) for _ in range(level.convolutions - 1)),
            )
            for before, level in zip(widths, levels, strict=False)
        )
        upward = list(pairwise(levels))[::-1]
        self.upsamplers = nn.ModuleList(
            nn.ConvTranspose3d(deep.channels, level.channels, deep.stride, deep.stride, bias=False)
            for level, deep in upward
        )
        self.decoder = nn.ModuleList(_block(level.channels, level.channels, level.kernel) for level, _ in upward)
        self.head = nn.ConvTranspose3d(first.channels, classes, first.stride, first.stride)
        with torch.no_grad():
            self.head.bias.zero_()[0] = _BACKGROUND_HEAD_START  # type: ignore[union-attr]
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, image_BCZYX: torch.Tensor) -> torch.Tensor:
        features = image_BCZYX.contiguous(memory_format=torch.channels_last_3d)
        skips = []
        for stage in self.encoder:
            skips.append(features := stage(features))
        skips.pop()
        for upsample, stage in zip(self.upsamplers, self.decoder, strict=True):
            features = stage(upsample(features).add_(skips.pop()))
        return self.head(features)


def total_stride(levels: Sequence[Level]) -> Shape:
    """What each side of an input must be a multiple of."""
    z, y, x = (math.prod(level.stride[axis] for level in levels) for axis in range(3))
    return z, y, x


def cost_per_voxel(in_channels: int, classes: int, levels: Sequence[Level]) -> tuple[float, float]:
    """Multiply-adds of a forward pass, and values kept for the backward pass, per input voxel."""
    products, values, density, before = float(levels[0].channels * classes), 0.0, 1.0, in_channels
    for level in levels:
        density /= math.prod(level.stride)
        own = level.convolutions - (level is levels[-1])
        entry = before * math.prod(_entry_kernel(level, level is levels[0])) + before * math.prod(level.stride)
        products += density * level.channels * (entry + own * level.channels * math.prod(level.kernel))
        values += density * level.channels * 3 * (own + 1)
        before = level.channels
    return products, values


def _entry_kernel(level: Level, is_first: bool) -> Shape:
    """A first layer with a stride gets an even kernel, so that it is centred on its block of voxels."""
    z, y, x = (4 if is_first and stride > 1 else size for size, stride in zip(level.kernel, level.stride, strict=True))
    return z, y, x


def _block(in_channels: int, out_channels: int, kernel: Shape, stride: Shape = (1, 1, 1)) -> nn.Sequential:
    z, y, x = ((size - 1) // 2 for size in kernel)
    convolution = nn.Conv3d(in_channels, out_channels, kernel, stride, (z, y, x), bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, InstanceNorm(out_channels), nn.ReLU(inplace=True))
