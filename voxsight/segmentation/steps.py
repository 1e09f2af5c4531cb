"""Training on patches, and validating on whole scans. Axes: B batch, K classes, S structures."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from voxsight.errors import TrainingError
from voxsight.parallel.data_parallel import gathered, on_each_device
from voxsight.parallel.placement import device_of
from voxsight.segmentation.config import SegmentationModelBase
from voxsight.segmentation.losses import merge_classes
from voxsight.segmentation.pictures import overlay_strip
from voxsight.segmentation.windows import blended_logits, validation_tiling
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
            logits = blended_logits(lambda part: gathered(model(part)), image[0], validation_tiling(plan))[None]
        logits = judged = on_each_device(self._checked, logits)
        annotated_BS = np.array(sample.get("annotated", [[True] * len(plan.ground_truth_ids)] * len(image)))
        if not annotated_BS.all():
            stand_ins = [
                plan.labels.stand_ins(np.compress(row, plan.ground_truth_ids).tolist()) for row in annotated_BS
            ]
            judged = on_each_device(merge_classes, logits, torch.tensor(np.array(stand_ins, int), device=image.device))
        loss = self.backward(self.compute_loss(judged, classes), batch_index, len(image))
        predicted = gathered(on_each_device(lambda part: part.detach().max(1).indices, logits))
        self._record_overlap(predicted, classes, annotated_BS)
        if batch_index == 0 and not self.in_training_mode:
            self._log_overlay(image[0, 0], classes[0], predicted[0])
        return ModelForwardAndBackwardsOutputs(loss, on_each_device(torch.Tensor.detach, logits), predicted)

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

    def _checked(self, logits: Any) -> torch.Tensor:
        if not isinstance(logits, torch.Tensor) or logits.shape[1] != self.model_config.number_of_classes:
            raise TrainingError(
                f"The network must return one tensor with {self.model_config.number_of_classes} channels: the "
                "background and each class. Use self.number_of_classes in create_model."
            )
        return logits.contiguous()

    def _record_overlap(self, predicted: torch.Tensor, classes: torch.Tensor, annotated_BS: np.ndarray) -> None:
        members_SK = self.model_config.plan.labels.members_SK.astype(int)
        count = members_SK.shape[1]
        pairs = predicted.add(classes, alpha=count).flatten(1)
        confusion_BKK = torch.stack([one.bincount(minlength=count * (count + 1)) for one in pairs]).cpu().numpy()
        confusion_BKK = confusion_BKK.reshape(-1, count + 1, count)[:, :count]
        self.records.add(
            overlap=((members_SK @ confusion_BKK) * members_SK).sum(2) * annotated_BS,
            truth=confusion_BKK.sum(2) @ members_SK.T * annotated_BS,
            predicted=confusion_BKK.sum(1) @ members_SK.T * annotated_BS,
        )

    def _log_overlay(self, *volumes_ZYX: torch.Tensor) -> None:
        if writer := self.summary_writer:
            image, truth, predicted = (volume.cpu().numpy() for volume in volumes_ZYX)
            strip = overlay_strip(image, truth, predicted, self.model_config.plan)
            writer.add_image("truth and prediction", strip, self.train_val_params.epoch, dataformats="HWC")
