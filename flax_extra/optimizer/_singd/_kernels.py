"""A layer's kernel and bias, and what the kernel's axes are for."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

Shape = tuple[int, ...]


class Layer(NamedTuple):
    """A kernel or an embedding table, with the bias beside it.

    Attributes:
        name: The kernel's path in the parameters.
        shape: The kernel's shape, with its axes in `order`.
        bias: The bias's path, if there is one.
        bias_shape: The bias's shape, if there is one, without axes that only broadcast it.
        order: The stored kernel's axes in Flax's order, if they may be in another.
    """

    name: str
    shape: Shape
    bias: str | None = None
    bias_shape: Shape | None = None
    order: tuple[int, ...] | None = None

    @property
    def is_embedding(self) -> bool:
        """Whether its name says so. That does not count for a layer that was found by its use."""
        return self.order is None and self.name.rpartition("/")[2] == "embedding"


class KernelLayout(NamedTuple):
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
        if layer.order:
            kernel = kernel.transpose(layer.order)
        if self.convolution:
            kernel = jnp.moveaxis(kernel, -2, self.n_stacked)
        bias = [] if layer.bias is None else [leaves[layer.bias].reshape(*stack, 1, -1)]
        return [kernel.reshape(*stack, math.prod(inputs), -1), *bias]

    def from_rows(self, layer: Layer, rows: Sequence[jax.Array]) -> dict[str, jax.Array]:
        """Undoes `to_rows`, but leaves the bias in its `bias_shape`."""
        stack, inputs, outputs = self.split(layer.shape)
        kernel = rows[0]
        if self.convolution:
            kernel = kernel.reshape(*stack, inputs[-1], *inputs[:-1], *outputs)
            kernel = jnp.moveaxis(kernel, self.n_stacked, -2)
        kernel = kernel.reshape(layer.shape)
        if layer.order:
            kernel = jnp.moveaxis(kernel, range(kernel.ndim), layer.order)
        bias = {} if layer.bias is None else {layer.bias: rows[1].reshape(stack + outputs)}
        return {layer.name: kernel, **bias}


def possible_layouts(layer: Layer) -> list[KernelLayout]:
    """Every layout that the shapes allow. Only the loss's computation can tell them apart."""
    rank = len(layer.shape)
    if layer.is_embedding:
        return [KernelLayout(rank - 2, 1)]
    layouts = (
        KernelLayout(stacked, inputs) for stacked in range(rank) for inputs in range(1, rank)
    )
    return [layout for layout in layouts if layout.suits(layer)]


def is_possible(layout: KernelLayout, layer: Layer) -> bool:
    return layout._replace(convolution=False) in possible_layouts(layer)
