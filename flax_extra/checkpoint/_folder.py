"""Where things lie in a run's folder, as docs/checkpoint-format.md describes it.

A series is a folder of steps. The run's folder is the series of the regular checkpoints. It has a
subfolder for the series of each best writer, and one for each base of frozen parameters.

While the folder `NAME` is being written or deleted, an empty file `.partial-NAME` lies beside it,
and readers ignore it. Deleting that marker commits the folder.
"""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from flax_extra._internal.files import flush
from flax_extra.checkpoint import _integrity
from flax_extra.checkpoint._integrity import Checksums

_MARKER = ".partial-"
SET_ASIDE = "set-aside"
BASE_NAME = "frozen-[0-9a-f]{32}"

_STEP_NAME = r"(0|[1-9][0-9]*)(\.v[1-9][0-9]*)?"
_BEST_SERIES_NAME = r"(lowest|highest)-\w+-\w+(-\w+)?"


class Criterion(NamedTuple):
    """What makes a checkpoint the best."""

    mode: Literal["lowest", "highest"]
    metric: str
    group: str

    def __str__(self) -> str:
        return f"{self.mode} {self.group}/{self.metric}"

    def cost(self, value: float) -> float:
        """Returns the metric's value with the sign under which lower is better."""
        return value if self.mode == "lowest" else -value

    def series(self, root: Path) -> Path:
        """Returns a subfolder of `root` that no other criterion has, on any file system."""
        names = (self.group, self.metric)
        if not all(isinstance(name, str) and name for name in names):
            raise ValueError(f"group and metric must be names, but got {names[0]!r}, {names[1]!r}")
        safe = tuple(re.sub("[^a-z0-9_]", "_", name.lower())[:40] for name in names)
        suffix = () if safe == names else (hashlib.sha256(ascii(names).encode()).hexdigest()[:12],)
        return root / "-".join((self.mode, *safe, *suffix))


def steps(series: Path) -> list[Path]:
    """Returns the folders of the committed steps, intact or not, from the oldest."""
    return sorted(committed(series, _STEP_NAME), key=age_order)


def step_of(folder: Path) -> int:
    """Returns the step that a folder's name claims."""
    return age_order(folder)[0]


def age_order(folder: Path) -> tuple[int, int]:
    """Returns a folder's step and its version, which counts the times that step was saved."""
    step, _, version = folder.name.partition(".v")
    return int(step), int(version or 1)


def free_folder(series: Path, step: int) -> Path:
    """Returns where to write a step: beside any earlier version, which stays until the commit."""
    versions = [age_order(folder)[1] for folder in steps(series) if step_of(folder) == step]
    return series / (f"{step}.v{max(versions) + 1}" if versions else str(step))


def drop_version(folder: Path) -> None:
    """Names a step's folder by its number alone, where the file system can rename it."""
    plain = folder.with_name(str(step_of(folder)))
    if not plain.exists() and plain not in uncommitted(folder.parent):
        with contextlib.suppress(OSError):
            folder.rename(plain)


def best_series(root: Path) -> list[Path]:
    """Returns the series of all the best writers that have used `root`."""
    return sorted(committed(root, _BEST_SERIES_NAME))


def all_series(root: Path) -> list[Path]:
    """Returns the best writers' series, and then the regular one."""
    return [*best_series(root), root]


def bases(root: Path) -> list[Path]:
    """Returns the folders of frozen parameters."""
    return committed(root, BASE_NAME)


def base_of(step_folder: Path, name: str) -> Path:
    """Returns where a step's base lies: in the run's folder."""
    series = step_folder.parent
    is_best = re.fullmatch(_BEST_SERIES_NAME, series.name) and not (series / name).exists()
    return (series.parent if is_best else series) / name


def has_uncommitted_steps(root: Path) -> bool:
    """Tells whether any series has a step that is being written or deleted."""
    hidden = (folder for series in all_series(root) for folder in uncommitted(series))
    return any(re.fullmatch(_STEP_NAME, folder.name) for folder in hidden)


def clear_uncommitted(root: Path) -> None:
    """Removes what a killed writer left. Only the holder of the lock may call it."""
    for series in all_series(root):
        clear(series, f"{_STEP_NAME}|{BASE_NAME}")


def begin(folder: Path) -> None:
    """Creates an empty folder that readers ignore."""
    if _marker(folder).is_file():
        remove(folder)
    if os.path.lexists(folder):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(folder))
    folder.parent.mkdir(parents=True, exist_ok=True)
    _hide(folder)
    folder.mkdir()


def commit(folder: Path, checksums: Checksums | None = None) -> None:
    """Shows a folder to readers, at once and for good. Its files must have been flushed."""
    if checksums is not None:
        _integrity.write_checksums(folder, checksums)
    for path in (*filter(Path.is_dir, folder.rglob("*")), folder, folder.parent):
        _flush_folder(path)
    _marker(folder).unlink()
    _flush_folder(folder.parent)
    with contextlib.suppress(PermissionError):  # The folder above the run's may not be ours.
        _flush_folder(folder.parent.parent)


def abandon(folder: Path) -> None:
    """Removes what a failed save has written, unless it was committed."""
    with contextlib.suppress(OSError):  # The failure of the save is the one to report.
        if _marker(folder).is_file():
            remove(folder)


def is_begun(folder: Path) -> bool:
    """Tells whether this host sees that a folder is being written."""
    return is_visible(_marker(folder))


def is_visible(file: Path) -> bool:
    """Tells whether a file is there. NFS may deny a new name until its folder is listed."""
    return file.exists() or any(entry.name == file.name for entry in _entries(file.parent))


def remove(folder: Path) -> None:
    """Deletes a folder. What cannot be deleted stays hidden, for a later writer to remove."""
    _hide(folder)
    try:
        if folder.is_symlink():
            folder.unlink()
        elif folder.exists():
            shutil.rmtree(folder)
    except OSError as error:  # It costs only space, which is no reason to end a run.
        warnings.warn(f"could not delete {folder}: {error}", stacklevel=2)
    else:
        _marker(folder).unlink()


def copy_files(source: Path, target: Path) -> None:
    """Fills a folder that has been begun with a copy of `source`."""
    _fill(source, target, _copy_file)


def link(source: Path, target: Path) -> None:
    """Commits `target` with the files of `source`: as hard links, or else as copies."""
    begin(target)
    _fill(source, target, _link_file)
    commit(target)


def move(source: Path, target: Path) -> None:
    """Moves a folder. After a kill it is whole in one of the two places, or in both."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.rename(target)
    except OSError:
        link(source, target)
        remove(source)


def committed(parent: Path, pattern: str) -> list[Path]:
    """Returns the subfolders whose names match, without those being written or deleted."""
    found = [Path(e.path) for e in _entries(parent) if re.fullmatch(pattern, e.name) and e.is_dir()]
    # Listed second, because a marker is made before its folder.
    hidden = set(uncommitted(parent))
    return [folder for folder in found if folder not in hidden]


def is_committed(folder: Path) -> bool:
    """Tells whether a folder is there for readers."""
    return folder.exists() and not _marker(folder).is_file()


def uncommitted(parent: Path) -> list[Path]:
    """Returns the subfolders that are being written or deleted, or were when a writer died."""
    return [parent / e.name.removeprefix(_MARKER) for e in _markers(parent) if not e.is_dir()]


def clear(parent: Path, pattern: str) -> None:
    """Removes what a killed writer left. Only the process that writes to `parent` may call it."""
    for folder in uncommitted(parent):
        if re.fullmatch(pattern, folder.name):
            remove(folder)
    for entry in _markers(parent):
        if entry.is_dir():  # Format 1 was staged in folders of such names.
            shutil.rmtree(entry.path, ignore_errors=True)


def _flush_folder(folder: Path) -> None:
    try:
        flush(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):  # As in a bucket.
            raise


def _marker(folder: Path) -> Path:
    return folder.with_name(_MARKER + folder.name)


def _hide(folder: Path) -> None:
    if not _marker(folder).exists():
        _marker(folder).write_bytes(b"")
    _flush_folder(folder.parent)


def _markers(parent: Path) -> list[os.DirEntry[str]]:
    return [entry for entry in _entries(parent) if re.fullmatch(f"{_MARKER}.+", entry.name)]


def _entries(parent: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(parent) as entries:
            return list(entries)
    except FileNotFoundError:
        return []


def _fill(source: Path, target: Path, place_file: Callable[[Path, Path], None]) -> None:
    for path in source.iterdir():
        if path.is_symlink():
            (target / path.name).symlink_to(path.readlink())
        elif path.is_dir():
            (target / path.name).mkdir()
            _fill(path, target / path.name, place_file)
        else:
            place_file(path, target / path.name)


def _copy_file(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    flush(target)


def _link_file(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:
        _copy_file(source, target)
