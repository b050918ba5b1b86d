"""Sees the calls that Flax does not intercept: those of a Linen module's inherited methods."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flax import linen as nn

Wrappers = Mapping[str, Callable[..., Any]]


@contextlib.contextmanager
def wrapping(module: nn.Module, wrappers: Wrappers) -> Iterator[None]:
    """Sends calls such as `module.sow(...)` to `wrappers["sow"](module, ...)`.

    Only this bound copy of the module changes, and Flax makes one for each `init` or `apply`.
    """
    names = wrappers.keys() - vars(module).keys()  # An outer method may have wrapped them already.
    for name in names:
        vars(module)[name] = functools.partial(wrappers[name], module)
    try:
        yield
    finally:
        for name in names:
            del vars(module)[name]


def described(module: nn.Module) -> str:
    """Names a bound module for a message."""
    name = f"the {type(module).__name__}"
    return f"{name} at {'/'.join(module.path)}" if module.path else name
