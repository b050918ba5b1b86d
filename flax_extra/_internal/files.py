"""Folders as people give them, and files that are never left half written."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path


def local_folder(name: str, path: str | os.PathLike[str]) -> Path:
    """Returns `path` made absolute now, so that a later change of directory does not move it."""
    if not isinstance(path, str | os.PathLike) or re.match(r"\w+://", os.fspath(path)):
        raise ValueError(f"{name} must be the path of a local or mounted folder, but got {path!r}")
    return Path(path).expanduser().resolve()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a new file to fill, which then replaces `path` in one move.

    An error or a kill leaves either the old content or the new.
    """
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    # A name of its own, so that it overwrites no other file, nor another writer's.
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
    partial.touch(exist_ok=False)
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    """Replaces the file in one move, so that a kill leaves either the old content or the new."""
    with replacing(path) as partial:
        partial.write_bytes(content)
