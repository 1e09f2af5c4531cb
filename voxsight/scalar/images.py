"""Images of any size and orientation, brought to the one size that the network takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from voxsight.data.cache import ArrayCache
from voxsight.data.tables import path_in
from voxsight.data.workers import map_in_threads
from voxsight.errors import FileError
from voxsight.imaging.alignment import read_mask
from voxsight.imaging.formats import read_volume
from voxsight.imaging.geometry import Shape, Spacing, Volume
from voxsight.imaging.intensities import require_contrast, robust_mean_and_spread, standardise, with_finite_voxels
from voxsight.imaging.resizing import resize
from voxsight.scalar.plan import ImageFormat, ScalarPlan

Files = tuple[str, ...]
ImageReader = Callable[[Files], list[Volume]]

_SHARD_BYTES = 64 * 2**20
# Each holds an open file.
_OPEN_SHARDS = 64


def form_of(shape_zyx: Shape, channels: list[int]) -> str:
    """What all visits must share. Grey and colour pictures can be mixed."""
    if 1 in shape_zyx and set(channels) <= {1, 3}:
        return "2D"
    return f"{'2D' if 1 in shape_zyx else '3D'} with {' + '.join(map(str, channels))} channels"


def read_visit(folder: Path, files: Files, *, has_mask: bool) -> list[Volume]:
    """The visit's images and then its mask, in the standard orientation."""
    paths = [path_in(folder, cell) for cell in files]
    volumes = [read_volume(path) for path in (paths[:-1] if has_mask else paths)]
    grid = volumes[0].grid
    for number, volume in enumerate(volumes):
        volumes[number] = volume = Volume(with_finite_voxels(volume.voxels_CZYX), volume.grid)
        require_contrast(volume.voxels_CZYX, paths[number])
        # Scans of one session are laid over each other. Others, such as pictures, are only centred.
        if grid.is_placed and volume.grid.is_placed and volume.grid.overlaps(grid) and not volume.grid.matches(grid):
            volumes[number] = volume.resampled(onto=grid, nearest=False)
    if has_mask:
        volumes.append(Volume(read_mask(paths[-1], grid)[None], grid))
    return [volume.in_standard_orientation() for volume in volumes]


def prepare_visit(volumes: Sequence[Volume], image_format: ImageFormat, size: Shape) -> torch.Tensor:
    """What the network sees: (C, Z, Y, X)."""
    scales, parts = iter(image_format.scales), []
    for number, volume in enumerate(volumes):
        values_CZYX = torch.from_numpy(volume.voxels_CZYX.astype(np.float32, order="C"))
        if number < len(image_format.channels):
            if len(values_CZYX) != (channels := image_format.channels[number]):
                # A grey picture among colour ones, or the reverse.
                values_CZYX = values_CZYX.mean(0, keepdim=True).repeat(channels, 1, 1, 1)
            for channel, scale in zip(values_CZYX, scales, strict=False):
                standardise(
                    channel, *((scale.centre, scale.spread) if scale else robust_mean_and_spread(channel.numpy()))
                )
        parts.append(_framed(values_CZYX, volume.grid.spacing_zyx, image_format.extent_mm, size))
    return torch.cat(parts)


def _framed(values_CZYX: torch.Tensor, spacing: Spacing, extent_mm: Spacing | None, size: Shape) -> torch.Tensor:
    """Scaled without distortion, then cut or padded around the centre."""
    shape, wanted = np.array(values_CZYX.shape[1:]), np.array(size)
    if extent_mm:
        zoom = np.multiply(spacing, wanted) / extent_mm
    else:
        # A plain array says nothing of its slice thickness, so its depth is scaled by itself.
        zoom = np.array([wanted[0] / shape[0], *[(wanted / shape)[1:].min()] * 2])
    scaled = np.where(wanted == 1, 1, np.maximum(np.round(shape * zoom), 1)).astype(int)
    values_CZYX = resize(values_CZYX, scaled.tolist())
    margins = [margin for gap in (wanted - scaled).tolist()[::-1] for margin in (gap // 2, gap - gap // 2)]
    darkest = values_CZYX.amin((1, 2, 3), keepdim=True)
    return functional.pad(values_CZYX - darkest, margins) + darkest


def require_like_training(volumes: list[Volume], plan: ScalarPlan, path: Path) -> list[Volume]:
    assert plan.image_format is not None and plan.image_size is not None
    channels = plan.image_format.channels
    found = form_of(volumes[0].grid.shape_zyx, [len(volume.voxels_CZYX) for volume in volumes[: len(channels)]])
    if found != (expected := plan.image_format.form):
        raise FileError(path, f"The images are {found}, but the model's are {expected}.", "Export them alike.")
    return volumes


class PreparedImages:
    """A few visits' images, in memory, rounded just as the cache rounds them."""

    def __init__(self, plan: ScalarPlan, volumes: Mapping[Files, list[Volume]]) -> None:
        assert plan.image_format is not None and plan.image_size is not None
        self.shape = (plan.image_channel_count, *plan.image_size)
        self._images = {
            files: prepare_visit(found, plan.image_format, plan.image_size).half() for files, found in volumes.items()
        }

    def take(self, visits: Sequence[Files]) -> torch.Tensor:
        return torch.cat(
            [torch.empty(0, *self.shape, dtype=torch.float16), *(self._images[files][None] for files in visits)]
        )


class ImageStore:
    """Prepared images in memory-mapped shards, so that a hundred thousand small pictures are a few files."""

    def __init__(self, cache: ArrayCache, plan: ScalarPlan, read: ImageReader, fingerprints: dict[Files, str]) -> None:
        assert plan.image_format is not None and plan.image_size is not None
        image_format, size = plan.image_format, plan.image_size
        self.shape = (plan.image_channel_count, *size)
        self._per_shard = max(_SHARD_BYTES // (2 * math.prod(self.shape)), 1)
        self._place_of = {files: place for place, files in enumerate(fingerprints)}
        recipe = plan.model_dump(mode="json", include={"image_format", "image_size"})

        def prepare(files: Files) -> np.ndarray:
            return prepare_visit(read(files), image_format, size).half().numpy()

        self._shards = []
        for start in range(0, len(fingerprints), self._per_shard):
            shard = list(fingerprints)[start : start + self._per_shard]
            key = "scalar", recipe, [fingerprints[files] for files in shard]
            self._shards.append(cache.get(key, lambda: {"images": np.stack([*map_in_threads(prepare, shard)])}))  # noqa: B023
        self._open = lru_cache(_OPEN_SHARDS)(lambda number: np.asarray(self._shards[number]["images"]))

    def take(self, visits: Sequence[Files]) -> torch.Tensor:
        images = np.empty((len(visits), *self.shape), np.float16)
        for image, files in zip(images, visits, strict=True):
            shard, place = divmod(self._place_of[files], self._per_shard)
            image[:] = self._open(shard)[place]
        return torch.from_numpy(images)
