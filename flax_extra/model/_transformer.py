"""GPT-2's block: causal self-attention and an MLP, annotated for tensor parallelism."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from flax_extra._internal.annotations import OptionalPartitioned
from flax_extra.model._attention import Cache, Span, attend

MODEL_AXIS = "model"
LAYER_NORM_EPSILON = 1e-5
INIT_STDDEV = 0.02


class Block(nn.Module):
    """A pre-norm transformer block."""

    n_heads: int
    lora_rank: int
    dropout_rate: float
    attention_dropout_rate: float
    output_stddev: float

    @nn.compact
    def __call__(
        self, x: jax.Array, cache: Cache | None, span: Span
    ) -> tuple[jax.Array, Cache | None]:
        dropout = nn.Dropout(self.dropout_rate, deterministic=False)
        attention = _Attention(
            self.n_heads,
            self.lora_rank,
            self.attention_dropout_rate,
            self.output_stddev,
            name="attention",
        )
        attended, cache = attention(layer_norm("attention_norm")(x), cache, span)
        x += dropout(attended)
        x += dropout(_MLP(self.output_stddev, name="mlp")(layer_norm("mlp_norm")(x)))
        return x, cache


class _Attention(nn.Module):
    n_heads: int
    lora_rank: int
    dropout_rate: float
    output_stddev: float

    @nn.compact
    def __call__(
        self, x: jax.Array, cache: Cache | None, span: Span
    ) -> tuple[jax.Array, Cache | None]:
        batch, length, width = x.shape
        qkv = _column_parallel(3 * width, "qkv")(x)
        if self.lora_rank:
            down = nn.Dense(self.lora_rank, use_bias=False, name="lora_a")
            zeros = _annotated(nn.initializers.zeros, None, MODEL_AXIS)
            qkv += nn.Dense(3 * width, use_bias=False, kernel_init=zeros, name="lora_b")(down(x))
        # Columns go head by head, so that splitting them among devices keeps each head whole.
        queries, keys, values = jnp.unstack(
            qkv.reshape(batch, length, self.n_heads, 3, -1).transpose(3, 0, 2, 1, 4)
        )
        dropout = nn.Dropout(self.dropout_rate, deterministic=False)
        mixed, cache = attend(queries, keys, values, span, cache, dropout=dropout)
        return _row_parallel(width, self.output_stddev, "output")(mixed), cache


class _MLP(nn.Module):
    output_stddev: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        hidden = nn.gelu(_column_parallel(4 * width, "hidden")(x))
        return _row_parallel(width, self.output_stddev, "output")(hidden)


def layer_norm(name: str | None = None) -> nn.LayerNorm:
    return nn.LayerNorm(LAYER_NORM_EPSILON, name=name)


def _column_parallel(features: int, name: str) -> nn.Dense:
    return nn.Dense(
        features,
        kernel_init=_annotated(nn.initializers.normal(INIT_STDDEV), None, MODEL_AXIS),
        bias_init=_annotated(nn.initializers.zeros, MODEL_AXIS),
        name=name,
    )


def _row_parallel(features: int, stddev: float, name: str) -> nn.Dense:
    kernel_init = _annotated(nn.initializers.normal(stddev), MODEL_AXIS, None)
    return nn.Dense(features, kernel_init=kernel_init, name=name)


def _annotated(init: nn.initializers.Initializer, *names: str | None) -> Callable[..., Any]:
    return lambda *args: OptionalPartitioned(init(*args), names)
