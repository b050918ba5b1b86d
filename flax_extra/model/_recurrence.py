"""An LSTM's recurrence with a hand-written backward pass, on `[length, batch, features]`.

On a CPU, touching fresh memory costs as much as the arithmetic. So one buffer holds in turn the
projected inputs, the gates and the gates' gradients. Each step reads its successor's row after it
has written its own: with any other order XLA copies the whole buffer at every step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_Carry = tuple[jax.Array, jax.Array, jax.Array]


class _Tape(NamedTuple):
    """What the backward pass needs of each time step."""

    gates: jax.Array
    cells: jax.Array
    outputs: jax.Array


@jax.custom_vjp
def project(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel`. JAX's own gradient for the kernel has XLA transpose the output's gradient."""
    return x @ kernel


@jax.custom_vjp
def recur(projected: jax.Array, bias: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns an LSTM's outputs, given its inputs times the input kernel."""
    return _forward(projected, bias, kernel)[0]


def _forward(
    projected: jax.Array, bias: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, tuple[_Tape, jax.Array]]:
    # sigmoid(z) is (1 + tanh(z / 2)) / 2, so one pass of tanh serves all four gates.
    scale = jnp.asarray(np.repeat([0.5, 0.5, 1, 0.5], len(kernel)), kernel.dtype)

    def step(t: jax.Array, state: tuple[_Tape, _Carry]) -> tuple[_Tape, _Carry]:
        tape, (inputs, c, h) = state
        gates = scale * jnp.tanh(scale * (inputs + bias + h @ kernel)) + (1 - scale)
        i, f, g, o = jnp.split(gates, 4, axis=-1)
        c = f * c + i * g
        h = o * jnp.tanh(c)
        tape = _Tape(_put(tape.gates, t, gates), _put(tape.cells, t, c), _put(tape.outputs, t, h))
        return tape, (_row(tape.gates, t + 1), c, h)

    blank = jnp.zeros_like(projected[..., : len(kernel)])
    start = _Tape(projected, blank, blank), (projected[0], blank[0], blank[0])
    tape, _ = jax.lax.fori_loop(0, len(projected), step, start)
    return tape.outputs, (tape, kernel)


def _backward(
    saved: tuple[_Tape, jax.Array], outputs_grad: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    tape, kernel = saved
    length = len(outputs_grad)
    transposed = kernel.T

    def step(n_done: jax.Array, state: tuple[jax.Array, _Carry]) -> tuple[jax.Array, _Carry]:
        buffer, (gates, dc, dh) = state
        t = length - 1 - n_done
        previous = jnp.where(t > 0, _row(tape.cells, t - 1), 0)
        dz, dc = _cell_grads(gates, previous, _row(tape.cells, t), dc, dh + _row(outputs_grad, t))
        buffer = _put(buffer, t, dz)
        return buffer, (_row(buffer, t - 1), dc, dz @ transposed)

    zeros = jnp.zeros_like(outputs_grad[0])
    grad, _ = jax.lax.fori_loop(0, length, step, (tape.gates, (tape.gates[-1], zeros, zeros)))
    previous_outputs = jnp.pad(tape.outputs[:-1], ((1, 0), (0, 0), (0, 0)))
    return grad, grad.sum((0, 1)), _kernel_grad(previous_outputs, grad)


def _cell_grads(
    gates: jax.Array, previous: jax.Array, cell: jax.Array, dc: jax.Array, dh: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients for the gates before their activation, and for the previous cell."""
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    squashed = jnp.tanh(cell)
    dc = dc + dh * o * (1 - squashed**2)
    di = dc * g * i * (1 - i)
    df = dc * previous * f * (1 - f)
    dg = dc * i * (1 - g**2)
    do = dh * squashed * o * (1 - o)
    return jnp.concatenate([di, df, dg, do], axis=-1), dc * f


def _kernel_grad(x: jax.Array, grad: jax.Array) -> jax.Array:
    return jnp.tensordot(jnp.moveaxis(x, 2, 0), grad)


def _row(steps: jax.Array, t: jax.Array) -> jax.Array:
    """Reads time step `t`, or the nearest one where `t` is past either end."""
    row: jax.Array = jax.lax.dynamic_slice_in_dim(steps, t, 1, 0, allow_negative_indices=False)
    return row[0]


def _put(steps: jax.Array, t: jax.Array, row: jax.Array) -> jax.Array:
    put = jax.lax.dynamic_update_index_in_dim
    updated: jax.Array = put(steps, row, t, 0, allow_negative_indices=False)
    return updated


project.defvjp(
    lambda x, kernel: (x @ kernel, (x, kernel)),
    lambda saved, grad: (grad @ saved[1].T, _kernel_grad(saved[0], grad)),
)
recur.defvjp(_forward, _backward)
