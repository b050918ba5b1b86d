"""A stack of LSTMs over embedded tokens: the plain computation, and a quicker one for a CPU."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from flax_extra.model._recurrence import project, recur
from flax_extra.model._tuned import all_float32, on_cpu, with_rules

_State = tuple[jax.Array, jax.Array]


class LSTMWeights(NamedTuple):
    """An LSTM's weights. The last axis holds the input, forget, cell and output gates in turn."""

    input_kernel: jax.Array
    bias: jax.Array
    hidden_kernel: jax.Array


def run_lstms(
    embedding: jax.Array, layers: Sequence[LSTMWeights], tokens: jax.Array, *, tuned: bool
) -> jax.Array:
    """Returns the last layer's outputs, `[batch, length, features]`, from a state of zeros."""
    if tuned and on_cpu() and all_float32((embedding, layers)):
        run = with_rules(_plain, functools.partial(jax.vjp, _fast), lambda pull, grad: pull(grad))
        return run(embedding, layers, tokens)
    return _plain(embedding, layers, tokens)


def _plain(embedding: jax.Array, layers: Sequence[LSTMWeights], tokens: jax.Array) -> jax.Array:
    x = jnp.take(embedding, tokens, axis=0)
    for layer in layers:
        x = _scan(x @ layer.input_kernel + layer.bias, layer.hidden_kernel)
    return x


def _scan(projected: jax.Array, kernel: jax.Array) -> jax.Array:
    def step(state: _State, inputs: jax.Array) -> tuple[_State, jax.Array]:
        c, h = state
        i, f, g, o = jnp.split(inputs + h @ kernel, 4, axis=-1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (c, h), h

    zeros = jnp.zeros_like(projected[:, 0, : len(kernel)])
    return jax.lax.scan(step, (zeros, zeros), projected.swapaxes(0, 1))[1].swapaxes(0, 1)


def _fast(embedding: jax.Array, layers: Sequence[LSTMWeights], tokens: jax.Array) -> jax.Array:
    first, *rest = layers
    tokens = tokens.T  # With time first, each step reads and writes one run of memory.
    if len(embedding) < tokens.size:
        # Projecting the vocabulary is less work than projecting every token.
        projected = _look_up(embedding @ first.input_kernel, tokens)
    else:
        projected = project(jnp.take(embedding, tokens, axis=0), first.input_kernel)
    x = recur(projected, first.bias, first.hidden_kernel)
    for layer in rest:
        x = recur(project(x, layer.input_kernel), layer.bias, layer.hidden_kernel)
    return x.swapaxes(0, 1)


def _look_up(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """`jnp.take`, without its second pass over the result to give unknown tokens NaN."""
    rows = jnp.take(jnp.arange(len(table)), tokens, fill_value=len(table))
    table = jnp.pad(table, ((0, 1), (0, 0)), constant_values=jnp.nan)
    return jnp.take(table, rows, axis=0, mode="clip")
