"""Hands out one process's batches, and leaves the loader alone once a stop is requested."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra._runtime.interruption import Interrupted, StopRequest, interruptibly, is_stop_coming
from flax_extra.data._convert import as_batch
from flax_extra.data._epochs import END, Epochs
from flax_extra.data._position import Position
from flax_extra.data._seeker import Seeker

# To close or drop an iterator whose workers are busy or dead can take longer than a stop allows.
_kept_until_exit: list[object] = []


class Fetched(NamedTuple):
    """A batch, and the pass over the data that it belongs to."""

    batch: Batch
    epoch: int


class Feed:
    """This process's batches in order. A loader's error waits for the step that needs its batch."""

    def __init__(self, epochs: Epochs, seeker: Seeker, stop: StopRequest) -> None:
        self._epochs = epochs
        self._loader = epochs.loader
        self._seeker = seeker
        self._stop = stop

    @property
    def has_batch_ready(self) -> bool:
        """Whether `take` can answer without touching the loader."""
        epochs = self._epochs
        return epochs.ahead is not None and epochs.error is None and not self._seeker.is_behind

    def take(self, number: int, may_restart: bool) -> Fetched | None:
        """Returns the next batch, or `None` if the data has run out or a stop cut it off."""
        # This runs at every step, so it counts in place and makes as few Python calls as it can.
        epochs = self._epochs
        raw = END
        if epochs.direct is not None and self._loader.is_in_memory:
            raw = next(epochs.direct, END)
        elif epochs.direct is not None:
            try:
                raw = interruptibly(next, epochs.direct, END)
            except (Interrupted, Exception) as failure:
                epochs.direct = None
                if not self._is_cut_off(failure):
                    raise
                return None
            epochs.has_ended = raw is END
        if raw is END:
            return self._take_ahead() if self.look_ahead(number, may_restart) else None
        epochs.n_batches += 1
        batch = as_batch(raw, number, not self._loader.is_in_memory, self._loader.split)
        is_plain = type(batch[0]) is np.ndarray and batch[0].ndim
        epochs.n_rows += len(batch[0]) if is_plain else batch.n_rows
        return tuple.__new__(Fetched, (batch, epochs.epoch))

    def look_ahead(self, number: int, may_restart: bool) -> bool:
        """Whether there is a next batch. An error counts as one, and waits for `take`."""
        epochs = self._epochs
        epochs.direct = None
        if epochs.error is None and not self.has_batch_ready:
            self._attempt(self._move_and_fetch, number, may_restart)
        if epochs.error is not None:
            return True
        return self.has_batch_ready and (may_restart or epochs.open_epoch == epochs.epoch)

    def sample(self, number: int) -> Fetched | None:
        """Returns some batch without using it up, and without advancing to a stored position."""
        epochs = self._epochs
        epochs.direct = None
        epochs.states.are_wanted = True
        if epochs.error is None and epochs.ahead is None:
            fetch = self._move_and_fetch if self._seeker.must_reopen else epochs.fetch
            self._attempt(fetch, number, epochs.counts.n_used > 0)
        epochs.raise_held_error()
        return None if epochs.ahead is None else Fetched(epochs.ahead, epochs.open_epoch)

    def position(self, *, exact: bool = True) -> Position:
        """Returns the position. `exact` asks the loader for its state, if it can be asked."""
        if self._seeker.target is not None:
            return self._seeker.target
        epochs = self._epochs
        epochs.states.are_wanted |= exact
        if self._loader.is_in_memory:
            epochs.save_state()
        elif exact and not self._stop.requested:
            self._attempt(epochs.save_state)  # Grain asks its workers.
        return epochs.position()

    def catch_up(self) -> None:
        """Advances to the position that the seeker was given."""
        if self._seeker.is_behind and not self._stop.requested:
            self._attempt(self._seeker.move)
            self._epochs.raise_held_error()

    def release(self, *, workers_too: bool) -> None:
        """Closes the iterator if it may hold threads, and reopens it here when it is needed."""
        epochs = self._epochs
        if epochs.iterator is None or sys.is_finalizing():
            return
        if self._stop.requested:
            _kept_until_exit.append(epochs.iterator)
        elif self._loader.is_worth_closing(epochs.iterator, workers_too=workers_too):
            self._seeker.plan_to_reopen(self.position(exact=epochs.states.are_wanted))
            epochs.close()

    def _take_ahead(self) -> Fetched | None:
        epochs = self._epochs
        batch = epochs.ahead
        if batch is not None:
            epochs.count(0 if epochs.error else batch.n_rows)
            self._seeker.target = None
            if self._loader.is_in_memory or not epochs.has_state:
                epochs.direct = epochs.iterator
        epochs.raise_held_error()
        return None if batch is None else Fetched(batch, epochs.epoch)

    def _move_and_fetch(self, number: int, may_restart: bool) -> None:
        if self._seeker.is_behind:
            self._seeker.move()
        if self._epochs.ahead is None:
            self._epochs.fetch(number, may_restart)

    def _attempt(self, action: Callable[..., None], *arguments: object) -> None:
        """Runs what may wait for the loader, and holds its error unless a stop is the cause."""
        try:
            interruptibly(action, *arguments)
        except (Interrupted, Exception, KeyboardInterrupt) as error:
            if not self._is_cut_off(error):
                self._epochs.error = error

    def _is_cut_off(self, error: BaseException) -> bool:
        """Whether a stop caused `error`. If so, the iterator is no longer relied on."""
        if not isinstance(error, Interrupted):
            is_ours = self._loader.is_in_memory or isinstance(error, KeyboardInterrupt)
            if is_ours or not is_stop_coming(self._stop):
                return False
        self._epochs.is_at_counts = False
        if not self._loader.is_one_shot:  # In case the script catches the exit and goes on.
            self._seeker.plan_to_reopen(self.position(exact=False))
        return True
