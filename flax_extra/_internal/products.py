"""Which matrix products a CPU differentiates faster with their rows on one axis."""

import jax


def prefers_flat_rows(x: jax.Array, kernel: jax.Array) -> bool:
    """Whether the kernel's gradient in `x @ kernel` is quicker on a CPU if `x` is a matrix.

    For it XLA transposes `x` if that is a matrix, and otherwise the output's gradient.
    """
    n_inputs, n_outputs = kernel.shape
    # To flatten rows that the devices share unevenly, they would exchange activations.
    return n_inputs < n_outputs and len(x) % jax.device_count() == 0
