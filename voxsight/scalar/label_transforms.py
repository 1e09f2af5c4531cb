"""Turning the values in a subject's `label_channels` into its label."""

from collections.abc import Callable, Sequence


class LabelTransformation:
    @staticmethod
    def identity(labels: Sequence[float]) -> float:
        (label,) = labels
        return label

    @staticmethod
    def difference(labels: Sequence[float]) -> float:
        first, second = labels
        return second - first

    @staticmethod
    def get_scaling_transform(
        max_value: float = 100, min_value: float = 0, last_in_pipeline: bool = True
    ) -> Callable[[Sequence[float]], float | list[float]]:
        """From that range to 0 to 1. Unless it is the last step, it hands on a list."""

        def scale(labels: Sequence[float]) -> float | list[float]:
            scaled = [(label - min_value) / (max_value - min_value) for label in labels]
            return LabelTransformation.identity(scaled) if last_in_pipeline else scaled

        return scale
