"""GPT-2, with LoRA adapters and a sampler."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from numpy.typing import NDArray

from flax_extra._internal.checks import whole_number
from flax_extra._internal.files import local_folder, write_whole
from flax_extra._internal.trees import by_name, to_host, with_leaves
from flax_extra._runtime.processes import on_first
from flax_extra.model import _gpt2_format
from flax_extra.model._attention import Cache, Span
from flax_extra.model._gpt2_config import SourceConfig, TokenIds, config_files
from flax_extra.model._tokens import embedding_rows
from flax_extra.model._transformer import INIT_STDDEV, Block, layer_norm
from flax_extra.typing import Variables
from flax_extra.weights import mismatches, save_weights

_END_OF_TEXT = 50256
# GPT-2's own vocabulary, which is often padded to a multiple of 64.
_GPT2_VOCAB_SIZES = range(50257, 50304 + 1)


class GPT2(nn.Module):
    """GPT-2: a decoder-only transformer whose output layer is tied to its token embedding.

    It maps integer tokens `[batch, length]` to logits `[batch, length, vocab_size]` for the next
    token, so the targets are the inputs shifted by one. On a mesh with a `"model"` axis, the loop
    splits its attention heads and MLPs along that axis.

    Attributes:
        vocab_size: The number of different tokens. Negative tokens that end a sequence are padding.
            Any other token outside the vocabulary gives NaN.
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
        source_config: What `load_gpt2` read that only an export needs.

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
    source_config: SourceConfig | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("vocab_size", "d_model", "n_layers", "n_heads", "max_length"):
            whole_number(name, getattr(self, name))
        whole_number("lora_rank", self.lora_rank, minimum=0)
        if self.d_model % self.n_heads:
            raise ValueError(
                f"n_heads must divide d_model={self.d_model}, but got {self.n_heads}: "
                f"pass n_heads={math.gcd(self.d_model, self.n_heads)}, or change d_model"
            )
        for name in ("dropout_rate", "attention_dropout_rate", "embedding_dropout_rate"):
            rate = getattr(self, name)
            if rate is not None and not 0 <= rate < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, but got {rate!r}")
        for name in ("eos_token_id", "bos_token_id", "pad_token_id"):
            setattr(self, name, _special_token(name, getattr(self, name), self.vocab_size))
        super().__post_init__()

    def __call__(self, tokens: jax.Array) -> jax.Array:
        self._check_tokens("tokens", tokens)
        return self._forward(tokens, [None] * self.n_layers, 0, last_only=False)[0]

    @nn.nowrap
    def generate(
        self,
        variables: Variables,
        prompt: ArrayLike,
        key: jax.Array,
        n_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
    ) -> jax.Array:
        """Samples a continuation of each prompt, with a key-value cache and without dropout.

        Args:
            variables: The weights, such as a checkpoint's `eval_variables`.
            prompt: Integer tokens `[batch, length]`, without padding.
            key: The random key to sample with.
            n_tokens: How many tokens to add. With the prompt they must fit in `max_length`.
            temperature: Divides the logits. At 0, each token is the most likely one.
            top_k: Samples only from this many of the most likely tokens.

        Returns:
            The new tokens, of shape `[batch, n_tokens]`. Once a row has given an end-of-text token,
            it gives only that token. A row whose logits are NaN gives -1: so does a prompt with a
            token outside the vocabulary under `jax.jit`, where it cannot be refused.
        """
        tokens = jnp.asarray(prompt)
        self._check_tokens("prompt", tokens)
        if tokens.shape[1] + whole_number("n_tokens", n_tokens) > self.max_length:
            raise ValueError(
                f"a prompt of {tokens.shape[1]} tokens and n_tokens={n_tokens} exceed "
                f"max_length={self.max_length}: shorten the prompt, or lower n_tokens"
            )
        if not temperature >= 0:
            raise ValueError(f"temperature must be at least 0, but got {temperature!r}")
        if top_k is not None:
            top_k = min(whole_number("top_k", top_k), self.vocab_size)
        if not isinstance(tokens, jax.core.Tracer):
            self._check_vocabulary(np.asarray(tokens))
        model = self.clone(deterministic=True)
        sampled: jax.Array = _generate(model, variables, tokens, key, n_tokens, temperature, top_k)
        return sampled

    @nn.nowrap
    def merge_adapters(self, variables: Variables) -> Variables:
        """Adds each adapter to its kernel, and returns variables for `clone(lora_rank=0)`.

        A merged kernel is at least float32, since bfloat16 would round much of an adapter away.
        """
        params = dict(variables["params"])
        for name in (f"block_{index}" for index in range(self.n_layers)):
            attention = dict(params[name]["attention"])
            if "lora_a" not in attention:
                continue
            arrays = by_name(attention)
            kernel, down, up = (arrays[f"{part}/kernel"] for part in ("qkv", "lora_a", "lora_b"))
            if not jnp.issubdtype(kernel.dtype, jnp.floating):
                raise ValueError(
                    f"{name}/attention/qkv/kernel is {kernel.dtype}: dequantize the base before "
                    "merging adapters into it"
                )
            dtype = jnp.result_type(kernel, down, jnp.float32)
            change = jnp.matmul(down.astype(dtype), up.astype(dtype), precision="highest")
            attention["qkv"] = with_leaves(attention["qkv"], {"kernel": change + kernel})
            del attention["lora_a"], attention["lora_b"]
            params[name] = {**params[name], "attention": attention}
        return {**variables, "params": params}

    @nn.nowrap
    def export(
        self, folder: str | os.PathLike[str], variables: Variables, *, dtype: DTypeLike = "float32"
    ) -> None:
        """Merges any adapters, and writes a folder that transformers and `load_gpt2` both load.

        Args:
            folder: Where to write `model.safetensors`, `config.json` and `generation_config.json`.
            variables: The whole model's weights, such as a checkpoint's `eval_variables`.
            dtype: The type to store the weights in.
        """
        path = local_folder("folder", folder)
        shapes = jax.eval_shape(self.init, jax.random.key(0), np.zeros((1, 1), np.int32))
        arrays = {name: to_host(leaf) for name, leaf in by_name(variables.get("params")).items()}
        if problems := mismatches(arrays, by_name(shapes["params"])):
            raise ValueError(
                f"variables do not fit this GPT2: {problems}. Pass the whole model's variables, "
                "such as checkpoint.eval_variables"
            )
        if integers := [n for n, x in arrays.items() if not jnp.issubdtype(x.dtype, jnp.floating)]:
            raise ValueError(f"{integers[0]} holds integers: dequantize the base before exporting")
        merged = self.merge_adapters({"params": with_leaves(shapes["params"], arrays)})
        tensors = {
            _gpt2_format.original_name(name): np.asarray(leaf)
            for name, leaf in by_name(merged["params"]).items()
        }
        tensors = _gpt2_format.regroup_qkv(tensors, (self.n_heads, 3))
        save_weights(path / _gpt2_format.WEIGHTS_FILE, tensors, dtype=dtype)
        on_first(lambda: _write_config(path, self))

    @nn.compact
    def _forward(
        self,
        tokens: jax.Array,
        caches: Sequence[Cache | None],
        start: jax.Array | int,
        *,
        last_only: bool,
    ) -> tuple[jax.Array, list[Cache | None]]:
        init = nn.initializers.normal(INIT_STDDEV)
        embed = nn.Embed(self.vocab_size, self.d_model, embedding_init=init, name="tokens")
        place = nn.Embed(self.max_length, self.d_model, embedding_init=init, name="positions")
        # With a batch axis on the positions, SINGD gets each example's own gradient.
        positions = jnp.broadcast_to(start + jnp.arange(tokens.shape[1]), tokens.shape)
        # The residual stream is at least float32, even over a half-precision base.
        dtype = jnp.promote_types(embed.embedding.dtype, jnp.float32)
        rows, is_padding = embedding_rows(tokens, self.vocab_size)
        x = jnp.where(is_padding[..., None], 0, embed(rows)).astype(dtype) + place(positions)
        x = nn.Dropout(self._rate_in_use(self.embedding_dropout_rate), deterministic=False)(x)
        output_stddev = INIT_STDDEV / math.sqrt(2 * self.n_layers)
        updated = []
        for index, cache in enumerate(caches):
            block = Block(
                self.n_heads,
                self.lora_rank,
                self._rate_in_use(self.dropout_rate),
                self._rate_in_use(self.attention_dropout_rate),
                output_stddev,
                name=f"block_{index}",
            )
            x, cache = block(x, cache, Span(start))
            updated.append(cache)
        x = layer_norm("final_norm")(x[:, -1:] if last_only else x)
        return jnp.einsum("btd,vd->btv", x, embed.embedding.astype(x.dtype)), updated

    @nn.nowrap
    def _rate_in_use(self, rate: float | None) -> float:
        if self.deterministic:
            return 0.0
        return self.dropout_rate if rate is None else rate

    @nn.nowrap
    def _check_tokens(self, name: str, tokens: jax.Array) -> None:
        if tokens.ndim != 2 or tokens.size == 0 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(
                f"GPT2 takes {name} as integers of shape [batch, length], "
                f"but got {tokens.dtype} of shape {tuple(tokens.shape)}"
            )
        if tokens.shape[1] > self.max_length:
            raise ValueError(
                f"GPT2 got sequences of {tokens.shape[1]} tokens, but max_length is "
                f"{self.max_length}: cut them into shorter ones"
            )

    @nn.nowrap
    def _check_vocabulary(self, prompt: NDArray[np.integer]) -> None:
        if (unknown := prompt[(prompt < 0) | (prompt >= self.vocab_size)]).size:
            raise ValueError(
                f"prompt holds the token {unknown[0]}, but vocab_size is {self.vocab_size}: "
                "encode it with this model's own tokenizer"
            )


def _special_token(name: str, value: object, vocab_size: int) -> TokenIds:
    """Returns a special token's argument in a form that is hashable, and that JSON can hold."""
    if value is None:
        return None
    if isinstance(value, str) and value == "auto":
        return _END_OF_TEXT if vocab_size in _GPT2_VOCAB_SIZES else None
    # Some published configs have -1 for a token that they lack.
    if isinstance(value, list | tuple):
        return tuple(whole_number(name, token, minimum=-1) for token in value)
    return whole_number(name, value, minimum=-1)


def _write_config(folder: Path, model: GPT2) -> None:
    for name, content in config_files(vars(model)).items():
        write_whole(folder / name, content)


@functools.partial(jax.jit, static_argnames=("model", "n_tokens", "temperature", "top_k"))
def _generate(
    model: GPT2,
    variables: Variables,
    prompt: jax.Array,
    key: jax.Array,
    n_tokens: int,
    temperature: float,
    top_k: int | None,
) -> jax.Array:
    batch, length = prompt.shape
    dtype = jnp.result_type(*jax.tree.leaves(variables["params"]), jnp.float32)
    # Cast once, and not again for every token.
    params = jax.tree.map(lambda leaf: leaf.astype(dtype), variables["params"])
    end_tokens = np.array([] if model.eos_token_id is None else model.eos_token_id, np.int32)

    def next_token(
        tokens: jax.Array, caches: list[Cache], start: jax.Array | int
    ) -> tuple[jax.Array, list[Cache]]:
        forward = functools.partial(GPT2._forward, last_only=True)
        logits, caches = nn.apply(forward, model)({"params": params}, tokens, caches, start)
        token = _choose(jax.random.fold_in(key, start), logits, temperature, top_k)
        return jnp.where(jnp.isnan(logits).any(-1), -1, token), caches

    def step(
        state: tuple[jax.Array, list[Cache]], start: jax.Array
    ) -> tuple[tuple[jax.Array, list[Cache]], jax.Array]:
        previous, caches = state
        token, caches = next_token(previous, caches, start)
        token = jnp.where(jnp.isin(previous, end_tokens), previous, token)
        return (token, caches), token[:, 0]

    empty = jnp.zeros(
        (batch, model.n_heads, length + n_tokens, model.d_model // model.n_heads), dtype
    )
    # A prompt has no padding: its last position is the one that is continued.
    prompt = jnp.where(prompt < 0, model.vocab_size, prompt.astype(int))
    # An end-of-text token in the prompt ends nothing, since GPT-2 also begins a text with it.
    first, caches = next_token(prompt, [Cache(empty, empty)] * model.n_layers, 0)
    _, rest = jax.lax.scan(step, (first, caches), length + jnp.arange(n_tokens - 1))
    return jnp.column_stack([first, rest.T])


def _choose(key: jax.Array, logits: jax.Array, temperature: float, top_k: int | None) -> jax.Array:
    if temperature == 0:
        return logits.argmax(-1)
    if top_k is not None:
        logits = jnp.where(logits >= jax.lax.top_k(logits, top_k)[0][..., -1:], logits, -jnp.inf)
    return jax.random.categorical(key, logits / temperature)
