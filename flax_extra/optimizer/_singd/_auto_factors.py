"""The factors of `auto_singd`, which learn only the shape of the curvature, and not its size.

`init` sees only the arrays' shapes. So each array that may be a kernel gets flat room for any
likely reading of its axes, which is read as factors once the trace has shown the right one.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike

from flax_extra.optimizer._singd import _factors
from flax_extra.optimizer._singd._factors import Factors, Structures
from flax_extra.optimizer._singd._kernels import KernelLayout, Layer, Shape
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
            needed = _needed(structures, stack, n_inputs, math.prod(outputs))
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


def _needed(structures: Structures, stack: Shape, n_inputs: int, n_outputs: int) -> int:
    per_layer = n_entries(structures[0], n_inputs) + n_entries(structures[1], n_outputs)
    return math.prod(stack) * per_layer


def n_entries(structure: Structure, dim: int) -> int:
    """How many numbers one factor is stored as."""
    return sum(leaf.size for leaf in jax.tree.leaves(_shapes(structure, dim)))


@functools.cache
def _shapes(structure: Structure, dim: int) -> Matrix:
    return jax.eval_shape(lambda: structure.identity(dim, jnp.float32))


def fits(room: Room, layer: Layer, layout: KernelLayout, structures: Structures) -> bool:
    """Whether `make_room` kept room for this layer."""
    return _needed(structures, *layout.sizes(layer)) <= room.factors.size


def read_room(
    room: Room,
    layer: Layer,
    layout: KernelLayout,
    structures: Structures,
    count: jax.Array | None = None,
) -> Factors:
    """The layer's factors, in float32 at least. At a `count` of 0 they are the identity."""
    dtype = jnp.promote_types(room.factors.dtype, jnp.float32)
    stack, *dims = layout.sizes(layer)
    leaves, pair = jax.tree.flatten(tuple(map(_shapes, structures, dims)))

    def read(flat: jax.Array) -> tuple[Matrix, ...]:
        start, arrays = 0, []
        for shape in (stack + leaf.shape for leaf in leaves):
            stop = start + math.prod(shape)
            arrays.append(jax.lax.slice(flat, [start], [stop]).reshape(shape).astype(dtype))
            start = stop
        return tuple(jax.tree.unflatten(pair, arrays))

    factors = read(room.factors)
    if count is not None:
        first = tuple(each.identity(dim, dtype) for each, dim in zip(structures, dims, strict=True))
        factors = optax.tree.where(count == 0, first, factors)
    return Factors(*factors, *((None, None) if room.momenta is None else read(room.momenta)))


def write_room(room: Room, factors: Factors) -> Room:
    """Undoes `read_room`."""

    def written(flat: jax.Array, pair: tuple[Matrix, Matrix]) -> jax.Array:
        entries, _ = ravel_pytree(pair)
        return jnp.pad(entries.astype(flat.dtype), (0, flat.size - entries.size))

    momenta = None if room.momenta is None else written(room.momenta, factors[2:])
    return Room(written(room.factors, factors[:2]), momenta)
