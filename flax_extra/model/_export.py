"""Writes a decoder as transformers reads it, or its adapters as PEFT does."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from flax_extra._internal.checks import floating_dtype
from flax_extra._internal.files import local_folder, write_whole
from flax_extra._internal.trees import by_name, to_host
from flax_extra._runtime.processes import on_first
from flax_extra.model import _merging
from flax_extra.model._config import CONFIG_FILE, as_json, config_files
from flax_extra.model._format import STACK, WEIGHTS_FILE, layer_paths
from flax_extra.typing import Variables
from flax_extra.weights import mismatches, save_weights, stored_as

if TYPE_CHECKING:
    from flax_extra.model._decoder import Decoder

_ADAPTER_CONFIG_FILE = "adapter_config.json"
_ADAPTER_FILE = "adapter_model.safetensors"
_N_SAMPLED = 256


def export_merged(
    model: "Decoder", folder: str | os.PathLike[str], variables: Variables, dtype: DTypeLike
) -> None:
    path = _folder_without(_ADAPTER_CONFIG_FILE, folder)
    stored_type = floating_dtype("dtype", dtype)
    files = config_files(model._format, vars(model), stored_type.name)
    arrays = _by_layer(model, _fitting(model, variables))
    tensors = {}
    for ours in _merging.base_paths(arrays):
        name = model._format.tensor_name(ours)
        array = np.asarray(_merging.merged(model, arrays, ours))
        tensor = model._format.to_theirs(ours, array, model.n_heads)
        tensors[name] = stored_as(name, tensor, stored_type)
    save_weights(path / WEIGHTS_FILE, tensors)
    on_first(lambda: _write(path, model, files))


def export_adapter(model: "Decoder", folder: str | os.PathLike[str], variables: Variables) -> None:
    if not model.lora_rank:
        raise ValueError(
            "export_adapter needs adapters, but lora_rank is 0: load the model with a lora_rank, "
            "or write all of its weights with export"
        )
    path = _folder_without(CONFIG_FILE, folder)
    params = _fitting(model, variables)
    _check_base_is_unchanged(model, params)
    adapters = _by_layer(model, {name: x for name, x in params.items() if "lora_" in name})
    tensors = {}
    modules = set()
    for down_path in (name for name in adapters if name.endswith("/lora_a/kernel")):
        kernel = down_path.removesuffix("/lora_a/kernel") + model._format.adapted_kernel
        _, up_path = _merging.adapter_paths(model, kernel)
        module = model._format.tensor_name(kernel).removesuffix(".weight")
        up = model._format.to_theirs(kernel, adapters[up_path], model.n_heads)
        # PEFT's own matrices are a Linear's, even on a layer that is not.
        tensors[f"base_model.model.{module}.lora_A.weight"] = adapters[down_path].T
        tensors[f"base_model.model.{module}.lora_B.weight"] = (
            up if model._format.is_linear else up.T
        )
        modules.add(module.rpartition(".")[2])
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.source and model.source.hub_name,
        "revision": model.source and model.source.revision,
        "r": int(model.lora_rank),
        "lora_alpha": float(model.lora_alpha or model.lora_rank),
        "target_modules": sorted(modules),
        "fan_in_fan_out": not model._format.is_linear,
    }
    save_weights(path / _ADAPTER_FILE, tensors)
    on_first(lambda: _write(path, model, {_ADAPTER_CONFIG_FILE: as_json(config)}))


def sample_of(array: NDArray[Any]) -> NDArray[Any]:
    """Returns a copy of a few values from all over an array."""
    return array.flat[:: 1 + array.size // _N_SAMPLED]


def _check_base_is_unchanged(model: "Decoder", params: Mapping[str, jax.Array]) -> None:
    samples = {} if model.source is None else model.source.samples
    for path in sorted(samples.keys() & params.keys()):
        found = sample_of(to_host(params[path]))
        if not np.array_equal(samples[path].astype(found.dtype), found):
            raise ValueError(
                f"{path} differs from the pretrained model's, and an adapter holds no change to "
                'its base: train with trainable="*lora_*", or write all the weights with export'
            )


def _folder_without(file: str, folder: str | os.PathLike[str]) -> Path:
    path = local_folder("folder", folder)
    if (path / file).exists():
        raise ValueError(
            f"{path} holds {file}, and where a folder has both a model and an adapter, "
            "transformers adds the one to the other: give each export a folder of its own"
        )
    return path


def _fitting(model: "Decoder", variables: Variables) -> dict[str, jax.Array]:
    params = by_name(variables.get("params"))
    if problems := mismatches(params, by_name(model._param_shapes())):
        raise ValueError(
            f"variables do not fit this {type(model).__name__}: {problems}. Pass the whole "
            "model's variables, such as checkpoint.eval_variables"
        )
    return params


def _by_layer(model: "Decoder", params: Mapping[str, jax.Array]) -> dict[str, Any]:
    """Brings the arrays to the host, with those of a stack apart."""
    arrays: dict[str, Any] = {}
    for path, leaf in params.items():
        layers = to_host(leaf) if path.startswith(STACK) else [to_host(leaf)]
        arrays.update(zip(layer_paths(path, model.n_layers), layers, strict=True))
    return arrays


def _write(folder: Path, model: "Decoder", files: Mapping[str, bytes]) -> None:
    """The configs come last, so that a first export which is cut short does not load."""
    tokenizer = {} if model.source is None else model.source.tokenizer_files
    for name, content in {**tokenizer, **files}.items():
        write_whole(folder / name, content)
