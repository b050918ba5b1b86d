"""How much memory arrays take, how much a device has, and advice when it runs out."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from flax_extra.typing import PyTree


def bytes_per_device(tree: PyTree) -> int:
    """Returns what one device holds of a tree of placed arrays."""
    arrays = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


def capacity(platform: str) -> int | None:
    """Returns the bytes that a device of this process has, if that is known."""
    if platform != "cpu":
        device = jax.local_devices(backend=platform)[0]  # Another process's cannot be asked.
        limit: int | None = (device.memory_stats() or {}).get("bytes_limit")
        return limit
    if not hasattr(os, "sysconf"):  # Windows.
        return None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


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
