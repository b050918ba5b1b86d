"""Recognises the layers in a tree of parameters."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from flax_extra._internal.trees import KeyPath
from flax_extra.optimizer._singd._kernels import KernelLayout, Layer, possible_layouts
from flax_extra.typing import Params, PyTree

_LARGEST_WINDOW = 11
_ATTENTION_NAMES = ("query", "key", "value", "out")
_DENSE_WORDS = ("dense", "linear", "einsum")


def _unboxed_name(path: KeyPath) -> str:
    """A leaf's path as `Dense_0/kernel`, without the box that Flax may have put around it."""
    if path and getattr(path[-1], "name", None) in ("value", "raw_value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def leaves_by_name(tree: PyTree) -> dict[str, jax.Array]:
    """The leaves of a tree, in order, by their paths."""
    leaves: dict[str, jax.Array] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if (name := _unboxed_name(path)) in leaves:
            raise ValueError(f"two parameters have the path {name}: rename the one with a slash")
        leaves[name] = leaf
    return leaves


def find_layers(leaves: Mapping[str, jax.Array]) -> list[Layer]:
    """The layers among the leaves, which are known by Flax's names for their parameters."""
    layers = []
    for name, leaf in leaves.items():
        role = name.rpartition("/")[2]
        shape = jnp.shape(leaf)
        if role not in ("kernel", "embedding") or len(shape) < 2 or 0 in shape:
            continue
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            continue
        layer = Layer(name, shape)
        bias = name.removesuffix(role) + "bias"
        if role == "kernel" and bias in leaves:
            with_bias = Layer(name, shape, bias, jnp.shape(leaves[bias]))
            layer = with_bias if possible_layouts(with_bias) else layer
        layers.append(layer)
    return layers


def is_named_convolution(layer: Layer) -> bool:
    return "conv" in _module_name(layer)


def looks_like_convolution(layer: Layer) -> bool:
    """A guess from the shapes and, where they leave it open, from the name of the module."""
    rank = len(layer.shape)
    module = _module_name(layer)
    if rank < 3 or layer.is_embedding:
        return False
    if is_named_convolution(layer):
        return True
    if (rank == 3 and module in _ATTENTION_NAMES) or any(word in module for word in _DENSE_WORDS):
        return False
    windowed = layer.bias is not None or max(layer.shape[:-2]) <= _LARGEST_WINDOW
    return windowed and KernelLayout(0, rank - 1) in possible_layouts(layer)


def _module_name(layer: Layer) -> str:
    return layer.name.rpartition("/")[0].rpartition("/")[2].lower()


def label_by_layer(params: Params) -> PyTree:
    """Labels each parameter `"conv"`, `"dense"`, `"embed"` or `"other"`, for `optax.partition`.

    A bias gets its kernel's label. Attention and recurrent cells are `"dense"`, and what SINGD
    cannot precondition, such as a normalisation's scale and bias, is `"other"`. Where a shape
    could be a convolution's or an attention layer's, the module's name decides. The label only
    picks the group: SINGD treats each layer as what it really computes.

    Examples:
        >>> label_by_layer({"head": {"kernel": jnp.ones((4, 2))}, "norm": {"scale": jnp.ones(4)}})
        {'head': {'kernel': 'dense'}, 'norm': {'scale': 'other'}}
    """
    labels: dict[str | None, str] = {}
    for layer in find_layers(leaves_by_name(params)):
        label = "conv" if looks_like_convolution(layer) else "dense"
        labels[layer.name] = labels[layer.bias] = "embed" if layer.is_embedding else label
    return jax.tree.map_with_path(lambda path, _: labels.get(_unboxed_name(path), "other"), params)
