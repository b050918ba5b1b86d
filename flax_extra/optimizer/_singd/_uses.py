"""The products and look-ups in which a kernel acts as a layer's does."""

from collections.abc import Mapping
from typing import NamedTuple

from flax_extra._internal import jaxpr as _jaxpr
from flax_extra._internal.jax_internals import JaxprEqn
from flax_extra.optimizer._singd._flow import Contact, Flow
from flax_extra.optimizer._singd._kernels import KernelLayout, Layer, is_possible


class EnclosingScan(NamedTuple):
    """A scan around a use. It runs over a stack of layers, or else over time."""

    length: int
    over_layers: bool


class Use(NamedTuple):
    """One equation in which a kernel acts on a layer's inputs.

    Attributes:
        layer: Whose kernel it is.
        layout: What the equation does with the kernel's axes.
        site: Where the equation is.
        eqn: A `dot_general`, a `conv_general_dilated` or a `gather`.
        operand: Which of its two operands is the kernel.
        axes: For each axis of that operand, the kernel's axis that it is.
        columns: The layer's part of the outputs, where kernels were joined side by side.
        loops: The scans around the equation, from the outside in.
        is_tap_costly: Whether a tap undoes what `remat`, or a hand-written backward pass, saves.
    """

    layer: Layer
    layout: KernelLayout
    site: _jaxpr.Site
    eqn: JaxprEqn
    operand: int
    axes: tuple[int, ...]
    columns: tuple[int, int] | None
    loops: tuple[EnclosingScan, ...]
    is_tap_costly: bool

    @property
    def is_lookup(self) -> bool:
        """Whether the layer's inputs are indices into the kernel's rows."""
        return self.eqn.primitive.name == "gather"

    @property
    def n_stacked(self) -> int:
        """The axes of stacked layers that the equation and `loops` span between them."""
        return self.layout.n_stacked - min(self.axes) + sum(loop.over_layers for loop in self.loops)


class Survey(NamedTuple):
    """The uses that can be measured, and the kernels that have a use which cannot."""

    uses: list[Use]
    hidden: set[str]


def survey(flow: Flow, layers: Mapping[str, Layer]) -> Survey:
    """Finds the uses of `layers`, which are given by their kernels' paths."""
    found = Survey([], set(flow.hidden))
    layouts: dict[str, KernelLayout] = {}
    for contact in flow.contacts:
        name = contact.origin.name
        if name not in layers:
            continue
        # A product of two kernels has no inputs to measure.
        has_inputs = not any(other in layers for other in contact.facing)
        use = as_use(contact, layers[name]) if has_inputs else None
        if use and layouts.setdefault(name, use.layout) == use.layout:
            found.uses.append(use)
        # A backward pass multiplies by the transposed kernel, which is no second layer.
        elif contact.origin.axes is None or not contact.scope.is_backward:
            found.hidden.add(name)
    return found


def as_use(contact: Contact, layer: Layer) -> Use | None:
    """The contact as a use of this layer, if it is one."""
    origin, eqn, operand, scope, _ = contact
    if not origin.axes:
        return None
    order = layer.order or range(len(layer.shape))
    axes = tuple(order.index(axis) for axis in origin.axes)
    layout = _layout(eqn, operand, axes)
    if layout is None or not is_possible(layout, layer):
        return None
    if origin.columns and origin.columns.axis != order[-1]:
        return None
    columns = origin.columns[1:] if origin.columns else None
    loops = tuple(
        EnclosingScan(n, depth in origin.sliced_by) for depth, n in enumerate(scope.lengths)
    )
    return Use(layer, layout, scope.site, eqn, operand, axes, columns, loops, scope.is_tap_costly)


def _layout(eqn: JaxprEqn, operand: int, axes: tuple[int, ...]) -> KernelLayout | None:
    """What a product or look-up does with a kernel's axes, if it is something a layer does."""
    numbers = eqn.params["dimension_numbers"]
    first = min(axes)
    if eqn.primitive.name == "dot_general":
        inputs, stacked = (sorted(axes[axis] for axis in group[operand]) for group in numbers)
        if not inputs or inputs[-1] - inputs[0] >= len(inputs):
            return None
        return (
            KernelLayout(inputs[0], len(inputs)) if max(stacked, default=-1) < inputs[0] else None
        )
    if eqn.primitive.name == "conv_general_dilated":
        outputs, channels, *window = numbers.rhs_spec
        order = [axes[axis] for axis in (*window, channels, outputs)]
        plain = operand == 1 and order == sorted(axes) and eqn.params["batch_group_count"] == 1
        return KernelLayout(first, len(axes) - 1, convolution=True) if plain else None
    whole_rows = (
        (operand, axes) == (0, (first, first + 1))
        and tuple(numbers.start_index_map) == tuple(numbers.collapsed_slice_dims) == (0,)
        and tuple(eqn.params["slice_sizes"]) == (1, _jaxpr.type_of(eqn.invars[0]).shape[1])
    )
    return KernelLayout(first, 1) if whole_rows else None
