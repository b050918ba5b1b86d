"""Follows each kernel through a jaxpr, to the products and look-ups that use it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flax_extra._internal import jaxpr as _jaxpr
from flax_extra._internal.jax_internals import ClosedJaxpr, JaxprEqn, Literal, Var
from flax_extra.optimizer._singd._kernels import KernelLayout, Layer, is_possible

_KEEPS_VALUE = frozenset(
    {
        "convert_element_type",
        "copy",
        "device_put",
        "name",
        "pvary",
        "reshard",
        "sharding_constraint",
    }
)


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
        is_recomputed: Whether it is under `remat`.
    """

    layer: Layer
    layout: KernelLayout
    site: _jaxpr.Site
    eqn: JaxprEqn
    operand: int
    axes: tuple[int, ...]
    columns: tuple[int, int] | None
    loops: tuple[EnclosingScan, ...]
    is_recomputed: bool

    @property
    def is_lookup(self) -> bool:
        """Whether the layer's inputs are indices into the kernel's rows."""
        return self.eqn.primitive.name == "gather"

    @property
    def n_stacked(self) -> int:
        """The axes of stacked layers that the equation and `loops` span between them."""
        return self.layout.n_stacked - min(self.axes) + sum(loop.over_layers for loop in self.loops)


class _Origin(NamedTuple):
    """Says that a value holds a layer's kernel. `axes` is None once the kernel was altered."""

    layer: Layer
    axes: tuple[int, ...] | None
    columns: tuple[int, int] | None = None
    sliced_by: tuple[int, ...] = ()  # The depths of the scans that took a leading axis each.

    def altered(self) -> "_Origin":
        return _Origin(self.layer, None)


_Origins = tuple[_Origin, ...]


class _Scope(NamedTuple):
    """Where an equation is, and what encloses it."""

    site: _jaxpr.Site = ()
    lengths: tuple[int, ...] = ()  # Of the scans, from the outside in.
    is_recomputed: bool = False
    is_backward: bool = False  # In a backward pass of the loss's own, from a `jax.grad` inside it.

    def at(self, index: int, eqn: JaxprEqn) -> "_Scope":
        name = eqn.primitive.name
        return _Scope(
            (*self.site, index),
            (*self.lengths, eqn.params["length"]) if name == "scan" else self.lengths,
            self.is_recomputed or name == "remat2",
            self.is_backward or "transpose(" in str(eqn.source_info.name_stack),
        )

    def in_body(self, which: int) -> "_Scope":
        return self._replace(site=(*self.site, which))


@dataclass
class Survey:
    """The uses that can be measured, and the layers that have a use which cannot."""

    uses: list[Use] = field(default_factory=list)
    hidden: set[Layer] = field(default_factory=set)

    def walk(self, jaxpr: ClosedJaxpr, given: Sequence[_Origins], scope: _Scope) -> list[_Origins]:
        """Records the uses in a jaxpr, and returns the origins of its results."""
        inner = _jaxpr.opened(jaxpr)
        origins = dict(zip(inner.invars, given, strict=True))

        def read(atom: Var | Literal) -> _Origins:
            return () if isinstance(atom, Literal) else origins.get(atom, ())

        for index, eqn in enumerate(inner.eqns):
            operands = [read(atom) for atom in eqn.invars]
            if any(operands):
                results = self._visit(eqn, operands, scope.at(index, eqn))
                origins.update(zip(eqn.outvars, results, strict=False))
        return [read(atom) for atom in inner.outvars]

    def _visit(self, eqn: JaxprEqn, operands: list[_Origins], scope: _Scope) -> list[_Origins]:
        name, bodies = eqn.primitive.name, _jaxpr.bodies(eqn)
        if name in ("dot_general", "conv_general_dilated", "gather"):
            for position, origins in enumerate(operands):
                for origin in origins:
                    # A product of two kernels has no inputs to measure.
                    held = origin.altered() if all(operands) else origin
                    self._record(held, eqn, position, scope)
        elif name == "scan":
            inside = _entering_scan(eqn, operands, len(scope.lengths) - 1)
            self.walk(bodies[0], inside, scope.in_body(0))
        elif name == "cond":
            for which, branch in enumerate(bodies):
                self.walk(branch, operands[1:], scope.in_body(which))
        elif bodies and name != "while" and not _jaxpr.is_opaque(eqn):
            return self.walk(bodies[0], operands, scope.in_body(0))
        elif _jaxpr.holds_product(eqn):
            self.hidden.update(origin.layer for origins in operands for origin in origins)
        else:
            return [_passed_on(eqn, operands)]
        return []

    def _record(self, origin: _Origin, eqn: JaxprEqn, operand: int, scope: _Scope) -> None:
        layer, axes = origin.layer, origin.axes
        layout = None if axes is None else _layout(eqn, operand, axes)
        earlier = next((use.layout for use in self.uses if use.layer == layer), layout)
        if axes is None or layout is None or layout != earlier or not is_possible(layout, layer):
            # A backward pass multiplies by the transposed kernel, which is no second layer.
            if axes is None or not scope.is_backward:
                self.hidden.add(layer)
            return
        loops = tuple(
            EnclosingScan(n, depth in origin.sliced_by) for depth, n in enumerate(scope.lengths)
        )
        self.uses.append(
            Use(
                layer,
                layout,
                scope.site,
                eqn,
                operand,
                axes,
                origin.columns,
                loops,
                scope.is_recomputed,
            )
        )


def survey(jaxpr: ClosedJaxpr, names: Sequence[str], layers: Mapping[str, Layer]) -> Survey:
    """Finds the uses of `layers` in a jaxpr whose arguments are the parameters called `names`."""

    def origins(name: str) -> _Origins:
        layer = layers.get(name)
        return () if layer is None else (_Origin(layer, tuple(range(len(layer.shape)))),)

    found = Survey()
    found.walk(jaxpr, [origins(name) for name in names], _Scope())
    return found


def _entering_scan(eqn: JaxprEqn, operands: list[_Origins], depth: int) -> list[_Origins]:
    n_constants, n_carried = _jaxpr.scan_counts(eqn)
    body = _jaxpr.opened(_jaxpr.bodies(eqn)[0])

    def inside(position: int, origin: _Origin) -> _Origin:
        if position < n_constants:
            return origin
        if position < n_constants + n_carried:
            unchanged = body.outvars[position - n_constants] is body.invars[position]
            return origin if unchanged else origin.altered()
        if not origin.axes or origin.axes[0] != len(origin.sliced_by):
            return origin.altered()
        return origin._replace(axes=origin.axes[1:], sliced_by=(*origin.sliced_by, depth))

    return [tuple(inside(i, origin) for origin in origins) for i, origins in enumerate(operands)]


def _passed_on(eqn: JaxprEqn, operands: list[_Origins]) -> _Origins:
    """The kernels in the first result of an equation that is not a product."""
    name = eqn.primitive.name
    if name in _KEEPS_VALUE:
        return operands[0]
    if name == "stop_gradient":
        return ()
    if name == "transpose":
        order = eqn.params["permutation"]
        return tuple(
            origin._replace(axes=origin.axes and tuple(origin.axes[axis] for axis in order))
            for origin in operands[0]
        )
    if name == "concatenate":
        return _joined(eqn, operands)
    # A scaled or reshaped kernel is still followed, to notice a tie. A sum over it is not.
    size = _size(eqn.outvars[0]) if eqn.outvars else 0
    pairs = zip(eqn.invars, operands, strict=True)
    kept = (origin for atom, origins in pairs for origin in origins if _size(atom) == size)
    return tuple({origin.altered(): None for origin in kept})


def _size(atom: Var | Literal) -> int:
    return getattr(_jaxpr.type_of(atom), "size", 0)


def _joined(eqn: JaxprEqn, operands: list[_Origins]) -> _Origins:
    """Kernels side by side, as a recurrent cell puts its gates, each keep a range of columns."""
    axis, start, joined = eqn.params["dimension"], 0, []
    for atom, origins in zip(eqn.invars, operands, strict=True):
        width = _jaxpr.type_of(atom).shape[axis]
        for origin in origins:
            if origin.axes and origin.axes[axis] == len(origin.layer.shape) - 1:
                low, high = origin.columns or (0, width)
                joined.append(origin._replace(columns=(start + low, start + high)))
            else:
                joined.append(origin.altered())
        start += width
    return tuple(joined)


def _layout(eqn: JaxprEqn, operand: int, axes: tuple[int, ...]) -> KernelLayout | None:
    """What a product or look-up does with a kernel's axes, if it is something a layer does."""
    if not axes:
        return None
    numbers, first = eqn.params["dimension_numbers"], min(axes)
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
