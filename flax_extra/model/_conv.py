"""AlexNet's convolutions, with quicker gradients on a CPU."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flax_extra.model import _winograd
from flax_extra.model._tuned import ArrayFunction, all_float32, on_cpu, with_rules

# With fewer images, transforming the kernels costs more than it saves.
_MIN_BATCH = 4
_STRIP_ROWS = 3


def tuned_conv(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: str, **options: Any
) -> jax.Array:
    """Stands in for `lax.conv_general_dilated` in an `nn.Conv` with a square, undilated kernel.

    A strided convolution has `"VALID"` padding; any other is 3 x 3 or 5 x 5, with `"SAME"`.
    """

    def plain(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)

    if not (on_cpu() and all_float32((x, kernel)) and len(x) >= _MIN_BATCH):
        return plain(x, kernel)
    if (stride := strides[0]) > 1:
        conv = with_rules(
            plain,
            lambda *args: (_in_strips(plain, stride, *args), args),
            lambda args, grad: _strided_gradients(plain, stride, args[0], args[1], grad),
        )
    else:
        # The forward pass stays direct: Winograd's rounding would flip ReLUs that are near zero.
        conv = with_rules(
            plain,
            lambda *args: (plain(*args), args),
            lambda args, grad: _winograd.gradients(args[0], args[1], grad),
        )
    return conv(x, kernel)


def _in_strips(plain: ArrayFunction, stride: int, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves a few rows at a time, or XLA may copy out all the windows at once."""
    whole = jax.eval_shape(plain, x, kernel)
    n_rows = min(_STRIP_ROWS, whole.shape[1])

    def add_strip(index: jax.Array, y: jax.Array) -> jax.Array:
        top = jnp.minimum(index * n_rows, y.shape[1] - n_rows)
        rows = jax.lax.dynamic_slice_in_dim(x, top * stride, (n_rows - 1) * stride + len(kernel), 1)
        return jax.lax.dynamic_update_slice_in_dim(y, plain(rows, kernel), top, 1)

    n_strips = -(-whole.shape[1] // n_rows)
    y: jax.Array = jax.lax.fori_loop(0, n_strips, add_strip, jnp.zeros_like(x, shape=whole.shape))
    return y


def _strided_gradients(
    plain: ArrayFunction, stride: int, x: jax.Array, kernel: jax.Array, grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    # The images of a first layer seldom need a gradient, and then XLA drops this one.
    (x_grad,) = jax.vjp(lambda x: plain(x, kernel), x)[1](grad)
    return x_grad, _strided_kernel_grad(x, grad, len(kernel), stride)


def _strided_kernel_grad(x: jax.Array, grad: jax.Array, size: int, stride: int) -> jax.Array:
    """Sums one matrix product for each row of the output.

    A row of the image is cut into blocks of `stride` pixels, of which a window spans a few. To
    repeat the gradient for each of those moves less memory than to repeat the pixels.
    """
    batch, n_rows, n_columns, n_filters = grad.shape
    span = -(-size // stride)
    n_blocks = n_columns + span - 1

    def add_row(row: jax.Array, total: jax.Array) -> jax.Array:
        pixels = jax.lax.dynamic_slice_in_dim(x, row * stride, size, 1)[:, :, : n_blocks * stride]
        missing = n_blocks * stride - pixels.shape[2]
        pixels = jnp.pad(pixels, ((0, 0), (0, 0), (0, missing), (0, 0)))
        blocks = pixels.reshape(batch, size, n_blocks, -1).transpose(1, 3, 0, 2)
        padded = jnp.pad(grad[:, row], ((0, 0), (span - 1, span - 1), (0, 0)))
        shifts = [padded[:, start : start + n_blocks] for start in reversed(range(span))]
        return total + jnp.tensordot(blocks, jnp.concatenate(shifts, axis=-1))

    zeros = jnp.zeros_like(x, shape=(size, stride * x.shape[-1], span * n_filters))
    total: jax.Array = jax.lax.fori_loop(0, n_rows, add_row, zeros)
    total = total.reshape(size, -1, span, n_filters).swapaxes(1, 2)
    return total.reshape(size, span * stride, -1, n_filters)[:, :size]
