"""Both gradients of a stride-1 convolution with "SAME" padding, by Winograd's method.

An image is cut into 4 x 4 tiles. In a basis where convolving a tile is a pointwise product, the
gradients are one matrix product for each point, with a quarter of the multiplications for a 3 x 3
kernel and a sixth for a 5 x 5 one. The price is rounding, of about 1e-5 of the largest entry.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

TILE = 4
# Where the polynomials are evaluated, besides infinity, by kernel size. These round the least.
_POINTS = {3: (0, 1, -1, 2, -0.5), 5: (0, 1, -1, 2, -2, 0.5, -0.5)}
# A row of tiles with at least this many, over the batch, fills a matrix product on its own.
_LONG_ROW = 128


class _Bases(NamedTuple):
    """Matrices that take a flattened square to the points."""

    tile: np.ndarray
    flipped_kernel: np.ndarray
    patch: np.ndarray


def gradients(x: jax.Array, kernel: jax.Array, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients for NHWC `x` and its HWIO `kernel`, given that for their output."""
    # Otherwise XLA transforms `x` and `kernel` during the forward pass, and holds the results.
    x, kernel, grad = jax.lax.optimization_barrier((x, kernel, grad))
    batch, height, width, _ = x.shape
    size = len(kernel)
    bases = _bases(size)
    rows = -(-height // TILE)
    columns = -(-width // TILE)
    x = _pad(x, 0, rows * TILE, columns * TILE)
    grad = _pad(grad, size // 2, rows * TILE + size - 1, columns * TILE + size - 1)
    weights = _change(bases.flipped_kernel, jax.lax.collapse(kernel, 0, 2))
    # The points take several times the memory of the pixels, so large images go strip by strip.
    strip = TILE if batch * columns >= _LONG_ROW else rows * TILE

    def add_strip(
        index: jax.Array, totals: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        x_grad, weights_grad = totals
        top = index * strip
        tiles = _tiles(jax.lax.dynamic_slice_in_dim(x, top, strip, axis=1))
        patches = _patches(jax.lax.dynamic_slice_in_dim(grad, top, strip + size - 1, axis=1), size)
        tiles = _change(bases.tile, tiles)
        patches = _change(bases.patch, patches)
        tiles_grad = _change(bases.tile.T, jnp.einsum("pto,pio->pti", patches, weights))
        return (
            jax.lax.dynamic_update_slice_in_dim(x_grad, _join(tiles_grad, strip, x), top, axis=1),
            weights_grad + jnp.einsum("pti,pto->pio", tiles, patches),
        )

    totals = jnp.zeros_like(x), jnp.zeros_like(weights)
    if strip == rows * TILE:
        x_grad, weights_grad = add_strip(jnp.int32(0), totals)
    else:
        x_grad, weights_grad = jax.lax.fori_loop(0, rows, add_strip, totals)
    kernel_grad = _change(bases.flipped_kernel.T, weights_grad)
    return x_grad[:, :height, :width], kernel_grad.reshape(kernel.shape)


@functools.cache
def _bases(size: int) -> _Bases:
    points = np.array(_POINTS[size], float)

    def evaluate(n_terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, n_terms, increasing=True), np.eye(n_terms)[-1]])

    interpolate = np.linalg.inv(evaluate(TILE + size - 1))
    sides = evaluate(TILE), evaluate(size)[:, ::-1], interpolate.T
    return _Bases(*(np.kron(side, side).astype(np.float32) for side in sides))


def _change(basis: np.ndarray, values: jax.Array) -> jax.Array:
    """Applies `basis` to the first axis."""
    return jnp.dot(basis, jax.lax.collapse(values, 1)).reshape(len(basis), *values.shape[1:])


def _pad(x: jax.Array, before: int, height: int, width: int) -> jax.Array:
    below = height - before - x.shape[1]
    right = width - before - x.shape[2]
    return jnp.pad(x, ((0, 0), (before, below), (before, right), (0, 0)))


def _tiles(x: jax.Array) -> jax.Array:
    """Cuts NHWC images into `[pixels of a tile, tiles, channels]`."""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // TILE, TILE, width // TILE, TILE, channels)
    return x.transpose(2, 4, 0, 1, 3, 5).reshape(TILE * TILE, -1, channels)


def _join(tiles: jax.Array, height: int, like: jax.Array) -> jax.Array:
    """Undoes `_tiles`."""
    batch, _, width, channels = like.shape
    tiles = tiles.reshape(TILE, TILE, batch, height // TILE, width // TILE, channels)
    return tiles.transpose(2, 3, 0, 4, 1, 5).reshape(batch, height, width, channels)


def _patches(x: jax.Array, size: int) -> jax.Array:
    """Like `_tiles`, with the margin that a kernel of `size` needs, so that neighbours overlap."""
    side = TILE + size - 1
    height, width = (length - side + 1 for length in x.shape[1:3])
    x = jnp.stack([x[:, i : i + height : TILE] for i in range(side)])
    x = jnp.stack([x[:, :, :, j : j + width : TILE] for j in range(side)], axis=1)
    return x.reshape(side * side, -1, x.shape[-1])
