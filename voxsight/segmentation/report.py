"""The segmentation part of the report."""

from collections.abc import Callable

import pandas as pd
from matplotlib.figure import Figure

from voxsight.reports.page import Findings, Section
from voxsight.reports.plots import colour_of, new_figure, picture
from voxsight.segmentation.metrics import aggregate, mean_dice

_SUMMARY_COLUMNS = {
    "Structure": "Structure",
    "count": "Subjects",
    "DiceNumeric_mean": "Dice",
    "DiceNumeric_std": "Dice SD",
    "DiceNumeric_min": "Lowest Dice",
    "HD95_mm_mean": "HD95 (mm)",
    "MeanDistance_mm_mean": "Mean distance (mm)",
    "SurfaceDice_mean": "Surface Dice",
    "missed": "Missed",
    "false_positives": "False positives",
    "absent": "Absent",
}


def findings(scores: pd.DataFrame, draw_subject: Callable[[str], Figure] | None) -> Findings:
    """`draw_subject` is None where only the headline is wanted."""
    summary, dice = aggregate(scores), mean_dice(scores)
    headline = f"Mean Dice {dice:.3f} on {scores['Patient'].nunique()} test subjects"
    for count, what in ((summary["missed"].sum(), "missed"), (summary["false_positives"].sum(), "falsely found")):
        headline += f"; {count} structure{'' if count == 1 else 's'} {what}" if count else ""
    if draw_subject is None:
        return Findings(headline, {"Dice": dice})
    note = (
        "Means over subjects, measured on each scan's own grid. A structure that is missed or falsely found scores "
        "Dice 0 and the longest distance in its scan. One that is rightly absent is left out."
    )
    table = summary[list(_SUMMARY_COLUMNS)].rename(columns=_SUMMARY_COLUMNS)
    sections = [
        Section("Scores by structure", note, table, [picture(_distribution(scores), "Dice of each test subject")]),
        _examples(scores, draw_subject),
        Section("Scores by subject", table=scores.drop(columns="ImageDiagonal_mm"), is_folded=True),
    ]
    return Findings(headline, {"Dice": dice}, sections)


def _distribution(scores: pd.DataFrame) -> Figure:
    by_structure = list(scores.dropna(subset="Dice").groupby("Structure", sort=False)["Dice"])
    figure, (panel,) = new_figure(1, height=0.9 + 0.35 * len(by_structure))
    for row, (_, dice) in enumerate(by_structure):
        panel.plot(dice, [row] * len(dice), "o", color=colour_of(row), alpha=0.6, clip_on=False)
        panel.plot(dice.median(), row, "k|", markersize=16)
    panel.set_yticks(range(len(by_structure)), [name for name, _ in by_structure])
    panel.set(xlim=(0, 1), ylim=(len(by_structure) - 0.5, -0.5), xlabel="Dice (the bar is the median)")
    return figure


def _examples(scores: pd.DataFrame, draw_subject: Callable[[str], Figure]) -> Section:
    ranked = scores.groupby("Patient")["Dice"].mean().dropna().sort_values()
    ranks = {len(ranked) // 2: "Median", len(ranked) - 1: "Best", 0: "Worst"} if len(ranked) else {}
    pictures = [
        picture(draw_subject(ranked.index[rank]), f"{word}: {ranked.index[rank]}, Dice {ranked.iloc[rank]:.3f}")
        for rank, word in sorted(ranks.items())
    ]
    return Section("Contours", "Solid lines are the truth; dashed lines are the prediction.", pictures=pictures)
