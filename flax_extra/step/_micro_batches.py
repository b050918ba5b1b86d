"""Cuts a batch into micro-batches, and runs a function on each in turn."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from flax_extra._internal.batch import Batch
from flax_extra.sharding import Placement
from flax_extra.typing import PyTree

Visit = Callable[[PyTree, jax.Array, Batch, PyTree], tuple[PyTree, PyTree]]
"""`(carry, key, rows, given) -> (carry, result)`, for one micro-batch."""


class _Run(NamedTuple):
    """Micro-batches of one size, stacked for a scan. What has no example axis is `None`."""

    keys: jax.Array
    rows: Batch
    size: int


class MicroBatches:
    """A batch in micro-batches whose sizes differ by one row at most, each with a key."""

    def __init__(self, batch: Batch, key: jax.Array, count: int, placement: Placement) -> None:
        self.count = min(count, batch.n_rows)
        self._batch = batch
        self._key = key
        self._runs: list[_Run] = []
        if self.count == 1:
            return
        keys = jax.random.split(key, self.count)
        size, n_larger = divmod(batch.n_rows, self.count)
        if n_larger:
            self._runs.append(_stacked(batch, keys[:n_larger], 0, size + 1, placement))
        self._runs.append(_stacked(batch, keys[n_larger:], n_larger * (size + 1), size, placement))

    @property
    def sizes(self) -> list[int]:
        """The rows of a micro-batch, in each run of equal ones."""
        return [run.size for run in self._runs] or [self._batch.n_rows]

    def first(self, given: Sequence[PyTree] | None = None) -> tuple[jax.Array, Batch, PyTree]:
        """The arguments that `scan` gives its first call, after the carry."""
        own = jax.tree.map(lambda leaf: leaf[0], given[0] if given else None)
        if not self._runs:
            return self._key, self._batch, own
        keys, rows, _ = self._runs[0]
        return keys[0], self._completed(jax.tree.map(lambda leaf: leaf[0], rows)), own

    def scan(
        self, visit: Visit, carry: PyTree, given: Sequence[PyTree] | None = None
    ) -> tuple[PyTree, list[PyTree]]:
        """Returns the last carry, and each run's stacked results. `given` is stacked likewise."""
        if not self._runs:
            carry, result = visit(carry, *self.first(given))
            return carry, [jax.tree.map(lambda leaf: leaf[None], result)]

        def step(carry: PyTree, sliced: PyTree) -> tuple[PyTree, PyTree]:
            key, rows, own = sliced
            return visit(carry, key, self._completed(rows), own)

        results = []
        for index, run in enumerate(self._runs):
            stacked = run.keys, run.rows, given[index] if given else None
            carry, result = jax.lax.scan(step, carry, stacked)
            results.append(result)
        return carry, results

    def _completed(self, rows: Batch) -> Batch:
        """Puts back what has no example axis."""
        shared = self._batch.map_rows(lambda _: None)
        batch: Batch = jax.tree.map(_either, rows, shared, is_leaf=lambda node: node is None)
        return batch


def _stacked(
    batch: Batch, keys: jax.Array, first_row: int, size: int, placement: Placement
) -> _Run:
    def cut(leaf: jax.Array) -> jax.Array:
        rows = leaf[first_row : first_row + len(keys) * size]
        return placement.keep_by_rows(rows.reshape(len(keys), size, *leaf.shape[1:]), axis=1)

    return _Run(keys, batch.map_rows(cut, lambda _: None), size)


def _either(first: jax.Array | None, second: jax.Array | None) -> jax.Array | None:
    return second if first is None else first
