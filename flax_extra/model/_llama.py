"""One decoder for the Llama family, whose layers are scanned."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from flax_extra._internal.annotations import unboxed
from flax_extra._internal.checks import whole_number
from flax_extra.model._attention import Cache, Span, Window, attend
from flax_extra.model._config import Provenance, TokenIds
from flax_extra.model._decoder import Decoder
from flax_extra.model._llama_format import LlamaFormat
from flax_extra.model._projection import BY_COLUMNS, BY_ROWS, WHOLE, Embedding, Projection, Split
from flax_extra.model._quantization import Quantization
from flax_extra.model._rotary import SCALING_NAMES, Rotation, rotation
from flax_extra.model._tokens import embedded
from flax_extra.model._tuned import on_cpu
from flax_extra.typing import Params, Variables

# Only a vocabulary that is padded like this is sure to divide among the devices.
_VOCAB_MULTIPLE = 128
# Attention computes its own scores again. With its result kept, the layer need not do so too.
_ATTENDED = "attended"
_SAVES_ATTENTION = jax.checkpoint_policies.save_only_these_names(_ATTENDED)
# Neither policy keeps a float32 copy of a kernel.
_SAVES_PROJECTIONS = jax.checkpoint_policies.save_from_both_policies(
    _SAVES_ATTENTION, jax.checkpoint_policies.dots_with_no_batch_dims_saveable
)


class Llama(Decoder):
    """The decoder of Llama 2 and 3, SmolLM2, Mistral, Qwen2 and Qwen3.

    `load_pretrained` sets these from a model's files. On a mesh with a `"model"` axis, the loop
    splits the attention heads, the MLPs and the vocabulary along that axis.

    Attributes:
        vocab_size: The number of different tokens.
        d_model: The width of the embeddings and of each layer.
        n_layers: The number of layers, whose parameters are stacked under `"blocks"`.
        n_heads: The number of attention heads.
        n_kv_heads: The number of heads of keys and values, if fewer. It must divide `n_heads`.
        head_dim: The width of a head, if it is not `d_model // n_heads`.
        d_mlp: The hidden width of the gated MLP.
        max_length: The length that the model was trained for. Longer sequences are not refused.
        rope_theta: The base of the rotary frequencies.
        rope_scaling: Llama 3's `factor`, `low_freq_factor`, `high_freq_factor` and
            `original_max_position_embeddings`.
        norm_epsilon: What RMSNorm adds to the mean square.
        tie_embeddings: Whether the output layer is the token embedding.
        qkv_bias: Whether the queries, keys and values have biases, as in Qwen2.
        output_bias: Whether attention's output has one.
        mlp_bias: Whether the MLP has them.
        qk_norm: Whether each head's queries and keys are normalised, as in Qwen3.
        sliding_window: How many tokens each token sees, itself included, as in Mistral.
        full_attention_layers: The indices of the layers that the window does not apply to.
        attention_dropout_rate: The dropout on the attention weights.
        deterministic: `False` turns dropout on, which needs a `dropout` key.
        remat: Whether the backward pass computes each layer again from its input. `False` keeps
            the results of the projections, which takes less time and much more memory.
        lora_rank: The rank of a LoRA adapter on each layer's seven projections, or 0 for none.
            Adapters match `"*lora_*"`, and change nothing until they are trained.
        lora_alpha: An adapter is scaled by this over its rank. By default it is the rank.
        quantize: `"int8"` or `"nf4"` if the kernels are stored so, and are frozen.
        eos_token_id: The end-of-text token, or a tuple of them. `generate` stops at it.
        bos_token_id: The token that begins a text, for an export.
        pad_token_id: The token that transformers pads with, for an export.
        source: What `load_pretrained` read that only an export needs.

    Examples:
        >>> model = Llama(vocab_size=256, d_model=16, n_layers=2, n_heads=2, d_mlp=32)
        >>> tokens = jnp.array([list(b"to be")])
        >>> jax.eval_shape(model.init_with_output, jax.random.key(0), tokens)[0].shape
        (1, 5, 256)
    """

    vocab_size: int = 49152
    d_model: int = 576
    n_layers: int = 30
    n_heads: int = 9
    n_kv_heads: int | None = None
    head_dim: int | None = None
    d_mlp: int = 1536
    max_length: int = 8192
    rope_theta: float = 10000.0
    rope_scaling: Mapping[str, float] | None = None
    norm_epsilon: float = 1e-5
    tie_embeddings: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sliding_window: int | None = None
    full_attention_layers: Sequence[int] = ()
    attention_dropout_rate: float = 0.0
    deterministic: bool = True
    remat: bool = True
    lora_rank: int = 0
    lora_alpha: float | None = None
    quantize: Quantization | None = None
    eos_token_id: TokenIds = None
    bos_token_id: int | None = None
    pad_token_id: int | None = None
    source: Provenance | None = dataclasses.field(default=None, compare=False, repr=False)

    _format = LlamaFormat()

    def __post_init__(self) -> None:
        self.full_attention_layers = tuple(sorted(self.full_attention_layers))
        if self.rope_scaling is not None:
            self.rope_scaling = _checked_scaling(self.rope_scaling)
        super().__post_init__()
        whole_number("d_mlp", self.d_mlp)
        for name in ("n_kv_heads", "head_dim", "sliding_window"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        if not self.rope_theta > 0:
            raise ValueError(f"rope_theta must be above 0, but got {self.rope_theta!r}")
        n_kv_heads, head_dim = self._kv_shape()
        if self.n_heads % n_kv_heads:
            raise ValueError(
                f"n_kv_heads must divide n_heads={self.n_heads}, but got {n_kv_heads}: "
                f"pass n_kv_heads={math.gcd(self.n_heads, n_kv_heads)}, or change n_heads"
            )
        if head_dim % 2 or not head_dim:
            raise ValueError(
                f"a head's width must be even, since it is rotated in pairs, but is {head_dim}: "
                f"pass head_dim={head_dim // 2 * 2 + 2}, or change d_model or n_heads"
            )

    @nn.compact
    def _forward(
        self, tokens: jax.Array, positions: jax.Array, span: Span, caches: Cache | None
    ) -> tuple[jax.Array, Cache | None]:
        splits_vocab = self.vocab_size % _VOCAB_MULTIPLE == 0
        is_quantized = self.quantize is not None
        table_split = BY_ROWS if splits_vocab else WHOLE
        table = Embedding(self.vocab_size, self.d_model, table_split, is_quantized, name="tokens")()
        x = embedded(table, tokens)
        rotate = rotation(positions, self._kv_shape()[1], self.rope_theta, self.rope_scaling)

        stacks = self.variables.get("params", {}).get("blocks")

        def layer(
            block: _Block, x: jax.Array, index: jax.Array, cache: Cache | None
        ) -> tuple[jax.Array, Cache | None]:
            call = _Block.__call__
            if stacks is not None and on_cpu():
                call = nn.map_variables(call, "params", lambda own: _sliced(own, stacks, index))
            return call(block, x, cache, span, rotate, self._window(index))

        policy = _SAVES_ATTENTION if self.remat else _SAVES_PROJECTIONS
        scanned = nn.scan(
            nn.remat(layer, prevent_cse=False, policy=policy),
            variable_axes={"params": 0},
            split_rngs={"params": True, "dropout": True},
            metadata_params={nn.PARTITION_NAME: None},
        )
        block = _Block(_Settings(self), name="blocks")
        x, caches = scanned(block, x, jnp.arange(self.n_layers), caches)

        x = nn.RMSNorm(self.norm_epsilon, name="final_norm")(x if caches is None else x[:, -1:])
        if self.tie_embeddings:
            return jnp.einsum("btd,vd->btv", x, table.astype(x.dtype)), caches
        output = Projection(
            self.vocab_size,
            BY_COLUMNS if splits_vocab else WHOLE,
            use_bias=False,
            quantize="int8" if is_quantized else None,
            name="output",
        )
        return output(x), caches

    @nn.nowrap
    def _empty_caches(self, batch: int, length: int, dtype: DTypeLike) -> Cache:
        n_kv_heads, head_dim = self._kv_shape()
        empty = jnp.zeros((self.n_layers, batch, n_kv_heads, length, head_dim), dtype)
        return Cache(empty, empty)

    @nn.nowrap
    def _kv_shape(self) -> tuple[int, int]:
        return self.n_kv_heads or self.n_heads, self.head_dim or self.d_model // self.n_heads

    @nn.nowrap
    def _window(self, index: jax.Array) -> Window:
        """A layer's window. Attention skips the keys before it only if all layers share it."""
        if self.sliding_window is None or not self.full_attention_layers:
            return self.sliding_window
        is_full = jnp.isin(index, np.array(self.full_attention_layers))
        return jnp.where(is_full, np.iinfo(np.int32).max, self.sliding_window)


@dataclasses.dataclass(frozen=True)
class _Settings:
    """Lends the model's attributes to its layers. As a plain field, Flax would adopt the model."""

    model: Llama

    def norm(self, name: str) -> nn.RMSNorm:
        return nn.RMSNorm(self.model.norm_epsilon, name=name)

    def projection(self, name: str, features: int, split: Split, use_bias: bool) -> Projection:
        return Projection(
            features,
            split,
            use_bias,
            self.model.quantize,
            lora_rank=self.model.lora_rank,
            lora_alpha=self.model.lora_alpha,
            name=name,
        )


class _Block(nn.Module):
    settings: _Settings

    @nn.compact
    def __call__(
        self, x: jax.Array, cache: Cache | None, span: Span, rotate: Rotation, window: Window
    ) -> tuple[jax.Array, Cache | None]:
        attention = _Attention(self.settings, name="attention")
        normalised = self.settings.norm("attention_norm")(x)
        attended, cache = attention(normalised, cache, span, rotate, window)
        x += attended
        x += _MLP(self.settings, name="mlp")(self.settings.norm("mlp_norm")(x))
        return x, cache


class _Attention(nn.Module):
    settings: _Settings

    @nn.compact
    def __call__(
        self, x: jax.Array, cache: Cache | None, span: Span, rotate: Rotation, window: Window
    ) -> tuple[jax.Array, Cache | None]:
        model = self.settings.model
        n_kv_heads, head_dim = model._kv_shape()

        def heads(name: str, count: int) -> jax.Array:
            project = self.settings.projection(name, count * head_dim, BY_COLUMNS, model.qkv_bias)
            return project(x).reshape(*x.shape[:2], count, head_dim)

        queries = heads("query", model.n_heads)
        keys = heads("key", n_kv_heads)
        values = heads("value", n_kv_heads)
        if model.qk_norm:
            queries = self.settings.norm("query_norm")(queries)
            keys = self.settings.norm("key_norm")(keys)
        rate = 0.0 if model.deterministic else model.attention_dropout_rate
        mixed, cache = attend(
            rotate(queries).swapaxes(1, 2),
            rotate(keys).swapaxes(1, 2),
            values.swapaxes(1, 2),
            span,
            cache,
            window=window,
            dropout=nn.Dropout(rate, deterministic=False),
        )
        output = self.settings.projection("output", model.d_model, BY_ROWS, model.output_bias)
        return output(checkpoint_name(mixed, _ATTENDED)), cache


class _MLP(nn.Module):
    settings: _Settings

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        model = self.settings.model
        gate = self.settings.projection("gate", model.d_mlp, BY_COLUMNS, model.mlp_bias)
        hidden = self.settings.projection("hidden", model.d_mlp, BY_COLUMNS, model.mlp_bias)
        output = self.settings.projection("output", model.d_model, BY_ROWS, model.mlp_bias)
        return output(nn.silu(gate(x)) * hidden(x))


def _sliced(variables: Variables, stacks: Params, index: jax.Array) -> Variables:
    """Takes a layer's bfloat16 arrays from their stacks again, behind a barrier.

    On a CPU, JAX 0.10 slices bfloat16 by way of float32. With nothing to tie that conversion to
    the layer, it converts the whole stack ahead of the scan, and holds the copy for the whole step.
    """

    def again(own: jax.Array, stack: jax.Array) -> jax.Array:
        if own.dtype != jnp.bfloat16:
            return own
        stack, place = jax.lax.optimization_barrier((stack, index))
        layer: jax.Array = jax.lax.dynamic_index_in_dim(stack, place, keepdims=False)
        return layer

    return {"params": jax.tree.map(again, unboxed(variables["params"]), unboxed(stacks))}


def _checked_scaling(scaling: Mapping[str, float]) -> Mapping[str, float]:
    if set(scaling) != set(SCALING_NAMES) or not all(value > 0 for value in scaling.values()):
        raise ValueError(
            f"rope_scaling must give a positive {', '.join(SCALING_NAMES)}, but got {scaling!r}"
        )
    *factors, length = SCALING_NAMES
    checked = {name: float(scaling[name]) for name in factors}
    return FrozenDict(checked | {length: whole_number(length, scaling[length])})
