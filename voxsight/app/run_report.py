"""Presenting a run: its plan in the terminal, and its report page."""

import pandas as pd
from rich.table import Table

from voxsight.app.run_folder import Run
from voxsight.data.modes import ModelExecutionMode
from voxsight.reports.page import Findings, Section, write_page
from voxsight.reports.plots import curves, picture
from voxsight.terminal import console, format_duration, say
from voxsight.training.config import ModelConfigBase
from voxsight.training.loop import Trainer
from voxsight.training.selection import BestEpoch

_PLAN_COLUMNS = ["Setting", "Value", "Why"]


def show_plan(run: Run, config: ModelConfigBase) -> None:
    say(f"Run: {run.folder}\n{_split_sizes(config)}. The plan:")
    if not console.is_terminal:
        say("\n".join(f"  {name}: {value} ({reason})" for name, value, reason in config.plan.rows()))
        return
    table = Table(box=None)
    for column, style in zip(_PLAN_COLUMNS, ("bold", "", "dim"), strict=True):
        table.add_column(column, style=style, overflow="fold")
    for row in config.plan.rows():
        table.add_row(*row)
    console.print(table, soft_wrap=False)


def write_report(run: Run, trainer: Trainer, best: BestEpoch, findings: Findings) -> None:
    config, history = trainer.config, trainer.state.history
    epochs = {split: pd.DataFrame([epoch[split] for epoch in history if split in epoch]) for split in ("Train", "Val")}
    metrics = list(dict.fromkeys(["loss", best.metric or "loss"]))
    choice = f"had the best {best.mode.value} {best.metric}, {best.value:.4f}" if best.metric else "was the last"
    story = (
        f"{len(history)} epochs in {format_duration(trainer.state.seconds)}. "
        f"Epoch {best.epoch} {choice}, and its weights are the model."
    )
    sections = [
        *findings.sections,
        Section("Training", story, pictures=[picture(curves(epochs, metrics, best.epoch or 0), "Learning curves")]),
        Section("The plan", table=pd.DataFrame(config.plan.rows(), columns=_PLAN_COLUMNS)),
    ]
    write_page(
        run.report,
        title=type(config).__name__,
        subtitle=f"{run.folder.name} · {_split_sizes(config)}",
        headline=findings.headline,
        warnings=config.pipeline.warnings,
        sections=sections,
    )


def _split_sizes(config: ModelConfigBase) -> str:
    train, val, test = (len(config.pipeline.subjects(mode)) for mode in ModelExecutionMode)
    return f"{train} training, {val} validation and {test} test subjects"
