"""The data and the method of a segmentation model, in the report's words."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from voxsight.imaging.geometry import by_axis
from voxsight.segmentation.catalogue import Catalogue
from voxsight.segmentation.config import SegmentationLoss, SegmentationModelBase
from voxsight.segmentation.postprocessing import PostProcessing
from voxsight.segmentation.survey import SubjectFacts


def of_subjects(facts: Sequence[SubjectFacts], structures: Iterable[str]) -> dict[str, object]:
    return {
        "Median spacing (mm; Z, Y, X)": by_axis(np.median([one.spacing_zyx for one in facts], axis=0)),
        "Median field of view (mm; Z, Y, X)": by_axis(np.median([one.looks.extent_mm for one in facts], axis=0)),
        **{f"With {name}": sum(name in one.structures for one in facts) for name in structures},
    }


def of_each_subject(catalogue: Catalogue, facts: Mapping[str, SubjectFacts]) -> pd.DataFrame:
    """A row for each subject. A structure that was not annotated has no volume, and an absent one has 0."""
    channels = [catalogue.stored_channels[index] for index in catalogue.channel_indices]
    rows = {}
    for subject, one in facts.items():
        row = {f"Spacing {axis} (mm)": mm for axis, mm in zip("ZYX", one.spacing_zyx, strict=True)}
        row |= {f"Extent {axis} (mm)": mm for axis, mm in zip("ZYX", one.looks.extent_mm, strict=True)}
        for name, level, spread in zip(channels, one.looks.level, one.looks.spread, strict=True):
            row |= {f"Mean of {name}": level * spread, f"Range of {name}": spread}
        for name in catalogue.labels.structures:
            total = sum(ml for members, ml in one.combinations if name in members)
            row[f"{name} (ml)"] = total if name in one.annotated else np.nan
        rows[subject] = row
    return pd.DataFrame.from_dict(rows, orient="index")


def of_method(config: SegmentationModelBase, post_processing: PostProcessing, *, has_custom_loss: bool) -> str:
    plan, losses = config.plan, [config.loss_type]
    if config.loss_type is SegmentationLoss.Mixture:
        losses = [part.loss_type for part in config.mixture_loss_components]
    widths = ", ".join(str(level.channels) for level in plan.levels)
    network = f"a U-Net with {widths} channels" if widths else "a custom network"
    return (
        f"Images were resampled to {by_axis(plan.working_spacing)} mm, normalised "
        f"({', '.join(dict.fromkeys(one.method.value for one in plan.normalisation))}) and segmented by {network}, "
        f"in overlapping windows of {' x '.join(map(str, plan.crop_size))} voxels. The loss was "
        f"{'custom' if has_custom_loss else ' plus '.join(loss.name for loss in losses)}. "
        f"Post-processing: {post_processing.describe()}. Scores were measured on each scan's own "
        f"grid, surface Dice with a tolerance of {config.surface_dice_tolerance_mm:g} mm."
    )
