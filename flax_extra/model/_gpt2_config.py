"""GPT-2's config.json and generation_config.json, as Hugging Face's transformers reads them."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, TypeAlias

import jax

from flax_extra.model._transformer import LAYER_NORM_EPSILON

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"

TokenIds: TypeAlias = int | tuple[int, ...] | None
JsonObject: TypeAlias = dict[str, Any]

_SIZES = {
    "vocab_size": "vocab_size",
    "d_model": "n_embd",
    "n_layers": "n_layer",
    "n_heads": "n_head",
    "max_length": "n_positions",
}
# Where a file has both names, transformers takes the alias.
_ALIASES = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}
_OTHER_RATES = {"attention_dropout_rate": "attn_pdrop", "embedding_dropout_rate": "embd_pdrop"}
_DEFAULT_RATE = 0.1
_DEFAULT_TOKENS = {"bos_token_id": 50256, "eos_token_id": 50256, "pad_token_id": None}
# Settings that change the result, with the values that GPT2 computes. The first is the default.
_FIXED: dict[str, tuple[object, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (LAYER_NORM_EPSILON,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}


@dataclass(frozen=True, eq=False)
class SourceConfig:
    """The entries of a pretrained model's two files that an export hands on.

    The rest is left behind: it describes the old weights, or the machine that they were on.
    """

    config: JsonObject
    generation: JsonObject

    def special_token(self, name: str) -> TokenIds:
        """The token that generation uses. The two files need not agree on it."""
        token: int | list[int] | None = self.generation.get(name)
        if token is None:
            token = self.config[name]
        return tuple(token) if isinstance(token, list) else token


def read_config(file: Path, generation_file: Path | None, source: object) -> JsonObject:
    """Returns the arguments of `GPT2`. `source` names the model in errors."""
    config = _read_json(file)
    config |= {name: config[alias] for alias, name in _ALIASES.items() if alias in config}
    _check_is_standard(config, source)

    # A size that the file leaves out has the same default in both libraries.
    arguments = {ours: config[theirs] for ours, theirs in _SIZES.items() if theirs in config}
    arguments["dropout_rate"] = config.get("resid_pdrop", _DEFAULT_RATE)
    for ours, theirs in _OTHER_RATES.items():
        rate = config.get(theirs, _DEFAULT_RATE)
        # Equal rates stay one setting, so that `clone(dropout_rate=...)` changes them all.
        if rate != arguments["dropout_rate"]:
            arguments[ours] = rate

    kept = _source_config(config, generation_file)
    tokens = {name: kept.special_token(name) for name in _DEFAULT_TOKENS}
    return {**arguments, **tokens, "source_config": kept}


def config_files(arguments: JsonObject) -> dict[str, bytes]:
    """Returns the content of each file, for a `GPT2` with these attributes."""
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{theirs: int(arguments[ours]) for ours, theirs in _SIZES.items()},
        **{name: allowed[0] for name, allowed in _FIXED.items()},
        "resid_pdrop": float(arguments["dropout_rate"]),
    }
    for ours, theirs in _OTHER_RATES.items():
        rate = arguments[ours]
        config[theirs] = config["resid_pdrop"] if rate is None else float(rate)

    generation: JsonObject = {}
    tokens = {name: arguments[name] for name in _DEFAULT_TOKENS}
    source: SourceConfig | None = arguments["source_config"]
    if source is not None:
        config |= source.config
        generation |= source.generation
        # Each file keeps its own tokens, but for those that were changed since they were read.
        tokens = {name: ids for name, ids in tokens.items() if ids != source.special_token(name)}
    return {
        CONFIG_FILE: json.dumps(config | tokens, indent=2).encode(),
        GENERATION_FILE: json.dumps(generation | tokens, indent=2).encode(),
    }


def _read_json(file: Path) -> JsonObject:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} is not a JSON object ({error}): download it again") from error


def _check_is_standard(config: JsonObject, source: object) -> None:
    kind = config.get("model_type")
    if kind != "gpt2":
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


def _source_config(config: JsonObject, generation_file: Path | None) -> SourceConfig:
    given = {name: value for name, value in config.items() if name.endswith("_token_id")}
    tokens = _DEFAULT_TOKENS | given
    if generation_file is None:
        return SourceConfig(tokens, generation=tokens)
    generation = {}
    for name, value in _read_json(generation_file).items():
        # A stop string such as "/" only looks like a path.
        names_a_place = name != "stop_strings" and _holds_absolute_path(value)
        if not name.startswith("_") and not names_a_place:
            generation[name] = value
    return SourceConfig(tokens, generation)


def _holds_absolute_path(value: object) -> bool:
    texts = [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, str)]
    return any(
        PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute() for text in texts
    )
