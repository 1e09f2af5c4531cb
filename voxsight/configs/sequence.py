"""Recipes for sequences of visits."""

from voxsight.sequence.config import SequenceModelBase


class Sequence(SequenceModelBase):
    """A class or a number from a table with a row for each visit."""


class IcuMortality(SequenceModelBase):
    """Death in hospital from hourly intensive-care records, with the columns subject, hour and died."""

    sequence_column: str | None = "hour"
    label_value_column: list[str] = ["died"]
