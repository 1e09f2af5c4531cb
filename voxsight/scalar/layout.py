"""Deciding which columns and rows of a table are inputs."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from voxsight.data.cells import is_blank, looks_numerical
from voxsight.data.sources import SOURCE, DataSource
from voxsight.data.splits import GROUP_COLUMNS
from voxsight.data.tables import path_in
from voxsight.errors import UserError, did_you_mean
from voxsight.imaging.dicom_files import holds_dicom
from voxsight.imaging.formats import image_suffix, is_dicom
from voxsight.scalar.config import ScalarModelBase
from voxsight.scalar.plan import Layout, Source

_NEVER_INPUTS = (*GROUP_COLUMNS, SOURCE, "split")
_MOST_CATEGORIES, _LONGEST_PATH = 50, 250


def named_columns(config: ScalarModelBase) -> list[str]:
    """The columns that the settings ask for."""
    single = (config.subject_column, config.image_file_column, config.mask_file_column, config.group_column)
    filters = [column for column, _ in config.expected_column_values or []]
    inputs = [*(config.numerical_columns or []), *(config.categorical_columns or [])]
    return [*filter(None, single), *config.label_value_column, *inputs, *filters]


def find_layout(
    config: ScalarModelBase,
    table: pd.DataFrame,
    sources: Sequence[DataSource],
    warnings: list[str],
    *,
    position_column: str | None = None,
) -> Layout:
    """`position_column` makes each row a visit, in place of a channel."""
    has_channels = config.channel_column in table and position_column is None
    asks_for_channels = config.image_channels or config.label_channels or config.non_image_feature_channels
    if asks_for_channels and not has_channels:
        raise UserError(
            f"The settings name channels, but rows are not told apart by a '{config.channel_column}' column."
        )
    if not asks_for_channels and table[config.subject_column].is_unique:
        has_channels = False
    image_column = config.image_file_column
    numerical, categorical = config.numerical_columns or [], config.categorical_columns or []
    if not (image_column or numerical or categorical):
        taken = {*named_columns(config), *_NEVER_INPUTS, config.channel_column, position_column}
        image_column, numerical, categorical = _sort_columns(
            table[[name for name in table if name not in taken]], sources, warnings
        )
    if not (image_column or numerical or categorical):
        raise UserError("The table has no input column. Name some with --image_file_column or --numerical_columns.")
    if not image_column and (config.mask_file_column or config.pretrained_encoder or config.image_size):
        raise UserError("mask_file_column, pretrained_encoder and image_size need an image_file_column.")

    def cells(column: str, wanted: list[str] | dict[str, list[str]] | None) -> list[Source]:
        if not has_channels:
            return [Source(column=column)]
        if isinstance(wanted, dict):
            wanted = wanted.get(column, wanted.get("Default"))
        present = sorted(table[config.channel_column].unique())
        for channel in set(wanted or []) - set(present):
            raise UserError(f"No row has the channel '{channel}'.{did_you_mean(channel, present)}")
        filled = sorted(table.loc[~is_blank(table[column]), config.channel_column].unique())
        return [Source(column=column, channel=channel) for channel in wanted or filled]

    return Layout(
        subject_column=config.subject_column,
        channel_column=config.channel_column if has_channels else None,
        images=cells(image_column, config.image_channels) if image_column else [],
        mask_column=config.mask_file_column,
        numerical=[source for name in numerical for source in cells(name, config.non_image_feature_channels)],
        categorical=[source for name in categorical for source in cells(name, config.non_image_feature_channels)],
    )


def _sort_columns(
    table: pd.DataFrame, data_sets: Sequence[DataSource], warnings: list[str]
) -> tuple[str | None, list[str], list[str]]:
    images, numerical, categorical = [], [], []
    for name in sorted(table, key=str.casefold):
        filled = table.loc[~is_blank(table[name]), name]
        if filled.empty:
            warnings.append(f"The column '{name}' is empty, and is not used.")
        elif _holds_images(filled, data_sets):
            images.append(name)
        elif looks_numerical(filled):
            numerical.append(name)
        elif filled.nunique() <= _MOST_CATEGORIES:
            categorical.append(name)
        else:
            warnings.append(f"The column '{name}' looks like free text or ids, and is not used.")
    if len(images) > 1:
        raise UserError(f"{' and '.join(images)} hold image paths. Choose one with --image_file_column.")
    return next(iter(images), None), numerical, categorical


def _holds_images(cells: pd.Series, data_sets: Sequence[DataSource]) -> bool:
    """By their suffix, or as DICOM folders. Few distinct cells are categories that folders are named after."""
    if all(image_suffix(Path(cell)) for cell in cells.head(100)):
        return True
    paths = [
        path_in(source.folder, cell) for source in data_sets for cell in cells.head(3) if len(cell) < _LONGEST_PATH
    ]
    return cells.nunique() > len(cells) / 2 and any(is_dicom(path) and holds_dicom(path) for path in paths)
