"""The shipped recipes. Each is a short subclass; the planner does the rest."""

from voxsight.configs.segmentation import HeadAndNeck, Hippocampus, Prostate, Segmentation

__all__ = ["HeadAndNeck", "Hippocampus", "Prostate", "Segmentation"]
