"""GPT-2 as Hugging Face's transformers stores it: a config.json, and tensors under its names."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flax_extra.model._transformer import LAYER_NORM_EPSILON

if TYPE_CHECKING:
    from flax_extra.model._gpt2 import GPT2

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"

_FIELDS = {
    "vocab_size": "vocab_size",
    "d_model": "n_embd",
    "n_layers": "n_layer",
    "n_heads": "n_head",
    "max_length": "n_positions",
    "dropout_rate": "resid_pdrop",
}
# Settings that change the result, with the values that GPT2 computes. The first is the default.
_FIXED: dict[str, tuple[object, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (LAYER_NORM_EPSILON,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}
_MODULES = {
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
_END_OF_TEXT = 50256


def read_config(file: Path, source: object) -> dict[str, Any]:
    """Returns the arguments of `GPT2`. `source` names the model in errors."""
    try:
        config = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} is not a JSON object ({error}): download it again") from error
    if (kind := config.get("model_type")) != "gpt2":
        raise ValueError(
            f"{source} is not a GPT-2 model: its model_type is {kind!r}. "
            "Choose one that is, such as distilbert/distilgpt2"
        )
    fixed = _FIXED | {"n_inner": (None, 4 * config.get("n_embd", 768))}
    for name, allowed in fixed.items():
        if config.get(name, allowed[0]) not in allowed:
            raise ValueError(
                f"{source} is a variant of GPT-2 with {name}={config[name]!r}, but GPT2 computes "
                f"only {allowed[0]!r}: choose a standard one, such as distilbert/distilgpt2"
            )
    # What the file leaves out has the same default in both libraries.
    return {ours: config[theirs] for ours, theirs in _FIELDS.items() if theirs in config}


def config_of(model: "GPT2") -> bytes:
    """Returns the content of the model's config.json."""
    end_of_text = _END_OF_TEXT if model.vocab_size > _END_OF_TEXT else None
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{theirs: getattr(model, ours) for ours, theirs in _FIELDS.items()},
        **dict.fromkeys(["attn_pdrop", "embd_pdrop"], model.dropout_rate),
        **dict.fromkeys(["bos_token_id", "eos_token_id"], end_of_text),
        **{name: allowed[0] for name, allowed in _FIXED.items()},
    }
    return json.dumps(config, indent=2).encode()


def original_name(path: str) -> str:
    """Turns `block_0/mlp/hidden/kernel` into `transformer.h.0.mlp.c_fc.weight`."""
    module, _, leaf = path.rpartition("/")
    prefix = "transformer"
    if module.startswith("block_"):
        block, _, module = module.partition("/")
        prefix += f".h.{block.removeprefix('block_')}"
    return f"{prefix}.{_MODULES[module]}.{'bias' if leaf == 'bias' else 'weight'}"


def regroup_qkv(
    tensors: Mapping[str, NDArray[Any]], groups: tuple[int, int]
) -> dict[str, NDArray[Any]]:
    """Swaps the two `groups` that the query, key and value columns are ordered by.

    The original order is `(3, n_heads)`: all queries come first. Ours is `(n_heads, 3)`.
    """

    def swapped(x: NDArray[Any]) -> NDArray[Any]:
        return np.reshape(x, (*x.shape[:-1], *groups, -1)).swapaxes(-3, -2).reshape(x.shape)

    return {name: swapped(x) if ".c_attn." in name else x for name, x in tensors.items()}
