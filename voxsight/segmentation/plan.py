"""All that segmentation decides before training. A model folder stores it, and prediction follows it."""

from typing import ClassVar

import numpy as np
from pydantic import BaseModel
from scipy import ndimage

from voxsight.imaging.geometry import Shape, Spacing
from voxsight.segmentation.config import PhotometricNormalizationMethod
from voxsight.segmentation.familiarity import TrainingRange
from voxsight.training.plan import Plan


class Labels(BaseModel, frozen=True):
    """How label values relate to structures and to the network's classes.

    Each label value is one class. A structure is most often one value, but an nnU-Net region spans several.
    """

    structures: dict[str, list[int]]
    unused_values: list[int] = []
    """Declared by the data set, but not among the chosen structures: background."""
    ignore_value: int | None = None

    @property
    def class_values(self) -> list[int]:
        return [0, *dict.fromkeys(value for values in self.structures.values() for value in values)]

    @property
    def class_count(self) -> int:
        """Also the index that marks a voxel as left out."""
        return len(self.class_values)

    def classes_of(self, structure: str) -> list[int]:
        return [self.class_values.index(value) for value in self.structures[structure]]

    def mask_of(self, structure: str, classes: np.ndarray) -> np.ndarray:
        first, *others = self.classes_of(structure)
        return np.isin(classes, [first, *others]) if others else classes == first

    def boxes(self, *class_maps: np.ndarray) -> dict[str, tuple[slice, ...]]:
        """The box around each structure that any of the maps holds, so that work on it need not touch the rest."""
        found = [ndimage.find_objects(classes, self.class_count - 1) for classes in class_maps]
        boxes = {}
        for name in self.structures:
            if own := [box for per_class in found for index in self.classes_of(name) if (box := per_class[index - 1])]:
                sides = zip(*own, strict=True)
                boxes[name] = tuple(
                    slice(min(one.start for one in side), max(one.stop for one in side)) for side in sides
                )
        return boxes

    def to_values(self, classes: np.ndarray) -> np.ndarray:
        if self.class_values == list(range(self.class_count)):
            return classes
        return np.array(self.class_values, np.min_scalar_type(max(self.class_values)))[classes]


class Normalisation(BaseModel, frozen=True):
    """One channel's. A window clips to [low, high], and then subtracts the mean and divides by the spread."""

    method: PhotometricNormalizationMethod
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    spread: float | None = None


class Level(BaseModel, frozen=True):
    """One resolution of the U-Net."""

    channels: int
    stride: Shape
    kernel: Shape
    convolutions: int


class SegmentationPlan(Plan):
    kind: ClassVar[str] = "segmentation"
    network_fields: ClassVar[tuple[str, ...]] = ("working_spacing", "normalisation", "levels")
    details: ClassVar[tuple[str, ...]] = ("stored_channels", "labels", "training_range")

    image_channels: list[str]
    stored_channels: list[str]
    ground_truth_ids: list[str]
    mask_id: str | None
    labels: Labels
    normalisation: list[Normalisation]
    working_spacing: Spacing
    crop_size: Shape
    levels: list[Level]
    """Empty where the user brings the network."""
    class_weights: list[float]
    mirror_left_right: bool
    augmentation_strength: float
    validation_subjects: int
    one_piece_structures: list[str]
    training_range: TrainingRange
