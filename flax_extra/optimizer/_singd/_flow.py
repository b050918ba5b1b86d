"""Follows the parameters through a jaxpr, to the products, look-ups and sums that they enter."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flax_extra._internal import jaxpr as _jaxpr
from flax_extra._internal.jax_internals import ClosedJaxpr, JaxprEqn, Literal, Var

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
_REARRANGES = frozenset({"broadcast_in_dim", "reshape", "squeeze"})


class JoinedPart(NamedTuple):
    """An array's part of several that were joined along its `axis`."""

    axis: int
    start: int
    stop: int


class ParamOrigin(NamedTuple):
    """Says that a value holds a parameter.

    Attributes:
        name: The parameter's path.
        axes: For each of the value's axes, the parameter's axis that it is. It is None once the
            parameter was reshaped or altered.
        columns: Its part of the value, if it was joined to others.
        sliced_by: The depths of the scans that took a leading axis each.
        is_altered: Whether the entries are no longer the parameter's own.
    """

    name: str
    axes: tuple[int, ...] | None
    columns: JoinedPart | None = None
    sliced_by: tuple[int, ...] = ()
    is_altered: bool = False

    def altered(self) -> "ParamOrigin":
        return ParamOrigin(self.name, None, is_altered=True)


_Origins = tuple[ParamOrigin, ...]


class Scope(NamedTuple):
    """Where an equation is, and what encloses it."""

    site: _jaxpr.Site = ()
    lengths: tuple[int, ...] = ()  # Of the scans, from the outside in.
    is_tap_costly: bool = False  # Under `remat`, or a `custom_vjp` whose quicker rules a tap drops.
    is_backward: bool = False  # In a backward pass of the loss's own, from a `jax.grad` inside it.

    def at(self, index: int, eqn: JaxprEqn) -> "Scope":
        name = eqn.primitive.name
        return Scope(
            (*self.site, index),
            (*self.lengths, eqn.params["length"]) if name == "scan" else self.lengths,
            self.is_tap_costly or name in ("remat2", "custom_vjp_call"),
            self.is_backward or "transpose(" in str(eqn.source_info.name_stack),
        )

    def in_body(self, which: int) -> "Scope":
        return self._replace(site=(*self.site, which))


class Contact(NamedTuple):
    """A product or a look-up, one of whose two operands holds a parameter.

    `facing` names the parameters that are the other operand, as they are stored or transposed.
    """

    origin: ParamOrigin
    eqn: JaxprEqn
    operand: int
    scope: Scope
    facing: tuple[str, ...]


class _Held(NamedTuple):
    """The parameters in a value, and the kernels whose products it is a sum of."""

    origins: tuple[ParamOrigin, ...] = ()
    products: tuple[ParamOrigin, ...] = ()


@dataclass
class Flow:
    """What a computation does with its parameters.

    Attributes:
        contacts: The products and look-ups, in order.
        addends: Pairs of a kernel and a parameter that is added to its product, in order.
        hidden: The parameters that enter a product which cannot be reached.
    """

    contacts: list[Contact] = field(default_factory=list)
    addends: list[tuple[ParamOrigin, ParamOrigin]] = field(default_factory=list)
    hidden: set[str] = field(default_factory=set)

    def walk(self, jaxpr: ClosedJaxpr, given: Sequence[_Held], scope: Scope) -> list[_Held]:
        """Records what happens in a jaxpr, and returns what its results hold."""
        inner = _jaxpr.opened(jaxpr)
        held = dict(zip(inner.invars, given, strict=True))

        def read(atom: Var | Literal) -> _Held:
            return _Held() if isinstance(atom, Literal) else held.get(atom, _Held())

        for index, eqn in enumerate(inner.eqns):
            operands = [read(atom) for atom in eqn.invars]
            if any(operand.origins or operand.products for operand in operands):
                results = self._visit(eqn, operands, scope.at(index, eqn))
                held.update(zip(eqn.outvars, results, strict=False))
        return [read(atom) for atom in inner.outvars]

    def _visit(self, eqn: JaxprEqn, operands: list[_Held], scope: Scope) -> list[_Held]:
        name = eqn.primitive.name
        bodies = _jaxpr.bodies(eqn)
        origins = [operand.origins for operand in operands]
        if name in ("dot_general", "conv_general_dilated", "gather"):
            return [_Held(products=self._meet(eqn, origins, scope))]
        if name == "scan":
            inside = _entering_scan(eqn, origins, len(scope.lengths) - 1)
            self.walk(bodies[0], [_Held(each) for each in inside], scope.in_body(0))
        elif name == "cond":
            for which, branch in enumerate(bodies):
                self.walk(branch, operands[1:], scope.in_body(which))
        elif bodies and name != "while" and not _jaxpr.is_opaque(eqn):
            return self.walk(bodies[0], operands, scope.in_body(0))
        elif _jaxpr.holds_product(eqn):
            self.hidden.update(origin.name for each in origins for origin in each)
        else:
            return [_Held(_passed_on(eqn, origins), self._summed(eqn, operands))]
        return []

    def _meet(self, eqn: JaxprEqn, operands: list[_Origins], scope: Scope) -> _Origins:
        """Records a product or a look-up, and returns its kernels."""
        intact = [tuple(origin for origin in origins if origin.axes) for origins in operands]
        for position, origins in enumerate(operands):
            facing = tuple(origin.name for origin in intact[1 - position])
            self.contacts += [Contact(origin, eqn, position, scope, facing) for origin in origins]
        return intact[0] + intact[1]

    def _summed(self, eqn: JaxprEqn, operands: list[_Held]) -> _Origins:
        """Records what is added to a product, and returns the products in the result."""
        name = eqn.primitive.name
        if name in _KEEPS_VALUE | _REARRANGES | {"transpose"}:
            return operands[0].products
        if name != "add":
            return ()
        for one, other in (operands, operands[::-1]):
            addends = [origin for origin in other.origins if not origin.is_altered]
            # A bias is usually written after its own product, so the last one comes first.
            self.addends += itertools.product(reversed(one.products), addends)
        return tuple(dict.fromkeys(operands[0].products + operands[1].products))


def follow(jaxpr: ClosedJaxpr, ranks: Mapping[str, int]) -> Flow:
    """Follows a jaxpr's arguments, which are parameters of these names and ranks."""
    origins = [ParamOrigin(name, tuple(range(rank))) for name, rank in ranks.items()]
    flow = Flow()
    flow.walk(jaxpr, [_Held((origin,)) for origin in origins], Scope())
    return flow


def _entering_scan(eqn: JaxprEqn, operands: list[_Origins], depth: int) -> list[_Origins]:
    n_constants, n_carried = _jaxpr.scan_counts(eqn)
    body = _jaxpr.opened(_jaxpr.bodies(eqn)[0])

    def inside(position: int, origin: ParamOrigin) -> ParamOrigin:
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
    """The parameters in the first result of an equation that is not a product."""
    name = eqn.primitive.name
    if name in _KEEPS_VALUE:
        return operands[0]
    if name in _REARRANGES:
        return tuple(origin._replace(axes=None) for origin in operands[0])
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
    # A scaled kernel is still followed, to notice a tie. A sum over it is not.
    size = _size(eqn.outvars[0]) if eqn.outvars else 0
    pairs = zip(eqn.invars, operands, strict=True)
    kept = (origin for atom, origins in pairs for origin in origins if _size(atom) == size)
    return tuple({origin.altered(): None for origin in kept})


def _size(atom: Var | Literal) -> int:
    return getattr(_jaxpr.type_of(atom), "size", 0)


def _joined(eqn: JaxprEqn, operands: list[_Origins]) -> _Origins:
    """Arrays side by side, as a recurrent cell puts its gates, each keep a range of columns."""
    dimension = eqn.params["dimension"]
    offset = 0
    joined = []
    for atom, origins in zip(eqn.invars, operands, strict=True):
        width = _jaxpr.type_of(atom).shape[dimension]
        for origin in origins:
            if not origin.axes:
                joined.append(origin.altered())
                continue
            axis, start, stop = origin.columns or (origin.axes[dimension], 0, width)
            moved = origin._replace(columns=JoinedPart(axis, offset + start, offset + stop))
            joined.append(moved if axis == origin.axes[dimension] else origin.altered())
        offset += width
    return tuple(joined)
