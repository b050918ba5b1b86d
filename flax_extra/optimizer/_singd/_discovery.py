"""Finds layers by what a computation does with each array, whatever its name or orientation."""

import math
from collections.abc import Collection, Mapping

from flax_extra.optimizer._singd._flow import Contact, Flow, ParamOrigin
from flax_extra.optimizer._singd._kernels import Layer, Shape
from flax_extra.optimizer._singd._uses import Use, as_use


def discover_layers(
    flow: Flow, kernels: Collection[str], shapes: Mapping[str, Shape]
) -> dict[str, Layer]:
    """Returns the layers by their kernels' paths. An array's first product says what it is.

    Args:
        flow: What the loss does with the parameters.
        kernels: The arrays that may be kernels.
        shapes: The shapes of those, and of the arrays that may be biases.
    """
    # The rows of a table are updated unequally often, which suits Adam, tied to a head or not.
    tables = {each.origin.name for each in flow.contacts if each.eqn.primitive.name == "gather"}
    uses: dict[str, Use] = {}
    for contact in flow.contacts:
        name = contact.origin.name
        if name not in kernels or name in tables or name in uses or not contact.origin.axes:
            continue
        if contact.facing and contact.operand == 0:  # Of two parameters, the left is the inputs.
            continue
        order = _order(contact, contact.origin.axes)
        layer = Layer(name, tuple(shapes[name][axis] for axis in order), order=order)
        if use := as_use(contact, layer):
            uses[name] = use

    layers = {name: use.layer for name, use in uses.items()}
    taken = set(layers)
    for kernel, addend in flow.addends:
        use = uses.get(kernel.name)
        if use is None or layers[kernel.name].bias or addend.name in taken:
            continue
        stack, _, outputs = use.layout.split(use.layer.shape)
        has_one_for_each_output = addend.name in shapes and (
            math.prod(shapes[addend.name]) == math.prod(stack + outputs)
        )
        if has_one_for_each_output and _are_aligned(kernel, addend):
            layers[kernel.name] = use.layer._replace(bias=addend.name, bias_shape=stack + outputs)
            taken.add(addend.name)
    return layers


def _order(contact: Contact, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The array's axes in Flax's order: stacked layers, then inputs, then outputs."""
    scanned = range(len(contact.origin.sliced_by))
    numbers = contact.eqn.params["dimension_numbers"]
    if contact.eqn.primitive.name == "conv_general_dilated":
        features, channels, *window = numbers.rhs_spec
        return (*scanned, *(axes[axis] for axis in (*window, channels, features)))
    inputs, paired = (sorted(axes[axis] for axis in group[contact.operand]) for group in numbers)
    free = sorted(set(axes) - {*inputs, *paired})
    # With outputs after the inputs, an axis before them is a stack that shares its inputs.
    first_input = min(inputs, default=0)
    has_later_outputs = any(axis > first_input for axis in free)
    shared = [axis for axis in free if axis < first_input and has_later_outputs]
    outputs = [axis for axis in free if axis not in shared]
    return (*scanned, *sorted(paired + shared), *inputs, *outputs)


def _are_aligned(kernel: ParamOrigin, addend: ParamOrigin) -> bool:
    """Whether both are at the same place among joined gates, and in the same scans over layers."""
    ranges = [origin.columns and origin.columns[1:] for origin in (kernel, addend)]
    return ranges[0] == ranges[1] and kernel.sliced_by == addend.sliced_by
