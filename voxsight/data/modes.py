from enum import Enum


class ModelExecutionMode(Enum):
    """The three splits, and the three ways to run a model on them."""

    TRAIN = "Train"
    VAL = "Val"
    TEST = "Test"
