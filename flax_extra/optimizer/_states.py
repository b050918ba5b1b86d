"""Finds one transformation's state inside the state of a composed optimizer."""

from typing import TypeVar

import jax
import optax

T = TypeVar("T")


def find_states(opt_state: optax.OptState, kind: type[T]) -> list[T]:
    """The outermost states of type `kind` in `opt_state`, which may itself be one."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]
