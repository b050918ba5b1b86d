"""Hands the loop its batches, epoch after epoch, and knows where a checkpoint stands in them.

There is no thread. Steps run on the devices while the host fetches, which overlaps the two and
keeps the loader's errors, and its use of global random state, where the user expects them.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from flax_extra._internal.batch import Batch
from flax_extra._internal.json_values import decode, encode
from flax_extra._internal.processes import StopRequest, gather_bytes
from flax_extra.data._shares import BatchReader
from flax_extra.data._source import Source
from flax_extra.sharding import Placement
from flax_extra.state import Checkpoint


class Fetched(NamedTuple):
    batch: Batch
    epoch: int


class Cursor:
    """Batches from a `Source`, with at most one fetched ahead."""

    def __init__(
        self,
        data: Any,
        placement: Placement,
        *,
        wait_for_devices: Callable[[], None],
        stop: StopRequest | None = None,
        announce: Callable[[str], None] = print,
    ) -> None:
        self._source, self._announce = Source(data), announce
        self._reader = BatchReader(placement, wait_for_devices, stop)
        self._ahead: Fetched | None = None
        self._error: BaseException | None = None
        self._position: dict[str, Any] | None = None  # After the last batch taken, if known.

    def seek(self, stored: Checkpoint, *, skip: bool) -> None:
        position = _own_position(stored)
        if not self._source.restore(position) and skip:
            self._source.n_owed = position["n_used"]

    def sample(self, number: int) -> Fetched | None:
        """Returns some batch without using it up, and without skipping any."""
        self._remember_position()
        self._ahead = self._fetch(number, may_restart=self._source.n_used > 0)
        return self._ahead

    def take(self, number: int, *, may_restart: bool) -> Fetched | None:
        """Returns the batch for step `number`, or `None` if the data has run out."""
        if self._ahead is None and self._error is None and not self._source.n_owed:
            fetched = self._fetch(number, may_restart=may_restart)  # The usual case.
        elif not self.has_more(number, may_restart=may_restart):
            return None
        elif self._error is not None:
            error, self._error = self._error, None
            raise error
        else:
            fetched, self._ahead = self._ahead, None
        if fetched is not None:
            self._position = None
        return fetched

    def has_more(self, number: int, *, may_restart: bool) -> bool:
        """Looks ahead. An error waits for `take`, so that it costs no finished step."""
        self.pass_over_used()
        if self._ahead is None and self._error is None:
            self._remember_position()
            try:
                self._ahead = self._fetch(number, may_restart=may_restart)
            except (Exception, KeyboardInterrupt) as error:
                self._error = error
        if self._ahead is None:
            return self._error is not None
        return may_restart or self._ahead.epoch == self._remember_position()["epoch"]

    def pass_over_used(self) -> None:
        """Moves data without a state past the batches that the stored run trained on."""
        if self._source.n_owed:
            self._ahead = self._position = None
            self._source.pass_over_owed(self._announce)

    def data_state(self) -> Any:
        """The position after the last batch taken; a list of them where the processes differ."""
        position = self._remember_position()
        if jax.process_count() == 1:
            return position
        messages = gather_bytes(encode(position))
        return position if len(set(messages)) == 1 else [decode(message) for message in messages]

    def release(self, *, workers_too: bool) -> None:
        """Lets a loader's threads end. Taking another batch opens it again."""
        if self._source.is_open and not self._source.n_owed:
            position = self._remember_position()
            if self._source.release(position, workers_too=workers_too):
                self._ahead = self._error = None  # That batch is fetched again.

    def _remember_position(self) -> dict[str, Any]:
        if self._position is None:
            self._position = self._source.position()
        return self._position

    def _fetch(self, number: int, *, may_restart: bool) -> Fetched | None:
        batch = self._reader.read(self._source.iterator, number)
        if batch is None and may_restart:
            self._remember_position()
            self._source.begin_epoch()
            batch = self._reader.read(self._source.iterator, number)
            if batch is None:  # One-shot data.
                self._source.epoch -= 1
        if batch is None:
            return None
        self._source.count(self._reader.had_share)
        return Fetched(batch, self._source.epoch)


def _own_position(stored: Checkpoint) -> Any:
    positions = stored.data_state
    if not isinstance(positions, list):
        is_ours = isinstance(positions, dict) and "n_used" in positions
        return positions if is_ours else {"n_used": stored.step}
    if len(positions) == jax.process_count():
        return positions[jax.process_index()]
    warnings.warn(
        f"the checkpoint holds the data positions of {len(positions)} processes, but this run has "
        f"{jax.process_count()}: treating the data as one without a state",
        stacklevel=2,
    )
    return {"n_used": stored.step}
