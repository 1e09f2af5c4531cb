"""Voxsight trains and evaluates medical-imaging models."""

from importlib import import_module
from typing import Any

# Loaded on first use, so that the command line starts without torch.
_NAMES_BY_MODULE = {
    "app.checking": ["check"],
    "app.comparison": ["compare"],
    "app.deployment": ["evaluate", "export", "predict"],
    "app.kinds": ["create_model_training_steps", "register_training_steps"],
    "app.run_folder": ["Run"],
    "app.tuning": ["tune"],
    "app.workflows": ["resume", "train"],
    "data.modes": ["ModelExecutionMode"],
    "data.splits": ["DatasetSplits"],
    "errors": ["DatasetError", "UserError"],
    "parallel.data_parallel": ["DataParallelCriterion", "DataParallelModel"],
    "parallel.placement": ["ModelAndInfo", "update_model_for_multiple_gpus"],
    "scalar.config": ["ScalarLoss", "ScalarModelBase"],
    "scalar.items": ["ScalarItem", "ScalarModelInputsAndLabels", "get_scalar_model_inputs_and_labels"],
    "scalar.steps": ["ModelTrainingStepsForScalarModel"],
    "segmentation.config": [
        "MixtureLossComponent",
        "PhotometricNormalizationMethod",
        "SegmentationLoss",
        "SegmentationModelBase",
        "SliceExclusionRule",
        "SummedProbabilityRule",
    ],
    "segmentation.steps": ["ModelTrainingStepsForSegmentation"],
    "sequence.config": ["SequenceModelBase", "SequenceNetworkType"],
    "sequence.steps": ["ModelTrainingStepsForSequenceModel"],
    "training.callbacks": ["Callback"],
    "training.config": ["ModelConfigBase"],
    "training.loggers": ["MetricsDataframeLoggers", "SummaryWriters"],
    "training.options": ["LRSchedulerType", "LRWarmUpType", "OptimizerType"],
    "training.steps": ["ModelForwardAndBackwardsOutputs", "ModelTrainingStepsBase", "TrainValidateParameters"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'voxsight' has no attribute '{name}'")
    return getattr(import_module(f"voxsight.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
