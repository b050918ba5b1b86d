"""Which steps stay, which are deleted, and which are moved out of a new one's way."""

import bisect
import itertools
import math
import threading
from collections.abc import Collection, Iterable
from pathlib import Path

from flax_extra.checkpoint import _folder
from flax_extra.checkpoint._folder import Criterion, step_of
from flax_extra.checkpoint._format import StoredStep
from flax_extra.checkpoint._integrity import Checksums, DamagedCheckpointError
from flax_extra.state import Checkpoint


class Inventory:
    """The steps in a run's folder. It lists and reads each thing once, so a save stays quick.

    Attributes:
        guard: Held while a thread changes the steps, or needs them to stay as they are.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.guard = threading.RLock()
        self._unfinished: set[Path] = set()
        self.forget()

    def forget(self) -> None:
        """Looks at the disk again, when next asked."""
        with self.guard:
            self._listed: dict[Path, list[Path]] = {}
            self._summaries: dict[Path, Checkpoint | None] = {}
            self._bases_of: dict[Path, set[Path]] = {}
            self._best_series: set[Path] | None = None
            self._bases: set[Path] | None = None

    def all_series(self) -> list[Path]:
        """Returns the best writers' series, and then the regular one."""
        with self.guard:
            if self._best_series is None:
                self._best_series = set(_folder.best_series(self.root))
            return [*sorted(self._best_series.union(self._listed) - {self.root}), self.root]

    def folders(self, series: Path, since: int = 0) -> list[Path]:
        """Returns the numbered folders from the step `since` on, without looking into them."""
        with self.guard:
            listed = self._listing(series)
            return listed[bisect.bisect_left(listed, since, key=step_of) :]

    def steps(self, series: Path, since: int = 0) -> list[Path]:
        """Returns those of the `folders` that hold a step, intact or not."""
        return list(filter(_folder.has_own_files, self.folders(series, since)))

    def summary(self, folder: Path) -> Checkpoint | None:
        """Returns a step's run and metrics, or None if they are damaged or absent."""
        with self.guard:
            if folder not in self._summaries:
                try:
                    stored = StoredStep.open(folder)
                    self._summaries[folder] = stored.summary
                    self._bases_of[folder] = set(stored.bases.values())
                except DamagedCheckpointError:
                    self._summaries[folder] = None
            return self._summaries[folder]

    def newest(self, series: Path) -> Checkpoint | None:
        """Returns the summary of the newest step that has one."""
        with self.guard:
            return next(filter(None, map(self.summary, reversed(self._listing(series)))), None)

    def ranked(self, series: Path, criterion: Criterion) -> dict[Path, Checkpoint]:
        """Returns the steps that can compete, the best first. Of equals the earliest leads."""
        summaries = {folder: self.summary(folder) for folder in self.folders(series)}
        rivals = [(f, s) for f, s in summaries.items() if s and cost_of(s, criterion) < math.inf]
        return dict(sorted(rivals, key=lambda rival: cost_of(rival[1], criterion)))

    def of_other_runs(self, run_id: str) -> list[Path]:
        """Returns all the steps of each series that another run has filled."""
        stale = []
        for series in self.all_series():
            newest = self.newest(series)
            if newest and newest.run_id != run_id:
                stale += self.steps(series)
        return stale

    def versions(self, series: Path, step: int) -> list[Path]:
        """Returns the folders of one step, from the oldest."""
        return [folder for folder in self.steps(series, since=step) if step_of(folder) == step]

    def begin(self, series: Path, step: int) -> Path:
        """Returns a folder to fill: beside any earlier version, which stays until the commit."""
        earlier = self.versions(series, step)
        name = f"{step}.v{_folder.age_order(earlier[-1])[1] + 1}" if earlier else str(step)
        _folder.begin(series / name)
        self._unfinished.add(series / name)
        return series / name

    def commit(self, folder: Path, checksums: Checksums) -> None:
        """Shows a step that has been begun and filled."""
        with self.guard:
            _folder.commit(folder, checksums)
            self._unfinished.discard(folder)
            self._list(folder)

    def abandon(self, folder: Path) -> None:
        """Removes what a failed save has written."""
        _folder.abandon(folder)
        self._unfinished.discard(folder)

    def remove(self, folder: Path) -> None:
        """Deletes a step."""
        with self.guard:
            _folder.remove(folder)
            self._unlist(folder)

    def drop_other_versions(self, folder: Path) -> None:
        """Makes a folder its step's only one, named by the number alone where it can be renamed."""
        plain = folder.with_name(str(step_of(folder)))
        with self.guard:
            for earlier in self.versions(folder.parent, step_of(folder))[:-1]:
                self.remove(earlier)
            if folder != plain and _folder.rename(folder, plain):
                self._unlist(folder)
                self._list(plain)

    def set_aside(self, folders: Iterable[Path]) -> Path:
        """Moves steps to a new folder that is laid out like the run's, and returns that folder."""
        candidates = (self.root / _folder.SET_ASIDE / f"{n:03d}" for n in itertools.count(1))
        aside = next(folder for folder in candidates if not folder.exists())
        with self.guard:
            for folder in folders:
                # A damaged step may be mended later, and does not say which bases it needs.
                is_readable = self.summary(folder) is not None
                for base in self._bases_of[folder] if is_readable else _folder.bases(self.root):
                    if base.exists() and not (aside / base.name).exists():
                        _folder.duplicate(base, aside / base.name)
                _folder.move(folder, aside / folder.relative_to(self.root))
                self._unlist(folder)
        return aside

    def aside_of(self, run_id: str) -> Path | None:
        """Returns the folder to which steps of this run were last set aside, if there is one."""
        for aside in sorted((self.root / _folder.SET_ASIDE).glob("[0-9]*/"), reverse=True):
            moved = Inventory(aside)
            newest = filter(None, map(moved.newest, moved.all_series()))
            if run_id in (summary.run_id for summary in newest):
                return aside
        return None

    def remove_unused_bases(self, in_use: Collection[Path]) -> None:
        """Deletes the bases that no step needs. `in_use` are those of the step just saved."""
        with self.guard:
            if self._bases is None:
                self._bases = set(_folder.bases(self.root))
            self._bases.update(in_use)
            unused = self._bases.difference(in_use)
            # What a step in flight or a damaged step needs is unknown, so all stays for them.
            if self._unfinished:
                return
            for folder in itertools.chain.from_iterable(map(self._listing, self.all_series())):
                if not unused or (not self.summary(folder) and _folder.has_own_files(folder)):
                    return
                unused.difference_update(self._bases_of.get(folder, ()))
            for base in unused:
                _folder.remove(base)
            self._bases -= unused

    def _listing(self, series: Path) -> list[Path]:
        if series not in self._listed:
            self._listed[series] = _folder.steps(series)
        return self._listed[series]

    def _list(self, folder: Path) -> None:
        self._unlist(folder)
        bisect.insort(self._listing(folder.parent), folder, key=_folder.age_order)

    def _unlist(self, folder: Path) -> None:
        listed = self._listing(folder.parent)
        index = bisect.bisect_left(listed, _folder.age_order(folder), key=_folder.age_order)
        if listed[index : index + 1] == [folder]:
            del listed[index]
        self._summaries.pop(folder, None)
        self._bases_of.pop(folder, None)


class KeepNewest:
    """The regular writer's rule: the newest `keep` steps, and the first of each span."""

    def __init__(self, keep: int | None, keep_every: int | None) -> None:
        self.keep = keep
        self.keep_every = keep_every
        self._settled = 0  # Whatever is left of the steps before this one stays for good.

    def surplus(self, inventory: Inventory, newest_step: int) -> list[Path]:
        """Returns the steps to delete. A folder that may not be a checkpoint stays."""
        if self.keep is None:
            return []
        if newest_step < self._settled:  # The run was rolled back.
            self._settled = 0
        found = inventory.folders(inventory.root, self._settled)
        recent = list(itertools.islice(filter(inventory.summary, reversed(found)), self.keep))
        if len(recent) < self.keep:
            return []

        older = found[: found.index(recent[-1])]
        self._settled = step_of(recent[-1])
        if n_steps := self.keep_every:
            self._settled = span_of(self._settled, n_steps) * n_steps + 1
            spans = itertools.groupby(older, lambda folder: span_of(step_of(folder), n_steps))
            return [f for _, span in spans for f in _after_milestone(inventory, list(span))]
        return list(filter(inventory.summary, older))

    def is_milestone(self, step: int, previous: Checkpoint | None) -> bool:
        """Tells whether a step would be kept for good, if it came next after `previous`."""
        if self.keep is None:
            return True
        if self.keep_every is None:
            return False
        span = span_of(step, self.keep_every)
        return previous is None or span > span_of(previous.step, self.keep_every)


def span_of(step: int, n_steps: int) -> int:
    """Returns i, for the span of steps i * n_steps + 1 to (i + 1) * n_steps that has `step`."""
    return (step - 1) // n_steps


def cost_of(checkpoint: Checkpoint, criterion: Criterion) -> float:
    """Returns a number that is lower for a better checkpoint, and `inf` for one that cannot win."""
    value = checkpoint.metrics.get(criterion.group, {}).get(criterion.metric, math.nan)
    return math.inf if checkpoint.is_preempted or math.isnan(value) else criterion.cost(value)


def _after_milestone(inventory: Inventory, span: list[Path]) -> list[Path]:
    """Returns all steps but the first, and the first that an undisturbed run would have saved."""
    if len(span) == 1:  # Most spans are long since down to this, and need not be read.
        return []
    summaries = {folder: inventory.summary(folder) for folder in span}
    readable = [folder for folder in span if summaries[folder]]
    undisturbed = [f for f, summary in summaries.items() if summary and not summary.is_preempted]
    return [folder for folder in readable[1:] if folder not in undisturbed[:1]]
