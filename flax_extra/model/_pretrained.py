"""Loads a pretrained GPT-2 from a folder or from the Hugging Face hub."""

import os
import re
from pathlib import Path

import jax
import numpy as np

from flax_extra._internal.checks import optional_import, whole_number
from flax_extra._internal.trees import by_name, with_leaves
from flax_extra.model._gpt2 import GPT2
from flax_extra.model._gpt2_config import CONFIG_FILE, GENERATION_FILE, read_config
from flax_extra.model._gpt2_format import WEIGHTS_FILE, original_name, regroup_qkv
from flax_extra.typing import Variables
from flax_extra.weights import check_not_superseded, load_weights, mismatches, read_index

_HEAD, _EMBEDDING = "lm_head.weight", "transformer.wte.weight"


def load_gpt2(
    name_or_folder: str | os.PathLike[str], *, lora_rank: int = 0
) -> tuple[GPT2, Variables]:
    """Loads a GPT-2 that was saved by Hugging Face's transformers, or by `GPT2.export`.

    Args:
        name_or_folder: A folder with a `config.json` and safetensors weights, or a model's name on
            the Hugging Face hub, such as `"distilbert/distilgpt2"`, which is downloaded once.
        lora_rank: The rank of new LoRA adapters, or 0 for none. They are the same on every call.

    Returns:
        The model, with dropout off, and its variables as NumPy arrays in their stored types.
    """
    whole_number("lora_rank", lora_rank, minimum=0)
    config_file = model_file(name_or_folder, CONFIG_FILE)
    config = read_config(config_file, _generation_file(name_or_folder), name_or_folder)
    model = GPT2(**config, lora_rank=lora_rank)
    variables = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1), np.int32))
    shapes = by_name(variables["params"])
    names = {path: original_name(path) for path in shapes if "lora_" not in path}

    tensors = load_weights(_weights_path(name_or_folder), rename=_standard_name)
    head = tensors.pop(_HEAD, None)
    if head is not None and not np.array_equal(head, tensors.setdefault(_EMBEDDING, head)):
        raise ValueError(
            f"{name_or_folder} has an {_HEAD} that differs from {_EMBEDDING}, but GPT2 ties them: "
            "choose a standard GPT-2, such as distilbert/distilgpt2"
        )
    if problems := mismatches(tensors, {name: shapes[path] for path, name in names.items()}):
        raise ValueError(
            f"the weights of {name_or_folder} do not fit its {CONFIG_FILE}: {problems}. "
            "Use the two files of one GPT-2 language model"
        )
    tensors = regroup_qkv(tensors, (3, model.n_heads))
    arrays = {path: tensors[name] for path, name in names.items()}

    # NumPy keeps this generator's stream fixed, so a run starts alike wherever it is repeated.
    random = np.random.RandomState(0)
    for path in sorted(shapes.keys() - names.keys()):
        stddev = model.d_model**-0.5 if "lora_a" in path else 0.0
        arrays[path] = random.normal(0, stddev, shapes[path].shape).astype(np.float32)
    return model, {"params": with_leaves(variables["params"], arrays)}


def model_file(name_or_folder: str | os.PathLike[str], filename: str) -> Path:
    """Returns one file of a model, from its folder or through the hub's cache."""
    folder = Path(name_or_folder).expanduser()
    if folder.is_dir():
        if not (folder / filename).is_file():
            raise FileNotFoundError(
                f"{folder} has no {filename}: give a folder that save_pretrained wrote"
            )
        return folder / filename
    name = os.fspath(name_or_folder)
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise FileNotFoundError(
            f"{name} is not a folder: give the one that holds the model's {CONFIG_FILE}, "
            "or a name on the Hugging Face hub, such as distilbert/distilgpt2"
        )
    return _download(name, filename)


def _download(name: str, filename: str) -> Path:
    hub = optional_import("huggingface_hub", needed_for=f"downloading {name}")
    errors = optional_import("huggingface_hub.errors", needed_for=f"downloading {name}")
    try:
        return Path(hub.hf_hub_download(name, filename))
    except errors.LocalEntryNotFoundError as error:
        raise ConnectionError(
            f"{name} is not a folder, its {filename} is not in the cache, and the Hugging Face hub "
            "cannot be reached or does not serve it: check the network connection, HF_HUB_OFFLINE "
            "and the name, or give a folder that holds the model"
        ) from error
    except errors.EntryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} has no {filename} on the Hugging Face hub: check the name, or convert the "
            "model with transformers' save_pretrained and give that folder"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a public model on the Hugging Face hub: check the "
            "name, or run `hf auth login` if the model is private"
        ) from error


def _generation_file(name_or_folder: str | os.PathLike[str]) -> Path | None:
    try:
        return model_file(name_or_folder, GENERATION_FILE)
    except (FileNotFoundError, ConnectionError):  # As in transformers, a cache need not hold it.
        return None


def _weights_path(name_or_folder: str | os.PathLike[str]) -> Path:
    """Returns the one file of weights, or else the folder of its shards."""
    folder = Path(name_or_folder).expanduser()
    if (folder / WEIGHTS_FILE).is_file():
        check_not_superseded(folder / WEIGHTS_FILE)
        return folder / WEIGHTS_FILE
    if folder.is_dir():
        return folder
    try:
        return model_file(name_or_folder, WEIGHTS_FILE)
    except (FileNotFoundError, ConnectionError) as error:
        try:
            index = model_file(name_or_folder, f"{WEIGHTS_FILE}.index.json")
        except (FileNotFoundError, ConnectionError):
            raise error from error.__cause__
    for shard in read_index(index):
        model_file(name_or_folder, shard.name)
    return index.parent


def _standard_name(name: str) -> str | None:
    if re.search(r"\.attn\.(masked_)?bias$", name):  # The causal mask, which old files store.
        return None
    return name if name == _HEAD else f"transformer.{name.removeprefix('transformer.')}"
