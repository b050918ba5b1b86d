"""Refuses inputs whose shapes do not fit the model, or whose size does not fit the memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from flax.errors import FlaxError

from flax_extra._internal.batch import Batch

_FIX = "use a smaller batch or smaller inputs"
# What JAX, Flax and a model's own arithmetic raise when shapes do not agree.
_MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, AssertionError, FlaxError)


@contextmanager
def explaining_misfit(batch: Batch) -> Iterator[None]:
    """Turns an error from tracing a model into one that names the inputs."""
    try:
        yield
    except _MISFITS as error:
        found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(batch.inputs))
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise ValueError(f"inputs of shape {found} do not fit the model: {cause}") from error


def check_not_empty(name: str, tree: Any) -> None:
    """Raises for an array of size zero, which JAX makes in silence when a window is too large."""
    for leaf in jax.tree.leaves(tree):
        if not leaf.size:
            raise ValueError(f"they leave {name} of shape {leaf.shape}: make the inputs larger")


def check_memory(what: str, n_bytes: int, device: Any) -> None:
    """Raises if `n_bytes` cannot fit, since on a CPU the process would be killed without a word."""
    limit = _capacity(device)
    if limit is not None and n_bytes > limit:
        raise ValueError(
            f"{what} does not fit in memory: it needs {n_bytes / 1e9:,.1f} GB, "
            f"and the {device.platform} has {limit / 1e9:,.1f} GB; {_FIX}"
        )


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """Shortens the error for memory that ran out although `check_memory` passed."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise ValueError(f"the full path does not fit in memory: {_FIX}") from error


def _capacity(device: Any) -> int | None:
    if device.platform != "cpu":
        limit: int | None = (device.memory_stats() or {}).get("bytes_limit")
        return limit
    if not hasattr(os, "sysconf"):  # Windows.
        return None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
