"""Bounds how far the host runs ahead of the devices."""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

import jax

T = TypeVar("T")

# Enough to keep a device busy. Dozens deadlock emulated devices, and delay a stop.
_MOST_IN_FLIGHT = 3


class InFlight(Generic[T]):
    """Results that were dispatched and may not be ready, each with a note about it."""

    def __init__(self) -> None:
        self._queue: deque[tuple[jax.Array, T]] = deque()

    def add(self, result: jax.Array, note: T) -> None:
        self._queue.append((result, note))

    def wait(self) -> None:
        """Waits until the devices are idle."""
        for result, _ in self._queue:
            result.block_until_ready()

    def finished(self, *, wait_for_all: bool = False) -> Iterator[tuple[jax.Array, T]]:
        """Waits for the oldest results until few are left, and yields them."""
        while len(self._queue) > (0 if wait_for_all else _MOST_IN_FLIGHT):
            self._queue[0][0].block_until_ready()
            yield self._queue.popleft()
