"""Figures for the report. They are drawn without pyplot, so no screen is needed and no global state is touched."""

import base64
import io
from collections.abc import Mapping
from contextlib import AbstractContextManager

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from voxsight.reports.page import Picture

_WIDTH_INCHES = 9.5


def report_style() -> AbstractContextManager[None]:
    # A name with dollar signs in it is text, not a formula.
    return matplotlib.rc_context(
        {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    )


def new_figure(panels: int, *, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
    return figure, list(figure.subplots(1, panels, squeeze=False)[0])


def new_grid(panels: int, *, columns: int, row_height: float) -> tuple[Figure, list[Axes]]:
    rows = -(-panels // columns)
    figure = Figure(figsize=(_WIDTH_INCHES, rows * row_height))
    margin = 0.2 / rows
    figure.subplots_adjust(0.02, margin, 0.98, 1 - margin, wspace=0.12, hspace=0.55 if columns < 6 else 0.25)
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(panels)]


def picture(figure: Figure, caption: str) -> Picture:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return Picture(caption, base64.b64encode(png.getvalue()).decode())


def colour_of(number: int) -> tuple[float, float, float]:
    """Ten strong colours, and then their pale twins."""
    return matplotlib.colormaps["tab20"](2 * (number % 10) + number // 10 % 2)[:3]


def curves(epochs_by_split: Mapping[str, pd.DataFrame], metrics: list[str], best_epoch: int) -> Figure:
    figure, panels = new_figure(len(metrics), height=2.8)
    for metric, panel in zip(metrics, panels, strict=True):
        for split, epochs in epochs_by_split.items():
            if metric in epochs:
                panel.plot(epochs["epoch"], epochs[metric], marker=".", label=split)
        panel.axvline(best_epoch, color="grey", linestyle=":", label="Chosen epoch")
        panel.set(title=metric, xlabel="Epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panels[0].legend(frameon=False)
    return figure
