"""Where steps lie in a run's folder, and how they arrive and leave without being half there.

A shelf is a folder of steps, each named by its number. The run's folder is the shelf of the
regular checkpoints, and has a subfolder for each best one.
"""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from flax_extra.checkpoint import _format
from flax_extra.state import Checkpoint

SET_ASIDE = "set-aside"

_SCRATCH = ".partial"


class Criterion(NamedTuple):
    """What makes a checkpoint the best."""

    mode: str
    metric: str
    group: str

    def __str__(self) -> str:
        return f"{self.mode} {self.group}/{self.metric}"

    def shelf(self, root: Path) -> Path:
        """Returns a subfolder of `root` that no other criterion has, on any file system."""
        names = (self.group, self.metric)
        if not all(isinstance(name, str) and name for name in names):
            raise ValueError(f"group and metric must be names, but got {names[0]!r}, {names[1]!r}")
        safe = tuple(re.sub("[^a-z0-9_]", "_", name.lower())[:40] for name in names)
        digest = () if safe == names else (hashlib.sha256(ascii(names).encode()).hexdigest()[:12],)
        return root / "-".join((self.mode, *safe, *digest))


def steps(shelf: Path) -> list[Path]:
    """Returns the folders of a shelf's steps, whole or not, from the oldest."""
    found = _subfolders(shelf, "0|[1-9][0-9]*")
    return sorted(found, key=step_of)


def step_of(folder: Path) -> int:
    """Returns the step that a folder's name claims."""
    return int(folder.name)


def best_shelves(root: Path) -> list[Path]:
    """Returns the shelves of all the best writers that have used `root`."""
    return sorted(_subfolders(root, r"(lowest|highest)-\w+-\w+(-\w+)?"))


def summary(folder: Path) -> Checkpoint | None:
    """Returns a step's run and metrics, or None if they are damaged."""
    try:
        return _format.read_summary(folder)
    except _format.DamagedCheckpointError:
        return None


def is_whole(folder: Path) -> bool:
    """Tells whether all of a step's files pass their checksums."""
    try:
        _format.verify(folder)
    except _format.DamagedCheckpointError:
        return False
    return True


def of_other_run(shelf: Path, run_id: str) -> list[Path]:
    """Returns all the steps of a shelf that another run has filled, and otherwise none."""
    found = steps(shelf)
    newest = next(filter(None, map(summary, reversed(found))), None)
    return found if newest and newest.run_id != run_id else []


@contextlib.contextmanager
def scratch(root: Path) -> Iterator[Path]:
    """Lends a folder that readers ignore, from which a rename reaches every shelf."""
    folder = Path(tempfile.mkdtemp(prefix=f"{_SCRATCH}-", dir=root))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_scratch(root: Path) -> None:
    """Removes what a killed writer left. Only the holder of the lock may call it."""
    for folder in _subfolders(root, re.escape(_SCRATCH) + "-.+"):
        shutil.rmtree(folder, ignore_errors=True)


def flush(folder: Path) -> None:
    """Makes everything in `folder` outlast a power cut."""
    for path in (*folder.rglob("*"), folder):
        _sync(path)


def publish(staged: Path, shelf: Path) -> None:
    """Moves a flushed step onto its shelf, at once and for good."""
    shelf.mkdir(exist_ok=True)
    staged.rename(shelf / staged.name)
    _sync(shelf)
    with contextlib.suppress(PermissionError):  # The folder above the run's may not be ours.
        _sync(shelf.parent)


def set_aside(root: Path, folders: list[Path]) -> Path:
    """Moves steps to a new folder that is laid out like `root`, and returns that folder."""
    candidates = (root / SET_ASIDE / f"{n:03d}" for n in itertools.count(1))
    aside = next(folder for folder in candidates if not folder.exists())
    for folder in folders:
        target = aside / folder.relative_to(root)
        target.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(target)
    return aside


def prune(root: Path, shelf: Path, keep: int) -> None:
    """Deletes all but the newest `keep` steps. A folder that may not be a checkpoint stays."""
    found = steps(shelf)
    surplus = list(filter(summary, found))[:-keep] if len(found) > keep else []
    for folder in surplus:
        # Deleting takes many operations, and a kill among them must not leave half a step.
        with scratch(root) as trash:
            folder.rename(trash / folder.name)


def _subfolders(parent: Path, pattern: str) -> list[Path]:
    try:
        with os.scandir(parent) as entries:
            return [Path(e.path) for e in entries if re.fullmatch(pattern, e.name) and e.is_dir()]
    except FileNotFoundError:
        return []


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
