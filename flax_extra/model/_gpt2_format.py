"""GPT-2's tensors as Hugging Face's transformers names and orders them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

WEIGHTS_FILE = "model.safetensors"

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
