"""Noticing a scan that is unlike the training data, where a model's output deserves no trust."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

from voxsight.imaging.geometry import by_axis
from voxsight.imaging.intensities import sample_of

_SIZE_FACTOR = 1.5
# Scans that are scaled by themselves may differ far more in their values than CT may.
_SPREAD_FACTOR = {True: 1.5, False: 10.0}
_SHIFT_IN_SPREADS = 0.25


class Looks(BaseModel, frozen=True):
    spacing_mm: list[float]
    extent_mm: list[float]
    spread: list[float]
    """Per channel, from the 1st to the 99th percentile."""
    level: list[float]
    """Per channel, the mean in units of that spread."""

    @classmethod
    def of(cls, content_CZYX: np.ndarray, spacing_zyx: Sequence[float]) -> "Looks":
        samples_CN = np.array([sample_of(channel, 20_000) for channel in content_CZYX], float)
        low, high = np.percentile(samples_CN, [1, 99], axis=1)
        level = samples_CN.clip(low[:, None], high[:, None]).mean(1) / np.where(high > low, high - low, 1)
        extent = np.multiply(content_CZYX.shape[1:], spacing_zyx)
        return cls(
            spacing_mm=list(spacing_zyx), extent_mm=extent.tolist(), spread=(high - low).tolist(), level=level.tolist()
        )


class TrainingRange(BaseModel, frozen=True):
    lowest: Looks
    highest: Looks

    @classmethod
    def of(cls, scans: Sequence[Looks]) -> "TrainingRange":
        columns = {name: np.array([getattr(scan, name) for scan in scans]) for name in Looks.model_fields}
        return cls(
            lowest=Looks(**{name: values.min(0).tolist() for name, values in columns.items()}),
            highest=Looks(**{name: values.max(0).tolist() for name, values in columns.items()}),
        )

    def differences(self, scan: Looks, is_absolute: Sequence[bool]) -> list[str]:
        """`is_absolute` says for each channel whether its values mean the same in every scan."""

        def is_outside(name: str, factor: ArrayLike = 1.0, margin: float = 0.0) -> bool:
            value, low, high = (np.array(getattr(looks, name)) for looks in (scan, self.lowest, self.highest))
            factor = np.array(factor)
            return bool(((value < low / factor - margin) | (value > high * factor + margin)).any())

        def sizes(name: str) -> str:
            value, low, high = (by_axis(getattr(one, name)) for one in (scan, self.lowest, self.highest))
            return f"{value} mm, where training had {low} to {high}"

        has_odd_spread = is_outside("spread", [_SPREAD_FACTOR[absolute] for absolute in is_absolute])
        flags = {
            f"spacing of {sizes('spacing_mm')}": is_outside("spacing_mm", _SIZE_FACTOR),
            f"field of view of {sizes('extent_mm')}": is_outside("extent_mm", _SIZE_FACTOR),
            "intensities unlike those in training": has_odd_spread or is_outside("level", margin=_SHIFT_IN_SPREADS),
        }
        return [text for text, applies in flags.items() if applies]
