"""Folders as people give them."""

import os
import re
from pathlib import Path


def local_folder(name: str, path: str | os.PathLike[str]) -> Path:
    """Returns `path` made absolute now, so that a later change of directory does not move it."""
    if not isinstance(path, str | os.PathLike) or re.match(r"\w+://", os.fspath(path)):
        raise ValueError(f"{name} must be the path of a local or mounted folder, but got {path!r}")
    return Path(path).expanduser().resolve()
