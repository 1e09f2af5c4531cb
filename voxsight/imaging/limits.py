"""Refusing from the header what would not fit in memory, and explaining a file that cannot be read."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from voxsight.errors import FileError

# A whole-body CT has about 5e8 voxels, in 2,000 files.
MAX_VOXELS = 2**31
MAX_ZIP_BYTES, MAX_ZIP_FILES = 2**34, 200_000

_READ_ERRORS = (OSError, EOFError, ValueError, RuntimeError, struct.error, zlib.error, zipfile.BadZipFile)


def check_size(path: Path, shape: Sequence[int]) -> None:
    if math.prod(map(int, shape)) > MAX_VOXELS:
        cause = f"The header claims {' x '.join(map(str, shape))} voxels; the limit is {MAX_VOXELS:,}."
        raise FileError(path, cause, "Crop the image, or export it again if the header is wrong.")
    if sum(length > 1 for length in shape[3:]) > 1:
        raise FileError(path, f"The image has {len(shape)} axes.", "Save three axes of space and one of channels.")


def check_zip(path: Path, archive: zipfile.ZipFile) -> None:
    """zipfile stops at each member's declared size, so the directory can be trusted."""
    size, count = sum(member.file_size for member in archive.filelist), len(archive.filelist)
    if size > MAX_ZIP_BYTES or count > MAX_ZIP_FILES:
        cause = (
            f"It expands to {size / 2**30:.1f} GB in {count:,} files; "
            f"the limit is {MAX_ZIP_BYTES // 2**30} GB in {MAX_ZIP_FILES:,}."
        )
        raise FileError(path, cause, "Unpack it, or make one archive for each scan.")


@contextmanager
def reading(path: Path, *own_errors: type[Exception]) -> Iterator[None]:
    """`own_errors` are those by which the format's library reports a bad file."""
    damage: tuple[type[Exception], ...] = (*_READ_ERRORS, *own_errors)
    try:
        yield
    except MemoryError as error:
        raise FileError(path, "It does not fit in memory.", "Crop the image, or use a larger machine.") from error
    except damage as error:
        reason = str(error).strip().rsplit("\n", 1)[-1]
        raise FileError(path, f"The file is damaged or cut short ({reason}).", "Copy or export it again.") from error
