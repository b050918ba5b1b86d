"""Causal attention whose memory is linear in the length: cuDNN's, or one that works in blocks."""

import functools
import math
from typing import NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

# The queries are cut into bands, each of which reads only the keys up to its own end. Narrower
# bands multiply slowly, and more of them compile slowly.
_MIN_BAND = 64
_MAX_BANDS = 4
# A wider band goes a block at a time, and its scores are computed again in the backward pass.
_MAX_BLOCK = 128
_FIRST_CUDNN_GENERATION = 8  # Ampere.

Window: TypeAlias = int | jax.Array | None


class Cache(NamedTuple):
    """One layer's keys and values, each of shape `[batch, heads, positions, head width]`."""

    keys: jax.Array
    values: jax.Array


class Span(NamedTuple):
    """Where a call's tokens lie among the keys, and which of those they may see.

    Attributes:
        start: The index of the first token. Only with a cache is it other than 0.
        segments: An id for each key, `[batch, keys]`. A token sees only the keys with its own id.
    """

    start: jax.Array | int = 0
    segments: jax.Array | None = None


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    span: Span,
    cache: Cache | None = None,
    *,
    window: Window = None,
    dropout: nn.Dropout | None = None,
) -> tuple[jax.Array, Cache | None]:
    """Returns the mixed values as `[batch, positions, heads x width]`, and the updated cache.

    The arguments are `[batch, heads, positions, width]`. Neighbouring heads of the queries may
    share one of the keys and values. With a `window`, a token sees that many, itself included.
    """
    batch, _, length, width = queries.shape
    if dropout is not None and not dropout.rate:
        dropout = None
    if cache is not None:
        keys = jax.lax.dynamic_update_slice_in_dim(cache.keys, keys, span.start, axis=2)
        values = jax.lax.dynamic_update_slice_in_dim(cache.values, values, span.start, axis=2)
        cache = Cache(keys, values)
    # cuDNN would need a mask of length x length for segments.
    is_plain = cache is None and dropout is None and span.segments is None
    if is_plain and not isinstance(window, jax.Array) and _cudnn_takes(queries, keys, window):
        return _cudnn(queries, keys, values, window).reshape(batch, length, -1), None

    grouped = queries.reshape(batch, keys.shape[1], -1, length, width) * width**-0.5
    n_bands = max(1, min(length // _MIN_BAND, _MAX_BANDS))
    start = span.start
    bands = []
    for band in jnp.array_split(grouped, n_bands, axis=3):
        bands.append(_attend_band(band, keys, values, Span(start, span.segments), window, dropout))
        start = start + band.shape[3]
    mixed = jnp.concatenate(bands, axis=3)
    return jnp.moveaxis(mixed, 3, 1).reshape(batch, length, -1), cache


def _attend_band(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    span: Span,
    window: Window,
    dropout: nn.Dropout | None,
) -> jax.Array:
    """Takes and returns `[batch, heads of the keys, heads in a group, positions, width]`."""
    length = queries.shape[3]
    n_blocks = math.ceil(length / _MAX_BLOCK)
    block_size = math.ceil(length / n_blocks)
    end = span.start + length if isinstance(span.start, int) else keys.shape[2]
    n_keys = min(end, window + block_size - 1) if isinstance(window, int) else end

    def attend_block(block: jax.Array, places: jax.Array, key: jax.Array | None) -> jax.Array:
        first_key = 0 if n_keys == end else jnp.maximum(places[-1] + 1 - n_keys, 0)
        cut = functools.partial(
            jax.lax.dynamic_slice_in_dim, start_index=first_key, slice_size=n_keys
        )
        distances = places[:, None] - (first_key + jnp.arange(n_keys))
        is_visible = distances >= 0
        if window is not None:
            is_visible &= distances < window
        if span.segments is not None:
            is_same = span.segments[:, places, None] == cut(span.segments, axis=1)[:, None]
            is_visible = (is_visible & is_same)[:, None, None]
        # With a group's heads as one matrix, XLA does not transpose the scores' gradient.
        rows = block.reshape(*block.shape[:2], -1, block.shape[4])
        scores = jnp.einsum("bhqd,bhdk->bhqk", rows, cut(keys, axis=2).mT)
        scores = scores.reshape(*block.shape[:4], n_keys)
        # An added mask costs nothing in the backward pass, where a selected one costs a pass.
        scores += jnp.where(is_visible, 0, -jnp.inf)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores).max(-1, keepdims=True))
        kept = weights if dropout is None else dropout(weights, rng=key)
        # Softmax's division waits until after the product, whose result is smaller.
        mixed = jnp.einsum("bhgqk,bhkd->bhgqd", kept, cut(values, axis=2))
        return mixed / weights.sum(-1, keepdims=True)

    key = None if dropout is None else dropout.make_rng(dropout.rng_collection)
    if n_blocks == 1:
        return attend_block(queries, span.start + jnp.arange(length), key)

    # Spare rows fill the last block. They stand at the last position, so that they see some key.
    n_rows = n_blocks * block_size
    places = span.start + jnp.minimum(jnp.arange(n_rows), length - 1)
    padded = jnp.pad(queries, [(0, 0)] * 3 + [(0, n_rows - length), (0, 0)])
    blocks = padded.reshape(*queries.shape[:3], n_blocks, block_size, -1)
    block_keys = None if key is None else jax.random.split(key, n_blocks)
    recomputed = jax.checkpoint(lambda parts: attend_block(*parts), prevent_cse=False)
    parts = (jnp.moveaxis(blocks, 3, 0), places.reshape(n_blocks, -1), block_keys)
    mixed = jnp.moveaxis(jax.lax.map(recomputed, parts), 0, 3)
    return mixed.reshape(padded.shape)[:, :, :, :length]


def _cudnn(queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None) -> jax.Array:
    return jax.nn.dot_product_attention(
        queries.swapaxes(1, 2),
        keys.swapaxes(1, 2),
        values.swapaxes(1, 2),
        is_causal=True,
        local_window_size=None if window is None else (window - 1, 0),
        implementation="cudnn",
    )


def _cudnn_takes(queries: jax.Array, keys: jax.Array, window: int | None) -> bool:
    """Asks cuDNN itself, since its limits change with its version, and autocast casts for it."""
    if jax.default_backend() != "gpu" or _gpu_generation() < _FIRST_CUDNN_GENERATION:
        return False
    gradient = jax.grad(lambda queries, keys: _cudnn(queries, keys, keys, window).sum())
    try:
        jax.eval_shape(gradient, queries, keys)
    except RuntimeError:  # Also NotImplementedError, as for float32 or too wide a head.
        return False
    return True


def _gpu_generation() -> int:
    """The major compute capability of NVIDIA's devices, and 0 for any other."""
    major = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")[0]
    return int(major) if major.isdigit() else 0
