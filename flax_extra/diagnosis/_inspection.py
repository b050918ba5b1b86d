"""Traces a step in a form that can be followed one operation at a time."""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import TypeVar

import jax
from jax.sharding import NamedSharding

from flax_extra._internal.batch import Batch
from flax_extra.sharding import Peers, Placement

S = TypeVar("S")
T = TypeVar("T")


class VmappedPlacement(Placement):
    """A placement under which `"pmap"` runs its devices' shares side by side, in one array."""

    def __init__(self, placement: Placement) -> None:
        vars(self).update(vars(placement))

    def spread(self, work: Callable[[S, Batch, Peers], T], shared: S, batch: Batch) -> T:
        sharding = self.by_rows()
        if self.layout.strategy != "pmap" or not isinstance(sharding, NamedSharding):
            return super().spread(work, shared, batch)
        name = self.layout.axis_name
        axes = (name,) if isinstance(name, str) else tuple(name)
        sizes = [sharding.mesh.shape[axis] for axis in axes]
        if math.prod(sizes) == 1 or not self.divides(batch.n_rows):
            return super().spread(work, shared, batch)
        run = functools.partial(_on_share, work, shared, Peers(math.prod(sizes), axes))
        mapped: Callable[[Batch], T] = run
        for axis, size in reversed(list(zip(axes, sizes, strict=True))):
            in_axes = (batch.map_rows(lambda _: 0, lambda _: None),)
            mapped = jax.vmap(mapped, in_axes, axis_name=axis, axis_size=size)
        shares = batch.map_rows(lambda rows: rows.reshape(*sizes, -1, *rows.shape[1:]))
        first: T = jax.tree.map(lambda leaf: leaf[(0,) * len(axes)], mapped(shares))
        return first


def _on_share(work: Callable[[S, Batch, Peers], T], shared: S, peers: Peers, rows: Batch) -> T:
    return work(shared, rows, peers)


@contextmanager
def naming_nnx_modules() -> Iterator[None]:
    """Traces each NNX module's call in a named scope, as Linen does by itself.

    NNX has no hook around a call, so this follows Python's calls, unless a profiler is doing so.
    """
    if (nnx := sys.modules.get("flax.nnx")) is None or sys.getprofile() is not None:
        yield
        return
    calls: list[tuple[FrameType, object, ExitStack]] = []

    def name_of(module: object) -> str:
        paths = (
            p for _, parent, _ in calls[-1:] for p, m in nnx.iter_modules(parent) if m is module
        )
        # A transformation such as `nnx.scan` calls a copy, which is no attribute of its parent.
        return "/".join(map(str, next(paths, ()))) or type(module).__name__

    def follow(frame: FrameType, event: str, _: object) -> None:
        if event == "return" and calls and calls[-1][0] is frame:
            calls.pop()[2].close()
        elif event == "call" and frame.f_code.co_name == "__call__":
            module = frame.f_locals.get("self")
            if isinstance(module, nnx.Module) and not (calls and calls[-1][1] is module):
                scope = ExitStack()
                scope.enter_context(jax.named_scope(name_of(module)))
                calls.append((frame, module, scope))

    sys.setprofile(follow)
    try:
        yield
    finally:
        sys.setprofile(None)
