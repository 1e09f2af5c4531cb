"""Preprocessed arrays on disk, so that the work is done once and data larger than memory can be trained on."""

import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs

from voxsight.files import PARTIAL_PREFIX, digest
from voxsight.imaging.arrays import reading_numpy

# Raise this whenever the same inputs would be preprocessed differently.
_PREPROCESSING_VERSION = 1
_KEEP_UNUSED_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class CacheEntry:
    folder: Path

    def __getitem__(self, name: str) -> np.ndarray:
        # Mapped anew on each use: a thousand subjects must not hold a thousand open files.
        with reading_numpy:
            return np.load(self.folder / f"{name}.npy", mmap_mode="r", allow_pickle=False)


class ArrayCache:
    """Entries are named by a digest of all that they depend on, and appear whole or not at all."""

    def __init__(self, parent: Path | None) -> None:
        self.folder = (parent or platformdirs.user_cache_path("voxsight")) / "preprocessed"
        self.folder.mkdir(parents=True, exist_ok=True)

    def get(self, depends_on: object, compute: Callable[[], Mapping[str, np.ndarray]]) -> CacheEntry:
        folder = self.folder / f"entry-{digest(_PREPROCESSING_VERSION, depends_on)}"
        if not _is_whole(folder):
            self._store(folder, compute())
        folder.touch()
        return CacheEntry(folder)

    def remove_unused(self) -> None:
        for folder in [*self.folder.glob("entry-*"), *self.folder.glob(f"{PARTIAL_PREFIX}*")]:
            with suppress(FileNotFoundError):  # Another run may be tidying too.
                if time.time() - folder.stat().st_mtime > _KEEP_UNUSED_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)

    def _store(self, folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
        # mkdtemp makes the folder private to its owner, as patient images should be.
        partial = Path(tempfile.mkdtemp(prefix=PARTIAL_PREFIX, dir=self.folder))
        try:
            for name, array in arrays.items():
                np.save(partial / f"{name}.npy", np.ascontiguousarray(array), allow_pickle=False)
            (partial / "bytes").write_text(str(_array_bytes(partial)))
            if folder.exists() and not _is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
        except OSError:
            if not _is_whole(folder):  # Otherwise another run stored the same entry first.
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _array_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.npy"))


def _is_whole(folder: Path) -> bool:
    # Scratch-disk cleaners delete single files.
    try:
        return (folder / "bytes").read_text() == str(_array_bytes(folder))
    except FileNotFoundError:
        return False
