"""One layer's Kronecker factors: how they start, are stored, learn and act on a gradient."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike, DTypeLike

from flax_extra.optimizer._singd._curvature import LayerCurvature
from flax_extra.optimizer._singd._kernels import KernelLayout, Layer, possible_layouts
from flax_extra.optimizer._singd._layers import (
    is_named_convolution,
    looks_like_convolution,
)
from flax_extra.optimizer._singd._spectral import largest_entry, spectral_norm
from flax_extra.optimizer._singd._structures import Diagonal, Matrix, Structure

T = TypeVar("T")
Structures = tuple[Structure, Structure]
Normalization: TypeAlias = bool | Literal["auto", "spectral"]

# A refresh holds about this many arrays of a factor's size at once.
_WORKING_COPIES = 6
# Beyond this a product of two dense factors takes minutes, however much memory there is.
_MAX_ENTRIES = 2**30
_NEGLIGIBLE_ENTRIES = 2**20


class Factors(NamedTuple):
    """A layer's gradient `G` is preconditioned as `K K' G C C'`. Each factor has a momentum."""

    k: Matrix
    c: Matrix
    k_momentum: Matrix
    c_momentum: Matrix


StoredFactors: TypeAlias = Factors | jax.Array


class Rates(NamedTuple):
    """The options that govern a refresh, with `lr_cov` at its value for this step."""

    damping: ArrayLike
    alpha1: ArrayLike
    lr_cov: jax.Array | float
    kfac_like: bool
    normalize_lr_cov: Normalization
    averaged: bool  # Whether the loss is a mean.


def over_stack(fn: Callable[..., T], n_stacked: int) -> Callable[..., T]:
    """Turns a function of one layer into a function of each layer in a stack."""
    for _ in range(n_stacked):
        fn = jax.vmap(fn)
    return fn


def when(condition: jax.Array | bool, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`lax.cond`, which outside `jit` would compile both branches again at every step."""
    if isinstance(condition, jax.core.Tracer):
        result: T = jax.lax.cond(condition, then, otherwise)
        return result
    return then() if condition else otherwise()


def allocate(
    layer: Layer, layout: KernelLayout | None, structures: Structures, dtype: DTypeLike
) -> StoredFactors:
    """A layer's part of the optimizer's state.

    That is its `Factors` where the layout is known. Where the shapes leave it open, it is one
    flat array with room for any likely layout, which `load` reads once the layout is known.
    """
    layouts = possible_layouts(layer) if layout is None else [layout]
    sizes = {each: _n_entries(layer, each, structures) for each in layouts}
    limit = _likely_size(layer, sizes)
    room = max(size for size in sizes.values() if size <= limit)
    check_fits(layer, room, dtype)
    if len(layouts) == 1:
        return initial(layer, layouts[0], structures, dtype)
    return jnp.zeros(2 * room, dtype)


def load(
    stored: StoredFactors,
    layer: Layer,
    layout: KernelLayout,
    structures: Structures,
    count: jax.Array,
) -> Factors:
    """The factors in what `allocate` made, in float32 at least."""
    stored = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), stored)
    if isinstance(stored, Factors):
        return stored
    first, unravel = ravel_pytree(initial(layer, layout, structures, stored.dtype))
    if first.size > stored.size:
        raise ValueError(
            f"the axes of {layer.name} {layer.shape} cannot be told from its shape, and SINGD kept "
            f"too little room for its factors: pass kernel_axes={{{layer.name!r}: {layout[:2]}}}"
        )
    factors: Factors = unravel(jnp.where(count == 0, first, stored[: first.size]))
    return factors


def store(factors: Factors, like: StoredFactors) -> StoredFactors:
    """Undoes `load`."""
    if isinstance(like, Factors):
        return Factors(*optax.tree.cast_like(factors, like))
    flat, _ = ravel_pytree(factors)
    return jnp.pad(flat.astype(like.dtype), (0, like.size - flat.size))


def initial(
    layer: Layer, layout: KernelLayout, structures: Structures, dtype: DTypeLike
) -> Factors:
    stack, *dims = layout.sizes(layer)
    pair = [structure.identity(dim, dtype) for structure, dim in zip(structures, dims, strict=True)]
    pair = jax.tree.map(lambda x: jnp.broadcast_to(x, stack + x.shape), pair)
    return Factors(*pair, *jax.tree.map(jnp.zeros_like, pair))


def _n_entries(layer: Layer, layout: KernelLayout, structures: Structures) -> int:
    shapes = jax.eval_shape(lambda: initial(layer, layout, structures, jnp.float32))
    return sum(leaf.size for leaf in jax.tree.leaves((shapes.k, shapes.c)))


def _likely_size(layer: Layer, sizes: dict[KernelLayout, int]) -> int:
    """The size above which a layout is more likely a misreading of the shape than a real layer."""
    as_convolution = sizes.get(KernelLayout(0, len(layer.shape) - 1), 0)
    if is_named_convolution(layer) and as_convolution:
        return 2 * as_convolution  # Which a stack of convolutions fits in too.
    in_proportion = max(16 * math.prod(layer.shape), min(sizes.values()), _NEGLIGIBLE_ENTRIES)
    if looks_like_convolution(layer) and len(layer.shape) > 3:
        return max(in_proportion, as_convolution)
    return in_proportion


def check_fits(layer: Layer, n_entries: int, dtype: DTypeLike) -> None:
    needed = _WORKING_COPIES * n_entries * max(jnp.dtype(dtype).itemsize, 4)
    if n_entries > _MAX_ENTRIES or needed > _device_bytes():
        raise ValueError(
            f"the factors of {layer.name} {layer.shape} are too large to fit: a refresh needs "
            f"about {needed / 1e9:,.0f} GB. Use a sparser structure on its large side, such as "
            "structures=('diagonal', 'diagonal'), in a group of its own if need be"
        )


def _device_bytes() -> float:
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return float(limit)
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf


def precondition(
    structures: Structures, factors: Factors, blocks: Sequence[jax.Array]
) -> list[jax.Array]:
    """Returns `K K' G C C'`, where `G` is given, and returned, as blocks of rows."""

    def twice(structure: Structure, rows: jax.Array, factor: Matrix) -> jax.Array:
        return structure.apply(structure.apply(rows, factor), factor, transpose=True)

    def both_sides(k: Matrix, gradient: jax.Array) -> jax.Array:
        return twice(structures[0], twice(structures[1], gradient, factors.c).T, k).T

    cuts = list(itertools.accumulate(len(block) for block in blocks[:-1]))
    if structures == (Diagonal(), Diagonal()):
        # No row mixes with another. Left unjoined, all of this fuses into the weights' update.
        return list(map(both_sides, jnp.split(factors.k, cuts), blocks))
    return jnp.split(both_sides(factors.k, jnp.concatenate(blocks)), cuts)


class _Side(NamedTuple):
    """What a refresh needs of one factor, `F`."""

    structure: Structure
    dim: int
    identity: Matrix
    curvature: Matrix
    square: Matrix  # The projection of F'F.

    def mean_diagonal(self, matrix: Matrix) -> jax.Array:
        return self.structure.mean_diagonal(matrix, self.dim)


def refresh(
    structures: Structures,
    dims: tuple[int, int],
    rates: Rates,
    factors: Factors,
    statistics: LayerCurvature,
) -> Factors:
    """Moves both factors one step toward the inverse root of their curvature."""
    # A layer in a branch that was not taken has no rows.
    inputs = optax.tree.scale(1 / jnp.maximum(statistics.n_rows, 1), statistics.inputs)
    is_mean = rates.averaged and not statistics.is_sum
    outputs = optax.tree.scale(statistics.n_terms if is_mean else 1, statistics.outputs)
    k_side = _side(structures[0], dims[0], factors.k, inputs)
    c_side = _side(structures[1], dims[1], factors.c, outputs)
    k, k_momentum = _step(rates, factors.k, factors.k_momentum, k_side, c_side)
    c, c_momentum = _step(rates, factors.c, factors.c_momentum, c_side, k_side)
    return Factors(k, c, k_momentum, c_momentum)


def _side(structure: Structure, dim: int, factor: Matrix, curvature: Matrix) -> _Side:
    dtype = jax.tree.leaves(factor)[0].dtype
    square = structure.weighted_gram(factor, jnp.ones(dim, dtype))
    return _Side(structure, dim, structure.identity(dim, dtype), curvature, square)


def _step(
    rates: Rates, factor: Matrix, momentum: Matrix, own: _Side, other: _Side
) -> tuple[Matrix, Matrix]:
    if rates.kfac_like:
        rates, gain, damping = rates._replace(alpha1=0.0), jnp.ones(()), rates.damping
    else:
        gain = other.mean_diagonal(other.curvature)
        damping = rates.damping * other.mean_diagonal(other.square)
    momentum = _advanced(momentum, own, rates, gain, damping)
    return _moved(factor, momentum, own, rates), momentum


def _advanced(
    momentum: Matrix, own: _Side, rates: Rates, gain: ArrayLike, damping: ArrayLike
) -> Matrix:
    alpha1 = rates.alpha1
    share = (1 - alpha1) / 2 if rates.normalize_lr_cov in (True, "spectral") else 0.5

    def advance(
        old: jax.Array, curvature: jax.Array, square: jax.Array, identity: jax.Array
    ) -> jax.Array:
        new = alpha1 * old + share * (gain * curvature + damping * square - identity)
        return new.astype(old.dtype)

    return jax.tree.map(advance, momentum, own.curvature, own.square, own.identity)


def _moved(factor: Matrix, momentum: Matrix, own: _Side, rates: Rates) -> Matrix:
    lr_cov = rates.lr_cov
    if rates.normalize_lr_cov in ("auto", "spectral"):
        lr_cov = lr_cov / jnp.maximum(1, spectral_norm(own.structure, momentum, own.dim))
    elif rates.normalize_lr_cov:
        lr_cov = lr_cov / largest_entry(momentum, at_least=1)
    change = own.structure.multiply(factor, momentum)
    return optax.tree.add_scale(factor, -lr_cov, change)
