"""Bounds how far the host runs ahead of the devices."""

import time
from collections import deque
from typing import Generic, TypeVar

import jax

from flax_extra._runtime.processes import waiting_for_devices
from flax_extra.typing import PyTree

Note = TypeVar("Note")

# Two keep a device busy. Dozens deadlock emulated devices, and each delays a stop.
_FEW = 2
# Short steps are waited for several at a time, as a wake-up costs a good part of one.
_SHORT_WAIT_SECONDS = 0.01
_LONG_GAP_SECONDS = 0.1


class InFlight(Generic[Note]):
    """Results that were dispatched and may not be ready, each with a note about it.

    Args:
        most: How many may be in flight when they are quick. Over 24 can deadlock emulated devices.
    """

    def __init__(self, most: int = 6) -> None:
        self._queue: deque[tuple[PyTree, Note]] = deque()
        self._most = most
        self._limit = _FEW
        self._last_call = 0.0
        self._is_alone = jax.process_count() == 1

    def allow(self, n_results: int) -> None:
        """Sets how many may be in flight. Several processes must agree on that, and on when."""
        self._limit = max(_FEW, min(n_results, self._most))

    def add(self, result: PyTree, note: Note) -> bool:
        """Adds a result, and tells whether it is time to call `finished`."""
        self._queue.append((result, note))
        return len(self._queue) > self._limit

    def wait(self) -> None:
        """Waits until the devices are idle."""
        with waiting_for_devices():
            jax.block_until_ready([result for result, _ in self._queue])

    def finished(self) -> list[tuple[PyTree, Note]]:
        """Waits until half of the results allowed are in flight, and takes the others out."""
        started = time.perf_counter()
        n_done = len(self._queue) - max(_FEW, self._limit // 2)
        done = [self._queue.popleft() for _ in range(n_done)]
        if done and self._is_alone:
            jax.tree.leaves(done[-1][0])[0].block_until_ready()
        elif done:
            with waiting_for_devices():
                jax.block_until_ready(done[-1][0])
        previous = self._last_call
        self._last_call = time.perf_counter()
        is_quick = self._last_call - started < _SHORT_WAIT_SECONDS
        # Behind a slow loader nothing is waited for, but a fault must still be seen soon.
        # Several processes must see each result at the same point, whatever their clocks say.
        if self._is_alone:
            self.allow(self._most if is_quick and started - previous < _LONG_GAP_SECONDS else _FEW)
        return done

    def drained(self) -> list[tuple[PyTree, Note]]:
        """Waits for every result, and takes them all out."""
        self.wait()
        done = list(self._queue)
        self._queue.clear()
        return done
