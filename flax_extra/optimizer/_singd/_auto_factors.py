"""The factors of `auto_singd`, which learn only the shape of the curvature, and not its size.

`init` sees only the arrays' shapes. So each array that may be a kernel gets flat room for any
likely reading of its axes, which is read as factors once the trace has shown the right one.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike, DTypeLike

from flax_extra.optimizer._singd import _factors
from flax_extra.optimizer._singd._curvature import LayerCurvature
from flax_extra.optimizer._singd._factors import Factors, Structures
from flax_extra.optimizer._singd._kernels import KernelLayout, Layer, Shape
from flax_extra.optimizer._singd._spectral import spectral_norm
from flax_extra.optimizer._singd._structures import Matrix, Structure

# A reading is likely if its factors are this small, or at most this multiple of the array,
_SMALL = 2**16
_PROPORTION = 4
# or if it is a stack of at most this many matrices, or a convolution with at most this window.
_LARGEST_STACK = 128
_LARGEST_WINDOW = 11


class Room(NamedTuple):
    """One array's `K` and `C`, flat, and their momenta if they have any."""

    factors: jax.Array
    momenta: jax.Array | None


def make_room(
    array: Layer,
    declared: KernelLayout | None,
    structures: Structures,
    dtype: DTypeLike,
    *,
    has_momenta: bool,
) -> Room:
    """Zeros with room for the declared reading of an array's axes, or for every likely one."""
    limit = max(_SMALL, _PROPORTION * math.prod(array.shape))
    readings = [(*declared.split(array.shape), True)] if declared else _readings(array)
    size = 0
    for stack, inputs, outputs, is_usual in readings:
        # With a bias `K` is larger, unless that tips it into a sparser structure.
        for n_inputs in (math.prod(inputs), math.prod(inputs) + 1):
            needed = _n_entries(structures, stack, n_inputs, math.prod(outputs))
            if is_usual or needed <= limit:
                size = max(size, needed)
    _factors.check_fits(array, size, dtype)
    return Room(jnp.zeros(size, dtype), jnp.zeros(size, dtype) if has_momenta else None)


def _readings(array: Layer) -> Iterator[tuple[Shape, Shape, Shape, bool]]:
    """Yields the stack, the inputs and the outputs, and whether that is a usual kind of layer."""
    for n_stacked in range(len(array.shape) - 1):
        stack = array.shape[:n_stacked]
        axes = array.shape[n_stacked:]
        # A table's long side would take much room in vain.
        may_be_usual = math.prod(stack) <= _LARGEST_STACK and not array.is_embedding
        # A matrix is a convolution with no window.
        is_flax = may_be_usual and max(axes[:-2], default=0) <= _LARGEST_WINDOW
        is_torch = may_be_usual and max(axes[2:], default=0) <= _LARGEST_WINDOW
        for cut in range(1, len(axes)):
            yield stack, axes[:cut], axes[cut:], is_flax and cut == len(axes) - 1
            yield stack, axes[cut:], axes[:cut], is_torch and cut == 1


def _n_entries(structures: Structures, stack: Shape, n_inputs: int, n_outputs: int) -> int:
    per_layer = _size(structures[0], n_inputs) + _size(structures[1], n_outputs)
    return math.prod(stack) * per_layer


@functools.cache
def _size(structure: Structure, dim: int) -> int:
    shapes = jax.eval_shape(lambda: structure.identity(dim, jnp.float32))
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


def fits(room: Room, layer: Layer, layout: KernelLayout, structures: Structures) -> bool:
    """Whether `make_room` kept room for this layer."""
    return _n_entries(structures, *layout.sizes(layer)) <= room.factors.size


def read_room(
    room: Room, layer: Layer, layout: KernelLayout, structures: Structures, count: jax.Array
) -> Factors:
    """The layer's factors, in float32 at least. Before the first refresh they are the identity."""
    dtype = jnp.promote_types(room.factors.dtype, jnp.float32)
    initial = _factors.initial(layer, layout, structures, dtype)
    flat, unravel = ravel_pytree((initial.k, initial.c))

    def read(stored: jax.Array) -> tuple[Matrix, Matrix]:
        pair: tuple[Matrix, Matrix] = unravel(stored[: flat.size].astype(dtype))
        return pair

    k, c = optax.tree.where(count == 0, (initial.k, initial.c), read(room.factors))
    momenta = (None, None) if room.momenta is None else read(room.momenta)
    return Factors(k, c, *momenta)


def _written(flat: jax.Array, k: Matrix, c: Matrix) -> jax.Array:
    entries, _ = ravel_pytree((k, c))
    return jnp.pad(entries.astype(flat.dtype), (0, flat.size - entries.size))


class AutoRates(NamedTuple):
    """The options that govern a refresh, with `lr_cov` at its value for this step."""

    damping: ArrayLike
    alpha1: ArrayLike
    lr_cov: jax.Array | float


class _Side(NamedTuple):
    """One factor and its statistics."""

    factor: Matrix
    momentum: Matrix | None
    gram: Matrix
    squares: jax.Array | None
    n_rows: jax.Array


def refreshed(
    rooms: Mapping[str, Room],
    seen: Mapping[Layer, LayerCurvature],
    structures: Structures,
    count: jax.Array,
    rates: AutoRates,
) -> dict[str, Room]:
    """Moves the factors of the layers that were seen one step toward their curvature's root."""
    # Factors of one size take their step together, so that it is compiled once.
    groups: dict[tuple[Structure, int, object], dict[tuple[str, str], _Side]] = defaultdict(dict)
    for layer, found in seen.items():
        room = rooms[layer.name]
        old = read_room(room, layer, found.layout, structures, count)
        stack, n_inputs, n_outputs = found.layout.sizes(layer)
        k = _Side(old.k, old.k_momentum, found.inputs, found.input_squares, found.n_rows)
        c = _Side(old.c, old.c_momentum, found.outputs, found.output_squares, found.n_rows)
        dtype = room.factors.dtype
        groups[structures[0], n_inputs, dtype][layer.name, "k"] = _listed(k, stack)
        groups[structures[1], n_outputs, dtype][layer.name, "c"] = _listed(c, stack)

    new: dict[tuple[str, str], _Side] = {}
    for (structure, dim, _), sides in groups.items():
        joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *sides.values())
        stepped = jax.vmap(functools.partial(_step, structure, dim, rates))(joined)
        start = 0
        for key, side in sides.items():
            own = slice(start, start + len(side.n_rows))
            new[key] = jax.tree.map(operator.itemgetter(own), stepped)
            start = own.stop

    updated = dict(rooms)
    for layer in seen:
        factors, momenta = rooms[layer.name]
        k, c = (new[layer.name, side] for side in "kc")
        if momenta is not None:
            momenta = _written(momenta, k.momentum, c.momentum)
        updated[layer.name] = Room(_written(factors, k.factor, c.factor), momenta)
    return updated


def _listed(side: _Side, stack: Shape) -> _Side:
    """Gives each array exactly one leading axis of layers."""
    listed: _Side = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[len(stack) :]), side)
    return listed


def _step(structure: Structure, dim: int, rates: AutoRates, side: _Side) -> _Side:
    """The damping is relative to the curvature's mean eigenvalue, so no scale changes the step."""
    assert side.squares is not None
    dtype = jax.tree.leaves(side.factor)[0].dtype
    identity = structure.identity(dim, dtype)
    # Without any gradient, as behind a kernel of zeros, the factor has nothing to learn from.
    is_empty = side.squares == 0
    gain = dim / jnp.where(is_empty, 1, side.squares)
    # With few rows the small eigenvalues are mostly noise, which must not be inverted.
    damping = rates.damping + _size(structure, dim) / dim / jnp.maximum(side.n_rows, 1)
    square = structure.weighted_gram(side.factor, jnp.ones(dim, dtype))
    damped = jax.tree.map(lambda a, b: (gain * a + damping * b).astype(dtype), side.gram, square)
    mean = jnp.where(is_empty, 1, structure.mean_diagonal(damped, dim))
    pull = jax.tree.map(lambda a, b: jnp.where(is_empty, 0, (a / mean - b) / 2), damped, identity)
    if side.momentum is not None:
        pull = optax.tree.update_moment(pull, side.momentum, rates.alpha1, 1)
        pull = optax.tree.cast(pull, dtype)
        side = side._replace(momentum=pull)
    lr_cov = rates.lr_cov / jnp.maximum(1, spectral_norm(structure, pull, dim))
    moved = optax.tree.add_scale(side.factor, -lr_cov, structure.multiply(side.factor, pull))
    return side._replace(factor=optax.tree.scale(jax.lax.rsqrt(mean), moved))
