"""Which row of an embedding each token reads, so that no other integer passes for a token."""

import jax
import jax.numpy as jnp


def embedding_rows(tokens: jax.Array, vocab_size: int) -> tuple[jax.Array, jax.Array]:
    """Returns the rows for `tokens` of shape `[batch, length]`, and a mask of the padding.

    Negative tokens at the end of a sequence are padding, which no real token can see: they read
    row 0, and the caller hides the result. Any other negative token would count from the end of
    the table, so it is sent beyond the table, where a look-up gives NaN.
    """
    tokens = jnp.asarray(tokens).astype(int)  # A narrow type may not hold vocab_size.
    positions = jnp.arange(tokens.shape[1])
    last_real = jnp.where(tokens >= 0, positions, -1).max(axis=1, keepdims=True)
    is_padding = positions > last_real
    rows = jnp.where(tokens < 0, vocab_size, tokens)
    return jnp.where(is_padding, 0, rows), is_padding


def embedded(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """Looks tokens up, in float32 at least. Padding gives zeros, and an unknown token NaN."""
    rows, is_padding = embedding_rows(tokens, len(table))
    found = jnp.take(table, rows, axis=0).astype(jnp.promote_types(table.dtype, jnp.float32))
    return jnp.where(is_padding[..., None], 0, found)
