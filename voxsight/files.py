"""Writing files so that a crash never leaves half of one, and reading our own versioned JSON."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from voxsight.errors import FileError

PARTIAL_PREFIX = ".partial-"
_LONGEST_NAME_BYTES = 200


@contextmanager
def atomic_path(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once written. `durable` also survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        if durable:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise FileError(path, f"It cannot be opened ({error.strerror}).", "Check the path.") from error
    except ValueError as error:
        raise FileError(path, f"It is not valid JSON ({error}).", "Mend or restore the file.") from error
    if not isinstance(content, dict):
        raise FileError(path, "It does not hold a JSON object.", "Mend or restore the file.")
    return content


def check_format_version(path: Path, content: Mapping[str, Any], newest: int) -> None:
    version = content.get("format_version")
    if not isinstance(version, int):
        raise FileError(path, "It has no format version, so Voxsight did not write it.", "Check the path.")
    if version > newest:
        raise FileError(path, f"It has format version {version}; this release reads {newest}.", "Upgrade Voxsight.")


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise FileError(path, f"It cannot be opened ({error.strerror}).", "Check the path.") from error


def digest(*parts: Any) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def folder_name(subject: str) -> str:
    """The subject's id, percent-encoded only where it could not be one folder's name."""
    name = "".join(quote(char, safe="") if char in '%/\\:*?"<>|' or char < " " else char for char in subject)
    if name.endswith("."):
        name = name[:-1] + "%2E"
    return name if len(name.encode()) <= _LONGEST_NAME_BYTES else f"{name[:40]}-{digest(subject)}"
