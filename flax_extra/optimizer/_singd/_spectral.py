"""How large a factor's step is, for any structure."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra.optimizer._singd._structures import Diagonal, Matrix, Structure

_N_VECTORS = 4
_N_ROUNDS = 8
# Power iteration approaches the norm from below.
_MARGIN = 1.1


def largest_entry(matrix: Matrix, *, at_least: float) -> jax.Array:
    peaks = (jnp.abs(leaf).max() for leaf in jax.tree.leaves(matrix))
    return functools.reduce(jnp.maximum, peaks, jnp.full((), at_least, float))


def spectral_norm(structure: Structure, matrix: Matrix, dim: int) -> jax.Array:
    """The largest singular value, or up to a tenth more, by power iteration on `M M'`."""
    dtype = jax.tree.leaves(matrix)[0].dtype
    tiny = float(np.finfo(dtype).tiny)
    peak = largest_entry(matrix, at_least=tiny).astype(dtype)
    if isinstance(structure, Diagonal):
        return peak
    unit = jax.tree.map(lambda leaf: leaf / peak, matrix)  # So that no square overflows.

    def iterate(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = structure.apply(structure.apply(rows, unit), unit, transpose=True)
        lengths = jnp.linalg.norm(rows, axis=1, keepdims=True)
        return rows / jnp.maximum(lengths, tiny), lengths

    # Random vectors are orthogonal to no direction that data favours, as a vector of ones can be.
    start = np.random.RandomState(0).standard_normal((_N_VECTORS, dim))
    zero = jnp.zeros_like(peak)  # Under `shard_map` it varies over the devices as the matrix does.
    first = (jnp.asarray(start, dtype) + zero, jnp.broadcast_to(zero, (_N_VECTORS, 1)))
    _, lengths = jax.lax.fori_loop(0, _N_ROUNDS, lambda _, last: iterate(last[0]), first)
    # No entry of a matrix exceeds its spectral norm.
    return peak * jnp.maximum(1, _MARGIN * jnp.sqrt(lengths.max()))
