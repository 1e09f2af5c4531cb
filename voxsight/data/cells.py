"""Numbers and blanks as people type them."""

import unicodedata

import numpy as np
import pandas as pd

_BLANKS = ["", "na", "n/a", "#n/a", "nan", "null", "<na>", "-", "?", "."]
_COMMA_NUMBER = r"[+-]?\d*,\d+(?:[eE][+-]?\d+)?"
_THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"
_MEANT_AS_NUMBER = r"[(<>~+\-\N{MINUS SIGN}$€£]? ?[\d.,'\s]*\d(?:[eE][+-]?\d+)?(?:[)-]|\s?[%€]|\s\w+)?"


def is_blank(cells: pd.Series) -> pd.Series:
    return cells.isin([cell for cell in cells.unique() if cell.casefold() in _BLANKS])


def parse_numbers(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The numbers, with NaN for blanks, and the cells that are neither.

    Decimal commas are read only where the column leaves no doubt: 1,234 alone could be either.
    """
    # A column has far fewer distinct values than rows.
    distinct = pd.Series(cells.unique(), dtype=object)
    text = distinct.str.replace("\N{MINUS SIGN}", "-")
    has_comma = text.str.fullmatch(_COMMA_NUMBER)
    if (has_comma & ~text.str.fullmatch(_THOUSANDS)).any() and not text.str.contains(r"\d\.\d").any():
        text = text.mask(has_comma, text.str.replace(",", "."))
    numbers = cells.map(dict(zip(distinct, pd.to_numeric(text, errors="coerce"), strict=True))).astype(float)
    return numbers, cells[numbers.isna() & ~is_blank(cells)]


def looks_numerical(cells: pd.Series) -> bool:
    """Whether most filled cells are meant as numbers, even if some, such as '<5' or '12 kg', cannot be read."""
    counts = cells[~is_blank(cells)].value_counts()
    is_number = counts.index.astype(str).str.fullmatch(_MEANT_AS_NUMBER)
    return bool(np.dot(is_number, counts) >= 0.8 * counts.sum())


def canonical(cell: str) -> str:
    """One spelling for a category: Male and male are one, and so are 1 and 1.0."""
    cell = unicodedata.normalize("NFKC", cell).removesuffix(".")
    whole, point, fraction = cell.replace(",", ".").partition(".")
    return whole if point and whole.removeprefix("-").isdigit() and not fraction.strip("0") else cell.casefold()
