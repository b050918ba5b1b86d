"""Reads one process's data, epoch after epoch, and goes to any position in it."""

import operator
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra._runtime.interruption import Interrupted, StopRequest, interruptibly, is_stop_coming
from flax_extra.data import _notices
from flax_extra.data._convert import as_batch, checksum
from flax_extra.data._loader import Loader
from flax_extra.data._position import Counts, Position, Snapshot
from flax_extra.typing import Data, PyTree

_END = object()
_BAD_BATCH = Batch((), ())
# Snapshots between checkpoints take at most one part in this many of the time.
_SNAPSHOT_SPACING = 100
# To close or drop an iterator whose workers are busy or dead can take longer than SIGTERM allows.
_kept_until_exit: list[object] = []


class Fetched(NamedTuple):
    """A batch, and the pass over the data that it belongs to."""

    batch: Batch
    epoch: int


class Reader:
    """The position after the last batch taken, and an iterator that is at most one batch ahead."""

    def __init__(self, data: Data, stop: StopRequest, announce: Callable[[str], None]) -> None:
        self._loader, self._stop, self.announce = Loader(data), stop, announce
        self._settings = dict(self._loader.settings)
        self._epoch = self._n_used = self._n_used_in_epoch = self._n_rows_in_epoch = 0

        self._iterator: Iterator[PyTree] | None = None
        self._open_epoch = 0  # The iterator's. The counts follow when a batch of it is taken.
        self._has_ended = False
        self._ahead: Batch | None = None
        self._error: BaseException | None = None
        self._quick: Iterator[PyTree] | None = None  # The iterator, if `take` only has to count.

        self._snapshot: Snapshot | None = None
        self._first_snapshot: Snapshot | None = None
        if self._loader.is_array_data:
            state = self._loader.get_state(None)
            self._first_snapshot = Snapshot(state, self._loader.kind, Counts())
        self._takes_snapshots = False  # Not until a position is wanted: evaluation needs none.
        self._is_at_counts = True  # Whether nothing was drawn since the last batch taken.
        self._next_snapshot_time = 0.0

        self._target: Position | None = None  # The position, until a batch after it is taken.
        self._is_behind = self._must_reopen = self._must_explain = False
        self._sizes_after_restore: list[int] | None = None

    @property
    def has_batch_ready(self) -> bool:
        """Whether `take` can answer without touching the loader."""
        return self._ahead is not None and self._error is None and not self._is_behind

    def take(self, number: int, may_restart: bool) -> Fetched | None:
        """Returns the next batch, or `None` if the data has run out or SIGTERM cut it off."""
        raw = _END
        if self._quick is not None and self._loader.is_in_memory:
            raw = next(self._quick, _END)
        elif self._quick is not None:
            try:
                raw = interruptibly(next, self._quick, _END)
            except (Interrupted, Exception) as failure:
                self._quick = None
                if not self._is_cut_off(failure):
                    raise
                return None
            self._has_ended = raw is _END
        if raw is not _END:
            self._n_used += 1
            self._n_used_in_epoch += 1
            batch = as_batch(raw, number, not self._loader.is_in_memory)
            is_plain = type(batch[0]) is np.ndarray and batch[0].ndim
            self._n_rows_in_epoch += len(batch[0]) if is_plain else batch.n_rows
            return tuple.__new__(Fetched, (batch, self._epoch))  # One Python call fewer.
        if not self.look_ahead(number, may_restart):
            return None
        ahead, error, self._error = self._ahead, self._error, None
        if ahead is not None:
            self._count(0 if error else ahead.n_rows)
            self._target = None
            if self._loader.is_in_memory or not self._loader.has_state(self._iterator):
                self._quick = self._iterator
        if error is not None:
            raise error
        return None if ahead is None else Fetched(ahead, self._epoch)

    def look_ahead(self, number: int, may_restart: bool) -> bool:
        """Whether there is a next batch. An error counts as one, and waits for `take`."""
        self._quick = None
        if self._error is None and (self._ahead is None or self._is_behind):
            self._attempt(self._move_and_fetch, number, may_restart)
        if self._error is not None:
            return True
        return self.has_batch_ready and (may_restart or self._open_epoch == self._epoch)

    def sample(self, number: int) -> Fetched | None:
        """Returns some batch without using it up, and without advancing to a stored position."""
        self._quick, self._takes_snapshots = None, True
        if self._error is None and self._ahead is None:
            fetch = self._move_and_fetch if self._must_reopen else self._fetch
            self._attempt(fetch, number, self._n_used > 0)
        self._raise_held_error()
        return None if self._ahead is None else Fetched(self._ahead, self._open_epoch)

    def position(self, *, exact: bool = True) -> Position:
        """Returns the position. `exact` asks the loader for its state, if it can be asked."""
        if self._target is not None:
            return self._target
        self._takes_snapshots |= exact
        if self._loader.is_in_memory:
            self._take_snapshot()
        elif exact and not self._stop.requested:
            self._attempt(self._take_snapshot)  # Grain asks its workers.
        return Position(self._counts(), self._snapshot, self._settings)

    def completed(self, target: Position) -> Position:
        """Gives the state that the data began with to an earlier position that has none."""
        if target.snapshot is None and self._has_passed(target):
            return target._replace(snapshot=self._first_snapshot)
        return target

    def can_restore(self, target: Position) -> bool:
        """Whether the data's own state may lead to `target`. Unopened data has yet to show it."""
        is_unknown = self._iterator is None and not self._loader.n_batches
        return target.snapshot is not None and (
            is_unknown or self._loader.has_state(self._iterator)
        )

    def check_reachable(self, target: Position) -> None:
        """Raises if `target` is behind, and the data cannot go back."""
        loader = self._loader
        if self.can_restore(target) or not self._has_passed(target):
            return
        if loader.is_one_shot or loader.keeps_own_state:
            reason = "is a one-shot iterator without get_state and set_state"
            if loader.has_state(self._iterator):
                reason = "has no state in that checkpoint"
            raise ValueError(
                f"the data cannot go back from batch {self._n_used} to batch "
                f"{target.counts.n_used}, as this {loader.kind} {reason}: use a checkpoint of the "
                "current step, or data that can be iterated again, such as a list or ArrayData"
            )

    def go_to(self, target: Position, *, skip: bool) -> None:
        """Restores `target` by the data's own state, or else plans to advance to it, if `skip`."""
        self._quick, self._takes_snapshots = None, True
        is_resume = self._iterator is None and self._target is None
        by_rows = skip and self._loader.is_grain and self._is_resized(target)
        if by_rows and not self._loader.is_one_shot:
            self._must_reopen = True
            self._announce_changes(target, _notices.ADVANCED_BY_ROWS)
            self._must_explain, target = False, target._replace(snapshot=None)
        elif self.can_restore(target) and self._restore(target):
            is_exact = self._loader.is_array_data
            self._announce_changes(
                target, _notices.NO_ROW_IS_LOST if is_exact else _notices.OWN_STATE_DECIDES
            )
            self._expect_same_batch_size(target)
            self._must_explain = False
        elif skip:
            target = target._replace(snapshot=None)
            self.check_reachable(target)
            self._must_reopen |= self._has_passed(target)
            self._must_explain = is_resume or not self._loader.is_in_memory
        else:
            if is_resume:
                self._announce_changes(target, _notices.STARTS_OVER)
            return
        self._target, self._is_behind, self._error = target, True, None

    def catch_up(self) -> None:
        """Advances to the position that `go_to` was given."""
        if self._is_behind and not self._stop.requested:
            self._attempt(self._move)
            self._raise_held_error()

    def release(self, *, workers_too: bool) -> None:
        """Closes the iterator if it may hold threads, and reopens it here when it is needed."""
        if self._iterator is None or sys.is_finalizing():
            return
        if self._stop.requested:
            _kept_until_exit.append(self._iterator)
        elif self._loader.is_worth_closing(self._iterator, workers_too=workers_too):
            self._plan_to_reopen(self.position(exact=self._takes_snapshots))
            self._set_iterator(None, self._open_epoch)

    def _attempt(self, action: Callable[..., None], *arguments: object) -> None:
        """Runs what may wait for the loader, and holds its error unless SIGTERM is the cause."""
        try:
            interruptibly(action, *arguments)
        except (Interrupted, Exception, KeyboardInterrupt) as error:
            if not self._is_cut_off(error):
                self._error = error

    def _is_cut_off(self, error: BaseException) -> bool:
        """Whether SIGTERM caused `error`. If so, the iterator is no longer relied on."""
        if not isinstance(error, Interrupted):
            is_ours = self._loader.is_in_memory or isinstance(error, KeyboardInterrupt)
            if is_ours or not is_stop_coming(self._stop):
                return False
        self._is_at_counts = False
        if not self._loader.is_one_shot:  # In case the script catches the exit and goes on.
            self._plan_to_reopen(self.position(exact=False))
        return True

    def _raise_held_error(self) -> None:
        if self._error is not None:
            error, self._error, self._ahead = self._error, None, None
            raise error

    def _move_and_fetch(self, number: int, may_restart: bool) -> None:
        if self._is_behind:
            self._move()
        if self._ahead is None:
            self._fetch(number, may_restart)

    def _fetch(self, number: int, may_restart: bool) -> None:
        if self._iterator is None:
            self._open(self._open_epoch)
        if self._loader.is_in_memory or time.perf_counter() >= self._next_snapshot_time:
            self._take_snapshot()
        if (raw := self._draw(may_restart)) is _END:
            return
        try:
            self._ahead = as_batch(raw, number)
        except ValueError as error:
            self._ahead, self._error = _BAD_BATCH, error
            return
        if self._sizes_after_restore is not None:
            self._compare_batch_size(self._sizes_after_restore, self._ahead.n_rows)
        elif self._n_used == 0:
            self._note_first_batch(self._ahead)

    def _draw(self, may_restart: bool) -> PyTree:
        assert self._iterator is not None
        self._is_at_counts = False
        raw = _END if self._has_ended else next(self._iterator, _END)
        if raw is _END and may_restart and not self._loader.is_one_shot:
            if self._stop.requested and not self._loader.is_in_memory:
                raise Interrupted  # The signal may be what ended the pass.
            self._open(self._epoch + 1)
            raw = next(self._iterator, _END)
        self._has_ended = raw is _END
        return raw

    def _count(self, n_rows: int) -> None:
        """Moves the position past the batch that was drawn last."""
        if self._open_epoch != self._epoch:
            self._epoch, self._n_used_in_epoch, self._n_rows_in_epoch = self._open_epoch, 0, 0
        self._n_used += 1
        self._n_used_in_epoch += 1
        self._n_rows_in_epoch += n_rows
        self._ahead, self._is_at_counts = None, True

    def _counts(self) -> Counts:
        return Counts(self._epoch, self._n_used, self._n_used_in_epoch, self._n_rows_in_epoch)

    def _set_counts(self, counts: Counts) -> None:
        self._epoch, self._n_used = counts.epoch, counts.n_used
        self._n_used_in_epoch = counts.n_used_in_epoch or 0
        self._set_rows(counts.n_rows_in_epoch)
        self._is_at_counts = True

    def _set_rows(self, n_rows: int | None) -> None:
        in_full_batches = self._n_used_in_epoch * self._settings.get("batch_size", 0)
        self._n_rows_in_epoch = in_full_batches if n_rows is None else n_rows

    def _open(self, epoch: int) -> None:
        self._set_iterator(None, epoch)  # The old workers end before the new ones start.
        self._iterator = self._loader.open(epoch)

    def _set_iterator(self, iterator: Iterator[PyTree] | None, epoch: int) -> None:
        if not self._loader.is_in_memory and self._iterator is not iterator:
            self._loader.close(self._iterator)
        self._iterator, self._open_epoch, self._has_ended = iterator, epoch, False
        self._ahead = self._quick = None

    def _take_snapshot(self) -> None:
        loader, iterator = self._loader, self._iterator
        if loader.n_batches or iterator is None or not self._takes_snapshots:
            return
        if not loader.has_state(iterator):
            self._next_snapshot_time = float("inf")
        elif self._is_at_counts and (not self._snapshot or self._snapshot.counts != self._counts()):
            started = time.perf_counter()
            snapshot = Snapshot(loader.get_state(iterator), loader.kind, self._counts())
            self._snapshot = snapshot if loader.has_state(iterator) else None
            if self._n_used:
                spacing = _SNAPSHOT_SPACING * (time.perf_counter() - started)
                self._next_snapshot_time = started + spacing
            else:
                self._first_snapshot = self._snapshot

    def _restore(self, target: Position) -> bool:
        """Goes to the snapshot of `target`, and tells whether the data could."""
        assert target.snapshot is not None
        state, kind, counts = target.snapshot
        try:
            iterator = self._loader.restore(state, counts.epoch)
        except Exception as error:
            if kind == self._loader.kind:
                raise
            warnings.warn(
                f"the stored position is of {kind}, and {self._loader.kind} cannot take it "
                f"({error!r}): treating the data as one without a state",
                stacklevel=2,
            )
            return False
        if iterator is not None:
            self._set_iterator(iterator, counts.epoch)
            self._set_counts(counts)
            self._snapshot, self._must_reopen = target.snapshot, False
            if self._loader.is_in_memory:  # Its state may differ from the one that it was given.
                self._snapshot = None
        return iterator is not None

    def _plan_to_reopen(self, position: Position) -> None:
        self._target, self._is_behind, self._must_reopen = position, True, True
        self._ahead = self._error = None

    def _is_resized(self, target: Position) -> bool:
        old, new = target.settings.get("batch_size"), self._settings.get("batch_size")
        return None not in (old, new, target.counts.n_rows_in_epoch) and old != new

    def _has_passed(self, target: Position) -> bool:
        if self._is_resized(target):
            rows = target.counts.n_rows_in_epoch or 0
            return (self._epoch, self._n_rows_in_epoch) > (target.counts.epoch, rows)
        return self._n_used > target.counts.n_used

    def _move(self) -> None:
        """Goes to the target, by drawing and dropping the batches that lie before it."""
        target = self._target
        assert target is not None
        if self._must_reopen and not (target.snapshot and self._restore(target)):
            self._reopen_epoch(target.counts)
        if self._iterator is None:
            self._open(self._open_epoch)
        if self._must_explain:
            self._explain(target)
        if self._is_resized(target):
            self._drop_rows(target.counts)
        else:
            self._drop_batches(target.counts)
        self._is_behind = False

    def _reopen_epoch(self, counts: Counts) -> None:
        start = Counts()
        if counts.n_used_in_epoch is not None:
            start = Counts(counts.epoch, counts.n_used - counts.n_used_in_epoch)
        self._open(start.epoch)
        self._set_counts(start)
        self._snapshot, self._must_reopen = None, False

    def _explain(self, target: Position) -> None:
        self._must_explain = False
        if self._n_used == 0 and self._ahead is None and target.counts.n_used:
            self._fetch(1, False)  # The first batch shows whether the data is still the same.
        if target.counts.n_used and not self._is_resized(target):
            self.announce(_notices.advancing(target.counts.n_used))
        self._announce_changes(target, _notices.ADVANCED_BY_ROWS)

    def _drop_batches(self, counts: Counts) -> None:
        if self._n_used >= counts.n_used:
            return
        if length := self._loader.n_batches:
            n_epochs = (counts.n_used - 1) // length
            self._open(n_epochs)
            self._set_counts(Counts(n_epochs, n_epochs * length))
        while self._n_used < counts.n_used:
            if self._ahead is None and self._draw(may_restart=True) is _END:
                raise self._ended_early(counts)
            self._count(0)
        self._error = None  # It was about a batch that is now behind.
        is_alike = self._n_used_in_epoch == counts.n_used_in_epoch
        self._set_rows(counts.n_rows_in_epoch if is_alike else None)

    def _drop_rows(self, counts: Counts) -> None:
        n_rows = counts.n_rows_in_epoch or 0
        while (self._epoch, self._n_rows_in_epoch) < (counts.epoch, n_rows):
            if self._ahead is None:
                self._fetch(self._n_used + 1, True)
            self._raise_held_error()
            if (ahead := self._ahead) is None:
                raise self._ended_early(counts)
            if self._open_epoch > counts.epoch:
                return
            n_left = n_rows - (self._n_rows_in_epoch if self._epoch == counts.epoch else 0)
            if self._open_epoch == counts.epoch and n_left < ahead.n_rows:
                self._epoch, self._n_rows_in_epoch = counts.epoch, n_rows
                if n_left == n_rows:
                    self._n_used_in_epoch = 0
                self._ahead = ahead.map_rows(operator.itemgetter(slice(n_left, None)))
                return
            self._count(ahead.n_rows)

    def _ended_early(self, counts: Counts) -> ValueError:
        return ValueError(
            f"the stored run used {counts.n_used} batches, but the data ended after "
            f"{self._n_used}: pass the same data from its beginning, or skip_on_resume=False"
        )

    def _note_first_batch(self, batch: Batch) -> None:
        found = {"batch_size": batch.n_rows}
        if not self._loader.has_state(self._iterator):
            found["first_batch"] = checksum(batch)
        self._settings = found | self._loader.settings

    def _announce_changes(self, target: Position, on_new_size: str) -> None:
        old, new = target.settings, self._settings
        if self._is_resized(target):
            self.announce(
                _notices.new_batch_size(old["batch_size"], new["batch_size"], on_new_size)
            )
        if notice := _notices.new_order(old, new, finishes_epoch=self._loader.is_array_data):
            self.announce(notice)

    def _expect_same_batch_size(self, target: Position) -> None:
        """Prepares to learn the batch size of restored data that does not tell it."""
        if "batch_size" in self._settings or "batch_size" not in target.settings:
            return
        size, (_, _, n_batches, n_rows) = target.settings["batch_size"], target.counts
        self._settings = self._settings | {"batch_size": size}
        if n_batches and n_batches > 1 and n_rows == n_batches * size:  # The size did not vary.
            self._sizes_after_restore = []

    def _compare_batch_size(self, sizes: list[int], n_rows: int) -> None:
        sizes.append(n_rows)
        old, new = self._settings["batch_size"], max(sizes)
        if new < old and len(sizes) == 1:
            return  # It may be the short batch at the end of an epoch.
        self._sizes_after_restore, self._settings = None, self._settings | {"batch_size": new}
        if new != old:
            self.announce(_notices.new_batch_size(old, new, _notices.OWN_STATE_DECIDES))
