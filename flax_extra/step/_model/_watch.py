"""Holds the interceptor that follows the model's current `init` or `apply`."""

import contextlib
import contextvars
from collections.abc import Iterator

from flax import linen as nn

_current: contextvars.ContextVar[object] = contextvars.ContextVar("watch", default=None)


@contextlib.contextmanager
def watching(watch: nn.module.Interceptor | None) -> Iterator[None]:
    """Lets `watch` alone intercept Linen's methods in the block. With `None`, no watch does."""
    token = _current.set(watch)
    try:
        with contextlib.nullcontext() if watch is None else nn.intercept_methods(watch):
            yield
    finally:
        _current.reset(token)


def is_watching(watch: object) -> bool:
    """Whether `watch` is in force, and not hidden by an inner `watching`."""
    return _current.get() is watch


def current_watch() -> object:
    """Returns the watch that is in force, or `None`."""
    return _current.get()
