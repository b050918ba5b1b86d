"""Advice for when a device's memory runs out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import jax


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
