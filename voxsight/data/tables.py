"""Reading the tables that users write, and writing the ones that they open."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

import pandas as pd

from voxsight.errors import FileError, did_you_mean
from voxsight.files import atomic_path

SUBJECT = "subject"

# Ten million rows of a hundred characters.
MAX_TABLE_BYTES = 2**30

_MOST_NAMED = 8
_SUMMARY_ROWS = ("total", "totals", "grand total", "sum", "mean", "average")
_SEPARATORS = ",;\t"
# What a spreadsheet would run as a formula. A signed number is not one.
_FORMULA = r"(?![+-](?:inf|[\d.]+(?:[eE][+-]?\d+)?)$)[=+\-@\t\r]"


def read_table(path: Path, required: Sequence[str] = (), optional: Sequence[str] = ()) -> pd.DataFrame:
    """Every cell as text, without the spaces around it. The index is the row number that a spreadsheet shows."""
    try:
        _check_size(path)
        with pd.io.common.get_handle(path, "r", encoding="utf-8-sig", compression="infer") as opened:
            text = opened.handle.read()
    except UnicodeError as error:
        raise FileError(path, "The table is not UTF-8 text.", "Save it as 'CSV UTF-8'.") from error
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        raise FileError(path, f"The table cannot be read ({error}).", "Check the path.") from error
    first_line = re.search(r"[^\r\n]*\w[^\r\n]*", text)
    separator = max(_SEPARATORS, key=first_line[0].count) if first_line else ","
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=separator != "\t", strict=True
    )
    try:
        cells_by_row = ((number, [cell.strip() for cell in row]) for number, row in enumerate(reader, start=1))
        rows = {number: cells for number, cells in cells_by_row if any(cells)}
    except csv.Error as error:
        raise FileError(path, f"Line {reader.line_num} is not valid CSV ({error}).", "Check its quotes.") from error
    if len(rows) < 2:
        raise FileError(path, "The table has no rows.", "Add a header and one row or more.")
    header = _spelt_like(rows.pop(next(iter(rows))), [*required, *optional])
    require_columns(path, header, required)
    _check_layout(path, header, rows)
    table = pd.DataFrame(list(rows.values()), index=list(rows), dtype=object).reindex(columns=range(len(header)))
    table = table.fillna("").set_axis(header, axis="columns")
    table = table[[name for name in header if name]]
    # Undo `as_csv`. Looking at every cell takes seconds in a large table, so look at the text first.
    return table.replace(f"^'(?={_FORMULA})", "", regex=True) if re.search(r"'[=+\-@]", text) else table


def require_columns(path: Path, present: Iterable[str], required: Iterable[str]) -> None:
    columns = [name for name in present if name]
    if missing := [name for name in required if name not in columns]:
        cause = f"The header has no column {', '.join(map(repr, missing))}; it has {', '.join(map(repr, columns))}."
        raise FileError(path, cause + did_you_mean(missing[0], columns), "The first row must name the columns.")


def require_filled(path: Path, table: pd.DataFrame, column: str) -> None:
    if len(blank := table.index[table[column] == ""]):
        rows = ", ".join(map(str, blank[:20]))
        raise FileError(path, f"'{column}' is blank in row {rows}.", "Fill it in on every row, or remove the row.")


def require_no_summary(path: Path, table: pd.DataFrame, column: str) -> None:
    if (last := table[column].iloc[-1]).casefold().rstrip(":") in _SUMMARY_ROWS:
        raise FileError(path, f"Its last row, '{last}', is a summary and not a subject.", "Remove that row.")


def name_some(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(str, names[:_MOST_NAMED])) + more


def path_in(folder: Path, cell: str) -> Path:
    """A path from a table, with either kind of slash."""
    return folder / PureWindowsPath(cell).as_posix()


def as_csv(table: pd.DataFrame, *, header: bool = True) -> str:
    """CSV text in which a cell that looks like a formula gets an apostrophe, so that it stays text."""
    escaped = table.replace(f"^(?={_FORMULA})", "'", regex=True)
    escaped.columns = [re.sub(f"^(?={_FORMULA})", "'", str(name)) for name in table.columns]
    return escaped.to_csv(index=False, header=header, lineterminator="\n")


def write_table(path: Path, table: pd.DataFrame) -> None:
    with atomic_path(path) as partial:
        partial.write_text(as_csv(table), encoding="utf-8", newline="")


def _check_size(path: Path) -> None:
    with pd.io.common.get_handle(path, "rb", compression="infer", is_text=False) as opened:
        opened.handle.seek(MAX_TABLE_BYTES)
        if opened.handle.read(1):
            cause = f"The table holds more than {MAX_TABLE_BYTES // 2**30} GB of text."
            raise FileError(path, cause, "Remove the columns or rows that the model does not use.")


def _spelt_like(header: list[str], known: Sequence[str]) -> list[str]:
    by_folded = {name.casefold(): name for name in known if name not in header}
    return [by_folded.get(name.casefold(), name) for name in header]


def _check_layout(path: Path, header: list[str], rows: dict[int, list[str]]) -> None:
    if repeated := sorted({name for name in header if name and header.count(name) > 1}):
        raise FileError(path, f"The header repeats {', '.join(map(repr, repeated))}.", "Give each column its own name.")
    named = max(position for position, name in enumerate(header) if name) + 1
    for number, cells in rows.items():
        if any(cells[named:]):
            fix = "Name every column, and put quotes around cells that hold the separator."
            raise FileError(path, f"Row {number} has more cells than the header.", fix)
        if cells == header:
            raise FileError(path, f"Row {number} repeats the header.", "Remove that row.")
