"""Choosing a scalar model's inputs, size and schedule from the training data. No rule sees a data set's name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxsight.errors import UserError
from voxsight.imaging.geometry import Shape
from voxsight.imaging.intensities import is_hounsfield
from voxsight.scalar.config import ScalarLoss, ScalarModelBase
from voxsight.scalar.dataset import Cases
from voxsight.scalar.features import fit_categories, fit_scale
from voxsight.scalar.metrics import AUROC
from voxsight.scalar.networks import encoder_products
from voxsight.scalar.plan import ImageFormat, Layout, Scale, Target
from voxsight.scalar.pretrained import PretrainedEncoder, read_architecture
from voxsight.scalar.survey import ImageFacts
from voxsight.training.options import OptimizerType
from voxsight.training.planning import Planner

_EFFICIENCY, _FLOPS_PER_VOXEL, _MEMBER_STEP_SECONDS = 0.7, 3000, 0.004
_FLOPS_PER_VISIT, _SECONDS_PER_VISIT = 6e5, 1e-4
_RARE_SHARE = 0.05
_WIDTHS = (64, 48, 32, 24, 16)
_LARGEST_IMAGE_VOXELS = {True: 512**2, False: 160**3}
_SMALLEST_SIDE = 24
# Passes over the training set by each network: what an image model needs, and after which more no longer help.
_WANTED_IMAGE_PASSES, _MOST_IMAGE_PASSES, _TABLE_PASSES = 50, 100, 20
_FEWEST_IMAGES_PLANNED_FOR = 200
_FEWEST_STEPS, _EPOCHS = 400, 10


@dataclass(frozen=True)
class TrainingData:
    layout: Layout
    targets: list[Target]
    cases: Cases
    indices: np.ndarray
    """The training subjects that have a label."""
    labels_NPO: np.ndarray
    images: list[ImageFacts]
    image_labels_VO: np.ndarray
    has_validation: bool


def plan_scalar(config: ScalarModelBase, planner: Planner, data: TrainingData, *, visits: float = 0) -> None:
    """`visits` is the length of a long sequence."""
    planner.record("layout", data.layout, "the input columns")
    targets = _choose_targets(config, planner, data)
    rows = data.cases.visits(data.indices)
    planner.record("scales", [*map(fit_scale, data.cases.numbers_VF[rows].T)], "the training median and spread")
    planner.record("categories", [*map(fit_categories, data.cases.categories_VF[rows].T)], "those seen in training")
    _choose_balance(config, planner, data)
    image_seconds = _choose_images(config, planner, data) if data.images else 0.0
    subject_seconds = (
        image_seconds * len(data.images) / len(data.indices) + visits * _FLOPS_PER_VISIT / planner.device.flops
    )
    _choose_schedule(config, planner, data, subject_seconds, _MEMBER_STEP_SECONDS + visits * _SECONDS_PER_VISIT)
    planner.choose("augmentation_strength", 1.0, "random pose and contrast of images, and blanking of cells")
    if config.pretrained_encoder or planner.given("encoder_config"):
        planner.choose_optimizer(OptimizerType.AdamW, 1e-3, 0.05, "low, to keep what the encoder has learned")
    elif data.images:
        planner.choose_optimizer(OptimizerType.Muon, 0.005, 0.1, "suits a small normalised network")
    else:
        # Many columns and few subjects need small weights.
        decay = min(0.075 * (len(data.layout.numerical) + len(data.layout.categorical)), 3) * min(
            2500 / len(data.indices), 1
        )
        planner.choose_optimizer(OptimizerType.AdamW, 0.01, round(decay, 3), "suits a small network on a table")
    planner.choose("mean_teacher_alpha", 0.99, "averaged weights give steadier probabilities")
    has_numbers = any(target.kind == "regression" for target in targets)
    planner.choose_monitor("loss" if has_numbers else AUROC, has_validation=data.has_validation)


def sampling_weights(labels_NPO: np.ndarray, targets: Sequence[Target]) -> np.ndarray:
    """Each subject's chance under the imbalanced sampler: in inverse proportion to its rarest class."""
    is_class_O = [target.kind != "regression" for target in targets for _ in target.outputs]
    labels_NO = labels_NPO[..., is_class_O].reshape(len(labels_NPO), -1)
    member_NK = np.hstack([labels_NO == 1, labels_NO == 0])
    weights_N = (member_NK / member_NK.sum(0).clip(1)).max(1, initial=1 / len(labels_NPO))
    return weights_N / weights_N.sum()


def _choose_targets(config: ScalarModelBase, planner: Planner, data: TrainingData) -> list[Target]:
    targets, start = [], 0
    for target in data.targets:
        labels = data.labels_NPO[..., start : (start := start + len(target.outputs))].reshape(-1, len(target.outputs))
        labels = labels[~np.isnan(labels).any(1)]
        if len(np.unique(labels, axis=0)) < 2:
            raise UserError(
                f"The training split has fewer than two different values of '{target.column}'. Check the split."
            )
        if target.kind == "regression" and not config.has_custom_loss:
            target = target.model_copy(update={"mean": float(labels.mean()), "spread": float(labels.std())})
        targets.append(target)
    return planner.record("targets", targets, "from the values in the label columns")


def _choose_balance(config: ScalarModelBase, planner: Planner, data: TrainingData) -> None:
    def shares(weights_N: np.ndarray) -> np.ndarray:
        known_NPO = ~np.isnan(data.labels_NPO) * weights_N[:, None, None]
        return ((np.nan_to_num(data.labels_NPO) * known_NPO).sum((0, 1)) / known_NPO.sum((0, 1))).clip(1e-3, 1 - 1e-3)

    kinds = np.array([target.kind for target in data.targets for _ in target.outputs])
    true = np.where(kinds == "regression", 0.5, shares(np.ones(len(data.indices))))
    is_weighted = config.loss_type is ScalarLoss.WeightedCrossEntropyWithLogits
    is_rare = np.minimum(true, 1 - true).min() < _RARE_SHARE / max(len(true) / 2, 1) and not is_weighted
    reason = "one class is rare" if is_rare else "no class needs it"
    is_sampled = planner.choose("use_imbalanced_sampler_for_training", bool(is_rare), reason)
    drawn = shares(sampling_weights(data.labels_NPO, data.targets)) if is_sampled else true

    def log_odds(share: np.ndarray) -> np.ndarray:
        return np.log(share / np.where(kinds == "multi-class", 1, 1 - share))

    offsets = np.where(kinds == "regression", 0, log_odds(drawn) - (1 + is_weighted) * log_odds(true))
    planner.record("class_shares", true.tolist(), "in the training split")
    planner.record("logit_offsets", offsets.tolist(), "what rebalancing adds, and probabilities leave out")


def _choose_images(config: ScalarModelBase, planner: Planner, data: TrainingData) -> float:
    """Returns the seconds that training on one image takes."""
    facts = data.images
    channels = np.max([one.channels for one in facts], axis=0).tolist()
    spacings = [one.spacing_zyx for one in facts if one.spacing_zyx]
    if has_scale := len(spacings) == len(facts):
        extent = np.percentile(
            [np.multiply(one.shape_zyx, mm) for one, mm in zip(facts, spacings, strict=True)], 95, axis=0
        )
        spacing = np.median(spacings, axis=0)
    else:
        extent, spacing = np.median([one.shape_zyx for one in facts], axis=0), np.ones(3)
    image_format = ImageFormat(
        form=facts[0].form,
        channels=channels,
        scales=_intensity_scales(facts, channels),
        extent_mm=tuple(extent) if has_scale else None,
    )
    reason = (
        "one box in mm for all scans, so that sizes stay comparable" if has_scale else "each picture is fitted whole"
    )
    planner.record("image_format", image_format, reason)
    planner.record(
        "usual_file_voxels", int(np.median([math.prod(one.shape_zyx) for one in facts])), "the training median"
    )
    is_flat = np.median([one.shape_zyx for one in facts], axis=0) <= 1
    in_channels = sum(channels) + bool(data.layout.mask_column)

    def seconds(size: Shape, products: float) -> float:
        return (6 * products + _FLOPS_PER_VOXEL * in_channels * math.prod(size)) / (planner.device.flops * _EFFICIENCY)

    allowed = (
        planner.seconds * planner.device.count / (_WANTED_IMAGE_PASSES * max(len(facts), _FEWEST_IMAGES_PLANNED_FOR))
    )
    sizes = [planner.given("image_size")] if planner.given("image_size") else _sizes(extent, spacing, is_flat)
    architecture = (
        read_architecture(config.pretrained_encoder) if config.pretrained_encoder else planner.given("encoder_config")
    )
    if architecture:
        planner.record("encoder_config", architecture, "the pretrained encoder")
        depth = 1 if is_flat[0] else min(sizes[0][0], 16)
        products = PretrainedEncoder(architecture, in_channels, (1, 224, 224)).products * depth / 224**2
        # It has less to learn, so it makes do with fewer passes.
        side = next((n for n in (224, 160, 112) if seconds((depth, n, n), products * n * n) <= 10 * allowed), 64)
        size = planner.choose("image_size", (depth, side, side), "as near the encoder's own as the time affords")
        return seconds(size, products * size[1] * size[2])
    widths = [planner.given("encoder_width")] if planner.given("encoder_width") else _WIDTHS
    # Wider than the data can fill only overfits.
    widths = [width for width in widths[:-1] if width <= 16 * (len(facts) / 500) ** 0.33] + [widths[-1]]
    options = [(sizes[0], width) for width in widths] + [(size, widths[-1]) for size in sizes[1:]]
    costs = [seconds(size, encoder_products(in_channels, size, width)) for size, width in options]
    choice = next((number for number, cost in enumerate(costs) if cost <= allowed), len(costs) - 1)
    planner.choose("image_size", options[choice][0], "as much of the images' detail as the time affords")
    planner.choose("encoder_width", options[choice][1], "as wide as the time and the number of images allow")
    return costs[choice]


def _sizes(extent: np.ndarray, spacing: np.ndarray, is_flat: np.ndarray) -> list[Shape]:
    """From full resolution downwards, coarsening the finest axes first."""
    sizes: list[Shape] = []
    finest = spacing[~is_flat].min()
    while not sizes or max(sizes[-1]) > _SMALLEST_SIDE:
        sides = extent / np.maximum(spacing, finest)
        z, y, x = (
            np.where(is_flat, 1, np.where(sides > 8, np.round(sides / 4) * 4, np.ceil(sides))).astype(int).tolist()
        )
        if z * y * x <= _LARGEST_IMAGE_VOXELS[bool(is_flat.any())]:
            sizes.append((z, y, x))
        finest *= 2**0.25
    return sizes


def _intensity_scales(facts: Sequence[ImageFacts], channels: list[int]) -> list[Scale | None]:
    """Pictures and CT have one scale for all subjects. Other scans, such as MRI, have one each."""
    scales: list[Scale | None] = []
    for file, count in enumerate(channels):
        is_absolute = all(one.is_8_bit for one in facts) or is_hounsfield([one.lowest[file] for one in facts])
        for channel in range(count):
            values = np.concatenate([one.values[file][channel % one.channels[file]] for one in facts])
            scales.append(Scale(centre=values.mean(), spread=values.std() or 1.0) if is_absolute else None)
    return scales


def _choose_mirroring(planner: Planner, data: TrainingData) -> None:
    """Along an axis where neither the images nor their relation to the label can tell one side from the other."""
    thumbnails = np.array([one.thumbnail_ZYX / (one.thumbnail_ZYX.std() or 1) for one in data.images], float)
    weights_VO = np.nan_to_num(data.image_labels_VO - np.nanmean(data.image_labels_VO, axis=0))
    weights_VO = np.hstack([np.ones((len(thumbnails), 1)), weights_VO])
    axes = []
    for axis in np.flatnonzero(np.median([one.shape_zyx for one in data.images], axis=0) > 1).tolist():
        lopsided_VF = (thumbnails - np.flip(thumbnails, axis + 1)).reshape(len(thumbnails), -1)
        z_scores = weights_VO.T @ lopsided_VF / np.sqrt((weights_VO**2).T @ lopsided_VF**2 + 1e-12)
        if np.abs(z_scores).max() < min(4.5, 0.5 * math.sqrt(len(thumbnails))):
            axes.append(axis)
    planner.choose("mirror_axes", axes, "where neither the images nor the label favour a side")


def _choose_schedule(
    config: ScalarModelBase, planner: Planner, data: TrainingData, subject_seconds: float, member_seconds: float
) -> None:
    count = len(data.indices)
    if data.images:
        _choose_mirroring(planner, data)
    # Large images make for small batches: a step should stay short enough for many of them.
    largest = np.clip(count / (128 if data.images else 16), 32, 128)
    devices, subject_seconds = planner.device.count, subject_seconds / planner.device.count
    share = int(np.clip(planner.seconds / (3 * _FEWEST_STEPS) / (subject_seconds + 1e-9), 4, largest))
    share = max(share // devices, 2) * devices
    passes = _MOST_IMAGE_PASSES if data.images else _TABLE_PASSES
    wanted_steps = max(passes * count / share, _FEWEST_STEPS)
    step_seconds = member_seconds + share * subject_seconds
    members = int(np.clip(planner.seconds / (wanted_steps * step_seconds), 1, 8))
    if config.has_custom_network or config.pretrained_encoder:
        members = 1
    if config.train_batch_size:
        members = min(members, max(config.train_batch_size // max(16, 2 * devices), 1))
    members = planner.choose("ensemble_size", members, "as many networks as there is time to train fully")
    batch = planner.choose("train_batch_size", members * share, f"{share} subjects for each network")
    batch *= config.accumulate_grad_batches
    affordable = planner.seconds / (members * member_seconds + batch * subject_seconds)
    steps = max(round(min(wanted_steps * members * share / batch, affordable)), 1)
    if config.num_epochs:
        planner.choose_length(steps, math.ceil(count * members / batch), "one pass of each network over the subjects")
    else:
        reason = "so that validation takes little of the time"
        planner.choose_length(steps, math.ceil(steps / _EPOCHS), reason, is_enough=steps < round(affordable))
