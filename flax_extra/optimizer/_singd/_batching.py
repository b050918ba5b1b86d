"""Runs a function on many layers at once, so that it is compiled once for each of their shapes."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from flax_extra.optimizer._singd._factors import over_stack
from flax_extra.optimizer._singd._kernels import Shape
from flax_extra.typing import PyTree

Key = TypeVar("Key", bound=Hashable)


def map_alike(
    fn: Callable[[PyTree], PyTree], items: Mapping[Key, tuple[Shape, PyTree]]
) -> dict[Key, PyTree]:
    """Maps `fn` over the leading axes of each item, in one call for all items that are alike.

    Args:
        fn: Takes one element of an item.
        items: The shape of the leading axes, and a tree of arrays that start with them.
    """
    groups: dict[Hashable, dict[Key, tuple[Shape, PyTree]]] = defaultdict(dict)
    for key, (stack, tree) in items.items():
        leaves, structure = jax.tree.flatten(tree)
        kinds = ((leaf.shape[len(stack) :], leaf.dtype) for leaf in leaves)
        groups[structure, *kinds][key] = stack, tree

    results: dict[Key, PyTree] = {}
    for group in groups.values():
        results |= zip(group, _map_together(fn, list(group.values())), strict=True)
    return results


def _map_together(
    fn: Callable[[PyTree], PyTree], items: Sequence[tuple[Shape, PyTree]]
) -> list[PyTree]:
    if len(items) == 1:  # For an added axis of length one, XLA would copy to other layouts.
        [(stack, tree)] = items
        return [over_stack(fn, len(stack))(tree)]
    listed = (_with_leading(tree, len(stack), (math.prod(stack),)) for stack, tree in items)
    joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *listed)
    leaves, structure = jax.tree.flatten(jax.vmap(fn)(joined))
    stacks = [stack for stack, _ in items]
    sizes = [math.prod(stack) for stack in stacks]
    parts = zip(*(jax.lax.split(leaf, sizes) for leaf in leaves), strict=True)
    return [
        _with_leading(jax.tree.unflatten(structure, part), 1, stack)
        for part, stack in zip(parts, stacks, strict=True)
    ]


def _with_leading(tree: PyTree, n_replaced: int, shape: Shape) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[n_replaced:]), tree)
