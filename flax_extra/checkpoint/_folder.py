"""A run's folder on disk: where things lie, and how a step appears and disappears at once.

A series is a folder of steps. The run's folder is the series of the regular checkpoints. It has a
subfolder for the series of each best writer, and one for each base of frozen parameters.

Nothing here needs a rename. While `NAME/` is being written or deleted, a marker `.partial-NAME`
lies beside it. Its checksums.json is written last and deleted first, and so says if it is complete.
"""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from flax_extra._internal.files import flush
from flax_extra.checkpoint import _integrity
from flax_extra.checkpoint._integrity import CHECKSUMS, Checksums

DOCUMENT = "checkpoint.json"
ARRAYS = "arrays"
SET_ASIDE = "set-aside"
BASE_NAME = "frozen-[0-9a-f]{32}"

_MARKER = ".partial-"
_STEP_NAME = r"(0|[1-9][0-9]*)(\.v[1-9][0-9]*)?"
_BEST_SERIES_NAME = r"(lowest|highest)-\w+-\w+(-\w+)?"
# What a writer puts in a step or a base, and what Orbax puts in `arrays/`. The rest is the user's.
_OWN_NAME = r"checkpoint\.json|checksums(\.\d+)?\.json|arrays"
_ORBAX_NAME = r"_[A-Z_]+|commit_success\.txt|manifest\.ocdbt|ocdbt\.process_\d+|d|[0-9a-f]{32}"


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
        parts = [re.sub("[^a-z0-9_]", "_", name.lower())[:40] for name in names]
        if parts != list(names):
            parts.append(hashlib.sha256(ascii(names).encode()).hexdigest()[:12])
        return root / "-".join([self.mode, *parts])


def steps(series: Path) -> list[Path]:
    """Returns the numbered folders, from the oldest. One may be damaged, or be the user's."""
    return sorted(_committed(series, _STEP_NAME), key=age_order)


def step_of(folder: Path) -> int:
    """Returns the step that a folder's name claims."""
    return age_order(folder)[0]


def age_order(folder: Path) -> tuple[int, int]:
    """Returns a folder's step and its version, which counts the times that step was saved."""
    step, _, version = folder.name.partition(".v")
    return int(step), int(version or 1)


def best_series(root: Path) -> list[Path]:
    """Returns the series of all the best writers that have used `root`."""
    return sorted(_committed(root, _BEST_SERIES_NAME))


def bases(root: Path) -> list[Path]:
    """Returns the folders of frozen parameters."""
    return _committed(root, BASE_NAME)


def base_of(step_folder: Path, name: str) -> Path:
    """Returns where a step's base lies: in the run's folder."""
    series = step_folder.parent
    is_best = re.fullmatch(_BEST_SERIES_NAME, series.name) and not (series / name).exists()
    return (series.parent if is_best else series) / name


def has_own_files(folder: Path) -> bool:
    """Tells whether a writer has put any file there."""
    return any(not entry.is_dir() for entry in _own_entries(folder))


def is_users(folder: Path) -> bool:
    """Tells whether a numbered folder has files of the user's, and no step."""
    return not has_own_files(folder) and bool(_entries(folder))


def is_complete(folder: Path) -> bool:
    """Tells whether a folder has its checksums, and every file that they list."""
    try:
        for name in _integrity.read_checksums(folder):
            _integrity.size_of(folder, name)
    except _integrity.Damage:
        return False
    return True


def is_begun(folder: Path) -> bool:
    """Tells whether this host sees that a folder is being written."""
    return is_visible(_marker(folder))


def is_visible(file: Path) -> bool:
    """Tells whether a file is there. NFS may deny a new name until its folder is listed."""
    return file.exists() or any(entry.name == file.name for entry in _entries(file.parent))


def begin(folder: Path) -> None:
    """Makes a folder that readers ignore. Files of the user's may be in it already."""
    if _marker(folder).is_file():
        remove(folder)
    if folder.is_file() or has_own_files(folder):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(folder))
    folder.parent.mkdir(parents=True, exist_ok=True)
    _mark(folder)
    folder.mkdir(exist_ok=True)


def commit(folder: Path, checksums: Checksums) -> None:
    """Shows a folder to readers, at once and for good. Its files must have been flushed."""
    _flush_subfolders(folder)
    _integrity.write_checksums(folder, checksums)
    _unmark(folder)


def abandon(folder: Path) -> None:
    """Removes what a failed save has written, unless it was committed."""
    if _marker(folder).is_file():
        remove(folder)


def remove(folder: Path) -> None:
    """Deletes a step or a base. What cannot be deleted stays hidden, for a later writer."""
    _mark(folder)
    try:
        if folder.is_symlink():
            folder.unlink()
        else:
            _delete_own_files(folder)
    except OSError as error:  # It costs only space, which is no reason to end a run.
        warnings.warn(f"could not delete {folder}: {error}", stacklevel=2)
    else:
        _marker(folder).unlink(missing_ok=True)


def copy_files(source: Path, target: Path, *, link: bool = False) -> None:
    """Fills a folder that has been begun with all of a step or a base but its checksums."""
    for entry in _own_entries(source):
        file = Path(entry.path)
        if not entry.is_dir() and entry.name != CHECKSUMS:
            _copy_file(file, target / file.relative_to(source), link=link)


def duplicate(source: Path, target: Path) -> None:
    """Commits `target` with the files of `source`, damaged or not: as hard links, or as copies."""
    begin(target)
    copy_files(source, target, link=True)
    _flush_subfolders(target)
    if (source / CHECKSUMS).is_file():
        _copy_file(source / CHECKSUMS, target / CHECKSUMS, link=True)
    _unmark(target)


def move(source: Path, target: Path) -> None:
    """Moves a step. After a kill it is whole in one of the two places, or in both."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not rename(source, target):
        duplicate(source, target)
        remove(source)


def rename(source: Path, target: Path) -> bool:
    """Renames a step, if the file system can, and no file of the user's would move with it."""
    own = {entry.path for entry in _own_entries(source)}
    if any(str(path) not in own for path in source.rglob("*")):
        return False
    if target.exists() or _marker(target).exists():
        return False
    try:
        source.rename(target)
    except OSError:
        return False
    return True


def clear_unfinished(root: Path) -> None:
    """Removes what a killed writer left. Only the holder of the lock may call it."""
    for series in [*best_series(root), root]:
        for entry in _entries(series):
            name = entry.name.removeprefix(_MARKER)
            if name == entry.name:
                continue
            if entry.is_dir():  # Format 1 was staged in folders of such names.
                shutil.rmtree(entry.path, ignore_errors=True)
            elif not re.fullmatch(f"{_STEP_NAME}|{BASE_NAME}", name):
                continue
            elif is_complete(series / name):  # As an incremental backup leaves it.
                os.unlink(entry.path)
            else:
                remove(series / name)


def _committed(parent: Path, pattern: str) -> list[Path]:
    found = [Path(e.path) for e in _entries(parent) if re.fullmatch(pattern, e.name) and e.is_dir()]
    # Listed second, because a marker is made before its folder.
    files = {entry.name for entry in _entries(parent) if not entry.is_dir()}
    return [folder for folder in found if _MARKER + folder.name not in files or is_complete(folder)]


def _marker(folder: Path) -> Path:
    return folder.with_name(_MARKER + folder.name)


def _mark(folder: Path) -> None:
    if not _marker(folder).exists():
        # Not empty, because Mountpoint uploads an empty file only some time after it is closed.
        _marker(folder).write_text(f"{folder.name} is being written or deleted.")
    _flush_folder(folder.parent)


def _unmark(folder: Path) -> None:
    _flush_folder(folder)
    _marker(folder).unlink()
    _flush_folder(folder.parent)
    with contextlib.suppress(PermissionError):  # The folder above the run's may not be ours.
        _flush_folder(folder.parent.parent)


def _own_entries(folder: Path, pattern: str = _OWN_NAME) -> Iterator[os.DirEntry[str]]:
    """Yields the files and subfolders that a writer has made, each subfolder after its content."""
    for entry in _entries(folder):
        if re.fullmatch(pattern, entry.name):
            if entry.is_dir(follow_symlinks=False):
                yield from _own_entries(Path(entry.path), _ORBAX_NAME)
            yield entry


def _delete_own_files(folder: Path) -> None:
    entries = sorted(_own_entries(folder), key=lambda entry: entry.name != CHECKSUMS)
    subfolders = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    for entry in entries:
        if entry.path not in subfolders:
            Path(entry.path).unlink(missing_ok=True)
    for path in [*subfolders, str(folder)]:
        try:
            os.rmdir(path)
        except OSError as error:
            # It has files of the user's, or in a bucket it has gone with its last file.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.EPERM):
                raise


def _copy_file(source: Path, target: Path, *, link: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if link:
        with contextlib.suppress(OSError):
            target.hardlink_to(source.resolve())
            return
    shutil.copyfile(source, target)
    flush(target)


def _flush_subfolders(folder: Path) -> None:
    for entry in _own_entries(folder):
        if entry.is_dir():
            _flush_folder(Path(entry.path))
    _flush_folder(folder)


def _flush_folder(folder: Path) -> None:
    try:
        flush(folder)
    except OSError as error:
        # A bucket has no folders to flush.
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOENT):
            raise


def _entries(parent: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(parent) as entries:
            return list(entries)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return []
