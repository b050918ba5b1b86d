"""Samples from a decoder, a token at a time, with a key-value cache."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.checks import whole_number
from flax_extra.model._attention import Span
from flax_extra.typing import Params, PyTree

if TYPE_CHECKING:
    from flax_extra.model._decoder import Decoder

_FAILED = -1


@dataclass(frozen=True)
class Sampler:
    """Chooses a token from logits."""

    temperature: float
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise ValueError(f"temperature must be at least 0, but got {self.temperature!r}")
        if self.top_k is not None:
            whole_number("top_k", self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, but got {self.top_p!r}")

    def __call__(self, key: jax.Array, logits: jax.Array) -> jax.Array:
        if self.temperature == 0:
            return logits.argmax(-1)
        logits /= self.temperature
        if self.top_k is not None or self.top_p is not None:
            logits = jnp.where(logits >= self._lowest_kept(logits), logits, -jnp.inf)
        return jax.random.categorical(key, logits)

    def _lowest_kept(self, logits: jax.Array) -> jax.Array:
        vocab_size = logits.shape[-1]
        best, _ = jax.lax.top_k(logits, min(self.top_k or vocab_size, vocab_size))
        if self.top_p is not None:
            probabilities = jax.nn.softmax(best)
            of_better_ones = probabilities.cumsum(-1) - probabilities
            best = jnp.where(of_better_ones < self.top_p, best, jnp.inf)
        return best.min(-1, keepdims=True)


class _State(NamedTuple):
    n_sampled: jax.Array
    sampled: jax.Array
    last: jax.Array
    caches: PyTree


@functools.partial(jax.jit, static_argnames=("model", "n_tokens", "sampler"))
def generate(
    model: "Decoder",
    params: Params,
    prompt: jax.Array,
    mask: jax.Array | None,
    key: jax.Array,
    n_tokens: int,
    sampler: Sampler,
) -> jax.Array:
    """Returns `[batch, n_tokens]`, and stops computing once every row has ended."""
    batch, length = prompt.shape
    is_real = jnp.ones(prompt.shape, bool) if mask is None else mask != 0
    segments = jnp.pad(is_real, [(0, 0), (0, n_tokens)], constant_values=True)
    positions = jnp.maximum(segments.cumsum(axis=1) - 1, 0)
    end_tokens = np.append(() if model.eos_token_id is None else model.eos_token_id, _FAILED)
    forward = nn.apply(type(model)._forward, model)

    def has_ended(tokens: jax.Array) -> jax.Array:
        return jnp.isin(tokens, end_tokens.astype(np.int32))

    def sample(
        tokens: jax.Array, start: jax.Array | int, caches: PyTree
    ) -> tuple[jax.Array, PyTree]:
        places = jax.lax.dynamic_slice_in_dim(positions, start, tokens.shape[1], axis=1)
        span = Span(start, None if mask is None else segments)
        logits, caches = forward({"params": params}, tokens, places, span, caches)
        chosen = sampler(jax.random.fold_in(key, start), logits)
        return jnp.where(jnp.isnan(logits).any(-1), _FAILED, chosen), caches

    def goes_on(state: _State) -> jax.Array:
        return (state.n_sampled < n_tokens) & ~has_ended(state.last).all()

    def step(state: _State) -> _State:
        chosen, caches = sample(state.last, length + state.n_sampled - 1, state.caches)
        chosen = jnp.where(has_ended(state.last), state.last, chosen)
        # A token also fills the rest of its row, in case it is the last.
        sampled = jnp.where(jnp.arange(n_tokens) < state.n_sampled, state.sampled, chosen)
        return _State(state.n_sampled + 1, sampled, chosen, caches)

    dtype = jnp.result_type(*jax.tree.leaves(params), jnp.float32)
    # A negative token must not pass for padding here, since the last position is continued.
    prompt = jnp.where(prompt < 0, model.vocab_size, prompt.astype(int))
    # An end-of-text token in the prompt ends nothing: it also begins a text, or ends a turn.
    first, caches = sample(prompt, 0, model._empty_caches(batch, length + n_tokens, dtype))
    first = jnp.where(is_real[:, -1:], first, _FAILED)
    state = _State(jnp.array(1), jnp.tile(first, n_tokens), first, caches)
    return jax.lax.while_loop(goes_on, step, state).sampled
