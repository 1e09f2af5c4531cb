"""Table columns as network inputs. Scales and categories come from the training split alone."""

from collections import Counter

import numpy as np

from voxsight.imaging.intensities import IQR_OF_A_NORMAL
from voxsight.scalar.plan import Scale

_MOST_CATEGORIES = 200
_KNEE = 2.0


def fit_scale(values: np.ndarray) -> Scale:
    """The median and a spread that a mistyped value does not move."""
    values = values[~np.isnan(values)]
    if not values.size:
        return Scale(centre=0.0, spread=1.0)
    lowest, low, median, high, highest = np.percentile(values, [1, 25, 50, 75, 99])
    spread = (high - low) / IQR_OF_A_NORMAL or (highest - lowest) / 2
    return Scale(centre=median, spread=spread or values.std() or 1.0)


def fit_categories(cells: np.ndarray) -> list[str]:
    return sorted(name for name, _ in Counter(sorted(cells[cells != ""])).most_common(_MOST_CATEGORIES))


def encode_numbers(numbers_VF: np.ndarray, scales: list[Scale]) -> np.ndarray:
    """Standardised, with long tails compressed. Blanks stay NaN."""
    standard_VF = (numbers_VF - [scale.centre for scale in scales]) / [scale.spread for scale in scales]
    return (_KNEE * np.arcsinh(standard_VF / _KNEE)).clip(-10, 10).astype(np.float32)


def encode_categories(categories_VF: np.ndarray, categories: list[list[str]]) -> np.ndarray:
    """Each cell's place among its column's categories: -1 if it is blank, or was never seen in training."""
    codes_VF = np.empty(categories_VF.shape, int)
    for column, names in enumerate(categories):
        place_of = {name: place for place, name in enumerate(names)}
        codes_VF[:, column] = [place_of.get(cell, -1) for cell in categories_VF[:, column]]
    return codes_VF
