"""Hands a loop its batches, epoch after epoch, and knows where a checkpoint stands in them.

There is no thread. Steps run on the devices while the host fetches, which overlaps the two and
keeps the loader's errors, and its use of global random state, where the user expects them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax

from flax_extra._internal.json_values import decode, encode
from flax_extra._runtime.interruption import StopRequest
from flax_extra._runtime.processes import gather_bytes, gather_json, on_every
from flax_extra._runtime.stopping import active_stopper
from flax_extra.data._changes import Changes, Lost
from flax_extra.data._epochs import Epochs
from flax_extra.data._feed import Feed, Fetched
from flax_extra.data._loader import Loader
from flax_extra.data._mappings import Split
from flax_extra.data._position import Position, stored_positions
from flax_extra.data._seeker import Seeker
from flax_extra.data._settings import DataSettings
from flax_extra.data._shares import Shares
from flax_extra.sharding import Placement
from flax_extra.state import Checkpoint
from flax_extra.typing import Data, PyTree


class _NeverStop:
    requested = agreed = False

    def agree(self) -> None:
        """No process ever asks, so this is never called."""


class Cursor:
    """The position in the data. With several processes, all make the same calls in one order.

    Args:
        data: Yields this process's batches, or its shares of them.
        placement: Where the rows of a batch go.
        wait_for_devices: Returns when the devices are idle. Joining uneven shares needs that.
        split: Makes `(inputs, targets)` of a batch that has another form.
        on_window: Hears how many steps the processes have agreed to take between two meetings.
        stop: Once it is requested the data is not touched again, as its workers may be dead.
        is_preemptible: Whether a cursor with no `stop` ends early when the running loop is stopped.
        drops_padding: Whether the data is scored, so that each row must count once. The rows that
            a sampler repeats to fill its shares are then left out, and batches that all processes
            yield whole are shared out.
        may_start_over: Whether `seek` starts changed data from its beginning, where it has no right
            position, and does not refuse.
        announce: Prints a notice.
    """

    def __init__(
        self,
        data: Data,
        placement: Placement,
        *,
        wait_for_devices: Callable[[], None],
        split: Split | None = None,
        on_window: Callable[[int], None] = lambda _: None,
        stop: StopRequest | None = None,
        is_preemptible: bool = False,
        drops_padding: bool = False,
        may_start_over: bool = False,
        announce: Callable[[str], None] = print,
    ) -> None:
        if stop is None and is_preemptible:
            stop = active_stopper()
        self._stop: StopRequest = stop or _NeverStop()
        self._loader = loader = Loader(data, is_scored=drops_padding, split=split)
        self._settings = DataSettings(loader, announce)
        epochs = Epochs(loader, self._settings, self._stop)
        self._seeker = Seeker(epochs)
        self._feed = Feed(epochs, self._seeker, self._stop)
        self._changes = Changes(epochs, self._feed)
        self._may_start_over = may_start_over
        self._is_new = True
        # A resume that was refused, and its `data_state`. A run that is over needs no data.
        self._refusal: ValueError | None = None
        self._refused_state: PyTree = None
        self._shares: Shares | None = None
        if jax.process_count() > 1:
            self._shares = Shares(
                self._feed, loader, placement, wait_for_devices, on_window, self._stop
            )

    def seek(self, checkpoint: Checkpoint, *, skip: bool) -> None:
        """Goes to the position after a checkpoint's step, forward or back.

        Data without a state stays where it is unless `skip` is true. It is advanced later, by
        `pass_over_used` or the next fetch.

        If the data has changed so that no position in it is right, a resume is refused only once
        it needs a batch.

        Raises:
            ValueError: If the data cannot go there. Nothing has changed then.
        """
        is_resume = self._is_new
        self._is_new = False
        stored = stored_positions(checkpoint.data_state, checkpoint.step)
        advances = skip or self._loader.has_lossy_state  # `skip` is for data that has no state.
        found = self._changes.find(stored, skip=advances)
        if not isinstance(found, Lost):
            self._go_to(self._seeker.completed(found), skip=advances, is_resume=is_resume)
            self._refusal = None
        elif self._may_start_over or not found.remedy:
            self._settings.announce(f"The data starts from its beginning, as {found.change}.")
            if not is_resume:
                self.seek(Checkpoint(0), skip=True)
        elif is_resume:
            self._refusal = found.refusal()
            self._refused_state = checkpoint.data_state
        else:
            raise found.refusal()

    def sample(self, number: int) -> Fetched | None:
        """Returns some batch without using it up or skipping any, or `None` as `take` does."""
        self._is_new = False
        return (self._shares or self._feed).sample(number)

    @property
    def is_stopped(self) -> bool:
        """Whether the processes have agreed to stop."""
        return self._stop.agreed

    def take(self, number: int, *, may_restart: bool) -> Fetched | None:
        """Returns the batch for step `number`, or `None` at the end of the data or on a stop."""
        if self._refusal is not None:
            raise self._refusal
        if self._shares is not None:
            return self._shares.take(number, may_restart)
        if self._stop.requested and not self._feed.has_batch_ready:
            return None
        return self._feed.take(number, may_restart)

    def has_more(self, number: int, *, may_restart: bool) -> bool:
        """Looks ahead. An error waits for `take`, so that it costs no finished step.

        On a stop the answer is true, since the data is not asked.
        """
        source = self._shares or self._feed
        source.position()  # The loader's state must be taken before it moves on.
        return self._stop.agreed or source.look_ahead(number, may_restart) or self._stop.agreed

    def allow_reading_to(self, number: int) -> None:
        """Lets several processes read ahead as far as step `number`, and so meet less often."""
        if self._shares is not None:
            self._shares.allow_reading_to(number)

    def pass_over_used(self) -> None:
        """Moves data without a state past the batches that the stored run trained on."""
        self._is_new = False
        if self._refusal is None:
            on_every(self._feed.catch_up)
        elif not any(gather_json(self._stop.requested)):  # A stop may have hidden the first batch.
            raise self._refusal
        else:
            self._stop.agree()

    def data_state(self) -> PyTree:
        """The position after the last batch taken; a list of them where the processes differ."""
        if self._refusal is not None:
            return self._refused_state
        if self._shares is None:
            return self._feed.position().as_data_state()
        position = self._shares.position().as_data_state()
        messages = gather_bytes(encode(position))
        return position if len(set(messages)) == 1 else [decode(message) for message in messages]

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Drops the notices of moves that are no resume, such as a replay's."""
        announce = self._settings.announce
        self._settings.announce = lambda _: None
        try:
            yield
        finally:
            self._settings.announce = announce

    def release(self, *, workers_too: bool) -> None:
        """Lets a loader's threads end. Taking another batch opens it again.

        Without a state that means skipping, and perhaps a new shuffle, so a `DataLoader` keeps
        its workers unless `workers_too` is true.
        """
        self._feed.release(workers_too=workers_too)

    def _go_to(self, target: Position, *, skip: bool, is_resume: bool) -> None:
        seeker = self._seeker

        def has_to_move() -> bool:
            if (self._shares or self._feed).position().is_same(target):
                return False
            return skip or seeker.can_restore(target)

        if not any(on_every(has_to_move)):
            return
        if skip:
            on_every(lambda: seeker.check_reachable(target))
        if self._shares is not None:
            self._shares.forget()
        on_every(lambda: seeker.go_to(target, skip=skip, is_resume=is_resume))
