"""Soft Dice, cross-entropy, focal loss and their mixtures. Axes: B batch, K classes, V voxels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from voxsight.errors import TrainingError
from voxsight.segmentation.config import MixtureLossComponent, SegmentationLoss, SegmentationModelBase


@dataclass(frozen=True)
class MixtureLoss:
    """The parts share one softmax and one set of targets, which cost more than the parts themselves."""

    components: Sequence[MixtureLossComponent]
    focal_gamma: float = 1.0
    label_smoothing: float = 0.0

    def __call__(self, logits_BKZYX: torch.Tensor, classes_BZYX: torch.Tensor) -> torch.Tensor:
        if logits_BKZYX.shape[2:] != classes_BZYX.shape[1:]:
            raise TrainingError(
                f"The network turned a patch of {tuple(classes_BZYX.shape[1:])} into {tuple(logits_BKZYX.shape[2:])}. "
                "It must keep the size: pad its convolutions, or choose another crop_size."
            )
        class_count = logits_BKZYX.shape[1]
        log_p_BKV = logits_BKZYX.contiguous().flatten(2).log_softmax(1)
        classes_B1V = classes_BZYX.flatten(1)[:, None]
        counted_B1V = (classes_B1V < class_count).float()
        target_BKV = (classes_B1V == torch.arange(class_count, device=classes_B1V.device)[:, None]).float()
        voxels_K = target_BKV.sum((0, 2))
        smooth_BKV = target_BKV
        if self.label_smoothing:
            smooth_BKV = target_BKV.lerp((counted_B1V - target_BKV) / (class_count - 1), self.label_smoothing)
        total = log_p_BKV.new_zeros(())
        for weight, loss_type, power in self.components:
            weight_K = voxels_K.clamp_min(1) ** -power
            if loss_type is SegmentationLoss.SoftDice:
                p_BKV = log_p_BKV.exp()
                overlap_K, predicted_K = (p_BKV * target_BKV).sum((0, 2)), (p_BKV * counted_B1V).sum((0, 2))
                # Over the whole batch, so that a patch without the structure is not a perfect or a worthless score.
                dice_K = (2 * overlap_K + 1) / (predicted_K + voxels_K + 1)
                part = 1 - (dice_K * weight_K)[1:].sum() / weight_K[1:].sum()
            else:
                surprise_BKV = log_p_BKV * smooth_BKV
                if loss_type is SegmentationLoss.Focal:
                    surprise_BKV = surprise_BKV * (1 - log_p_BKV.exp()).clamp_min(1e-7) ** self.focal_gamma
                part = -(surprise_BKV.sum((0, 2)) * weight_K).sum() / (voxels_K * weight_K).sum().clamp_min(1e-12)
            total = total + weight * part
        return total / sum(component.weight for component in self.components)


def create_loss(config: SegmentationModelBase) -> MixtureLoss:
    components = config.mixture_loss_components
    if config.loss_type is not SegmentationLoss.Mixture:
        components = [MixtureLossComponent(1.0, config.loss_type, config.loss_class_weight_power or 0.0)]
    return MixtureLoss(components, config.focal_loss_gamma, config.label_smoothing_eps)
