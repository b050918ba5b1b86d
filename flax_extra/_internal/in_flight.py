"""Bounds how far the host runs ahead of the devices."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

import jax

T = TypeVar("T")

# Two keep a device busy. Dozens deadlock emulated devices, and each delays a stop.
_FEW = 2
# Short steps are waited for several at a time, as a wake-up costs a good part of one.
_MANY, _SHORT_WAIT_SECONDS = 6, 0.01


class InFlight(Generic[T]):
    """Results that were dispatched and may not be ready, each with a note about it."""

    def __init__(self) -> None:
        self._queue: deque[tuple[jax.Array, T]] = deque()
        self._limit = _FEW

    def add(self, result: jax.Array, note: T) -> None:
        self._queue.append((result, note))

    def wait(self) -> None:
        """Waits until the devices are idle."""
        for result, _ in self._queue:
            result.block_until_ready()

    def finished(self, *, wait_for_all: bool = False) -> Iterator[tuple[jax.Array, T]]:
        """If too many are in flight, waits until few are, and yields those that have finished."""
        if wait_for_all:
            self.wait()
        elif len(self._queue) > self._limit:
            started = time.perf_counter()
            self._queue[-_FEW - 1][0].block_until_ready()
            self._limit = _MANY if time.perf_counter() - started < _SHORT_WAIT_SECONDS else _FEW
        else:
            return
        while len(self._queue) > (0 if wait_for_all else _FEW):
            yield self._queue.popleft()
