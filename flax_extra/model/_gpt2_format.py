"""GPT-2's config and tensors, as transformers has them."""

from collections.abc import Mapping
from typing import Any, ClassVar

from numpy.typing import NDArray

from flax_extra.model._config import MAX_LAYERS, TOKEN_NAMES, check_computed, number, size
from flax_extra.model._format import Format, JsonObject
from flax_extra.model._gpt2_block import LAYER_NORM_EPSILON

END_OF_TEXT = 50256

_DEFAULTS = {
    "vocab_size": 50257,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_positions": 1024,
    "resid_pdrop": 0.1,
    "attn_pdrop": 0.1,
    "embd_pdrop": 0.1,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": END_OF_TEXT,
    "pad_token_id": None,
}
# Each size has two names. Where a file has both, transformers takes the second.
_SIZES = {
    "vocab_size": ("vocab_size", "vocab_size"),
    "d_model": ("n_embd", "hidden_size"),
    "n_layers": ("n_layer", "num_hidden_layers"),
    "n_heads": ("n_head", "num_attention_heads"),
    "max_length": ("n_positions", "max_position_embeddings"),
}
_OTHER_RATES = {"attention_dropout_rate": "attn_pdrop", "embedding_dropout_rate": "embd_pdrop"}
# Settings that change the result, with the values that GPT2 computes. The first is the default.
_FIXED: dict[str, tuple[object, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (LAYER_NORM_EPSILON,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}


class GPT2Format(Format):
    model_types = ("gpt2",)
    prefix = "transformer"
    layers = "h"
    modules: ClassVar[Mapping[str, str]] = {
        "tokens": "wte",
        "positions": "wpe",
        "final_norm": "ln_f",
        "attention_norm": "ln_1",
        "attention/qkv": "attn.c_attn",
        "attention/output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp/hidden": "mlp.c_fc",
        "mlp/output": "mlp.c_proj",
    }
    buffers = r"\.attn\.(masked_)?bias$"
    adapted_kernel = "/qkv/kernel"
    is_linear = False

    def arguments(self, config: JsonObject) -> JsonObject:
        config = _DEFAULTS | config
        arguments = {name: config[name] for name in TOKEN_NAMES}
        for ours, (name, alias) in _SIZES.items():
            theirs = alias if alias in config else name
            is_layers = ours == "n_layers"
            arguments[ours] = (
                size(config, theirs, MAX_LAYERS) if is_layers else size(config, theirs)
            )
        check_computed(config, _FIXED | {"n_inner": (None, 4 * arguments["d_model"])})
        arguments["dropout_rate"] = number(config, "resid_pdrop")
        for ours, theirs in _OTHER_RATES.items():
            rate = number(config, theirs)
            # Equal rates stay one setting, so that `clone(dropout_rate=...)` changes them all.
            arguments[ours] = None if rate == arguments["dropout_rate"] else rate
        return arguments

    def config(self, arguments: JsonObject) -> JsonObject:
        config = {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            **{name: int(arguments[ours]) for ours, (name, _) in _SIZES.items()},
            **{name: allowed[0] for name, allowed in _FIXED.items()},
            "resid_pdrop": float(arguments["dropout_rate"]),
        }
        for ours, theirs in _OTHER_RATES.items():
            rate = arguments[ours]
            config[theirs] = config["resid_pdrop"] if rate is None else float(rate)
        return config

    def to_theirs(self, path: str, array: NDArray[Any], n_heads: int) -> NDArray[Any]:
        return _regrouped(array, (n_heads, 3)) if "/qkv/" in path else array

    def to_ours(self, path: str, tensor: NDArray[Any], n_heads: int) -> NDArray[Any]:
        return _regrouped(tensor, (3, n_heads)) if "/qkv/" in path else tensor


def _regrouped(array: NDArray[Any], groups: tuple[int, int]) -> NDArray[Any]:
    """Swaps the two `groups` that the columns are ordered by. In theirs, all queries come first."""
    return array.reshape(*array.shape[:-1], *groups, -1).swapaxes(-3, -2).reshape(array.shape)
