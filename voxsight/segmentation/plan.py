"""All that segmentation decides before training. A model folder stores it, and prediction follows it."""

from typing import ClassVar

from pydantic import BaseModel

from voxsight.imaging.geometry import Shape, Spacing
from voxsight.segmentation.config import PhotometricNormalizationMethod
from voxsight.segmentation.familiarity import TrainingRange
from voxsight.segmentation.labels import Labels
from voxsight.training.plan import Plan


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
