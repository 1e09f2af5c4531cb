"""The segmentation part of the page that `check` writes."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from voxsight.segmentation.catalogue import Catalogue
from voxsight.segmentation.survey import SubjectFacts


def measures(catalogue: Catalogue, facts: Mapping[str, SubjectFacts]) -> pd.DataFrame:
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
