"""Scans with the truth and the prediction drawn on them."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy import ndimage

from voxsight.imaging.planes import fullest_slice, middle_slice
from voxsight.reports.plots import colour_of, new_figure
from voxsight.segmentation.labels import Annotation
from voxsight.segmentation.plan import SegmentationPlan
from voxsight.segmentation.subjects import Scan

# Per axis that is cut: the plane's name, and the letters at its left, right, top and bottom.
_PLANES = {0: ("Axial", "RLAP"), 1: ("Coronal", "RLSI"), 2: ("Sagittal", "APSI")}


def overlay_strip(
    image_ZYX: np.ndarray, truth_ZYX: np.ndarray, predicted_ZYX: np.ndarray, plan: SegmentationPlan
) -> np.ndarray:
    """The truth beside the prediction on one slice, as RGB pixels."""
    count = plan.labels.class_count
    axis = middle_slice(image_ZYX.shape)[0]
    index = fullest_slice((truth_ZYX > 0) & (truth_ZYX < count), axis)
    grey_YX1 = _windowed(image_ZYX.take(index, axis))[..., None]
    palette = np.array([(0, 0, 0), *map(colour_of, range(count - 1)), (0, 0, 0)])
    maps = (classes_ZYX.take(index, axis) for classes_ZYX in (truth_ZYX, predicted_ZYX))
    return np.hstack([np.where(plane[..., None] > 0, (grey_YX1 + palette[plane]) / 2, grey_YX1) for plane in maps])


def outlined(plane: np.ndarray, masks: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
    """A slice as RGB pixels, with the edge of each mask in the colour of its number."""
    pixels = np.repeat(_windowed(plane)[..., None], 3, axis=-1)
    for mask, number in zip(masks, numbers, strict=True):
        pixels[mask & ~ndimage.binary_erosion(mask)] = colour_of(number)
    return pixels


def contour_figure(scan: Scan, truth: Annotation, predicted: Annotation, names: Sequence[str]) -> Figure:
    """Three planes through the structures, to scale."""
    box = scan.content_box
    image_ZYX, truth_ZYX, predicted_ZYX = scan.image.voxels_CZYX[0][box], truth.codes_ZYX[box], predicted.codes_ZYX[box]
    # Through the structures within any that encloses the others.
    sizes = {name: np.count_nonzero(truth.mask(name, truth.box(name) or slice(0))) for name in truth.structures}
    largest = max(sizes, key=sizes.__getitem__)
    inner = [name for name in sizes if name != largest or sizes[name] < 10 * (sum(sizes.values()) - sizes[name])]
    focus_ZYX = np.logical_or.reduce([truth.mask(name)[box] for name in inner or sizes])
    cuts = [axis for axis in _PLANES if 1 not in np.delete(image_ZYX.shape, axis)] or [0]
    figure, panels = new_figure(len(cuts), height=3.4)
    for axis, panel in zip(cuts, panels, strict=True):
        index = fullest_slice(focus_ZYX if focus_ZYX.any() else predicted_ZYX, axis)
        rows_mm, columns_mm = np.delete(scan.image.grid.spacing_zyx, axis)
        plane, focus, *codes = (array.take(index, axis) for array in (image_ZYX, focus_ZYX, truth_ZYX, predicted_ZYX))
        origin = "lower" if axis else "upper"
        panel.imshow(_windowed(plane, focus), cmap="gray", aspect=rows_mm / columns_mm, origin=origin)  # type: ignore[arg-type]
        for number, structure in enumerate(names):
            for own, found, style in zip(codes, (truth, predicted), ("solid", "dashed"), strict=True):
                if (mask := np.isin(own, found.structures.get(structure, []))).any() and min(mask.shape) > 1:
                    panel.contour(mask, [0.5], colors=[colour_of(number)], linestyles=style, linewidths=1.2)
        name, letters = _PLANES[axis]
        panel.set_axis_off()
        if scan.image.grid.is_placed:
            panel.set_title(name)
            for letter, (x, y) in zip(letters, [(0.04, 0.5), (0.96, 0.5), (0.5, 0.94), (0.5, 0.06)], strict=True):
                panel.text(x, y, letter, color="yellow", ha="center", va="center", transform=panel.transAxes)
    lines = [Line2D([], [], color=colour_of(number)) for number in range(len(names))]
    figure.legend(lines, names, loc="outside lower center", ncols=min(len(lines), 7), frameon=False)
    return figure


def _windowed(plane: np.ndarray, focus: np.ndarray | None = None) -> np.ndarray:
    """Grey values from 0 to 1, with most contrast around the values in focus."""
    low, high = np.percentile(plane := plane.astype(np.float32), [1, 99])
    if focus is not None and focus.any():
        near_low, near_high = np.percentile(plane[focus], [5, 95])
        if span := near_high - near_low:
            low, high = max(low, near_low - span), min(max(high, near_high), near_high + span)
    return ((plane - low) / max(high - low, 1e-6)).clip(0, 1)
