"""The boxes in which this library's models and adapters state their partitioning."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TypeVar

import flax.linen as nn
import jax

T = TypeVar("T")


class OptionalPartitioned(nn.Partitioned[jax.Array]):
    """Says how to split a parameter where the mesh has the axis, and means nothing elsewhere.

    Flax's own box constrains its value at each use, which raises under a mesh without the axis.
    The loop places parameters by their annotations, so no constraint is needed.
    """

    def unbox(self, apply_constraint: bool = True) -> jax.Array:
        value: jax.Array = self.value
        return value


class PendingPartitioned(nn.Partitioned[jax.Array]):
    """An NNX variable's annotation, on its way to a loop, which applies it and takes it off."""


_is_loop_asking = contextvars.ContextVar("is_loop_asking", default=False)


@contextlib.contextmanager
def asking_for_annotations() -> Iterator[None]:
    """Has an NNX model's `init` box each annotated variable, even one that it has sharded."""
    token = _is_loop_asking.set(True)
    try:
        yield
    finally:
        _is_loop_asking.reset(token)


def is_loop_asking() -> bool:
    """Whether `asking_for_annotations` is in force."""
    return _is_loop_asking.get()


def unboxed(tree: T, kind: type[nn.Partitioned[jax.Array]] = nn.Partitioned) -> T:
    """Returns `tree` without the boxes of one kind."""
    bare: T = jax.tree.map(
        lambda node: node.value if isinstance(node, kind) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )
    return bare
