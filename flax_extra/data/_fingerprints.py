"""Numbers that tell whether two processes, or two runs, have the same values."""

import zlib
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from flax_extra._internal.batch import Batch, row_arrays
from flax_extra.data._convert import is_global
from flax_extra.typing import PyTree


def fingerprint(tree: PyTree) -> int:
    """Covers the values that this process holds whole, in their order."""
    total = 0
    for leaf in jax.tree.leaves(tree):
        if not is_global(leaf):
            values = _on_host(leaf)
            # The bytes of an array of objects are their addresses.
            content = repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
            total = zlib.crc32(content, total)
    return total


def row_sums(batch: Batch) -> list[int]:
    """Covers each array's rows in any order. The sums over shares are those of the whole batch."""
    sums = []
    for array in row_arrays(batch):
        pieces = [array]
        if is_global(array):
            pieces = [shard.data for shard in array.addressable_shards if shard.replica_id == 0]
        sums.append(sum(zlib.crc32(row) for piece in pieces for row in _rows_as_bytes(piece)))
    return sums


def sum_of_examples(batches: Iterable[Batch]) -> int:
    """Covers whole examples, in any order and however they are cut into batches."""
    total = 0
    for batch in batches:
        total += sum(map(zlib.crc32, np.hstack(list(map(_rows_as_bytes, row_arrays(batch))))))
    return total


def _on_host(leaf: PyTree) -> NDArray[np.generic]:
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def _rows_as_bytes(array: PyTree) -> NDArray[np.uint8]:
    values = np.ascontiguousarray(_on_host(array))
    row_length = values.nbytes // max(len(values), 1)
    return values.reshape(-1).view(np.uint8).reshape(len(values), row_length)
