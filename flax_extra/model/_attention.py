"""Causal attention, which on a CPU skips most of the scores that its mask would hide."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from flax_extra.model._tuned import on_cpu

# Smaller blocks multiply slowly, and more of them compile slowly.
_MIN_BLOCK, _MAX_BLOCKS = 64, 4

Dropout = Callable[[jax.Array], jax.Array]


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, start: jax.Array | int, dropout: Dropout
) -> jax.Array:
    """Takes and returns `[batch, heads, positions, width]`. The first query is at `start`."""
    length, width = queries.shape[2:]
    queries *= width**-0.5
    if not (isinstance(start, int) and on_cpu()):
        return _attend_block(queries, keys, values, start, dropout)
    n_blocks = max(1, min(length // _MIN_BLOCK, _MAX_BLOCKS))
    blocks = []
    for block in jnp.array_split(queries, n_blocks, axis=2):
        end = start + block.shape[2]
        blocks.append(_attend_block(block, keys[:, :, :end], values[:, :, :end], start, dropout))
        start = end
    return jnp.concatenate(blocks, axis=2)


def _attend_block(
    queries: jax.Array, keys: jax.Array, values: jax.Array, start: jax.Array | int, dropout: Dropout
) -> jax.Array:
    is_visible = jnp.arange(keys.shape[2]) <= start + jnp.arange(queries.shape[2])[:, None]
    # An added mask costs nothing in the backward pass, where a selected one costs a pass.
    scores = jnp.einsum("bhqd,bhkd->bhqk", queries, keys) + jnp.where(is_visible, 0, -jnp.inf)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores).max(-1, keepdims=True))
    # Softmax's division waits until after the product, whose result is smaller.
    mixed = jnp.einsum("bhqk,bhkd->bhqd", dropout(weights), values)
    return mixed / weights.sum(-1, keepdims=True)
