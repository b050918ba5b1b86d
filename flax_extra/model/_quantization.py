"""Frozen matrices as small integers with scales: int8, and the 4-bit NormalFloat of QLoRA.

A scale is the largest magnitude among the values that share it, so their own type holds it exactly.
NF4 is packed into bytes, because JAX gives each `uint4` a byte of its own on a CPU.
"""

import statistics
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Quantization: TypeAlias = Literal["int8", "nf4"]

SCALE_SUFFIX = "_scale"
_INT8_MAX = 127
_MAX_NF4_BLOCK = 64


def _nf4_levels() -> NDArray[np.float32]:
    """Sixteen quantiles of a normal distribution, from -1 to 1, with an exact zero among them."""
    quantile = np.vectorize(statistics.NormalDist().inv_cdf)
    highest = 1 - (1 / 30 + 1 / 32) / 2
    negative = -quantile(np.linspace(highest, 0.5, 8))
    positive = quantile(np.linspace(0.5, highest, 9))
    return np.array(np.append(negative[:-1], positive) / positive[-1], np.float32)


_NF4_LEVELS = _nf4_levels()


def stored_shapes(
    shape: tuple[int, int], kind: Quantization, axis: int
) -> tuple[jax.ShapeDtypeStruct, tuple[int, int]]:
    """Returns the shapes of a matrix's codes and of its scales. A product sums over `axis`."""
    n_rows, n_columns = shape
    if kind == "int8":
        return jax.ShapeDtypeStruct(shape, np.int8), (n_rows, 1) if axis else (1, n_columns)
    if n_rows % 2:
        raise ValueError(
            f'quantize="nf4" packs rows in pairs, but a kernel has {n_rows}: use quantize="int8"'
        )
    block = next(size for size in range(_MAX_NF4_BLOCK, 0, -2) if n_rows % size == 0)
    return jax.ShapeDtypeStruct((n_rows // 2, n_columns), np.uint8), (n_rows // block, n_columns)


def quantized(
    matrix: NDArray[Any], dtype: np.dtype[Any], scale_shape: tuple[int, ...]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns codes of the type, and scales of the shape, that `stored_shapes` gave."""
    n_blocks, n_columns = scale_shape
    blocks = matrix.astype(np.float32, order="C").reshape(n_blocks, -1, n_columns)
    scales = np.abs(blocks).max(axis=1)
    blocks /= np.where(scales == 0, 1, scales)[:, None]
    if dtype == np.int8:
        codes = np.rint(blocks * _INT8_MAX).astype(np.int8)
    else:
        nearest = np.zeros(blocks.shape, np.uint8)
        for boundary in (_NF4_LEVELS[:-1] + _NF4_LEVELS[1:]) / 2:
            nearest += blocks > boundary
        # A byte's two codes are of one block, so that splitting the rows keeps them together.
        low, high = np.split(nearest, 2, axis=1)
        codes = low | high << 4
    return codes.reshape(-1, matrix.shape[1]), scales.astype(matrix.dtype)


def dequantized(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """Returns the float32 matrix, or the stack of them, that codes and scales stand for."""
    scales = scales.astype(jnp.float32)
    if codes.dtype == jnp.int8:
        return codes.astype(jnp.float32) * (scales / _INT8_MAX)
    *stack, n_blocks, n_columns = scales.shape
    packed = codes.reshape(*stack, n_blocks, 1, -1, n_columns)
    nearest = (packed >> np.array([0, 4], np.uint8).reshape(2, 1, 1)) & 15
    blocks = jnp.asarray(_NF4_LEVELS)[nearest] * scales[..., None, None, :]
    return blocks.reshape(*stack, -1, n_columns)
