"""Which steps stay, which are deleted, and which are moved out of a new one's way."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path

from flax_extra.checkpoint import _folder, _format
from flax_extra.state import Checkpoint


def span_of(step: int, n_steps: int) -> int:
    """Returns i, for the span of steps i * n_steps + 1 to (i + 1) * n_steps that has `step`."""
    return (step - 1) // n_steps


def surplus(series: Path, keep: int | None, keep_every: int | None) -> list[Path]:
    """Returns the regular steps to delete. A folder that may not be a checkpoint stays."""
    found = _folder.steps(series)
    doomed = _superseded(found)
    found = [folder for folder in found if folder not in doomed]
    if keep is None or len(found) <= keep:
        return doomed
    kept = set(itertools.islice(filter(_format.summary, reversed(found)), keep))
    if n := keep_every:
        for _, span in itertools.groupby(found, lambda folder: span_of(_folder.step_of(folder), n)):
            kept.update(_first_of(list(span)))
    return doomed + [folder for folder in found if folder not in kept and _format.summary(folder)]


def ranked(series: Path, criterion: _folder.Criterion) -> dict[Path, Checkpoint]:
    """Returns the steps that can compete, from the best. Of equal values the earliest leads."""
    summaries = {folder: _format.summary(folder) for folder in _folder.steps(series)}
    rivals = [(f, s) for f, s in summaries.items() if s and cost_of(s, criterion) < math.inf]
    return dict(sorted(rivals, key=lambda rival: cost_of(rival[1], criterion)))


def cost_of(checkpoint: Checkpoint, criterion: _folder.Criterion) -> float:
    """Returns a number that is lower for a better checkpoint, and `inf` for one that cannot win."""
    value = checkpoint.metrics.get(criterion.group, {}).get(criterion.metric, math.nan)
    return math.inf if checkpoint.is_preempted or math.isnan(value) else criterion.cost(value)


def of_other_runs(root: Path, run_id: str) -> list[Path]:
    """Returns all the steps of each series that another run has filled."""
    stale = []
    for found in map(_folder.steps, _folder.all_series(root)):
        newest = next(filter(None, map(_format.summary, reversed(found))), None)
        stale += found if newest and newest.run_id != run_id else []
    return stale


def is_replaced_by(folder: Path, checkpoint: Checkpoint) -> bool:
    """Tells whether a stored step is another version of `checkpoint`, and one is preempted."""
    stored = _format.summary(folder) if _folder.step_of(folder) == checkpoint.step else None
    if stored is None or stored.run_id != checkpoint.run_id:
        return False
    return stored.is_preempted or checkpoint.is_preempted


def set_aside(root: Path, folders: Iterable[Path]) -> Path:
    """Moves steps to a new folder that is laid out like `root`, and returns that folder."""
    candidates = (root / _folder.SET_ASIDE / f"{n:03d}" for n in itertools.count(1))
    aside = next(folder for folder in candidates if not folder.exists())
    for folder in folders:
        stored = _format.try_open(folder)
        # A damaged step may be mended later, and does not say which bases it needs.
        for base in set(stored.bases.values()) if stored else _folder.bases(root):
            if base.exists() and not (aside / base.name).exists():
                _folder.link(base, aside / base.name)
        _folder.move(folder, aside / folder.relative_to(root))
    return aside


def _superseded(found: list[Path]) -> list[Path]:
    """Returns the steps that have been saved again, because of a preemption or after one."""
    pairs = itertools.pairwise(found)
    twice = [(old, new) for old, new in pairs if _folder.step_of(old) == _folder.step_of(new)]
    return [old for old, new in twice if (s := _format.summary(new)) and is_replaced_by(old, s)]


def _first_of(span: list[Path]) -> list[Path]:
    """Returns the steps up to the first that an undisturbed run would have saved too."""
    if len(span) == 1:  # Most spans are long since down to this, and need not be read.
        return span
    readable = [(folder, s) for folder in span if (s := _format.summary(folder))]
    undisturbed = [folder for folder, s in readable if not s.is_preempted]
    return [folder for folder, _ in readable[:1]] + undisturbed[:1]
