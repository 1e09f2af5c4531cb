"""Scans with the truth and the prediction drawn on them."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from voxsight.reports.plots import colour_of, new_figure
from voxsight.segmentation.plan import Labels, SegmentationPlan
from voxsight.segmentation.subjects import Scan

# Per axis that is cut: the plane's name, and the letters at its left, right, top and bottom.
_PLANES = {0: ("Axial", "RLAP"), 1: ("Coronal", "RLSI"), 2: ("Sagittal", "APSI")}


def overlay_strip(
    image_ZYX: np.ndarray, truth_ZYX: np.ndarray, predicted_ZYX: np.ndarray, plan: SegmentationPlan
) -> np.ndarray:
    """The truth beside the prediction on one slice, as RGB pixels."""
    count = plan.labels.class_count
    axis = int(np.argmin(image_ZYX.shape)) if 1 in image_ZYX.shape else 0
    index = _fullest_slice((truth_ZYX > 0) & (truth_ZYX < count), axis)
    grey_YX1 = _windowed(image_ZYX.take(index, axis))[..., None]
    palette = np.array([(0, 0, 0), *map(colour_of, range(count - 1)), (0, 0, 0)])
    maps = (classes_ZYX.take(index, axis) for classes_ZYX in (truth_ZYX, predicted_ZYX))
    return np.hstack([np.where(plane[..., None] > 0, (grey_YX1 + palette[plane]) / 2, grey_YX1) for plane in maps])


def contour_figure(scan: Scan, truth_ZYX: np.ndarray, predicted_ZYX: np.ndarray, labels: Labels) -> Figure:
    """Three planes through the structures, to scale."""
    box = scan.content_box
    image_ZYX, truth_ZYX, predicted_ZYX = scan.image.voxels_CZYX[0][box], truth_ZYX[box], predicted_ZYX[box]
    cuts = [axis for axis in _PLANES if 1 not in np.delete(image_ZYX.shape, axis)] or [0]
    figure, panels = new_figure(len(cuts), height=3.4)
    for axis, panel in zip(cuts, panels, strict=True):
        index = _fullest_slice(((truth_ZYX > 0) & (truth_ZYX < labels.class_count)) | (predicted_ZYX > 0), axis)
        rows_mm, columns_mm = np.delete(scan.image.grid.spacing_zyx, axis)
        plane, truth, predicted = (array.take(index, axis) for array in (image_ZYX, truth_ZYX, predicted_ZYX))
        origin = "lower" if axis else "upper"
        panel.imshow(_windowed(plane, truth > 0), cmap="gray", aspect=rows_mm / columns_mm, origin=origin)  # type: ignore[arg-type]
        for number, structure in enumerate(labels.structures):
            for classes, style in ((truth, "solid"), (predicted, "dashed")):
                if (mask := labels.mask_of(structure, classes)).any() and min(mask.shape) > 1:
                    panel.contour(mask, [0.5], colors=[colour_of(number)], linestyles=style, linewidths=1.2)
        name, letters = _PLANES[axis]
        panel.set_axis_off()
        if scan.image.grid.is_placed:
            panel.set_title(name)
            for letter, (x, y) in zip(letters, [(0.04, 0.5), (0.96, 0.5), (0.5, 0.94), (0.5, 0.06)], strict=True):
                panel.text(x, y, letter, color="yellow", ha="center", va="center", transform=panel.transAxes)
    lines = [Line2D([], [], color=colour_of(number)) for number in range(len(labels.structures))]
    figure.legend(lines, list(labels.structures), loc="outside lower center", ncols=min(len(lines), 7), frameon=False)
    return figure


def _fullest_slice(mask_ZYX: np.ndarray, axis: int) -> int:
    areas = mask_ZYX.sum(axis=tuple(other for other in range(3) if other != axis))
    return int(areas.argmax()) if areas.any() else len(areas) // 2


def _windowed(plane: np.ndarray, focus: np.ndarray | None = None) -> np.ndarray:
    """Grey values from 0 to 1, with most contrast around the values in focus."""
    low, high = np.percentile(plane := plane.astype(np.float32), [1, 99])
    if focus is not None and focus.any():
        near_low, near_high = np.percentile(plane[focus], [5, 95])
        if span := near_high - near_low:
            low, high = max(low, near_low - span), min(max(high, near_high), near_high + span)
    return ((plane - low) / max(high - low, 1e-6)).clip(0, 1)
