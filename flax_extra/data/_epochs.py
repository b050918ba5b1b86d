"""Goes through one process's data, pass after pass, and counts what has been used."""

import time
from collections.abc import Iterator

from flax_extra._internal.batch import Batch
from flax_extra._runtime.interruption import Interrupted, StopRequest
from flax_extra.data._convert import as_batch
from flax_extra.data._loader import Loader
from flax_extra.data._position import Counts, LoaderState, Position
from flax_extra.data._settings import DataSettings
from flax_extra.typing import PyTree

END = object()
_BAD_BATCH = Batch((), ())
# Saving states between checkpoints takes at most one part in this many of the time.
_STATE_SPACING = 100


class SavedStates:
    """The loader's first and latest states. After a stop it cannot be asked for a newer one."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.are_wanted = False  # Not until a position is: evaluation needs none.
        self.due_at = 0.0
        self.latest: LoaderState | None = None
        self.first: LoaderState | None = None
        if loader.is_array_data:
            self.first = loader.get_state(None, Counts())

    def save(self, iterator: Iterator[PyTree], counts: Counts) -> None:
        if self.latest is not None and self.latest.counts == counts:
            return
        started = time.perf_counter()
        self.latest = self._loader.get_state(iterator, counts)
        if counts.n_used:
            self.due_at = started + _STATE_SPACING * (time.perf_counter() - started)
        else:
            self.first = self.latest


class Epochs:
    """The open pass over the data, which is at most one batch ahead of the counts."""

    def __init__(self, loader: Loader, settings: DataSettings, stop: StopRequest) -> None:
        self.loader = loader
        self.settings = settings
        self.states = SavedStates(loader)
        self._stop = stop
        # A process with no row to score still needs a batch, to know the shapes of its share.
        self._is_padding = loader.is_scored and bool(loader.torch and loader.torch.has_only_padding)
        self.error: BaseException | None = None  # It takes the place of the next batch.
        self._use(None, 0)
        self.set_counts(Counts())

    @property
    def counts(self) -> Counts:
        return Counts(self.epoch, self._n_earlier + self.n_batches, self.n_batches, self.n_rows)

    @property
    def has_state(self) -> bool:
        return self.loader.has_state(self.iterator)

    def position(self) -> Position:
        """Returns the position with the latest state that was saved."""
        return Position(
            self.counts,
            self.states.latest,
            self.settings.values,
            self.loader.randomness.starts(self.epoch),
            has_ended=self.has_ended or self.open_epoch > self.epoch,
        )

    def set_counts(self, counts: Counts) -> None:
        self.epoch = counts.epoch
        self.n_batches = counts.n_used_in_epoch or 0
        self._n_earlier = counts.n_used - self.n_batches
        in_full_batches = self.n_batches * self.settings.values.get("batch_size", 0)
        self.n_rows = in_full_batches if counts.n_rows_in_epoch is None else counts.n_rows_in_epoch
        self.is_at_counts = True  # Whether nothing was drawn since the last batch counted.

    def enter_open_epoch(self) -> None:
        if self.open_epoch != self.epoch:
            self.epoch = self.open_epoch
            self._n_earlier += self.n_batches
            self.n_batches = self.n_rows = 0

    def count(self, n_rows: int) -> None:
        """Moves the counts past the batch that was drawn last."""
        self.enter_open_epoch()
        self.n_batches += 1
        self.n_rows += n_rows
        self.ahead: Batch | None = None
        self.is_at_counts = True

    def open(self, epoch: int) -> None:
        self.close()  # The old workers end before the new ones start.
        self._use(self.loader.open(epoch), epoch)

    def restore(self, saved: LoaderState) -> bool:
        """Goes on from one of the loader's states, and tells whether it could take it."""
        iterator = self.loader.restore(saved)
        if iterator is None:
            return False
        if iterator is not self.iterator:
            self.close()
        self._use(iterator, saved.counts.epoch)
        self.set_counts(saved.counts)
        # The state of `ArrayData` may differ from the one that it was given.
        self.states.latest = None if self.loader.is_in_memory else saved
        return True

    def close(self) -> None:
        self.loader.close(self.iterator)
        self._use(None, self.open_epoch)

    def fetch(self, number: int, may_restart: bool) -> None:
        """Puts the next batch in `ahead`, if there is one."""
        if self.iterator is None:
            self.open(self.open_epoch)
        if self.loader.is_in_memory or time.perf_counter() >= self.states.due_at:
            self.save_state()
        raw = self.draw(may_restart)
        if raw is END:
            return
        try:
            self.ahead = as_batch(raw, number, split=self.loader.split)
        except ValueError as error:
            self.ahead = _BAD_BATCH
            self.error = error
            return
        if self._is_padding:
            self.ahead = self.ahead.map_rows(lambda rows: rows[:0])
        self.settings.learn_from(self.ahead, is_first=not self._n_earlier + self.n_batches)

    def draw(self, may_restart: bool) -> PyTree:
        """Returns the next batch as the data gives it, or `END`."""
        self.is_at_counts = False
        raw = END if self.has_ended else self._next()
        if raw is END and may_restart and not self.loader.is_one_shot:
            if self._stop.requested and not self.loader.is_in_memory:
                raise Interrupted  # The stop may be what ended the pass.
            self.open(self.epoch + 1)
            raw = self._next()
        self.has_ended: bool = raw is END
        return raw

    def save_state(self) -> None:
        if self.loader.is_list or self.iterator is None or not self.states.are_wanted:
            return
        if not self.has_state:
            self.states.due_at = float("inf")
        elif self.is_at_counts:
            self.states.save(self.iterator, self.counts)

    def raise_held_error(self) -> None:
        error = self.error
        if error is not None:
            self.error = self.ahead = None
            raise error

    def _next(self) -> PyTree:
        assert self.iterator is not None
        if self._has_begun or self.loader.is_in_memory:
            return next(self.iterator, END)
        self._has_begun: bool = True
        return self.loader.first_of(self.iterator, END)

    def _use(self, iterator: Iterator[PyTree] | None, epoch: int) -> None:
        self.iterator = iterator
        self.open_epoch = epoch  # The counts follow when a batch of it is taken.
        self._has_begun = self.has_ended = False
        self.ahead = None
        # The iterator again, for as long as taking a batch needs nothing but to count it.
        self.direct: Iterator[PyTree] | None = None
