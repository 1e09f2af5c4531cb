"""Finding an input column that simply gives the label away."""

import numpy as np
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.tree import DecisionTreeRegressor

from voxsight.scalar.plan import ScalarPlan

_FEWEST_SUBJECTS, _MOST_SUBJECTS = 12, 2000
_SUSPICIOUS_SHARE = 0.95


def leak_warnings(plan: ScalarPlan, columns_FN: np.ndarray, labels_NO: np.ndarray) -> list[str]:
    """`columns_FN` holds the numerical columns, and then the codes of the categorical ones."""
    return [
        f"'{source}' alone gives away '{target.column}'. If it would not be known at the time of prediction, the "
        "scores mean nothing: name the inputs without it in numerical_columns and categorical_columns."
        for source, values_N in zip([*plan.layout.numerical, *plan.layout.categorical], columns_FN, strict=True)
        for target, part in plan.target_slices()
        if _gives_away(values_N, labels_NO[:, part])
    ]


def _gives_away(values_N: np.ndarray, labels_NO: np.ndarray) -> bool:
    """Whether this column alone, blanks included, explains nearly all of the label in subjects that it has not seen."""
    known = np.flatnonzero(~np.isnan(labels_NO).any(1))
    known = np.random.default_rng(0).permutation(known)[:_MOST_SUBJECTS]
    labels_NO, values_N1 = labels_NO[known], np.nan_to_num(values_N[known, None], nan=-1e3)
    if len(known) < _FEWEST_SUBJECTS or not labels_NO.var(0).any():
        return False
    guesses = cross_val_predict(DecisionTreeRegressor(random_state=0), values_N1, labels_NO, cv=KFold(4))
    squared_error = ((guesses.reshape(labels_NO.shape) - labels_NO) ** 2).mean()
    return squared_error <= (1 - _SUSPICIOUS_SHARE) * labels_NO.var(0).mean()
