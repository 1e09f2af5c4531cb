"""The one place that puts a model on its device and sets its precision."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from voxsight.data.modes import ModelExecutionMode
from voxsight.parallel.config import DeviceSettings
from voxsight.parallel.devices import choose_device, choose_dtype


class MixedPrecisionModel(nn.Module):
    """Runs a network in a 16-bit type. Its weights stay float32."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.module, self.dtype = module, dtype

    def forward(self, *inputs: Any) -> Any:
        with torch.autocast(device_of(self.module).type, self.dtype):
            return self.module(*inputs)


@dataclass
class ModelAndInfo:
    model: nn.Module
    optimizer: torch.optim.Optimizer | None = None
    is_mean_teacher: bool = False
    is_adjusted: bool = False
    checkpoint_epoch: int | None = None
    model_execution_mode: ModelExecutionMode = ModelExecutionMode.TEST
    gradient_scaler: torch.amp.GradScaler | None = None


def update_model_for_multiple_gpus(
    model_and_info: ModelAndInfo,
    args: DeviceSettings,
    execution_mode: ModelExecutionMode = ModelExecutionMode.TRAIN,
) -> ModelAndInfo:
    """Change and return `model_and_info`. A second call does nothing."""
    if model_and_info.is_adjusted:
        return model_and_info
    device, dtype = choose_device(args), choose_dtype(args)
    is_training = execution_mode is ModelExecutionMode.TRAIN
    model = model_and_info.model.to(device)
    if dtype is not torch.float32:
        model = MixedPrecisionModel(model, dtype)
    if dtype is torch.float16 and is_training:
        model_and_info.gradient_scaler = torch.amp.GradScaler(device.type)
    model_and_info.model = model.train(is_training)
    model_and_info.is_adjusted = True
    return model_and_info


def place_for_inference(network: nn.Module, settings: DeviceSettings) -> nn.Module:
    return update_model_for_multiple_gpus(ModelAndInfo(network), settings, ModelExecutionMode.TEST).model


def unwrap(model: nn.Module) -> nn.Module:
    """The network as `create_model` made it. Weights are saved from this, so they load under any placement."""
    return model.module if isinstance(model, MixedPrecisionModel) else model


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device
