"""Joins a tiny model's small arrays into one, between its steps.

Each array that a compiled step takes and returns costs the host a few microseconds. For a tiny
model that adds up to more than the step's arithmetic, and most of the arrays are biases.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra.typing import PyTree

# Copying a larger array in and out costs the device more than its dispatch costs the host.
_SMALL_LEAF = 2**10
# A larger state's step outlasts its dispatch.
_SMALL_STATE = 2**18
_FEWEST_LEAVES = 6
# The time to compile the joining grows faster than the count: 1,200 arrays take a minute.
_MOST_LEAVES = 64


class Packing:
    """Turns a flat state into its other leaves and, last, one vector of the `chosen` ones."""

    def __init__(
        self, shapes: Sequence[jax.ShapeDtypeStruct] = (), chosen: Sequence[int] = ()
    ) -> None:
        self._shapes = {index: shapes[index].shape for index in chosen}
        self._ends = list(itertools.accumulate(shapes[index].size for index in chosen))

    @classmethod
    def of_small_leaves(cls, shapes: Sequence[jax.ShapeDtypeStruct]) -> Self:
        """Chooses the small float32 leaves of a small state, if their number makes it pay."""
        small = [
            index
            for index, leaf in enumerate(shapes)
            if leaf.dtype == np.float32 and 0 < leaf.size <= _SMALL_LEAF
        ]
        is_small_state = sum(leaf.size for leaf in shapes) <= _SMALL_STATE
        pays = is_small_state and _FEWEST_LEAVES <= len(small) <= _MOST_LEAVES
        return cls(shapes, small if pays else ())

    def packed(self, leaves: list[PyTree], join: Callable[[list[PyTree]], PyTree]) -> list[PyTree]:
        """Replaces the chosen leaves with `join` of them."""
        if not self._shapes:
            return leaves
        others = [leaf for index, leaf in enumerate(leaves) if index not in self._shapes]
        return [*others, join([leaves[index] for index in self._shapes])]

    def unpacked(
        self, packed: list[PyTree], cut: Callable[..., list[PyTree]] = jnp.split
    ) -> list[PyTree]:
        """Undoes `packed`. `cut` has the arguments of `jnp.split`."""
        if not self._shapes:
            return packed
        *leaves, vector = packed
        parts = cut(vector, self._ends[:-1])
        for (index, shape), part in zip(self._shapes.items(), parts, strict=True):
            leaves.insert(index, part.reshape(shape))
        return leaves
