"""Where each epoch's results go: CSV tables and TensorBoard."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from torch.utils.tensorboard import SummaryWriter

from voxsight.data.tables import as_csv, write_table


class DataframeLogger:
    """A CSV file that grows by the records added since the last flush."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows_written = 0
        self._columns: list[str] = []
        self._pending: list[dict[str, Any]] = []
        self._pending_tables: list[pd.DataFrame] = []

    def add_record(self, record: Mapping[str, Any]) -> None:
        self._pending.append(dict(record))

    def add_table(self, rows: pd.DataFrame) -> None:
        self._pending_tables.append(rows)

    def extend_last_record(self, values: Mapping[str, Any]) -> None:
        if not self._pending:
            self._pending.append({})
        self._pending[-1].update(values)

    def flush(self) -> None:
        tables = self._pending_tables + ([pd.DataFrame(self._pending)] if self._pending else [])
        if not tables:
            return
        rows = pd.concat(tables)
        if set(rows.columns) <= set(self._columns):
            with self.path.open("a", encoding="utf-8", newline="") as file:
                file.write(as_csv(rows.reindex(columns=self._columns), header=False))
            self.rows_written += len(rows)
        else:
            self._rewrite(pd.concat([self._read(self.rows_written), rows]) if self.rows_written else rows)
        self._pending, self._pending_tables = [], []

    def rewind(self, rows: int) -> None:
        """Drop what was written after a checkpoint, since it will be written again."""
        if rows and self.path.exists():
            self._rewrite(self._read(rows))
        else:
            self.path.unlink(missing_ok=True)

    def _read(self, rows: int) -> pd.DataFrame:
        table = pd.read_csv(self.path, dtype=str, keep_default_na=False, nrows=rows, encoding_errors="replace")
        return table.rename(columns=lambda name: name.removeprefix("'"))

    def _rewrite(self, table: pd.DataFrame) -> None:
        write_table(self.path, table)
        self._columns, self.rows_written = list(table.columns), len(table)


class MetricsDataframeLoggers:
    def __init__(self, outputs_folder: Path) -> None:
        folder = Path(outputs_folder)
        self.train_epoch_metrics = DataframeLogger(folder / "Train" / "epoch_metrics.csv")
        self.val_epoch_metrics = DataframeLogger(folder / "Val" / "epoch_metrics.csv")
        self.train_subject_metrics = DataframeLogger(folder / "Train" / "metrics.csv")
        self.val_subject_metrics = DataframeLogger(folder / "Val" / "metrics.csv")

    def close_all(self) -> None:
        for logger in vars(self).values():
            logger.flush()

    def row_counts(self) -> dict[str, int]:
        return {name: logger.rows_written for name, logger in vars(self).items()}

    def rewind(self, row_counts: Mapping[str, int]) -> None:
        for name, logger in vars(self).items():
            logger.rewind(row_counts.get(name, 0))


@dataclass
class SummaryWriters:
    train: SummaryWriter | None
    val: SummaryWriter | None

    @classmethod
    def open(cls, logs_folder: Path, first_epoch: int) -> "SummaryWriters":
        """TensorBoard hides whatever an earlier attempt wrote for `first_epoch` and later."""
        train, val = (SummaryWriter(str(logs_folder / name), purge_step=first_epoch) for name in ("train", "val"))
        return cls(train, val)

    def flush_all(self) -> None:
        for writer in filter(None, (self.train, self.val)):
            writer.flush()

    def close_all(self) -> None:
        for writer in filter(None, (self.train, self.val)):
            writer.close()
