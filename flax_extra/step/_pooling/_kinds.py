"""Finds how each value of a graph depends on the examples of the batch.

It is conservative: an operation that it does not know makes its results `Mixed`. A `degree` is the
power of the batch's size that a value is proportional to: a sum has 1, and a mean has 0.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.jaxpr import scan_counts
from flax_extra.step._dependence import Graph, Operation, TraceMismatchError, Value
from flax_extra.step._pooling import _rules


@dataclass(frozen=True)
class Shared:
    """Depends on no example. Its degree is `None` if it depends on the size in another way."""

    degree: int | None = 0
    is_zero: bool = False


@dataclass(frozen=True)
class Rows:
    """Each example has entries of its own, which depend on no other example.

    Its row axis runs through the examples `n_sweeps` times. `None` fits any arrangement.
    """

    degree: int = 0
    is_zero: bool = False
    n_sweeps: int | None = None


@dataclass(frozen=True)
class RowNumber:
    """Each row's own number, as in `logits[jnp.arange(n), labels]`, in all or some columns."""

    columns: frozenset[int] | None = None


@dataclass(frozen=True)
class Pooled:
    """A sum over the examples, up to a power of their number."""

    degree: int


@dataclass(frozen=True)
class Extreme:
    """The largest or the smallest over the examples."""

    is_max: bool


@dataclass(frozen=True)
class Derived:
    """Any other function of pooled, extreme and shared values."""


@dataclass(frozen=True)
class Mixed:
    """Compares examples, or may. `cause` is the first operation that does."""

    cause: str
    in_model: bool = False


Kind = Shared | Rows | RowNumber | Pooled | Extreme | Derived | Mixed

_PAIRS = "an array whose size is not in proportion to the batch's"
_EXTREMES = {"reduce_max": True, "reduce_or": True, "reduce_min": False, "reduce_and": False}


def kinds_in(graph: Graph, given: Sequence[Kind], n_rows: int) -> dict[Value, Kind]:
    """Returns the kind of every value, from those of the inputs."""
    return _Inference(n_rows).run(graph, given, in_model=False)


class _Inference:
    def __init__(self, n_rows: int) -> None:
        self._n_rows = n_rows

    def run(self, graph: Graph, given: Sequence[Kind], *, in_model: bool) -> dict[Value, Kind]:
        kinds = dict(zip(graph.inputs, given, strict=True))

        def read(value: Value) -> Kind:
            if value not in kinds:
                kinds[value] = _of_constant(value)
            return kinds[value]

        for operation in graph.operations:
            operands = [read(value) for value in operation.operands]
            if in_model or operation.in_model:
                results = self._in_model(operation, operands)
            else:
                results = self._results(operation, operands, in_model=False)
            kinds.update(zip(operation.results, results, strict=True))
        for value in graph.outputs:
            read(value)
        return kinds

    def _in_model(self, operation: Operation, operands: list[Kind]) -> list[Kind]:
        """What a model does with its examples, as BatchNorm does, is each part's own affair."""
        for kind in operands:
            if isinstance(kind, Mixed) and not kind.in_model:
                return [kind] * len(operation.results)

        def excused(value: Value, kind: Kind) -> Kind:
            if value.row_axis is not None:
                return replace(kind, degree=0) if isinstance(kind, Rows) else Rows()
            if value.has_rows:
                return Mixed(_PAIRS, in_model=True)
            return Pooled(0) if isinstance(kind, Mixed) else kind

        kinds = self._results(operation, operands, in_model=True)
        return list(map(excused, operation.results, kinds))

    def _results(self, operation: Operation, operands: list[Kind], *, in_model: bool) -> list[Kind]:
        try:
            bodies = operation.bodies()
            if bodies:
                return self._of_control_flow(operation, bodies, operands, in_model)
        except TraceMismatchError:
            return [Mixed(operation.name, in_model)] * len(operation.results)
        kind = self._of_primitive(operation, operands) if operation.results else None
        return [kind or Mixed(operation.name, in_model)] * len(operation.results)

    def _of_primitive(self, operation: Operation, operands: list[Kind]) -> Kind | None:
        if operation.name == "select_n" and _is_zero(operands[0]):
            return operands[1]
        for kind in operands:
            if isinstance(kind, Mixed):
                return kind
        values = [*operation.operands, *operation.results]
        if not any(value.has_rows for value in values):
            return _without_rows(operation, operands)
        if any(value.has_rows and value.row_axis is None for value in values):
            return Mixed(_PAIRS)
        if any(isinstance(kind, Pooled | Extreme | Derived) for kind in operands):
            return Mixed("a statistic of the batch that is applied to each example")
        if any(isinstance(kind, RowNumber) for kind in operands):
            return _with_row_numbers(operation, operands)
        if operation.name == "iota" and operation.params["dimension"] == values[0].row_axis:
            return RowNumber()

        degree = _degree(operation, operands)
        sweeps = [kind.n_sweeps if isinstance(kind, Rows) else None for kind in operands]
        if degree is None:
            return None
        if all(value.has_rows for value in operation.results):
            n_sweeps = _rules.sweeps_after(operation, sweeps, self._n_rows)
            if n_sweeps == _rules.MIXES:
                return None
            return Rows(degree, _stays_zero(operation, operands), n_sweeps)
        if len(set(sweeps) - {None}) > 1:
            return None
        if operation.name in _EXTREMES:
            return Extreme(_EXTREMES[operation.name])
        is_count = operation.name == "scatter-add" and _is_zero(operands[0])
        if is_count or operation.name in ("reduce_sum", "dot_general"):
            return Pooled(degree + 1)
        return None

    def _of_control_flow(
        self, operation: Operation, bodies: list[Graph], operands: list[Kind], in_model: bool
    ) -> list[Kind]:
        def run(which: int, given: Sequence[Kind]) -> list[Kind]:
            kinds = self.run(bodies[which], given, in_model=in_model)
            return [kinds[value] for value in bodies[which].outputs]

        def settled(
            which: int, before: list[Kind], carry: list[Kind], after: list[Kind]
        ) -> list[Kind]:
            """Runs a loop's body until the kinds that it carries stay the same."""
            while True:
                results = run(which, [*before, *carry, *after])
                joined = list(map(_either, carry, results))
                if joined == carry:
                    return [*carry, *results[len(carry) :]]
                carry = joined

        mixed: list[Kind] = [Mixed(operation.name, in_model)] * len(operation.results)
        if operation.name == "scan":
            n_constants, n_carried = scan_counts(operation.eqn)
            end = n_constants + n_carried
            if operation.params["length"] != operation.doubled_eqn.params["length"]:
                is_map = not n_carried and _maps_rows(operation, operands, n_constants)
                return [Rows()] * len(operation.results) if is_map else mixed
            results = settled(0, operands[:n_constants], operands[n_constants:end], operands[end:])
        elif operation.name == "while":
            first = operation.params["cond_nconsts"]
            second = first + operation.params["body_nconsts"]
            results = settled(1, operands[first:second], operands[second:], [])
            [goes_on] = run(0, [*operands[:first], *results])
            if not (isinstance(goes_on, Shared | Rows) and goes_on.degree == 0):
                return mixed
        elif operation.name == "cond":
            branches = [run(which, operands[1:]) for which in range(len(bodies))]
            results = [functools.reduce(_either, kinds) for kinds in zip(*branches, strict=True)]
            if isinstance(operands[0], Mixed):
                return mixed
            if not (isinstance(operands[0], Shared) and operands[0].degree == 0):
                results = [kind if isinstance(kind, Mixed) else Derived() for kind in results]
        else:
            results = run(0, operands)
        if not any(value.has_rows for value in [*operation.operands, *operation.results]):
            return results
        # The sums behind such a result are out of reach in there.
        return [mixed[0] if kind in (Derived(), Shared(None)) else kind for kind in results]


def depends_on_size(operation: Operation) -> bool:
    """Whether a function inside the operation holds a constant that depends on the batch's size."""
    for body in operation.bodies():
        values = [value for inner in body.operations for value in inner.operands]
        constants = (value for value in [*values, *body.outputs] if value.constant is not None)
        if any(_of_constant(value) not in (Shared(), Shared(0, True)) for value in constants):
            return True
        if any(map(depends_on_size, body.operations)):
            return True
    return False


def _of_constant(value: Value) -> Kind:
    if value.is_argument or jnp.issubdtype(value.dtype, jax.dtypes.extended):
        return Mixed("an array from outside") if value.has_rows else Shared()
    if value.shape and value.constant is value.doubled_constant:
        return Shared()
    first = np.asarray(value.constant)
    second = np.asarray(value.doubled_constant)
    if value.has_rows:
        if value.row_axis is not None and len(np.unique([*first.flat, *second.flat])) == 1:
            return Rows(is_zero=not first.any())
        counts_up = second.size == len(second) and (second.ravel() == np.arange(second.size)).all()
        return RowNumber() if counts_up else Mixed("a constant with an entry for each example")
    if first.tobytes() == second.tobytes():
        return Shared(is_zero=not first.any())
    for degree in (1, -1):
        if np.allclose(second, first * 2.0**degree, rtol=1e-6, atol=0):
            return Shared(degree)
    return Shared(None)


def _without_rows(operation: Operation, operands: list[Kind]) -> Kind | None:
    if operation.name in _rules.COLLECTIVES:
        if operands == [Shared()] or (operation.name == "psum" and operands == [Pooled(0)]):
            return operands[0]
        return None
    degree = _degree(operation, operands)
    varies = [not isinstance(kind, Shared) for kind in operands]
    if not any(varies):
        return Shared(degree, _stays_zero(operation, operands))
    if degree is not None and _rules.is_linear(operation, varies):
        return Pooled(degree)
    return Derived()


def _with_row_numbers(operation: Operation, operands: list[Kind]) -> Kind | None:
    """Follows the rows' numbers to a look-up in which each row finds its own entries."""
    name = operation.name
    if name in ("convert_element_type", "broadcast_in_dim", "reshape") and operands == [
        RowNumber()
    ]:
        lengths = {v.shape[v.row_axis or 0] for v in [*operation.operands, *operation.results]}
        return RowNumber() if len(lengths) == 1 and operation.results[0].has_rows else None
    if name == "lt" and operands[0] == RowNumber() and _is_zero(operands[1]):
        return Rows(is_zero=True)  # JAX asks this, to wrap a negative index.
    if name == "random_fold_in":
        return Rows()
    if name == "concatenate" and all(value.shape[-1] == 1 for value in operation.operands):
        columns = frozenset(i for i, kind in enumerate(operands) if kind == RowNumber())
        is_last = operation.params["dimension"] == len(operation.results[0].shape) - 1
        return RowNumber(columns) if is_last else None
    if name == "gather" or name.startswith("scatter"):
        array, indices, *updates = operands
        if isinstance(array, Rows) and isinstance(indices, RowNumber):
            are_plain = all(
                isinstance(kind, Rows) and not kind.degree for kind in [array, *updates]
            )
            if are_plain and _rules.indexes_own_rows(operation, indices.columns):
                return Rows(n_sweeps=array.n_sweeps)
    return None


def _maps_rows(scan: Operation, operands: list[Kind], n_constants: int) -> bool:
    """Whether a scan along the row axis is a map, as `jax.lax.map` over the examples is."""
    are_shared = all(isinstance(k, Shared) and k.degree == 0 for k in operands[:n_constants])
    are_rows = all(isinstance(k, Rows) and k.degree == 0 for k in operands[n_constants:])
    return are_shared and are_rows and not depends_on_size(scan)


def _degree(operation: Operation, operands: list[Kind]) -> int | None:
    degrees: list[int] = []
    for kind in operands:
        if not isinstance(kind, Shared | Rows | Pooled) or kind.degree is None:
            return None
        degrees.append(kind.degree)
    if not any(degrees):
        return 0
    if operation.name in ("mul", "dot_general"):
        return sum(degrees)
    if _rules.is_true_division(operation):
        return degrees[0] - degrees[1]
    terms = _rules.linear_operands(operation)
    if any(degree for index, degree in enumerate(degrees) if index not in terms):
        return None
    # Zero has any degree.
    of_terms = {degrees[index] for index in terms if not _is_zero(operands[index])}
    return of_terms.pop() if len(of_terms) == 1 else None


def _either(first: Kind, second: Kind) -> Kind:
    """The kind of a value that may have either kind."""
    if first == second or isinstance(first, Mixed):
        return first
    if isinstance(second, Mixed):
        return second
    if isinstance(first, RowNumber) or isinstance(second, RowNumber):
        return Mixed("the numbers of the rows")
    if isinstance(first, Rows) and isinstance(second, Rows):
        degrees = {kind.degree for kind in (first, second) if not kind.is_zero} or {0}
        sweeps = {first.n_sweeps, second.n_sweeps} - {None}
        if len(degrees) > 1 or len(sweeps) > 1:
            return Mixed("a loop or a conditional")
        return Rows(degrees.pop(), first.is_zero and second.is_zero, next(iter(sweeps), None))
    if not (isinstance(first, Shared | Pooled) and isinstance(second, Shared | Pooled)):
        return Derived()
    powers = {kind.degree for kind in (first, second) if not _is_zero(kind)} or {0}
    degree = powers.pop() if len(powers) == 1 else None
    if isinstance(first, Shared) and isinstance(second, Shared):
        return Shared(degree)
    return Derived() if degree is None else Pooled(degree)


def _is_zero(kind: Kind) -> bool:
    return isinstance(kind, Shared | Rows) and kind.is_zero


def _stays_zero(operation: Operation, operands: list[Kind]) -> bool:
    terms = _rules.linear_operands(operation)
    return bool(terms) and all(_is_zero(operands[index]) for index in terms)
