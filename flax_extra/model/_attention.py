"""Causal attention."""

from collections.abc import Callable

import jax
import jax.numpy as jnp


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    start: jax.Array | int,
    dropout: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Takes and returns `[batch, heads, positions, width]`. The first query is at `start`."""
    scores = jnp.einsum("bhqd,bhkd->bhqk", queries * queries.shape[-1] ** -0.5, keys)
    is_visible = jnp.arange(keys.shape[2]) <= start + jnp.arange(queries.shape[2])[:, None]
    weights = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
    return jnp.einsum("bhqk,bhkd->bhqd", dropout(weights), values)
