"""Notices losses that a model sows into a call which cannot return them."""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flax import linen as nn

_dropped: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("dropped", default=None)


def note_dropped_losses(name: str) -> None:
    """Tells `watching_dropped_losses`, if it is active, that a sown loss went nowhere."""
    if (dropped := _dropped.get()) is not None:
        dropped.append(name)


@contextmanager
def watching_dropped_losses() -> Iterator[list[str]]:
    """Collects the names of the losses that modules sow in vain while the block is traced."""
    dropped: list[str] = []
    token = _dropped.set(dropped)
    try:
        with nn.intercept_methods(_watch):
            yield dropped
    finally:
        _dropped.reset(token)


def _watch(
    call: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    context: nn.module.InterceptorContext,
) -> object:
    # Flax does not intercept `sow` itself, and gives no other sign of what it discards.
    module = context.module
    if module.scope is None or "sow" in vars(module):
        return call(*args, **kwargs)
    plain_sow: Callable[..., bool] = module.sow

    def sow(col: str, name: str, *rest: object, **options: object) -> bool:
        was_stored = plain_sow(col, name, *rest, **options)
        if col == "losses" and not was_stored:
            note_dropped_losses(name)
        return was_stored

    vars(module)["sow"] = sow
    try:
        return call(*args, **kwargs)
    finally:
        del vars(module)["sow"]
