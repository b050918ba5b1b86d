"""Where things lie in a run's folder, as docs/checkpoint-format.md describes it.

A series is a folder of steps. The run's folder is the series of the regular checkpoints. It has a
subfolder for the series of each best writer, and one for each base of frozen parameters.
"""

import contextlib
import hashlib
import re
from pathlib import Path
from typing import Literal, NamedTuple

from flax_extra.checkpoint import _commit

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
    return sorted(_commit.committed(series, _STEP_NAME), key=age_order)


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
    if not plain.exists() and plain not in _commit.uncommitted(folder.parent):
        with contextlib.suppress(OSError):
            folder.rename(plain)


def best_series(root: Path) -> list[Path]:
    """Returns the series of all the best writers that have used `root`."""
    return sorted(_commit.committed(root, _BEST_SERIES_NAME))


def all_series(root: Path) -> list[Path]:
    """Returns the best writers' series, and then the regular one."""
    return [*best_series(root), root]


def bases(root: Path) -> list[Path]:
    """Returns the folders of frozen parameters."""
    return _commit.committed(root, BASE_NAME)


def base_of(step_folder: Path, name: str) -> Path:
    """Returns where a step's base lies: in the run's folder."""
    series = step_folder.parent
    is_best = re.fullmatch(_BEST_SERIES_NAME, series.name) and not (series / name).exists()
    return (series.parent if is_best else series) / name


def has_uncommitted_steps(root: Path) -> bool:
    """Tells whether any series has a step that is being written or deleted."""
    hidden = (folder for series in all_series(root) for folder in _commit.uncommitted(series))
    return any(re.fullmatch(_STEP_NAME, folder.name) for folder in hidden)


def clear_uncommitted(root: Path) -> None:
    """Removes what a killed writer left. Only the holder of the lock may call it."""
    for series in all_series(root):
        _commit.clear(series, f"{_STEP_NAME}|{BASE_NAME}")
