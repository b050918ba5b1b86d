"""Reads and writes config.json and generation_config.json, as transformers has them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, TypeAlias

import jax
from numpy.typing import NDArray

from flax_extra._internal.checks import whole_number
from flax_extra.model._format import Format, JsonObject

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
TOKEN_NAMES = ("bos_token_id", "eos_token_id", "pad_token_id")

TokenIds: TypeAlias = int | tuple[int, ...] | None

# These are far beyond any real model, and keep a damaged file from exhausting the memory.
_MAX_FILE_BYTES = 2**22
_MAX_SIZE = 2**24
MAX_LAYERS = 2**10
# They describe the source's own files, which an export does not have.
_NOT_HANDED_ON = ("torch_dtype", "auto_map", "transformers_weights", "architectures")


@dataclass(frozen=True, eq=False)
class Provenance:
    """What `load_pretrained` read that only an export needs.

    Attributes:
        config: The entries of config.json.
        generation: Those of generation_config.json, if there was one.
        tokenizer_files: The content of each, so that an export does not need the source.
        hub_name: The model's name on the hub. A folder's path is not kept.
        revision: The one that was asked for.
        samples: A few values of each array of the base, by which to tell that it has been trained.
    """

    config: JsonObject
    generation: JsonObject | None
    tokenizer_files: Mapping[str, bytes]
    hub_name: str | None
    revision: str | None
    samples: dict[str, NDArray[Any]] = field(default_factory=dict)

    def arguments(self, format: Format) -> JsonObject:
        """The model's arguments. Where the files disagree on a token, generation's counts."""
        arguments = format.arguments(self.config)
        for name in TOKEN_NAMES:
            if self.generation and self.generation.get(name) is not None:
                arguments[name] = self.generation[name]
        return arguments


def read_config(file: Path) -> JsonObject:
    n_bytes = file.stat().st_size
    if n_bytes > _MAX_FILE_BYTES:
        raise ValueError(
            f"{file} is too large for a config, at {n_bytes:,} bytes: download it again"
        )
    try:
        entries = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not a JSON object ({error}): download it again") from error
    if not isinstance(entries, dict):
        raise ValueError(f"{file} is not a JSON object: download it again")
    return entries


def size(config: JsonObject, name: str, maximum: int = _MAX_SIZE) -> int:
    value = whole_number(name, config.get(name))
    if value > maximum:
        raise ValueError(f"{name} is {value:,}, and no model has more than {maximum:,}")
    return value


def number(config: JsonObject, name: str) -> float:
    value = config.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, but got {value!r}")
    return float(value)


def flag(config: JsonObject, name: str) -> bool:
    value = config.get(name)
    if value not in (True, False, None):
        raise ValueError(f"{name} must be true or false, but got {value!r}")
    return bool(value)


def check_computed(config: JsonObject, allowed: Mapping[str, Sequence[object]]) -> None:
    """Raises if a setting that changes the result has a value which the model does not compute."""
    for name, values in {"quantization_config": (None,), "is_causal": (True,), **allowed}.items():
        if name in config and config[name] not in values:
            listed = " or ".join(map(repr, values))
            raise ValueError(f"it has {name}={config[name]!r}, but only {listed} is computed")


def config_files(format: Format, arguments: JsonObject, dtype: str) -> dict[str, bytes]:
    """Returns the content of each file, for a model with these attributes."""
    tokens = {name: arguments[name] for name in TOKEN_NAMES}
    written = format.config(arguments)
    config = written | tokens
    generation = tokens
    source: Provenance | None = arguments["source"]
    if source is not None:
        # Each file keeps its own entries, but for those that were changed since they were read.
        as_read = source.arguments(format)
        changed_tokens = _changed(tokens, as_read)
        changed = _changed(written, format.config(as_read))
        kept = {"architectures": written["architectures"]} | _portable(source.config)
        config = kept | changed | changed_tokens
        if source.generation is not None:
            generation = _portable(source.generation) | changed_tokens
    # Each architecture fixes some settings, and None stands for one that follows from the others.
    for name, value in format.arguments(config).items():
        ours = arguments[name]
        if name not in tokens and None not in (ours, value) and ours != value:
            raise ValueError(
                f"transformers has no model with {name}={ours!r} and this one's other settings: "
                "store its variables with save_weights instead"
            )
    return {GENERATION_FILE: as_json(generation), CONFIG_FILE: as_json(config | {"dtype": dtype})}


def as_json(entries: JsonObject) -> bytes:
    return json.dumps(entries, indent=2).encode()


def _changed(entries: JsonObject, earlier: JsonObject) -> JsonObject:
    return {
        name: value
        for name, value in entries.items()
        if json.dumps(value) != json.dumps(earlier.get(name))
    }


def _portable(entries: JsonObject) -> JsonObject:
    """Leaves out what describes the old files, or the machine that they were on."""
    kept = {}
    for name, value in entries.items():
        # A stop string such as "/" only looks like a path.
        names_a_place = name != "stop_strings" and _holds_absolute_path(value)
        if not (name.startswith("_") or name in _NOT_HANDED_ON or names_a_place):
            kept[name] = value
    return kept


def _holds_absolute_path(value: object) -> bool:
    texts = [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, str)]
    return any(
        PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute() for text in texts
    )
