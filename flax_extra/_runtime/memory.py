"""How much memory arrays take, and advice for when a device's runs out."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from flax_extra.typing import PyTree


def bytes_per_device(tree: PyTree) -> int:
    """Returns what one device holds of arrays or their shapes. One with no sharding is whole."""
    total = 0
    for leaf in jax.tree.leaves(tree):
        sharding = getattr(leaf, "sharding", None)
        shape = leaf.shape if sharding is None else sharding.shard_shape(leaf.shape)
        total += math.prod(shape) * leaf.dtype.itemsize
    return total


def readable_size(n_bytes: int) -> str:
    """Spells a size, such as `1.50 GiB`."""
    for power, unit in ((30, "GiB"), (20, "MiB")):
        if n_bytes >= 2**power:
            return f"{n_bytes / 2**power:,.2f} {unit}"
    return f"{n_bytes / 2**10:.2f} KiB"


@contextmanager
def explaining_exhaustion(advice: str, kind: type[Exception] | None = None) -> Iterator[None]:
    """Puts `advice` in place of XLA's report when the memory runs out."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # A loader's client may report a used-up quota with the same code.
        if not re.search(r"RESOURCE_EXHAUSTED.*(memory|allocat)", str(error), re.I | re.S):
            raise
        raise (kind or type(error))(f"RESOURCE_EXHAUSTED: {advice}") from error
