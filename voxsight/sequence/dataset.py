"""From a table with a row for each visit to each subject's sequence."""

import numpy as np
import pandas as pd

from voxsight.data.cells import parse_numbers
from voxsight.data.tables import name_some
from voxsight.errors import Fault, refuse
from voxsight.scalar.dataset import CaseReader, Cases
from voxsight.sequence.config import SequenceModelBase

_ISO_DATE = r"\d{4}-\d\d-\d\d"


class VisitReader(CaseReader):
    """Keeps every visit, whatever its gaps and blanks."""

    config: SequenceModelBase

    def read(self) -> Cases:
        config, subject = self.config, self.layout.subject_column
        times = self._within_limits(self._times())
        order = pd.DataFrame({"subject": self.table[subject][times.index], "time": times})
        order = order.sort_values(["subject", "time"], kind="stable")
        if len(tied := order.loc[order.duplicated(), "subject"].unique()):
            self.warnings.append(
                f"Visits with the same {config.sequence_column} are kept in the table's order: {name_some(tied)}."
            )
        self.table = self.table.loc[order.index]
        by_subject = order.groupby("subject", sort=False)
        lengths, places = by_subject.size().reindex(self.subjects).to_numpy(), by_subject.cumcount()
        if config.sequence_target_positions is None:
            labels = [self.labels_from([self.table], "Give it one label, or set sequence_target_positions.")]
            visits = [lengths - 1]
        else:
            at = [order["time"] == position for position in config.sequence_target_positions]
            labels = [self.labels_from([self.table[rows]], "Give it one label for each position.") for rows in at]
            visits = [places[rows].groupby(order["subject"]).max().reindex(self.subjects).fillna(-1) for rows in at]
        subject_major = np.arange(len(labels) * len(self.subjects)).reshape(len(labels), -1).T.ravel()
        return self.cases(
            starts=np.concatenate([[0], lengths.cumsum()]),
            label_cells=pd.concat(labels).iloc[subject_major],
            target_visits_NP=np.array(visits, int).T,
            times_V=order["time"].to_numpy(),
        )

    def per_visit(self, values: pd.Series, channel: str | None) -> pd.Series:
        return values

    def _times(self) -> pd.Series:
        cells = self.table[self.config.sequence_column]
        if cells.str.match(_ISO_DATE).any():
            dates = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True)
            first_dates = dates.groupby(self.table[self.layout.subject_column]).transform("min")
            times = (dates - first_dates) / pd.Timedelta(days=1)
        else:
            times = parse_numbers(cells)[0]
        for row, cell in cells[~np.isfinite(times)].items():
            self.fault(row, f"Row {row} has '{cell}' for '{cells.name}'.", "Write a number, or a date as YYYY-MM-DD.")
        return times[np.isfinite(times)]

    def _within_limits(self, times: pd.Series) -> pd.Series:
        low, high = self.config.min_sequence_position_value, self.config.max_sequence_position_value
        kept = times[times.between(-np.inf if low is None else low, np.inf if high is None else high)]
        if left_out := len(times) - len(kept):
            self.warnings.append(f"{left_out} visits lie outside the minimum and maximum position, and are left out.")
        emptied = sorted(set(self.subjects) - set(self.table[self.layout.subject_column][kept.index]))
        cause, fix = "It has no visit between the minimum and maximum position.", "Widen them, or remove the subject."
        at_fault = {fault.subject for fault in self.faults}
        self.faults += [Fault(subject, self.path, cause, fix) for subject in emptied if subject not in at_fault]
        refuse(self.faults if kept.empty else [])
        self.subjects = sorted(set(self.subjects) - set(emptied))
        return kept
