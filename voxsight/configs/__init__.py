"""The shipped recipes. Each is a short subclass; the planner does the rest."""

from voxsight.configs.innereye import HeadAndNeckPaper, HelloWorld, Lung, ProstatePaper
from voxsight.configs.scalar import Classification, Glaucoma, MedMnist, Regression
from voxsight.configs.segmentation import HeadAndNeck, Hippocampus, Prostate, Segmentation
from voxsight.configs.sequence import IcuMortality, Sequence

__all__ = [
    "Classification",
    "Glaucoma",
    "HeadAndNeck",
    "HeadAndNeckPaper",
    "HelloWorld",
    "Hippocampus",
    "IcuMortality",
    "Lung",
    "MedMnist",
    "Prostate",
    "ProstatePaper",
    "Regression",
    "Segmentation",
    "Sequence",
]
