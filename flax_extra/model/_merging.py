"""Folds adapters and quantization back into plain kernels."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from flax_extra.model._projection import lora_scale
from flax_extra.model._quantization import SCALE_SUFFIX, dequantized

if TYPE_CHECKING:
    from flax_extra.model._decoder import Decoder


def base_paths(paths: Iterable[str]) -> list[str]:
    """The paths that a model also has with no adapters and no quantization."""
    return [path for path in paths if "lora_" not in path and not path.endswith(SCALE_SUFFIX)]


def adapter_paths(model: "Decoder", path: str) -> tuple[str, str]:
    """Where `lora_a` and `lora_b` are, if the array at `path` has an adapter."""
    module = path.removesuffix(model._format.adapted_kernel)
    return f"{module}/lora_a/kernel", f"{module}/lora_b/kernel"


def merged(model: "Decoder", arrays: Mapping[str, jax.Array], path: str) -> jax.Array:
    """Returns one array of the base, dequantized and with its adapter added."""
    array = arrays[path]
    if path + SCALE_SUFFIX in arrays:
        array = dequantized(array, arrays[path + SCALE_SUFFIX])
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{path} is {array.dtype}: dequantize the base before merging it")
    down_path, up_path = adapter_paths(model, path)
    if down_path not in arrays:
        return array
    dtype = jnp.result_type(array, arrays[down_path], jnp.float32)
    down = arrays[down_path].astype(dtype)
    up = arrays[up_path].astype(dtype) * lora_scale(down.shape[-1], model.lora_alpha)
    return jnp.matmul(down, up, precision="highest") + array
