"""Joins the shares that several processes feed into one batch.

A process may dispatch a step only when it knows that all have a share of it, and of what shape.
They tell each other on the host, for several steps at a time when steps are short.
"""

import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypedDict

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import NDArray

from flax_extra._internal.batch import Batch, row_arrays
from flax_extra._runtime.interruption import StopRequest
from flax_extra._runtime.processes import (
    describe_error,
    error_of_peer,
    gather_json,
    gather_rows,
    on_every,
)
from flax_extra.data._convert import is_global
from flax_extra.data._feed import Feed, Fetched
from flax_extra.data._fingerprints import fingerprint
from flax_extra.data._loader import Loader
from flax_extra.data._overlap import check_shares
from flax_extra.data._position import Position
from flax_extra.sharding import Placement
from flax_extra.typing import PyTree

# The processes meet about this often, which is also how long a request to stop can go unheard.
_MEETING_SECONDS = 0.25
_MOST_BATCHES_AHEAD = 32


class _Summary(TypedDict):
    """What the other processes learn about a share."""

    epoch: int
    begins_epoch: bool
    n_rows: int
    form: int
    whole: int | None  # The fingerprint of the batch, where every process yields all of it.
    error: list[str] | None


class _Message(TypedDict):
    shares: list[_Summary]
    has_ended: bool
    wants_to_stop: bool
    window: int


class _Share(NamedTuple):
    content: Batch | Exception
    position: Position
    summary: _Summary


class _Step(NamedTuple):
    """This process's share of a step, and a summary of each process's. `None` has run out."""

    own: _Share | None
    summaries: list[_Summary | None]


class Shares:
    """The batches that this process has read ahead, and those that all have agreed on."""

    def __init__(
        self,
        feed: Feed,
        loader: Loader,
        placement: Placement,
        wait_for_devices: Callable[[], None],
        on_window: Callable[[int], None],
        stop: StopRequest,
    ) -> None:
        self._feed = feed
        self._loader = loader
        self._placement = placement
        self._wait_for_devices = wait_for_devices
        self._on_window = on_window
        self._stop = stop
        self._process = jax.process_index()
        self._unsent: deque[_Share] = deque()
        self._agreed: deque[_Step] = deque()
        self._position = feed.position(exact=False)  # After the last batch taken.
        self._template: Batch | None = None  # Gives its shapes to the share of a process with none.
        self._is_global = False
        self._is_checked = False
        self._has_whole_batches = False  # Whether every process yields all the rows of a batch.
        self._last_allowed = 0
        self._window = 1
        self._met_at = time.perf_counter()
        self._n_taken_since = 0
        self._seconds_per_step = 1.0
        self._lies_in_place: dict[int, bool] = {}

    def allow_reading_to(self, number: int) -> None:
        self._last_allowed = number

    def take(self, number: int, may_restart: bool) -> Fetched | None:
        if not self.look_ahead(number, may_restart):
            return None
        own, summaries = self._agreed.popleft()
        self._n_taken_since += 1
        if own is not None:
            self._position = own.position
        batch = self._batch_of(own, summaries, number)
        if self._agreed:  # One read for each step, so that the devices never wait for many.
            self._read(number + 1, may_restart, at_most=1)
        return Fetched(batch, next(summary["epoch"] for summary in summaries if summary))

    def look_ahead(self, number: int, may_restart: bool) -> bool:
        if not self._is_checked and not self._stop.agreed:
            self._check(number, may_restart)
        if not self._agreed and not self._stop.agreed:
            self._meet(self._read(number, may_restart, at_most=self._window), may_restart)
        return bool(self._agreed) and (may_restart or not _begins_epoch(self._agreed[0].summaries))

    def sample(self, number: int) -> Fetched | None:
        found: list[Fetched | None] = []
        on_every(lambda: found.append(self._feed.sample(number)))
        share = None if found[0] is None else found[0].batch
        if share is not None:
            self._note_template(share)
        outcomes = gather_json([share is not None, self._stop.requested])
        if any(wants_to_stop and not has_share for has_share, wants_to_stop in outcomes):
            self._stop.agree()
            return None
        if not any(has_share for has_share, _ in outcomes):
            return None
        return Fetched(self._join_uneven(share, number), found[0].epoch if found[0] else 0)

    def position(self, *, exact: bool = True) -> Position:
        following = next((step.own for step in self._agreed if step.own), None)
        if following is None and self._unsent:
            following = self._unsent[0]
        if following is not None:
            return self._position._replace(has_ended=following.summary["begins_epoch"])
        self._position = self._feed.position(exact=exact)
        return self._position

    def forget(self) -> None:
        """Drops what was read ahead, before the feed goes elsewhere."""
        self._unsent.clear()
        self._agreed.clear()
        self._last_allowed = 0

    def _check(self, number: int, may_restart: bool) -> None:
        def peek(index: int) -> Batch | Exception | None:
            if index == len(self._unsent) and self._may_read():
                self._read_one(number + index, may_restart)
            if index < len(self._unsent):
                return self._unsent[index].content
            return InterruptedError() if self._stop.requested else None

        self.position(exact=False)
        self._has_whole_batches = check_shares(self._loader, peek)
        self._unsent = deque(map(self._own_part, self._unsent))
        self._is_checked = True

    def _read(self, number: int, may_restart: bool, *, at_most: int) -> bool:
        """Reads shares from step `number` on, and tells whether the data has run out."""
        if not self._agreed:
            self.position(exact=False)
        for _ in range(at_most):
            ahead = number + len(self._agreed) + len(self._unsent)
            if len(self._unsent) >= self._window or ahead > max(number, self._last_allowed):
                break
            if not self._may_read():
                break
            if not self._read_one(ahead, may_restart):
                return not self._stop.requested
        return False

    def _may_read(self) -> bool:
        if self._unsent and self._unsent[-1].summary["error"]:
            return False
        # Making a global array can take a collective, which would wait for this process.
        return not self._stop.requested or self._is_global or self._feed.has_batch_ready

    def _read_one(self, number: int, may_restart: bool) -> bool:
        """Tells whether there was a share. An error is one, and all raise it at its step."""
        try:
            fetched = self._feed.take(number, may_restart)
        except Exception as error:
            self._unsent.append(self._share_of(error))
            return True
        if fetched is not None:
            self._unsent.append(self._share_of(fetched.batch))
        return fetched is not None

    def _share_of(self, content: Batch | Exception) -> _Share:
        position = self._feed.position(exact=False)
        epoch, _, n_used_in_epoch, _ = position.counts
        summary = _Summary(
            epoch=epoch, begins_epoch=False, n_rows=0, form=0, whole=None, error=None
        )
        if isinstance(content, Exception):
            summary["error"] = describe_error(content)
        else:
            summary["begins_epoch"] = epoch > self._position.counts.epoch and n_used_in_epoch == 1
            summary["n_rows"] = _n_local_rows(content)
            summary["form"] = _form(content)
        return self._own_part(_Share(content, position, summary))

    def _own_part(self, share: _Share) -> _Share:
        """Cuts this process's rows out of a batch that every process yields whole."""
        if not self._has_whole_batches or isinstance(share.content, Exception):
            return share
        part = share.content.map_rows(
            lambda rows: np.array_split(np.asarray(rows), jax.process_count())[self._process]
        )
        summary = share.summary.copy()
        summary["n_rows"] = part.n_rows
        summary["whole"] = fingerprint(share.content)
        return _Share(part, share.position, summary)

    def _meet(self, has_ended: bool, may_restart: bool) -> None:
        summaries = [share.summary for share in self._unsent]
        messages = gather_json(
            _Message(
                shares=summaries,
                has_ended=has_ended,
                wants_to_stop=self._stop.requested,
                window=self._wanted_window(),
            )
        )
        if any(message["wants_to_stop"] for message in messages):
            self._stop.agree()
        self._window = min(message["window"] for message in messages)
        self._on_window(self._window)
        for step in _line_up(messages):
            if _begins_epoch(step) and not may_restart:
                break
            own = self._unsent.popleft() if step[self._process] else None
            self._agreed.append(_Step(own, step))

    def _wanted_window(self) -> int:
        now = time.perf_counter()
        if self._n_taken_since:
            # It falls slowly, as the first steps after a checkpoint are dispatched in no time.
            measured = (now - self._met_at) / self._n_taken_since
            self._seconds_per_step = max(measured, self._seconds_per_step / 2)
        self._met_at = now
        self._n_taken_since = 0
        return max(1, min(int(_MEETING_SECONDS / self._seconds_per_step), _MOST_BATCHES_AHEAD))

    def _batch_of(self, own: _Share | None, summaries: list[_Summary | None], number: int) -> Batch:
        share = None if own is None else own.content
        if isinstance(share, Exception):
            raise share
        for process, summary in enumerate(summaries):
            if summary and summary["error"]:
                raise error_of_peer(process, summary["error"])
        if (
            self._has_whole_batches
            and len({summary and summary["whole"] for summary in summaries}) > 1
        ):
            raise ValueError(
                f"batch {number}: the processes have yielded the same rows so far, and now differ: "
                "give each process its own shard of every batch, or all the same batches"
            )
        if share is None:
            return self._join_uneven(None, number)
        self._note_template(share)
        if len({summary and (summary["n_rows"], summary["form"]) for summary in summaries}) > 1:
            return self._join_uneven(share, number)
        return self._join(share, [_n_local_rows(share)] * len(summaries), number)

    def _note_template(self, share: Batch) -> None:
        self._template = share
        self._is_global = any(map(is_global, jax.tree.leaves(share)))

    def _join_uneven(self, share: Batch | None, number: int) -> Batch:
        if share is None and self._template is not None and not self._is_global:
            share = self._template.map_rows(lambda rows: np.asarray(rows)[:0])
        outcomes = gather_json(None if share is None else [_n_local_rows(share), _form(share)])
        if share is None or len({outcome and outcome[1] for outcome in outcomes}) > 1:
            raise ValueError(
                f"batch {number}: the processes' shares differ in more than their rows: give all "
                "the same arrays, dtypes and padding, the same values in scalars and unsplit "
                "arrays, and at least one batch each"
            )
        return self._join(share, [outcome[0] for outcome in outcomes if outcome], number)

    def _join(self, share: Batch, lengths: Sequence[int], number: int) -> Batch:
        arrays = row_arrays(share)
        total = sum(lengths)
        if all(map(is_global, arrays)):
            return share
        if not total:
            raise ValueError(f"batch {number} is empty: its arrays have 0 rows; leave it out")
        if wrong := [len(array) for array in arrays if is_global(array) and len(array) != total]:
            raise ValueError(
                f"batch {number}: a global array has {wrong[0]} rows, but the processes' shares "
                f"of the other arrays add up to {total}: give every array one row for each example"
            )
        is_in_place = len(set(lengths)) == 1 and self._is_in_place(total, len(lengths))
        if not is_in_place:
            self._wait_for_devices()
        sharding = self._placement.by_rows()

        def join(rows: jax.Array) -> PyTree:
            if is_global(rows):
                return rows
            if is_in_place:
                return _as_global(np.asarray(rows), total, self._process, sharding)
            return np.concatenate(gather_rows(np.asarray(rows), lengths))

        return share.map_rows(join)

    def _is_in_place(self, total: int, n_processes: int) -> bool:
        """Whether each device's rows come from its own process. Not so on every mesh."""
        if total not in self._lies_in_place:
            length = total // n_processes
            fits = self._placement.divides(total)
            sharding: PyTree = self._placement.by_rows()
            places = sharding.devices_indices_map((total,)) if fits else {}
            spans = [(d.process_index, range(total)[rows]) for d, (rows,) in places.items()]
            self._lies_in_place[total] = fits and all(
                span[0] // length == span[-1] // length == process for process, span in spans
            )
        return self._lies_in_place[total]


def _as_global(
    rows: NDArray[np.generic], total: int, process: int, sharding: Sharding
) -> jax.Array:
    """As `jax.make_array_from_process_local_data`, which works the layout out at every call."""
    first = process * len(rows)

    def shard(index: tuple[slice, ...] | None) -> NDArray[np.generic]:
        start, stop, _ = (index[0] if index else slice(None)).indices(total)
        return rows[start - first : stop - first]

    return jax.make_array_from_callback((total, *rows.shape[1:]), sharding, shard)


def _line_up(messages: list[_Message]) -> Iterator[list[_Summary | None]]:
    """Yields the processes' shares of each step, for as long as all of them are known."""
    queues = [deque(message["shares"]) for message in messages]
    while any(queues) and all(q or m["has_ended"] for q, m in zip(queues, messages, strict=True)):
        epoch = min(queue[0]["epoch"] for queue in queues if queue)
        yield [q.popleft() if q and q[0]["epoch"] == epoch else None for q in queues]


def _begins_epoch(summaries: list[_Summary | None]) -> bool:
    return all(summary["begins_epoch"] for summary in summaries if summary)


def _n_local_rows(share: Batch) -> int:
    return next((len(array) for array in row_arrays(share) if not is_global(array)), 0)


def _form(share: Batch) -> int:
    """A fingerprint of all that the processes' shares must have in common."""
    split = {id(array) for array in row_arrays(share)}
    leaves = [
        (leaf.shape[1:], leaf.dtype.char, leaf.itemsize)
        if id(leaf) in split and not is_global(leaf)
        else (leaf.shape, fingerprint(leaf))
        for leaf in jax.tree.leaves(share)
    ]
    return zlib.crc32(repr(leaves).encode())
