"""Refuses inputs whose shapes do not fit the model."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
from flax.errors import FlaxError

from flax_extra._internal.batch import Batch
from flax_extra.typing import PyTree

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


def check_not_empty(name: str, tree: PyTree) -> None:
    """Raises for an array of size zero, which JAX makes in silence when a window is too large."""
    for leaf in jax.tree.leaves(tree):
        if not leaf.size:
            raise ValueError(f"they leave {name} of shape {leaf.shape}: make the inputs larger")
