"""The collectives of the "pmap" strategy, which do nothing under the others."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from flax_extra._internal.annotations import unboxed

T = TypeVar("T")


class Peers(NamedTuple):
    """The copies of a function that each work on a part of one batch."""

    size: int = 1
    axes: tuple[str, ...] = ()

    def sum(self, tree: T) -> T:
        return tree if self.size == 1 else jax.lax.psum(tree, self.axes)

    def mean(self, tree: T) -> T:
        return tree if self.size == 1 else jax.lax.pmean(tree, self.axes)

    def max(self, tree: T) -> T:
        return tree if self.size == 1 else jax.lax.pmax(tree, self.axes)

    def concatenate(self, tree: T) -> T:
        """Joins the peers' rows."""
        return tree if self.size == 1 else jax.lax.all_gather(tree, self.axes, tiled=True)

    def stack(self, tree: T) -> T:
        """Puts the peers' arrays along a new first axis."""
        stacked: T = self.concatenate(jax.tree.map(lambda leaf: leaf[None], tree))
        return stacked

    def unstack(self, tree: T) -> T:
        """Takes this peer's own from arrays that are laid out as `stack` gives them."""
        index = 0 if self.size == 1 else jax.lax.axis_index(self.axes)
        own: T = jax.tree.map(lambda leaf: leaf[index], tree)
        return own

    def agree(self, value: jax.Array) -> jax.Array:
        """Returns one value from the peers' own: the mean of floats, and the largest of others."""
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return value
        return self.mean(value) if jnp.issubdtype(value.dtype, jnp.inexact) else self.max(value)

    def own_key(self, key: jax.Array) -> jax.Array:
        return key if self.size == 1 else jax.random.fold_in(key, jax.lax.axis_index(self.axes))

    def unannotated(self, variables: T) -> T:
        """Drops partitioning annotations, which Flax cannot apply to one device's own arrays."""
        return variables if self.size == 1 else unboxed(variables)
