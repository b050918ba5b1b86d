"""Recognises the layers in a tree of parameters, and reads a kernel as a matrix."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Shape = tuple[int, ...]
_LARGEST_WINDOW = 11
_ATTENTION_NAMES = ("query", "key", "value", "out")
_DENSE_WORDS = ("dense", "linear", "einsum")


class Layer(NamedTuple):
    """A kernel or an embedding table, with the bias beside it.

    Attributes:
        name: The kernel's path in the parameters.
        shape: The kernel's shape.
        bias: The bias's path, if there is one.
        bias_shape: The bias's shape, if there is one.
    """

    name: str
    shape: Shape
    bias: str | None = None
    bias_shape: Shape | None = None


class Layout(NamedTuple):
    """What a kernel's axes are for: first come stacked layers, then inputs, then outputs."""

    n_stacked: int
    n_inputs: int
    convolution: bool = False

    def split(self, shape: Shape) -> tuple[Shape, Shape, Shape]:
        end = self.n_stacked + self.n_inputs
        return shape[: self.n_stacked], shape[self.n_stacked : end], shape[end:]

    def suits(self, layer: Layer) -> bool:
        stack, inputs, outputs = self.split(layer.shape)
        return bool(inputs and outputs) and layer.bias_shape in (None, stack + outputs)

    def sizes(self, layer: Layer) -> tuple[Shape, int, int]:
        """The shape of the stack, and the rows and columns of each matrix in it."""
        stack, inputs, outputs = self.split(layer.shape)
        return stack, math.prod(inputs) + (layer.bias is not None), math.prod(outputs)

    def to_rows(self, layer: Layer, leaves: Mapping[str, jax.Array]) -> list[jax.Array]:
        """The kernel as a matrix of inputs by outputs, then any bias as a matrix of one row."""
        stack, inputs, _ = self.split(layer.shape)
        kernel = leaves[layer.name]
        if self.convolution:
            kernel = jnp.moveaxis(kernel, -2, self.n_stacked)
        bias = [] if layer.bias is None else [leaves[layer.bias].reshape(*stack, 1, -1)]
        return [kernel.reshape(*stack, math.prod(inputs), -1), *bias]

    def from_rows(self, layer: Layer, rows: Sequence[jax.Array]) -> dict[str, jax.Array]:
        """Undoes `to_rows`."""
        stack, inputs, outputs = self.split(layer.shape)
        kernel = rows[0]
        if self.convolution:
            kernel = kernel.reshape(*stack, inputs[-1], *inputs[:-1], *outputs)
            kernel = jnp.moveaxis(kernel, self.n_stacked, -2)
        bias = {} if layer.bias is None else {layer.bias: rows[1].reshape(stack + outputs)}
        return {layer.name: kernel.reshape(layer.shape), **bias}


def path_name(path: tuple[Any, ...]) -> str:
    """A leaf's path as `Dense_0/kernel`, without the box that Flax may have put around it."""
    if path and getattr(path[-1], "name", None) in ("value", "raw_value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def leaves_by_name(tree: Any) -> dict[str, Any]:
    """The leaves of a tree, in order, by their paths."""
    leaves: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if (name := path_name(path)) in leaves:
            raise ValueError(f"two parameters have the path {name}: rename the one with a slash")
        leaves[name] = leaf
    return leaves


def find_layers(leaves: Mapping[str, Any]) -> list[Layer]:
    """The layers among the leaves, which are known by Flax's names for their parameters."""
    layers = []
    for name, leaf in leaves.items():
        role, shape = name.rpartition("/")[2], jnp.shape(leaf)
        if role not in ("kernel", "embedding") or len(shape) < 2 or 0 in shape:
            continue
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            continue
        layer, bias = Layer(name, shape), name.removesuffix(role) + "bias"
        if role == "kernel" and bias in leaves:
            with_bias = Layer(name, shape, bias, jnp.shape(leaves[bias]))
            layer = with_bias if possible_layouts(with_bias) else layer
        layers.append(layer)
    return layers


def possible_layouts(layer: Layer) -> list[Layout]:
    """Every layout that the shapes allow. Only the loss's computation can tell them apart."""
    rank = len(layer.shape)
    if _is_embedding(layer):
        return [Layout(rank - 2, 1)]
    layouts = (Layout(stacked, inputs) for stacked in range(rank) for inputs in range(1, rank))
    return [layout for layout in layouts if layout.suits(layer)]


def is_possible(layout: Layout, layer: Layer) -> bool:
    return layout._replace(convolution=False) in possible_layouts(layer)


def is_named_convolution(layer: Layer) -> bool:
    return "conv" in _module_name(layer)


def looks_like_convolution(layer: Layer) -> bool:
    """A guess from the shapes and, where they leave it open, from the name of the module."""
    rank, module = len(layer.shape), _module_name(layer)
    if rank < 3 or _is_embedding(layer):
        return False
    if is_named_convolution(layer):
        return True
    if (rank == 3 and module in _ATTENTION_NAMES) or any(word in module for word in _DENSE_WORDS):
        return False
    windowed = layer.bias is not None or max(layer.shape[:-2]) <= _LARGEST_WINDOW
    return windowed and Layout(0, rank - 1) in possible_layouts(layer)


def _module_name(layer: Layer) -> str:
    return layer.name.rpartition("/")[0].rpartition("/")[2].lower()


def _is_embedding(layer: Layer) -> bool:
    return layer.name.rpartition("/")[2] == "embedding"


def label_by_layer(params: Any) -> Any:
    """Labels each parameter `"conv"`, `"dense"`, `"embed"` or `"other"`, for `optax.partition`.

    A bias gets its kernel's label. Attention and recurrent cells are `"dense"`, and what SINGD
    cannot precondition, such as a normalisation's scale and bias, is `"other"`. Where a shape
    could be a convolution's or an attention layer's, the module's name decides. The label only
    picks the group: SINGD treats each layer as what it really computes.

    >>> label_by_layer({"head": {"kernel": jnp.ones((4, 2))}, "norm": {"scale": jnp.ones(4)}})
    {'head': {'kernel': 'dense'}, 'norm': {'scale': 'other'}}
    """
    labels: dict[str | None, str] = {}
    for layer in find_layers(leaves_by_name(params)):
        label = "conv" if looks_like_convolution(layer) else "dense"
        labels[layer.name] = labels[layer.bias] = "embed" if _is_embedding(layer) else label
    return jax.tree.map_with_path(lambda path, _: labels.get(path_name(path), "other"), params)
