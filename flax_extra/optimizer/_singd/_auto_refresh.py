"""Moves the factors of `auto_singd` toward the inverse root of their curvature.

The damping is relative to the curvature's mean eigenvalue, so no scale changes the result.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from flax_extra.optimizer._singd._auto_factors import Room, n_entries, read_room, write_room
from flax_extra.optimizer._singd._batching import map_alike
from flax_extra.optimizer._singd._curvature import LayerCurvature
from flax_extra.optimizer._singd._factors import Factors, Structures
from flax_extra.optimizer._singd._kernels import Layer, Shape
from flax_extra.optimizer._singd._spectral import spectral_norm
from flax_extra.optimizer._singd._structures import BySize, Dense, Matrix, Structure

# Whitening the inputs in full gains a transformer nothing, and a CNN then generalises worse.
_INPUT_DAMPING = 5

_Key = tuple[str, str]  # A kernel's path, and "k" or "c".


class AutoRates(NamedTuple):
    """The options that govern a refresh, with `lr_cov` at its value for this step."""

    damping: ArrayLike
    alpha1: ArrayLike
    lr_cov: jax.Array | float


class _Learnt(NamedTuple):
    factor: Matrix
    momentum: Matrix | None


class _Sizes(NamedTuple):
    """The numbers that describe a whole factor and its curvature `H`.

    Attributes:
        trace: That of `H`.
        n_rows: The rows that `H` is a sum over.
        dim: The factor's side.
        width: The entries that its structure has in a row, on average.
        damping: Its multiple of the optimizer's damping.
    """

    trace: jax.Array
    n_rows: jax.Array
    dim: ArrayLike
    width: ArrayLike
    damping: ArrayLike


class _Side(NamedTuple):
    """A factor `F`, or one of its blocks. `gram` is `F'HF`."""

    learnt: _Learnt
    gram: Matrix
    sizes: _Sizes


def refreshed(
    rooms: Mapping[str, Room],
    seen: Mapping[Layer, LayerCurvature],
    structures: Structures,
    count: jax.Array,
    rates: AutoRates,
) -> dict[str, Room]:
    """Returns the rooms after one step of the factors of the layers that were seen."""
    groups: dict[tuple[Structure, int], dict[_Key, tuple[Shape, _Side]]] = defaultdict(dict)
    old: dict[_Key, _Learnt] = {}
    for layer, found in seen.items():
        factors = read_room(rooms[layer.name], layer, found.layout, structures, count)
        stack, *dims = found.layout.sizes(layer)
        sides = _sides(factors, found, structures)
        for name, structure, dim, side in zip("kc", structures, dims, sides, strict=True):
            key = layer.name, name
            old[key] = side.learnt
            if isinstance(structure, BySize) and dim <= structure.blocks:
                # Each block learns on its own. Padded to one size, all share one compiled step.
                size = structure.dense
                groups[Dense(), size][key] = side.gram.shape[:-2], _as_blocks(side, size)
            else:
                groups[structure, dim][key] = stack, side

    new: dict[_Key, _Learnt] = {}
    for (structure, dim), group in groups.items():
        step = functools.partial(_step, structure, dim, rates)
        for key, learnt in map_alike(step, group).items():
            new[key] = jax.tree.map(_unpadded, learnt, old[key])

    updated = dict(rooms)
    for layer in seen:
        k, c = new[layer.name, "k"], new[layer.name, "c"]
        factors = Factors(k.factor, c.factor, k.momentum, c.momentum)
        updated[layer.name] = write_room(rooms[layer.name], factors)
    return updated


def _sides(factors: Factors, found: LayerCurvature, structures: Structures) -> tuple[_Side, _Side]:
    stack, n_inputs, n_outputs = found.layout.sizes(found.layer)

    def sizes(structure: Structure, dim: int, trace: jax.Array | None, damping: int) -> _Sizes:
        assert trace is not None
        constants = dim, n_entries(structure, dim) / dim, damping
        return _Sizes(trace, found.n_rows, *(np.full(stack, x, trace.dtype) for x in constants))

    of_k = sizes(structures[0], n_inputs, found.input_squares, _INPUT_DAMPING)
    of_c = sizes(structures[1], n_outputs, found.output_squares, 1)
    return (
        _Side(_Learnt(factors.k, factors.k_momentum), found.inputs, of_k),
        _Side(_Learnt(factors.c, factors.c_momentum), found.outputs, of_c),
    )


def _as_blocks(side: _Side, size: int) -> _Side:
    leading = side.gram.shape[:-2]

    def padded(blocks: jax.Array) -> jax.Array:
        return jnp.pad(blocks, [(0, 0)] * len(leading) + [(0, size - blocks.shape[-1])] * 2)

    def for_each_block(number: jax.Array) -> jax.Array:
        return jax.lax.broadcast_in_dim(number, leading, range(number.ndim))

    learnt, gram = jax.tree.map(padded, (side.learnt, side.gram))
    return _Side(learnt, gram, jax.tree.map(for_each_block, side.sizes))


def _unpadded(array: jax.Array, like: jax.Array) -> jax.Array:
    return jax.lax.slice(array, [0] * like.ndim, like.shape)


def _step(structure: Structure, dim: int, rates: AutoRates, side: _Side) -> _Learnt:
    (factor, momentum), gram, sizes = side
    dtype = jax.tree.leaves(factor)[0].dtype
    square = structure.weighted_gram(factor, jnp.ones(dim, dtype))
    # A block's padding is zero, and must stay so.
    identity = jax.tree.map(lambda a, b: a * (b != 0), structure.identity(dim, dtype), square)
    # Without any gradient, as behind a kernel of zeros, the factor has nothing to learn from.
    is_empty = sizes.trace == 0
    gain = sizes.dim / jnp.where(is_empty, 1, sizes.trace)
    # With few rows the small eigenvalues are mostly noise, which must not be inverted.
    damping = rates.damping * sizes.damping + sizes.width / jnp.maximum(sizes.n_rows, 1)
    damped = jax.tree.map(lambda a, b: (gain * a + damping * b).astype(dtype), gram, square)
    on_diagonal = optax.tree.sum(optax.tree.mul(damped, identity))
    mean = jnp.where(is_empty, 1, on_diagonal / optax.tree.sum(identity))
    pull = jax.tree.map(lambda a, b: jnp.where(is_empty, 0, (a / mean - b) / 2), damped, identity)
    if momentum is not None:
        pull = optax.tree.update_moment(pull, momentum, rates.alpha1, 1)
        momentum = pull = optax.tree.cast(pull, dtype)
    lr_cov = rates.lr_cov / jnp.maximum(1, spectral_norm(structure, pull, dim))
    moved = optax.tree.add_scale(factor, -lr_cov, structure.multiply(factor, pull))
    return _Learnt(optax.tree.scale(jax.lax.rsqrt(mean), moved), momentum)
