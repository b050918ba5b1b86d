"""GPT-2."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flax_extra.model._attention import Cache, Span
from flax_extra.model._config import Provenance, TokenIds
from flax_extra.model._decoder import Decoder
from flax_extra.model._gpt2_block import Block, layer_norm
from flax_extra.model._gpt2_format import END_OF_TEXT, GPT2Format
from flax_extra.model._projection import INIT_STDDEV, Embedding
from flax_extra.model._quantization import Quantization
from flax_extra.model._tokens import embedded

# GPT-2's own vocabulary, which is often padded to a multiple of 64.
_GPT2_VOCAB_SIZES = range(50257, 50304 + 1)


class GPT2(Decoder):
    """GPT-2: a decoder-only transformer whose output layer is tied to its token embedding.

    It maps integer tokens `[batch, length]` to logits `[batch, length, vocab_size]` for the next
    token, so the targets are the inputs shifted by one. On a mesh with a `"model"` axis, the loop
    splits its attention heads and MLPs along that axis.

    Attributes:
        vocab_size: The number of different tokens.
        d_model: The width of the embeddings and of each block.
        n_layers: The number of blocks.
        n_heads: The number of attention heads, which must divide `d_model`.
        max_length: The most tokens in a sequence.
        dropout_rate: The dropout on the residual branches, and by default everywhere else.
        lora_rank: The rank of a LoRA adapter on each block's query, key and value projection, or
            0 for none. Adapters match `"*lora_*"`, and change nothing until they are trained.
        deterministic: `False` turns dropout on, which needs a `dropout` key.
        attention_dropout_rate: The dropout on the attention weights, if it is another.
        embedding_dropout_rate: The dropout on the embeddings, if it is another.
        eos_token_id: The end-of-text token, a tuple of them, or `None`. `generate` stops at it.
            `"auto"` is 50256 with GPT-2's own vocabulary (50,257 to 50,304 tokens), or else `None`.
        bos_token_id: The token that begins a text, for an export. `"auto"` is as above.
        pad_token_id: The token that transformers pads with, for an export.
        lora_alpha: An adapter is scaled by this over its rank. By default it is the rank.
        quantize: `"int8"` or `"nf4"` if the kernels are stored so, and are frozen.
        source: What `load_pretrained` read that only an export needs.

    Examples:
        >>> model = GPT2(vocab_size=256, d_model=16, n_layers=1, n_heads=2)
        >>> tokens = jnp.array([list(b"to be")])
        >>> jax.eval_shape(model.init_with_output, jax.random.key(0), tokens)[0].shape
        (1, 5, 256)
    """

    vocab_size: int = 50257
    d_model: int = 768
    n_layers: int = 12
    n_heads: int = 12
    max_length: int = 1024
    dropout_rate: float = 0.1
    lora_rank: int = 0
    deterministic: bool = True
    attention_dropout_rate: float | None = None
    embedding_dropout_rate: float | None = None
    eos_token_id: TokenIds | Literal["auto"] = "auto"
    bos_token_id: int | Literal["auto"] | None = "auto"
    pad_token_id: int | None = None
    lora_alpha: float | None = None
    quantize: Quantization | None = None
    source: Provenance | None = dataclasses.field(default=None, compare=False, repr=False)

    _format = GPT2Format()

    def __post_init__(self) -> None:
        for name in ("eos_token_id", "bos_token_id"):
            token = getattr(self, name)
            if isinstance(token, str) and token == "auto":
                setattr(self, name, END_OF_TEXT if self.vocab_size in _GPT2_VOCAB_SIZES else None)
        super().__post_init__()
        if self.d_model % self.n_heads:
            raise ValueError(
                f"n_heads must divide d_model={self.d_model}, but got {self.n_heads}: "
                f"pass n_heads={math.gcd(self.d_model, self.n_heads)}, or change d_model"
            )

    @nn.compact
    def _forward(
        self, tokens: jax.Array, positions: jax.Array, span: Span, caches: Sequence[Cache] | None
    ) -> tuple[jax.Array, list[Cache | None]]:
        is_quantized = self.quantize is not None
        table = Embedding(self.vocab_size, self.d_model, is_quantized=is_quantized, name="tokens")()
        places = Embedding(self.max_length, self.d_model, name="positions")()
        x = embedded(table, tokens) + jnp.take(places, positions, axis=0)
        x = nn.Dropout(self._rate_in_use(self.embedding_dropout_rate), deterministic=False)(x)
        updated = []
        for index in range(self.n_layers):
            block = Block(
                self.n_heads,
                self.lora_rank,
                self.lora_alpha,
                self.quantize,
                self._rate_in_use(self.dropout_rate),
                self._rate_in_use(self.attention_dropout_rate),
                output_stddev=INIT_STDDEV / math.sqrt(2 * self.n_layers),
                name=f"block_{index}",
            )
            x, cache = block(x, None if caches is None else caches[index], span)
            updated.append(cache)
        x = layer_norm("final_norm")(x if caches is None else x[:, -1:])
        return jnp.einsum("btd,vd->btv", x, table.astype(x.dtype)), updated

    @nn.nowrap
    def _empty_caches(self, batch: int, length: int, dtype: DTypeLike) -> list[Cache]:
        empty = jnp.zeros((batch, self.n_heads, length, self.d_model // self.n_heads), dtype)
        return [Cache(empty, empty)] * self.n_layers

    @nn.nowrap
    def _check_length(self, length: int, n_new: int) -> None:
        if length + n_new <= self.max_length:
            return
        if n_new:
            raise ValueError(
                f"a prompt of {length} tokens and n_tokens={n_new} exceed "
                f"max_length={self.max_length}: shorten the prompt, or lower n_tokens"
            )
        raise ValueError(
            f"GPT2 got sequences of {length} tokens, but max_length is "
            f"{self.max_length}: cut them into shorter ones"
        )

    @nn.nowrap
    def _rate_in_use(self, rate: float | None) -> float:
        if self.deterministic:
            return 0.0
        return self.dropout_rate if rate is None else rate
