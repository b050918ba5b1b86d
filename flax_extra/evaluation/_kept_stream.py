"""Keeps the batches of a one-shot iterator, so that every checkpoint is scored on the same ones."""

from collections.abc import Iterator

import jax
import numpy as np

from flax_extra.data import Split, as_batch
from flax_extra.typing import PyTree

_MOST_BYTES = 2**30
# An array costs more than its data, which matters where an endless stream has tiny batches.
_BYTES_PER_ARRAY = 2**10


class KeptStream:
    """Data that can be iterated again: first the batches that it has kept, then new ones."""

    def __init__(self, stream: Iterator[PyTree], split: Split | None) -> None:
        self._stream = iter(stream)
        self._split = split
        self._batches: list[tuple[PyTree, PyTree]] = []
        self._n_bytes = 0
        self._has_ended = False
        self._was_cut_off = False

    def __iter__(self) -> Iterator[tuple[PyTree, PyTree]]:
        n_given = 0
        while n_given < len(self._batches) or self._keep_next():
            yield self._batches[n_given]
            n_given += 1

    def _keep_next(self) -> bool:
        """Reads a batch from the stream, and tells whether there was one."""
        self._check_size()
        if self._has_ended:
            return False
        was_cut_off = self._was_cut_off
        self._was_cut_off = True  # Until the stream has answered.
        try:
            raw = next(self._stream)
        except StopIteration:
            if was_cut_off:  # An exception ends a generator for good.
                raise ValueError(
                    f"the evaluation data is a one-shot iterator that was cut off after "
                    f"{len(self._batches)} batches, and gives no more: make a new EvalLoop with "
                    "a new iterator, or pass data that can be iterated again"
                ) from None
            self._has_ended = True
            return False
        # Copies, since a loader may reuse its buffers.
        converted = as_batch(raw, len(self._batches) + 1, split=self._split)
        batch = jax.tree.map(_on_host, tuple(converted))
        self._n_bytes += sum(leaf.nbytes + _BYTES_PER_ARRAY for leaf in jax.tree.leaves(batch))
        self._check_size()
        self._batches.append(batch)
        self._was_cut_off = False
        return True

    def _check_size(self) -> None:
        if self._n_bytes > _MOST_BYTES:
            raise ValueError(
                "the evaluation data is a one-shot iterator, whose batches are kept so that every "
                f"checkpoint is scored on the same ones, but only {len(self._batches)} fit in "
                f"{_MOST_BYTES / 2**30:g} GiB: pass n_steps={max(len(self._batches), 1)} or fewer, "
                "or data that can be iterated again, such as an object whose __iter__ opens the "
                "stream anew"
            )


def _on_host(leaf: PyTree) -> PyTree:
    """A key cannot be a NumPy array, and neither can an array that spans several processes."""
    if not isinstance(leaf, jax.Array):
        return leaf
    is_key = jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.array(leaf) if leaf.is_fully_addressable and not is_key else leaf
