"""Scores of a label map against the truth, in mm on the scan's own grid. docs/metrics.md defines them."""

import math

import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial import KDTree

from voxsight.imaging.geometry import Grid, bounding_box
from voxsight.segmentation.plan import Labels

DISTANCES = ["HausdorffDistance_mm", "MeanDistance_mm", "HD95_mm"]
_SCORES = ["Dice", *DISTANCES, "SurfaceDice"]
_TRUE_ML, _PREDICTED_ML, _DIAGONAL = "TrueVolume_ml", "PredictedVolume_ml", "ImageDiagonal_mm"


def score_subject(
    subject: str, predicted_ZYX: np.ndarray, truth_ZYX: np.ndarray, grid: Grid, labels: Labels, tolerance_mm: float
) -> list[dict[str, object]]:
    """One row for each structure, from two maps of classes."""
    predicted_ZYX = np.where(truth_ZYX == labels.class_count, 0, predicted_ZYX)
    diagonal_mm = float(np.linalg.norm(np.multiply(grid.shape_zyx, grid.spacing_zyx)))
    rows = []
    for structure in labels.structures:
        masks = (labels.mask_of(structure, classes_ZYX) for classes_ZYX in (predicted_ZYX, truth_ZYX))
        scores = score_masks(*masks, grid=grid, tolerance_mm=tolerance_mm)
        rows.append({"Patient": subject, "Structure": structure, **scores, _DIAGONAL: diagonal_mm})
    return rows


def score_masks(
    predicted_ZYX: np.ndarray, truth_ZYX: np.ndarray, *, grid: Grid, tolerance_mm: float
) -> dict[str, float]:
    predicted, true = np.count_nonzero(predicted_ZYX), np.count_nonzero(truth_ZYX)
    if predicted and true:
        box = bounding_box(predicted_ZYX | truth_ZYX)
        ours, theirs = (_surface_mm(mask[box], grid) for mask in (predicted_ZYX, truth_ZYX))
        directed = [KDTree(target).query(source)[0] for source, target in ((ours, theirs), (theirs, ours))]
        both = np.concatenate(directed)
        scores = [
            2 * np.count_nonzero(predicted_ZYX[box] & truth_ZYX[box]) / (predicted + true),
            both.max(),
            both.mean(),
            max(np.percentile(distances, 95) for distances in directed),
            (both <= tolerance_mm + 1e-6).mean(),
        ]
    else:
        scores = [0.0, math.inf, math.inf, math.inf, 0.0] if predicted or true else [math.nan] * len(_SCORES)
    volumes = {_TRUE_ML: true * grid.voxel_ml, _PREDICTED_ML: predicted * grid.voxel_ml}
    return dict(zip(_SCORES, map(float, scores), strict=True)) | volumes


def aggregate(scores: pd.DataFrame) -> pd.DataFrame:
    """One row for each structure. A miss or a false positive counts as the longest distance that its scan allows."""
    bounded = scores.assign(**{name: scores[name].clip(upper=scores[_DIAGONAL]) for name in DISTANCES})
    rows = []
    for structure, part in bounded.rename(columns={"Dice": "DiceNumeric"}).groupby("Structure", sort=False):
        is_true, is_predicted = part[_TRUE_ML] > 0, part[_PREDICTED_ML] > 0
        row = {"Structure": structure, "count": (is_true | is_predicted).sum()}
        for name in ("DiceNumeric", *_SCORES[1:]):
            row |= {f"{name}_{statistic}": part[name].agg(statistic) for statistic in ("mean", "std", "min", "max")}
        row["missed"], row["false_positives"] = (is_true & ~is_predicted).sum(), (~is_true & is_predicted).sum()
        rows.append(row | {"absent": (~is_true & ~is_predicted).sum()})
    return pd.DataFrame(rows)


def mean_dice(scores: pd.DataFrame) -> float:
    """The mean over structures of the mean over subjects."""
    return float(scores.groupby("Structure")["Dice"].mean().mean())


def _surface_mm(mask_ZYX: np.ndarray, grid: Grid) -> np.ndarray:
    """The centres of the voxels that have a face on the outside. A 2D image has an outline, not two faces."""
    neighbours = ndimage.generate_binary_structure(3, 1)[
        tuple(slice(1, 2) if n == 1 else slice(3) for n in grid.shape_zyx)
    ]
    surface_ZYX = mask_ZYX & ~ndimage.binary_erosion(mask_ZYX, neighbours)
    return np.argwhere(surface_ZYX) @ grid.index_zyx_to_ras_mm[:3, :3].T
