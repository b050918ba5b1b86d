"""A traced function as a flat graph, in which one can ask what a value depends on.

A graph can pair two traces of one function, on a batch and on one with twice the rows. Whatever
differs between them depends on the batch's size, which shows the axis of examples in every array.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax

from flax_extra._internal import jaxpr as jaxprs
from flax_extra._internal.jax_internals import JaxprEqn, Literal, Var
from flax_extra.typing import PyTree

T = TypeVar("T")

MODEL_CALL = "flax_extra_model"
"""The name of the call that `as_model_call` traces."""


class TraceMismatchError(Exception):
    """Two traces of one function do not have the same operations."""


@dataclass(eq=False)
class Value:
    """An array in a graph. The `doubled_` fields describe it in the second trace."""

    shape: tuple[int, ...]
    doubled_shape: tuple[int, ...]
    dtype: Any
    constant: PyTree = None
    doubled_constant: PyTree = None
    producer: "Operation | None" = field(default=None, repr=False)

    @property
    def has_rows(self) -> bool:
        return self.shape != self.doubled_shape

    @property
    def row_axis(self) -> int | None:
        """The axis that grows with the batch, if exactly one does, and in proportion."""
        sizes = zip(self.shape, self.doubled_shape, strict=False)
        growing = [axis for axis, (size, doubled) in enumerate(sizes) if size != doubled]
        if len(growing) == 1 and self.doubled_shape[growing[0]] == 2 * self.shape[growing[0]]:
            return growing[0]
        return None

    @property
    def is_argument(self) -> bool:
        """Whether it comes from outside, and is not known while tracing."""
        is_known = self.constant is not None and not isinstance(self.constant, jax.core.Tracer)
        return self.producer is None and not is_known


@dataclass(eq=False)
class Operation:
    """An equation. It is `in_model` if a model's outputs for its examples are computed from it."""

    eqn: JaxprEqn
    doubled_eqn: JaxprEqn
    operands: list[Value]
    results: list[Value]
    in_model: bool = False

    @property
    def name(self) -> str:
        return str(self.eqn.primitive.name)

    @property
    def params(self) -> Mapping[str, Any]:
        return self.eqn.params

    @property
    def reads_rows(self) -> bool:
        return any(value.has_rows for value in self.operands)

    def bodies(self) -> "list[Graph]":
        """The graphs of a loop's, a conditional's or a custom derivative's inner functions."""
        pairs = zip(jaxprs.bodies(self.eqn), jaxprs.bodies(self.doubled_eqn), strict=True)
        return [graph_of(body, doubled) for body, doubled in pairs]


class Graph(NamedTuple):
    """Operations in the order of their execution, with every `jit` inlined."""

    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]
    model_outputs: list[Value]

    def leading_to(
        self, wanted: Iterable[Value], stops_at: Callable[[Value], bool] = lambda _: False
    ) -> list[Operation]:
        """The operations that `wanted` are computed from, given the values that it `stops_at`."""
        needed = {value for value in wanted if not stops_at(value)}
        found = []
        for operation in reversed(self.operations):
            if needed.intersection(operation.results):
                found.append(operation)
                needed.update(value for value in operation.operands if not stops_at(value))
        return found[::-1]

    def depending_on(self, is_source: Callable[[Value], bool]) -> set[Value]:
        """The sources among the operands, and all that is computed from them."""
        found = set(filter(is_source, [*self.inputs, *self.outputs]))
        for operation in self.operations:
            found.update(filter(is_source, operation.operands))
            if found.intersection(operation.operands):
                found.update(operation.results)
        return found


def graph_of(jaxpr: jaxprs.Jaxpr, doubled: jaxprs.Jaxpr | None = None) -> Graph:
    """Returns the graph of one trace, or of a pair.

    Raises:
        TraceMismatchError: If the traces differ in more than their shapes and constants.
    """
    doubled = jaxpr if doubled is None else doubled
    if not _are_alike(jaxpr, doubled):
        raise TraceMismatchError
    variables = zip(jaxprs.opened(jaxpr).invars, jaxprs.opened(doubled).invars, strict=True)
    graph = Graph([_value(*pair) for pair in variables], [], [], [])
    graph.outputs.extend(_inline(graph, jaxpr, doubled, graph.inputs))
    return graph


def compute(
    operations: Sequence[Operation],
    known: Mapping[Value, PyTree],
    wanted: Sequence[Value],
    apply: Callable[..., Sequence[jax.Array]] = jaxprs.bind_in_context,
) -> list[jax.Array]:
    """Runs `operations` from the `known` values and the constants, and returns those `wanted`."""
    arrays: dict[Value, PyTree] = {}

    def read(value: Value) -> PyTree:
        return known[value] if value in known else arrays.get(value, value.constant)

    for operation in operations:
        results = apply(operation.eqn, *map(read, operation.operands))
        arrays.update(zip(operation.results, results, strict=True))
    return [read(value) for value in wanted]


def as_model_call(call: Callable[[], T]) -> T:
    """Traces `call()` so that a graph knows its operations for the model's."""
    leaves: list[PyTree] = []
    structures = []

    def flax_extra_model() -> list[jax.Array]:
        flat, structure = jax.tree.flatten(call())
        leaves.extend(flat)
        structures.append(structure)
        return [leaf for leaf in flat if isinstance(leaf, jax.Array)]

    arrays = iter(jax.jit(flax_extra_model)())
    flat = [next(arrays) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
    result: T = jax.tree.unflatten(structures[0], flat)
    return result


def _inline(
    graph: Graph, jaxpr: jaxprs.Jaxpr, doubled: jaxprs.Jaxpr, arguments: Sequence[Value]
) -> list[Value]:
    """Adds a pair's operations to `graph`, and returns their results."""
    first = jaxprs.opened(jaxpr)
    second = jaxprs.opened(doubled)
    values = dict(zip(first.invars, arguments, strict=True))
    constants = dict(zip(first.constvars, getattr(jaxpr, "consts", ()), strict=True))
    doubled_constants = dict(zip(second.constvars, getattr(doubled, "consts", ()), strict=True))

    def read(atom: Var | Literal, twin: Var | Literal) -> Value:
        if not isinstance(atom, Literal) and atom in values:
            return values[atom]
        value = _value(atom, twin)
        value.constant = atom.val if isinstance(atom, Literal) else constants[atom]
        is_literal = isinstance(twin, Literal)
        value.doubled_constant = twin.val if is_literal else doubled_constants.get(twin)  # type: ignore[union-attr]
        return value

    for eqn, twin in zip(first.eqns, second.eqns, strict=True):
        operands = list(map(read, eqn.invars, twin.invars))
        start = len(graph.operations)
        inner = jaxprs.bodies(eqn) + jaxprs.bodies(twin)
        if eqn.primitive.name in ("jit", "closed_call") and _are_alike(*inner):
            results = _inline(graph, inner[0], inner[1], operands)
        else:
            results = list(map(_value, eqn.outvars, twin.outvars))
            graph.operations.append(Operation(eqn, twin, operands, results))
            for result in results:
                result.producer = graph.operations[-1]
        if eqn.params.get("name") == MODEL_CALL:
            _mark_model(graph, graph.operations[start:], results)
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, first.outvars, second.outvars))


def _mark_model(graph: Graph, operations: Collection[Operation], results: list[Value]) -> None:
    with_rows = [value for value in results if value.has_rows]
    graph.model_outputs.extend(with_rows)
    for operation in set(operations).intersection(graph.leading_to(with_rows)):
        operation.in_model = True


def _value(atom: Var | Literal, twin: Var | Literal) -> Value:
    own = jaxprs.type_of(atom)
    doubled_shape = getattr(jaxprs.type_of(twin), "shape", ())
    return Value(getattr(own, "shape", ()), doubled_shape, getattr(own, "dtype", None))


def _are_alike(jaxpr: jaxprs.Jaxpr, doubled: jaxprs.Jaxpr) -> bool:
    def outline(jaxpr: jaxprs.Jaxpr) -> list[tuple[object, int, int]]:
        inner = jaxprs.opened(jaxpr)
        steps = [(eqn.primitive, len(eqn.invars), len(eqn.outvars)) for eqn in inner.eqns]
        return [(None, len(inner.invars), len(inner.outvars)), *steps]

    return outline(jaxpr) == outline(doubled)
