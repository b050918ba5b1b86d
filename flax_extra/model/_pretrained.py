"""Loads a pretrained language model, a tensor at a time."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from flax_extra._internal.hub import ModelFiles
from flax_extra._internal.tensor_files import StoredTensor, model_tensors
from flax_extra._internal.trees import by_name, with_leaves
from flax_extra.model._config import CONFIG_FILE, GENERATION_FILE, Provenance, read_config
from flax_extra.model._decoder import Decoder, check_adapters
from flax_extra.model._export import sample_of
from flax_extra.model._format import HEAD, STACK, layer_paths
from flax_extra.model._gpt2 import GPT2
from flax_extra.model._llama import Llama
from flax_extra.model._merging import base_paths
from flax_extra.model._quantization import SCALE_SUFFIX, Quantization, quantized
from flax_extra.sharding import Placement
from flax_extra.typing import Devices, Strategy, Variables
from flax_extra.weights import mismatches

_MODELS: dict[str, type[Llama] | type[GPT2]] = {
    **dict.fromkeys(Llama._format.model_types, Llama),
    **dict.fromkeys(GPT2._format.model_types, GPT2),
}
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
_MAX_LISTED = 2000  # Characters of an error, for the tensors that do not fit.


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    lora_rank: int = 0,
    lora_alpha: float | None = None,
    quantize: Quantization | None = None,
    devices: Devices = None,
    strategy: Strategy = "jit",
) -> tuple[Llama | GPT2, Variables]:
    """Loads a model of the Llama family, or a GPT-2, as transformers or `export` saved it.

    Args:
        name_or_folder: A folder with a `config.json` and safetensors weights, or a model's name on
            the Hugging Face hub, which is downloaded once. None of its code is run.
        revision: A branch, a tag or a commit on the hub.
        lora_rank: The rank of new LoRA adapters, or 0 for none. They are the same on every call.
        lora_alpha: An adapter is scaled by this over its rank. By default it is the rank.
        quantize: `"int8"` or `"nf4"` stores the kernels so, and the token embedding and the output
            layer as int8. Only the adapters should then be trained.
        devices: As for `TrainLoop`; by default the mesh in scope, if there is one. Each array goes
            to its shards as soon as it is read, so the host never holds the whole model.
        strategy: As for `TrainLoop`. `"fsdp"` also splits the arrays along the batch's axis.

    Returns:
        The model, with dropout off, and its variables. The base keeps its stored type, and adapters
        are float32. With no devices, mesh or strategy they are NumPy arrays.
    """
    check_adapters(lora_rank, lora_alpha, quantize)
    is_placed = devices is not None or strategy != "jit" or not jax.sharding.get_mesh().empty
    placement = Placement(devices, strategy, "batch") if is_placed else None
    files = ModelFiles(name_or_folder, revision)
    model = _model(files).clone(lora_rank=lora_rank, lora_alpha=lora_alpha, quantize=quantize)
    return model, _variables(model, files, placement)


def load_gpt2(
    name_or_folder: str | os.PathLike[str], *, lora_rank: int = 0
) -> tuple[Llama | GPT2, Variables]:
    """`load_pretrained` by its earlier name. It gives NumPy arrays, even with a mesh in scope."""
    files = ModelFiles(name_or_folder)
    model = _model(files).clone(lora_rank=lora_rank)
    return model, _variables(model, files, None)


def _model(files: ModelFiles) -> Llama | GPT2:
    config = read_config(files.get(CONFIG_FILE))
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _MODELS:
        raise ValueError(
            f"the {CONFIG_FILE} of {files} has the unknown model_type {kind!r}: choose a model "
            f"whose architecture is one of {', '.join(_MODELS)}"
        )
    generation_file = files.find(GENERATION_FILE)
    found = {name: files.find(name) for name in _TOKENIZER_FILES}
    source = Provenance(
        config,
        generation=None if generation_file is None else read_config(generation_file),
        tokenizer_files={name: file.read_bytes() for name, file in found.items() if file},
        hub_name=files.hub_name,
        revision=files.revision,
    )
    model_class = _MODELS[kind]
    try:
        return model_class(**source.arguments(model_class._format), source=source)
    except ValueError as error:
        raise ValueError(
            f"the {CONFIG_FILE} of {files} describes no {model_class.__name__}: {error}. "
            "Choose another model, or download this one again if the file is damaged"
        ) from None


def _variables(model: Decoder, files: ModelFiles, placement: Placement | None) -> Variables:
    tensors = _tensors(model, files)
    shapes = model._param_shapes()
    shardings = {}
    if placement is not None:
        shardings = by_name(placement.variable_shardings({"params": shapes}, {}, {})["params"])
    arrays = {}
    for path, array in _arrays(model, by_name(shapes), tensors):
        if model.source is not None and "lora_" not in path:
            model.source.samples[path] = sample_of(array)
        arrays[path] = array if placement is None else placement.put(array, shardings[path])
    return {"params": with_leaves(shapes, arrays)}


def _tensors(model: Decoder, files: ModelFiles) -> dict[str, StoredTensor]:
    """Finds the stored tensors, and checks their names and shapes before any is loaded."""
    format = model._format
    tensors: dict[str, StoredTensor] = {}
    for tensor in model_tensors(files):
        if not re.search(format.buffers, tensor.name):
            # A model that was saved without its output layer has no prefix.
            name = f"{format.prefix}.{tensor.name.removeprefix(format.prefix + '.')}"
            name = HEAD if tensor.name == HEAD else name
            if tensors.setdefault(name, tensor) is not tensor:
                raise ValueError(f"{files} stores {name} twice: download it again")

    if model.n_layers > len(tensors):  # Known without tracing so many.
        raise ValueError(
            f"the {CONFIG_FILE} of {files} has {model.n_layers} layers, but its weights are only "
            f"{len(tensors)} tensors: use the two files of one causal language model"
        )
    wanted: dict[str, jax.ShapeDtypeStruct] = {}
    plain = model.clone(lora_rank=0, quantize=None)
    for path, leaf in by_name(plain._param_shapes()).items():
        shape = leaf.shape[1:] if path.startswith(STACK) else leaf.shape
        stored = jax.ShapeDtypeStruct(shape[::-1] if format.is_transposed(path) else shape, float)
        wanted |= {format.tensor_name(part): stored for part in layer_paths(path, model.n_layers)}

    if HEAD in tensors and HEAD not in wanted:
        head = tensors.pop(HEAD)
        name = format.tensor_name("tokens/embedding")
        if not np.array_equal(head.read(), tensors.setdefault(name, head).read()):
            raise ValueError(
                f"{files} has an {HEAD} that differs from {name}, but its {CONFIG_FILE} ties "
                "them: set tie_word_embeddings to false there, or choose another model"
            )
    if problems := mismatches(tensors, wanted):
        raise ValueError(
            f"the weights of {files} do not fit its {CONFIG_FILE}: {problems[:_MAX_LISTED]}. "
            "Use the two files of one causal language model"
        )
    for name, tensor in tensors.items():
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise ValueError(
                f"{files} stores {name} as {tensor.dtype}: choose a model that is not quantized "
                "already, and pass quantize="
            )
    return tensors


def _arrays(
    model: Decoder, shapes: Mapping[str, jax.Array], tensors: Mapping[str, StoredTensor]
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields each parameter with its path."""
    for path in base_paths(shapes):
        parts = layer_paths(path, model.n_layers)
        layers = [tensors[model._format.tensor_name(part)] for part in parts]
        dtype = jnp.result_type(*(tensor.dtype for tensor in layers))
        leaf = shapes[path]
        scale = shapes.get(path + SCALE_SUFFIX)
        # Here an array that is not stacked is a stack of one.
        layer_shape = leaf.shape[1:] if path.startswith(STACK) else leaf.shape
        values = np.empty((len(layers), *layer_shape), dtype if scale is None else leaf.dtype)
        scales = []
        for index, tensor in enumerate(layers):
            array = model._format.to_ours(path, tensor.read(), model.n_heads)
            if scale is not None:
                array, layer_scales = quantized(array, leaf.dtype, scale.shape[-2:])
                scales.append(layer_scales)
            values[index] = array
        yield path, values.reshape(leaf.shape)
        if scale is not None:
            yield path + SCALE_SUFFIX, np.array(scales, dtype).reshape(scale.shape)

    # NumPy keeps this generator's stream fixed, so a run starts alike wherever it is repeated.
    random = np.random.RandomState(0)
    for path in sorted(path for path in shapes if "lora_" in path):
        shape = shapes[path].shape
        stddev = shape[-2] ** -0.5 if "lora_a" in path else 0.0
        yield path, random.normal(0, stddev, shape).astype(np.float32)
