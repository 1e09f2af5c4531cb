"""Running every check that training would, and showing the data set."""

from collections import defaultdict
from pathlib import Path

import pandas as pd

from voxsight.app.decathlon import with_downloaded_data
from voxsight.app.run_folder import require_outputs_outside
from voxsight.app.training_run import check_and_plan
from voxsight.data.tables import write_table
from voxsight.errors import DatasetError, Fault, UserError, refuse
from voxsight.parallel.process import prepare_process
from voxsight.reports.overview import overview
from voxsight.reports.page import Section, write_page
from voxsight.reports.plots import report_style
from voxsight.terminal import say, warn
from voxsight.training.config import ModelConfigBase
from voxsight.training.pipeline import CheckedDataset


def check(config: ModelConfigBase) -> Path:
    """Write check.html and faults.csv into `output_to`, and return the page. Faults then raise a `DatasetError`."""
    config = with_downloaded_data(config.changed(max_time=None))
    prepare_process()
    require_outputs_outside(config)
    config.validate()
    pipeline, folder = config.pipeline, config.output_to.expanduser()
    faults: list[Fault] = []
    other_error = None
    try:
        check_and_plan(config)
    except DatasetError as error:
        faults = error.faults
    except UserError as error:
        other_error = error
    if "dataset" not in vars(pipeline) and other_error:
        raise other_error
    rows = [(fault.subject, str(fault.path or ""), fault.cause, fault.fix) for fault in faults]
    table = pd.DataFrame(rows, columns=["Subject", "File", "Cause", "Fix"])
    write_table(folder / "faults.csv", table)
    sections, headline = [Section("Faults", table=table)] * bool(faults), f"{len(faults) or 'No'} faults"
    with report_style():
        if "dataset" in vars(pipeline):
            headline += f" in {pipeline.dataset.table[pipeline.dataset.subject_column].nunique()} subjects"
            sections += [_duplicates(pipeline.dataset), *overview(pipeline.measures(), pipeline.thumbnail)]
        write_page(
            page := folder / "check.html",
            title="Data check",
            subtitle=type(config).__name__,
            headline=str(other_error or headline),
            warnings=pipeline.warnings,
            sections=sections,
        )
    for warning in pipeline.warnings:
        warn(warning)
    say(f"{headline}.\nPage: {page}")
    if other_error:
        raise other_error
    refuse(faults)
    return page


def _duplicates(dataset: CheckedDataset) -> Section:
    owners = defaultdict(list)
    for subject, keys in dataset.image_digests.items():
        for key in dict.fromkeys(keys):
            owners[key].append(subject)
    copies = [", ".join(subjects) for subjects in owners.values() if len(subjects) > 1]
    if not copies:
        return Section("Duplicates", "No two subjects have the same image.")
    return Section("Duplicates", "They are kept in one split.", pd.DataFrame({"Subjects with the same image": copies}))
