"""Max pooling whose gradient is quick on a CPU.

XLA's own gradient scatters through four index arrays, each the size of the input. This one keeps a
byte for each output, which says where in its window the maximum was.
"""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp

from flax_extra.model._tuned import on_cpu

_Pair = tuple[jax.Array, jax.Array]
_STRIDE = 2
# A place in a window is `row * _ROW + column`, which leaves room for windows of up to 4 x 4.
_ROW = 4


def max_pool(x: jax.Array, window: int, *, tuned: bool = True) -> jax.Array:
    """Takes the maxima of square windows of NHWC images, two pixels apart, without padding."""
    if tuned and on_cpu():
        return _pool(x, window, x.shape[1:3])
    pooled: jax.Array = nn.max_pool(x, (window, window), (_STRIDE, _STRIDE))
    return pooled


def _candidates(x: jax.Array, window: int) -> dict[int, jax.Array]:
    """Maps each place in a window to the pixel that every window has there."""
    height, width = (side - window + 1 for side in x.shape[1:3])
    return {
        i * _ROW + j: x[:, i : i + height : _STRIDE, j : j + width : _STRIDE]
        for i, j in itertools.product(range(window), repeat=2)
    }


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _pool(x: jax.Array, window: int, size: tuple[int, ...]) -> jax.Array:
    return functools.reduce(jnp.maximum, _candidates(x, window).values())


def _forward(x: jax.Array, window: int, size: tuple[int, ...]) -> _Pair:
    """Goes row by row, or XLA would keep `x` and pool it again for each use of the results."""

    def add_row(row: jax.Array, results: _Pair) -> _Pair:
        strip = jax.lax.dynamic_slice_in_dim(x, row * _STRIDE, window, axis=1)
        maxima = _pool(strip, window, size)
        places = jnp.zeros_like(maxima, jnp.int8)
        # Going backwards lets the first of equal pixels win, as it does in XLA.
        for place, pixels in reversed(_candidates(strip, window).items()):
            places = jnp.where(pixels == maxima, place, places)
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=row, axis=1)
        return put(results[0], maxima), put(results[1], places)

    blank = jnp.zeros_like(_candidates(x, window)[0])
    results: _Pair = jax.lax.fori_loop(0, blank.shape[1], add_row, (blank, blank.astype(jnp.int8)))
    return results


def _backward(
    window: int, size: tuple[int, ...], places: jax.Array, grad: jax.Array
) -> tuple[jax.Array]:
    """Fills the input in 2 x 2 cells, each from the few windows that cover it."""
    rows, columns = (-(-side // _STRIDE) for side in size)
    in_cell = jnp.array([[0, 1], [_ROW, _ROW + 1]], jnp.int8)[:, None, :, None]

    def on_cells(windows: jax.Array, i: int, j: int) -> jax.Array:
        below = rows - windows.shape[1] - i
        right = columns - windows.shape[2] - j
        return jnp.pad(windows, ((0, 0), (i, below), (j, right), (0, 0)))[:, :, None, :, None]

    def share(i: int, j: int) -> jax.Array:
        won = on_cells(places, i, j) == in_cell + _STRIDE * (i * _ROW + j)
        return jnp.where(won, on_cells(grad, i, j), 0)

    reach = range(-(-window // _STRIDE))
    cells = functools.reduce(jnp.add, (share(i, j) for i in reach for j in reach))
    image = cells.reshape(len(grad), rows * _STRIDE, columns * _STRIDE, grad.shape[-1])
    return (image[:, : size[0], : size[1]],)


_pool.defvjp(_forward, _backward)
