"""What the transformers share: their inputs, generation, adapters and exports."""

import abc
import math
import numbers
import os
from typing import TYPE_CHECKING, Any, ClassVar, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import ArrayLike, DTypeLike

from flax_extra._internal.checks import one_of, whole_number
from flax_extra._internal.trees import by_name
from flax_extra.model import _export, _generation, _merging
from flax_extra.model._attention import Span
from flax_extra.model._config import TOKEN_NAMES, Provenance, TokenIds
from flax_extra.model._format import Format
from flax_extra.model._quantization import Quantization
from flax_extra.typing import PyTree, Variables


class Decoder(nn.Module, abc.ABC):
    """A causal language model, such as `Llama` or `GPT2`."""

    _format: ClassVar[Format]

    if TYPE_CHECKING:  # Each model declares these among its own fields, in its own order.
        vocab_size: int
        d_model: int
        n_layers: int
        n_heads: int
        max_length: int
        lora_rank: int
        lora_alpha: float | None
        quantize: Quantization | None
        eos_token_id: Any
        source: Provenance | None

    def __post_init__(self) -> None:
        for name in ("vocab_size", "d_model", "n_layers", "n_heads", "max_length"):
            whole_number(name, getattr(self, name))
        check_adapters(self.lora_rank, self.lora_alpha, self.quantize)
        for name, rate in vars(self).items():
            if name.endswith("dropout_rate") and rate is not None and not 0 <= rate < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, but got {rate!r}")
        for name in TOKEN_NAMES:
            setattr(self, name, _special_token(name, getattr(self, name)))
        super().__post_init__()

    def __call__(
        self,
        input_ids: ArrayLike,
        position_ids: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
    ) -> jax.Array:
        """Returns the logits for each next token, `[batch, length, vocab_size]`.

        Args:
            input_ids: Integer tokens `[batch, length]`. The other arguments have this shape too.
            position_ids: By default they count from each document's first token. With no
                `segment_ids`, each 0 among them begins a new document.
            segment_ids: A number for each document of a row. A document sees only itself.
            attention_mask: 0 for padding, on either side, which no other token sees.
        """
        tokens = self._checked_tokens("input_ids", input_ids, attention_mask)
        if position_ids is None and segment_ids is None:
            self._check_length(tokens.shape[1], 0)
        positions = _beside(tokens, "position_ids", position_ids)
        segments = _beside(tokens, "segment_ids", segment_ids)
        mask = _beside(tokens, "attention_mask", attention_mask)
        if segments is None and positions is not None:
            is_first = positions == 0 if mask is None else (positions == 0) & (mask != 0)
            segments = jnp.cumsum(is_first, axis=1)
        if mask is not None:
            segments = mask != 0 if segments is None else jnp.where(mask, segments.astype(int), -1)
        if positions is None:
            positions = _positions(tokens, segments)
        return self._forward(tokens, positions, Span(0, segments), None)[0]

    @nn.nowrap
    def generate(
        self,
        variables: Variables,
        prompt: ArrayLike,
        key: jax.Array,
        n_tokens: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        attention_mask: ArrayLike | None = None,
    ) -> jax.Array:
        """Samples a continuation of each prompt, with a key-value cache and without dropout.

        Args:
            variables: The weights, such as a checkpoint's `eval_variables`.
            prompt: Integer tokens `[batch, length]`.
            key: The random key to sample with.
            n_tokens: How many tokens to add.
            temperature: Divides the logits. At 0, each token is the most likely one.
            top_k: Samples only from this many of the most likely tokens.
            top_p: Of those, samples only from the fewest whose probabilities add up to this.
            attention_mask: 0 where a shorter prompt is padded, which must be on the left.

        Returns:
            The new tokens, of shape `[batch, n_tokens]`. Once a row has given an end-of-text token,
            it gives only that token. A row whose logits are NaN gives -1. Under `jax.jit`, where
            it cannot be refused, so does a prompt with an unknown token or padding on the right.
        """
        tokens = self._checked_tokens("prompt", prompt, attention_mask, allows_negative=False)
        mask = _beside(tokens, "attention_mask", attention_mask)
        if _is_known(attention_mask) and not np.asarray(attention_mask)[:, -1].all():
            raise ValueError(
                "attention_mask ends in 0, but generate continues each prompt's last token: "
                'pad on the left, as a tokenizer does with padding_side="left"'
            )
        self._check_length(tokens.shape[1], whole_number("n_tokens", n_tokens))
        sampler = _generation.Sampler(temperature, top_k, top_p)
        model = self.clone(deterministic=True)
        sampled: jax.Array = _generation.generate(
            model, variables["params"], tokens, mask, key, n_tokens, sampler
        )
        return sampled

    @nn.nowrap
    def merge_adapters(self, variables: Variables) -> Variables:
        """Returns variables for `clone(lora_rank=0, quantize=None)` that give the same logits.

        A merged kernel is at least float32, since bfloat16 would round much of an adapter away.
        """
        arrays = by_name(variables["params"])
        boxed = flatten_dict(variables["params"], sep="/")
        params = {}
        for path in _merging.base_paths(arrays):
            box = jax.tree.structure(boxed[path])
            params[path] = jax.tree.unflatten(box, [_merging.merged(self, arrays, path)])
        return {**variables, "params": unflatten_dict(params, sep="/")}

    @nn.nowrap
    def export(
        self, folder: str | os.PathLike[str], variables: Variables, dtype: DTypeLike = "float32"
    ) -> None:
        """Merges any adapters, and writes a folder that transformers and `load_pretrained` load.

        Args:
            folder: Where to write the weights, the config and the source's tokenizer.
            variables: The whole model's weights, such as a checkpoint's `eval_variables`.
            dtype: The type to store the weights in.
        """
        _export.export_merged(self, folder, variables, dtype)

    @nn.nowrap
    def export_adapter(self, folder: str | os.PathLike[str], variables: Variables) -> None:
        """Writes the adapters alone, in a folder that PEFT loads onto the pretrained model.

        Args:
            folder: Where to write the adapters, their config and the source's tokenizer.
            variables: The whole model's weights, such as a checkpoint's `eval_variables`.
        """
        _export.export_adapter(self, folder, variables)

    @abc.abstractmethod
    def _forward(
        self, tokens: jax.Array, positions: jax.Array, span: Span, caches: PyTree
    ) -> tuple[jax.Array, PyTree]:
        """Returns the logits and the updated caches. With caches, only the last token's logits."""

    @abc.abstractmethod
    def _empty_caches(self, batch: int, length: int, dtype: DTypeLike) -> PyTree:
        """Returns room for every layer's keys and values."""

    @nn.nowrap
    def _check_length(self, length: int, n_new: int) -> None:
        """Raises if the model has no position for some token. Rotary positions never run out."""

    @nn.nowrap
    def _param_shapes(self) -> PyTree:
        return jax.eval_shape(self.init, jax.random.key(0), np.zeros((1, 1), np.int32))["params"]

    @nn.nowrap
    def _checked_tokens(
        self, name: str, given: ArrayLike, mask: ArrayLike | None, allows_negative: bool = True
    ) -> jax.Array:
        """Returns the tokens with 0 under the mask. Their values are checked where known."""
        array = given if isinstance(given, jax.Array) else np.asarray(given)
        if array.ndim != 2 or array.size == 0 or not jnp.issubdtype(array.dtype, jnp.integer):
            raise ValueError(
                f"{type(self).__name__} takes {name} as integers of shape [batch, length], "
                f"but got {array.dtype} of shape {tuple(array.shape)}"
            )
        tokens = jnp.asarray(array)
        is_real = _beside(tokens, "attention_mask", mask)
        if _is_known(array) and (mask is None or _is_known(mask)):
            values = np.asarray(array) if mask is None else np.asarray(array)[np.asarray(mask) != 0]
            is_unknown = (values >= self.vocab_size) | ((values < 0) & (not allows_negative))
            if is_unknown.any():
                raise ValueError(
                    f"{name} holds the token {values[is_unknown][0]}, but vocab_size is "
                    f"{self.vocab_size}: encode it with this model's own tokenizer"
                )
        return tokens if is_real is None else jnp.where(is_real, tokens, 0)


def check_adapters(lora_rank: int, lora_alpha: float | None, quantize: str | None) -> None:
    whole_number("lora_rank", lora_rank, minimum=0)
    is_positive = isinstance(lora_alpha, numbers.Real) and 0 < lora_alpha < math.inf
    if lora_alpha is not None and not is_positive:
        raise ValueError(f"lora_alpha must be a positive number or None, but got {lora_alpha!r}")
    one_of("quantize", quantize, (None, *get_args(Quantization)))


def _is_known(array: ArrayLike | None) -> bool:
    """Whether the values can be read here, which those that are being traced cannot."""
    if isinstance(array, jax.Array):
        return not isinstance(array, jax.core.Tracer) and array.is_fully_addressable
    return array is not None


def _beside(tokens: jax.Array, name: str, given: ArrayLike | None) -> jax.Array | None:
    """Returns an argument that has a value for each token. One row may stand for all."""
    if given is None:
        return None
    array = jnp.asarray(given)
    if array.shape not in (tokens.shape, (1, tokens.shape[1]), tokens.shape[1:]):
        raise ValueError(
            f"{name} must have the tokens' shape, {tokens.shape}, but got {array.shape}"
        )
    return jnp.broadcast_to(array, tokens.shape)


def _positions(tokens: jax.Array, segments: jax.Array | None) -> jax.Array:
    # With a batch axis on the positions, SINGD gets each example's own gradient.
    places = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    if segments is None:
        return places
    begins = segments != jnp.roll(segments, 1, axis=1)
    return places - jax.lax.cummax(jnp.where(begins, places, 0), axis=1)


def _special_token(name: str, value: object) -> TokenIds:
    """Returns a special token's argument in a form that is hashable, and that JSON can hold."""
    if value is None:
        return None
    # Some published configs have -1 for a token that they lack.
    if isinstance(value, list | tuple):
        return tuple(whole_number(name, token, minimum=-1) for token in value)
    return whole_number(name, value, minimum=-1)
