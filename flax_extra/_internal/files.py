"""Folders as people give them, and files that are never left half written."""

import contextlib
import errno
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_MARKER = ".replacing-"
_NO_RENAMES_HERE = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL)


def local_folder(name: str, path: str | os.PathLike[str]) -> Path:
    """Returns `path` made absolute now, so that a later change of directory does not move it."""
    if not isinstance(path, str | os.PathLike) or re.match(r"\w+://", os.fspath(path)):
        raise ValueError(f"{name} must be the path of a local or mounted folder, but got {path!r}")
    return Path(path).expanduser().resolve()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a new file to fill, which then replaces `path`.

    An error or a kill leaves either the old content or the new, in the file that `whole_copy`
    names. That is `path` itself wherever a file can be renamed.
    """
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _renamable_file_beside(path)
    if partial is None:
        # Filled on a local disk, because such a mount also refuses to seek, and to open twice.
        with tempfile.TemporaryDirectory() as folder:
            partial = Path(folder, path.name)
            partial.touch()
            yield partial
            _replace_by_copying(partial, path)
        return
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _forget_spare(path)


def write_whole(path: Path, content: bytes) -> None:
    """Replaces the file, so that a kill leaves either the old content or the new."""
    with replacing(path) as partial:
        partial.write_bytes(content)


def whole_copy(path: Path) -> Path | None:
    """Returns the file to read for what `replacing` wrote to `path`, or None if there is none."""
    if os.path.exists(_marker(path)):
        path = _spare(path)
    return path if path.exists() else None


def whole_files(folder: Path, pattern: str) -> list[Path]:
    """Like `glob`, but it also lists a file of which a kill has left only the `whole_copy`."""
    marked = [folder / file.name.removeprefix(_MARKER) for file in folder.glob(_MARKER + pattern)]
    return sorted({*folder.glob(pattern), *filter(whole_copy, marked)})


def remove_whole(path: Path) -> None:
    """Deletes what `replacing` wrote to `path`, if anything."""
    path.unlink(missing_ok=True)
    _forget_spare(path)


def flush(path: Path) -> None:
    """Makes a file, or the entries of a folder, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _renamable_file_beside(path: Path) -> Path | None:
    """Returns a new, empty file, or None where no file can be renamed, as under Mountpoint."""
    # A name of its own, so that it overwrites no other file, nor another writer's.
    probe = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.probe")
    partial = probe.with_suffix(".partial")
    probe.touch(exist_ok=False)
    try:
        os.replace(probe, partial)
    except OSError as error:
        probe.unlink()
        if error.errno not in _NO_RENAMES_HERE:
            raise
        return None
    return partial


def _replace_by_copying(source: Path, path: Path) -> None:
    """Writes `path` anew behind a marker, which sends readers to a spare copy meanwhile."""
    spare = _spare(path)
    if _marker(path).exists():  # A killed writer's spare may be the only whole copy.
        if spare.exists():
            _overwrite(spare, path)
        else:
            path.unlink(missing_ok=True)
    _forget_spare(path)

    if path.exists():
        _overwrite(source, spare)
    path.parent.mkdir(parents=True, exist_ok=True)  # In a bucket it goes with its last file.
    # Not empty, because Mountpoint uploads an empty file only some time after it is closed.
    _marker(path).write_text(f"{path.name} is being replaced. Until then, read {spare.name}.")
    _overwrite(source, path)
    _forget_spare(path)


def _overwrite(source: Path, path: Path) -> None:
    try:
        target = path.open("wb")
    except PermissionError:  # The mount truncates no file.
        path.unlink()
        target = path.open("xb")
    with target, source.open("rb") as content:
        shutil.copyfileobj(content, target)
    flush(path)


def _forget_spare(path: Path) -> None:
    for file in (_marker(path), _spare(path)):
        if os.path.exists(file):
            file.unlink()


def _marker(path: Path) -> Path:
    return path.with_name(_MARKER + path.name)


def _spare(path: Path) -> Path:
    return path.with_name(f".spare-{path.name}")
