"""Training on patches, and validating on whole scans. Axes: B batch, K classes, S structures."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from voxsight.errors import TrainingError
from voxsight.parallel.placement import device_of
from voxsight.segmentation.config import SegmentationModelBase
from voxsight.segmentation.pictures import overlay_strip
from voxsight.segmentation.windows import VALIDATION_OVERLAP, blended_logits
from voxsight.training.steps import LossFunction, MetricsDict, ModelForwardAndBackwardsOutputs, ModelTrainingStepsBase


class ModelTrainingStepsForSegmentation(ModelTrainingStepsBase[SegmentationModelBase]):
    def create_loss_function(self) -> LossFunction:
        return self.model_config.get_loss_function()

    def forward_and_backward_minibatch(
        self, sample: dict[str, Any], batch_index: int, epoch: int
    ) -> ModelForwardAndBackwardsOutputs:
        model, plan = self.model, self.model_config.plan
        image, classes = (sample[name].to(device_of(model)) for name in ("image", "labels"))
        if self.in_training_mode:
            logits = model(image)
        else:
            logits = blended_logits(model, image[0], plan.crop_size, VALIDATION_OVERLAP)[None]
        if not isinstance(logits, torch.Tensor) or logits.shape[1] != plan.labels.class_count:
            raise TrainingError(
                f"The network must return one tensor with {plan.labels.class_count} channels: the background and "
                "each class. Use self.number_of_classes in create_model."
            )
        logits = logits.contiguous()
        loss = self.backward(self.compute_loss(logits, classes), batch_index, len(image))
        predicted = logits.detach().max(1).indices
        self._record_overlap(predicted, classes)
        if batch_index == 0 and not self.in_training_mode:
            self._log_overlay(image[0, 0], classes[0], predicted[0])
        return ModelForwardAndBackwardsOutputs(loss, logits.detach(), predicted)

    def compute_epoch_metrics(self) -> MetricsDict:
        """Training pools all patches. Validation averages subjects, leaving out a structure absent on both sides."""
        overlap, truth, predicted = (self.records[name] for name in ("overlap", "truth", "predicted"))
        names = self.model_config.plan.ground_truth_ids
        if self.in_training_mode:
            overlap, truth, predicted = (counts.sum(0, keepdims=True) for counts in (overlap, truth, predicted))
        dice_S = (2 * pd.DataFrame(overlap) / pd.DataFrame(truth + predicted)).mean()
        return {
            "Dice/AverageAcrossStructures": float(dice_S.mean()),
            **{f"Dice/{name}": float(dice) for name, dice in zip(names, dice_S, strict=True)},
            **{f"VoxelCount/{name}": int(count) for name, count in zip(names, truth.sum(0), strict=True)},
        }

    def _record_overlap(self, predicted: torch.Tensor, classes: torch.Tensor) -> None:
        labels = self.model_config.plan.labels
        count = labels.class_count
        pairs = torch.bincount(predicted.add(classes, alpha=count).flatten(), minlength=count * (count + 1))
        confusion_KK = pairs.view(count + 1, count)[:count].cpu().numpy()
        member_SK = np.array([labels.mask_of(name, np.arange(count)) for name in labels.structures], dtype=int)
        self.records.add(
            overlap=((member_SK @ confusion_KK) * member_SK).sum(1)[None],
            truth=(member_SK @ confusion_KK.sum(1))[None],
            predicted=(member_SK @ confusion_KK.sum(0))[None],
        )

    def _log_overlay(self, *volumes_ZYX: torch.Tensor) -> None:
        if writer := self.summary_writer:
            image, truth, predicted = (volume.cpu().numpy() for volume in volumes_ZYX)
            strip = overlay_strip(image, truth, predicted, self.model_config.plan)
            writer.add_image("truth and prediction", strip, self.train_val_params.epoch, dataformats="HWC")
