"""The shipped recipes. Each is a short subclass; the planner does the rest."""

from voxsight.configs.scalar import Classification, Glaucoma, MedMnist, Regression
from voxsight.configs.segmentation import HeadAndNeck, Hippocampus, Prostate, Segmentation
from voxsight.configs.sequence import IcuMortality, Sequence

__all__ = [
    "Classification",
    "Glaucoma",
    "HeadAndNeck",
    "Hippocampus",
    "IcuMortality",
    "MedMnist",
    "Prostate",
    "Regression",
    "Segmentation",
    "Sequence",
]
