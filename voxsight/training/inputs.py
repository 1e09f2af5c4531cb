"""What `predict` is given: tables, images, or folders of either."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from voxsight.errors import FileError, UserError
from voxsight.imaging.formats import images_given_as

_TABLE_SUFFIXES = (".csv", ".csv.gz", ".tsv")


@dataclass
class Inputs:
    tables: list[Path] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)
    channel_files: list[Path] = field(default_factory=list)
    """The channels of one subject, in order."""

    @classmethod
    def find(cls, paths: Sequence[Path], channel_files: Sequence[Path]) -> "Inputs":
        """A folder stands for its dataset.csv, or else for its images."""
        inputs = cls(channel_files=list(channel_files))
        for path in paths:
            if not path.is_dir():
                (inputs.tables if path.name.lower().endswith(_TABLE_SUFFIXES) else inputs.images).append(path)
            elif table := next(filter(Path.is_file, (path / "dataset.csv", path / "dataset.csv.gz")), None):
                inputs.tables.append(table)
            elif images := images_given_as(path):
                inputs.images += images
            else:
                raise FileError(path, "It holds no image and no dataset.csv.", "Give the folder that holds the files.")
        if not (paths or channel_files):
            raise UserError("There is nothing to predict. Give images, folders or a table.")
        return inputs
