"""GPT-2's block: causal self-attention and an MLP."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from flax_extra.model._attention import Cache, Span, attend
from flax_extra.model._projection import BY_COLUMNS, BY_ROWS, Projection, adapter
from flax_extra.model._quantization import Quantization

LAYER_NORM_EPSILON = 1e-5


class Block(nn.Module):
    """A pre-norm transformer block."""

    n_heads: int
    lora_rank: int
    lora_alpha: float | None
    quantize: Quantization | None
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
            self.lora_alpha,
            self.quantize,
            self.attention_dropout_rate,
            self.output_stddev,
            name="attention",
        )
        attended, cache = attention(layer_norm("attention_norm")(x), cache, span)
        x += dropout(attended)
        mlp = _MLP(self.quantize, self.output_stddev, name="mlp")
        x += dropout(mlp(layer_norm("mlp_norm")(x)))
        return x, cache


class _Attention(nn.Module):
    n_heads: int
    lora_rank: int
    lora_alpha: float | None
    quantize: Quantization | None
    dropout_rate: float
    output_stddev: float

    @nn.compact
    def __call__(
        self, x: jax.Array, cache: Cache | None, span: Span
    ) -> tuple[jax.Array, Cache | None]:
        batch, length, width = x.shape
        qkv = Projection(3 * width, BY_COLUMNS, quantize=self.quantize, name="qkv")(x)
        if self.lora_rank:
            qkv += adapter(x, 3 * width, BY_COLUMNS, self.lora_rank, self.lora_alpha)
        # Columns go head by head, so that splitting them among devices keeps each head whole.
        queries, keys, values = jnp.unstack(
            qkv.reshape(batch, length, self.n_heads, 3, -1).transpose(3, 0, 2, 1, 4)
        )
        dropout = nn.Dropout(self.dropout_rate, deterministic=False)
        mixed, cache = attend(queries, keys, values, span, cache, dropout=dropout)
        output = Projection(
            width, BY_ROWS, quantize=self.quantize, stddev=self.output_stddev, name="output"
        )
        return output(mixed), cache


class _MLP(nn.Module):
    quantize: Quantization | None
    output_stddev: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        hidden = Projection(4 * width, BY_COLUMNS, quantize=self.quantize, name="hidden")
        output = Projection(
            width, BY_ROWS, quantize=self.quantize, stddev=self.output_stddev, name="output"
        )
        return output(nn.gelu(hidden(x)))


def layer_norm(name: str | None = None) -> nn.LayerNorm:
    return nn.LayerNorm(LAYER_NORM_EPSILON, name=name)
