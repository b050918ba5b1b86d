"""Folders as people give them, and files that are never left half written."""

import os
import re
from pathlib import Path


def local_folder(name: str, path: str | os.PathLike[str]) -> Path:
    """Returns `path` made absolute now, so that a later change of directory does not move it."""
    if not isinstance(path, str | os.PathLike) or re.match(r"\w+://", os.fspath(path)):
        raise ValueError(f"{name} must be the path of a local or mounted folder, but got {path!r}")
    return Path(path).expanduser().resolve()


def write_whole(path: Path, content: bytes) -> None:
    """Replaces the file in one move, so that a kill leaves either the old content or the new."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
