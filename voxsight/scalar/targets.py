"""What a label column holds, and its cells as numbers for the network."""

import numpy as np
import pandas as pd

from voxsight.data.cells import canonical, looks_numerical, parse_numbers
from voxsight.errors import Fault, UserError
from voxsight.scalar.config import ScalarModelBase
from voxsight.scalar.plan import Target

_TRUTH = {"0": 0, "false": 0, "no": 0, "n": 0, "negative": 0, "1": 1, "true": 1, "yes": 1, "y": 1, "positive": 1}
_MOST_CLASSES = 200


def find_target(config: ScalarModelBase, cells: pd.Series) -> Target:
    column, filled = str(cells.name), cells[cells != ""]
    if filled.empty:
        raise UserError(f"'{column}' holds no label. Check label_value_column, and any channels or positions.")
    names = config.class_names or []
    own_name = names[0] if len(names) == 1 else column
    if config.is_regression(column):
        return Target(column=column, kind="regression", outputs=[own_name])
    is_multi_label = filled.str.contains("|", regex=False).any() if config.multi_label is None else config.multi_label
    words = [word for cell in sorted(filled.unique()) for word in _words(cell)]
    spellings = {canonical(word): word for word in reversed(words)}
    if not is_multi_label and len(names) < 2 and spellings.keys() <= _TRUTH.keys():
        return Target(column=column, kind="binary", outputs=[own_name])
    classes = names if len(names) > 1 else _found_classes(column, spellings)
    prefix = f"{column}=" if len(config.label_value_column) > 1 else ""
    if len(classes) == 2 and not is_multi_label:
        return Target(column=column, kind="binary", outputs=[f"{column}={classes[1]}"], classes=classes)
    kind = "multi-label" if is_multi_label else "multi-class"
    return Target(column=column, kind=kind, outputs=[prefix + name for name in classes], classes=classes)  # type: ignore[arg-type]


def encode_labels(target: Target, cells: pd.Series, faults: list[Fault]) -> np.ndarray:
    """A row of the target's outputs for each cell: NaN where there is no label. `cells` is indexed by subject."""
    if target.kind == "regression":
        numbers, unreadable = parse_numbers(cells)
        for subject, cell in pd.concat([unreadable, cells[np.isinf(numbers)]]).items():
            faults.append(Fault(subject, None, f"Its '{target.column}' is '{cell}'.", "Write a number such as 1234.5."))
        return numbers.replace([np.inf, -np.inf], np.nan).to_numpy()[:, None]
    # A class is written as its name, or as its place among the names unless those are numbers too.
    are_words = not any(name.isdigit() for name in target.classes)
    places = {str(place): place for place in range(len(target.classes)) if are_words}
    index_of = places | {canonical(name): place for place, name in enumerate(target.classes)} or _TRUTH
    rows = {}
    for cell in cells.unique():
        indices = [index_of.get(canonical(word), -1) for word in _words(cell)]
        rows[cell] = np.full(len(target.outputs), np.nan)
        if -1 in indices or (len(indices) > 1 and target.kind != "multi-label"):
            fix = f"Write one of {target.classes}."
            faults += [
                Fault(name, None, f"Its '{target.column}' is '{cell}'.", fix) for name in cells.index[cells == cell]
            ]
        elif indices or target.kind == "multi-label":
            rows[cell][:] = indices if target.kind == "binary" else np.isin(range(len(target.outputs)), indices)
    return np.array([rows[cell] for cell in cells])


def _words(cell: str) -> list[str]:
    return [word.strip() for word in cell.split("|") if word.strip()]


def _found_classes(column: str, spellings: dict[str, str]) -> list[str]:
    are_whole = all(word.removeprefix("-").isdigit() for word in spellings)
    if len(spellings) > _MOST_CLASSES or (not are_whole and looks_numerical(pd.Series(list(spellings)))):
        raise UserError(
            f"'{column}' has {len(spellings)} different values, such as '{max(spellings.values(), key=len)}'. "
            "If they are measurements, use --model=Regression or --regression_columns. "
            "If they are classes, list them in --class_names."
        )
    if len(spellings) < 2:
        raise UserError(f"Every subject has the same '{column}', so there is nothing to learn.")
    return sorted(spellings, key=int) if are_whole else [spellings[word] for word in sorted(spellings)]
