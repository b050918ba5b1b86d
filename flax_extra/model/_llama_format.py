"""The configs and tensors of the Llama family, as transformers has them."""

from collections.abc import Mapping
from typing import ClassVar

from flax_extra.model._config import MAX_LAYERS, TOKEN_NAMES, check_computed, flag, number, size
from flax_extra.model._format import Format, JsonObject
from flax_extra.model._rotary import SCALING_NAMES

# What transformers takes for an entry that a file leaves out.
_LLAMA: JsonObject = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "bos_token_id": None,
    "eos_token_id": None,
}
_DEFAULTS = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_SIZES = {
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "d_mlp": "intermediate_size",
    "n_heads": "num_attention_heads",
    "max_length": "max_position_embeddings",
}
_FIXED = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False,),
}
_FULL = "full_attention"
_SLIDING = "sliding_attention"


class LlamaFormat(Format):
    model_types = tuple(_DEFAULTS)
    prefix = "model"
    layers = "layers"
    modules: ClassVar[Mapping[str, str]] = {
        "tokens": "embed_tokens",
        "final_norm": "norm",
        "attention_norm": "input_layernorm",
        "attention/query": "self_attn.q_proj",
        "attention/key": "self_attn.k_proj",
        "attention/value": "self_attn.v_proj",
        "attention/output": "self_attn.o_proj",
        "attention/query_norm": "self_attn.q_norm",
        "attention/key_norm": "self_attn.k_norm",
        "mlp_norm": "post_attention_layernorm",
        "mlp/gate": "mlp.gate_proj",
        "mlp/hidden": "mlp.up_proj",
        "mlp/output": "mlp.down_proj",
    }
    buffers = r"\.rotary_emb\.inv_freq$"
    adapted_kernel = "/kernel"
    is_linear = True

    def arguments(self, config: JsonObject) -> JsonObject:
        kind = config["model_type"]
        # A null overrides the default: it means no window, no such token, or no grouped heads.
        config = {name: x for name, x in (_DEFAULTS[kind] | config).items() if x is not None}
        check_computed(config, _FIXED)
        arguments: JsonObject = {ours: size(config, theirs) for ours, theirs in _SIZES.items()}
        config.setdefault("num_key_value_heads", arguments["n_heads"])
        config.setdefault("head_dim", arguments["d_model"] // arguments["n_heads"])
        config.setdefault("attention_dropout", 0.0)
        n_layers = size(config, "num_hidden_layers", MAX_LAYERS)
        # Mistral and Qwen2 ignore this entry.
        has_biases = kind in ("llama", "qwen3") and flag(config, "attention_bias")
        return {
            **arguments,
            **{name: config.get(name) for name in TOKEN_NAMES},
            **_rotary_arguments(config),
            **_window_arguments(config, n_layers),
            "n_layers": n_layers,
            "n_kv_heads": size(config, "num_key_value_heads"),
            "head_dim": size(config, "head_dim"),
            "norm_epsilon": number(config, "rms_norm_eps"),
            "attention_dropout_rate": number(config, "attention_dropout"),
            "tie_embeddings": flag(config, "tie_word_embeddings"),
            "qkv_bias": has_biases or kind == "qwen2",
            "output_bias": has_biases,
            "mlp_bias": kind == "llama" and flag(config, "mlp_bias"),
            "qk_norm": kind == "qwen3",
        }

    def config(self, arguments: JsonObject) -> JsonObject:
        kind = _model_type(arguments)
        theta = {"rope_theta": float(arguments["rope_theta"])}
        scaling = arguments["rope_scaling"] and {"rope_type": "llama3", **arguments["rope_scaling"]}
        window = arguments["sliding_window"]
        config = {
            "model_type": kind,
            "architectures": [f"{kind.capitalize()}ForCausalLM"],
            **{theirs: int(arguments[ours]) for ours, theirs in _SIZES.items()},
            "num_hidden_layers": int(arguments["n_layers"]),
            "num_key_value_heads": int(arguments["n_kv_heads"] or arguments["n_heads"]),
            "head_dim": int(arguments["head_dim"] or arguments["d_model"] // arguments["n_heads"]),
            "rms_norm_eps": float(arguments["norm_epsilon"]),
            "attention_dropout": float(arguments["attention_dropout_rate"]),
            "tie_word_embeddings": bool(arguments["tie_embeddings"]),
            "attention_bias": bool(arguments["output_bias"]),
            "mlp_bias": bool(arguments["mlp_bias"]),
            # transformers 5 reads the first of these three, and 4 the others.
            "rope_parameters": (scaling or {"rope_type": "default"}) | theta,
            **theta,
            "rope_scaling": scaling,
            "sliding_window": window and int(window),
            "use_sliding_window": window is not None,
        }
        full_layers = arguments["full_attention_layers"]
        if kind.startswith("qwen") or full_layers:
            config["layer_types"] = [
                _FULL if window is None or index in full_layers else _SLIDING
                for index in range(arguments["n_layers"])
            ]
        return config


def _model_type(arguments: JsonObject) -> str:
    if arguments["qk_norm"]:
        return "qwen3"
    if arguments["qkv_bias"] and not arguments["output_bias"]:
        return "qwen2"
    return "llama" if arguments["sliding_window"] is None else "mistral"


def _rotary_arguments(config: JsonObject) -> JsonObject:
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(name, {})
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise ValueError(f"{name} must be one object for all layers, but got {given!r}")
    rope = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta"),
        "original_max_position_embeddings": config["max_position_embeddings"],
        **given,
    }
    try:
        check_computed(rope, _FIXED | {"rope_type": ("default", "llama3")})
    except ValueError as error:
        raise ValueError(f"among its {name}, {error}") from None
    scaling = None
    if rope["rope_type"] == "llama3":
        *factors, length = SCALING_NAMES
        scaling = {factor: number(rope, factor) for factor in factors}
        scaling[length] = size(config if length in config else rope, length)
    return {"rope_theta": number(rope, "rope_theta"), "rope_scaling": scaling}


def _window_arguments(config: JsonObject, n_layers: int) -> JsonObject:
    kind = config["model_type"]
    is_on = kind == "mistral" or (kind != "llama" and flag(config, "use_sliding_window"))
    has_window = is_on and "sliding_window" in config
    n_full: float = n_layers
    if has_window:
        n_full = 0 if kind == "mistral" else number(config, "max_window_layers")
    types = config.get("layer_types", [_FULL if i < n_full else _SLIDING for i in range(n_layers)])
    known = (_FULL, _SLIDING) if has_window else (_FULL,)
    if not isinstance(types, list) or len(types) != n_layers or any(t not in known for t in types):
        raise ValueError(
            f"layer_types must be {' or '.join(known)} for each of {n_layers} layers, "
            f"but got {types!r}"
        )
    if _SLIDING not in types:
        return {"sliding_window": None, "full_attention_layers": ()}
    return {
        "sliding_window": size(config, "sliding_window"),
        "full_attention_layers": tuple(i for i, name in enumerate(types) if name == _FULL),
    }
