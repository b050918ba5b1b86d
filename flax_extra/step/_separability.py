"""Proves how a function of a batch follows from the batch's parts."""

import enum
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra.step import _row_rules
from flax_extra.step._dependence import Value, graph_of
from flax_extra.step._row_kinds import Kind, Mixed, Pooled, Position, Rows, Shared, kinds_in
from flax_extra.typing import PyTree

ResultKey = tuple[str, str]
Results = dict[ResultKey, jax.Array]
# The largest `x` for which `sum / (count + x)` counts as a guard against a count of zero.
_LARGEST_EPSILON = 1e-7


class Law(enum.Enum):
    """How a result for the whole batch follows from its parts."""

    MEAN = enum.auto()  # The parts' results, averaged by their rows.
    SUM = enum.auto()  # The parts' results, added.
    ROWS = enum.auto()  # The parts' results, side by side.
    FORMULA = enum.auto()  # A function of sums over the parts.
    UNKNOWN = enum.auto()


def with_rows(batch: Batch, n_rows: int) -> Batch:
    """The shapes of a batch like this one, of `n_rows` examples."""

    def resized(leaf: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((n_rows, *leaf.shape[1:]), leaf.dtype)

    return batch.map_rows(resized, lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))


class Separation:
    """What two traces of `function(weights, batch)` show of its results. It computes nothing.

    Attributes:
        n_rows: The size of the batch that `graph` is for. It is that of `batch`, but at least 2,
            since JAX leaves operations out for an axis of size 1.
        graph: The function's operations.
        results: The value of each result.
        kinds: How each value depends on the examples.

    Raises:
        TraceMismatchError: If the function's operations depend on the batch's size.
    """

    def __init__(
        self, function: Callable[[PyTree, Batch], Results], weights: PyTree, batch: Batch
    ) -> None:
        self.n_rows = max(batch.n_rows, 2)
        trace = jax.make_jaxpr(function, return_shape=True)
        jaxpr, shapes = trace(weights, with_rows(batch, self.n_rows))
        doubled, _ = trace(weights, with_rows(batch, 2 * self.n_rows))
        self.graph = graph = graph_of(jaxpr, doubled)
        self.results = dict(zip(sorted(shapes), graph.outputs, strict=True))
        self._weights = set(graph.inputs[: len(jax.tree.leaves(weights))])
        given: list[Kind] = [Rows(n_sweeps=1) if v.has_rows else Shared() for v in graph.inputs]
        self.kinds = kinds_in(graph, given, self.n_rows)

    @functools.cached_property
    def from_weights(self) -> set[Value]:
        """The values that depend on the weights. The others follow from the data alone."""
        return self.graph.depending_on(self._weights.__contains__)

    def law(self, key: ResultKey) -> Law:
        match self.kinds[self.results[key]]:
            case Shared(degree=0) | Pooled(degree=0):
                return Law.MEAN
            case Shared(degree=1) | Pooled(degree=1):
                return Law.SUM
            case Rows(degree=0):
                return Law.ROWS
            case Rows() | Position() | Mixed():
                return Law.UNKNOWN
        return Law.FORMULA

    def cause(self, key: ResultKey) -> str:
        """Names the operation that keeps a result from separating."""
        kind = self.kinds[self.results[key]]
        return kind.cause if isinstance(kind, Mixed) else "the size of the batch"

    def reads_examples(self, key: ResultKey) -> bool:
        return not isinstance(self.kinds[self.results[key]], Shared)

    def combines_devices(self, key: ResultKey) -> bool:
        """Whether a result comes from a collective, other than one between the model's layers."""
        result = [self.results[key]]
        operations = [op for op in self.graph.leading_to(result) if not op.in_model]
        operations += self.graph.leading_to(result, lambda value: value.has_rows)
        return any(operation.name in _row_rules.COLLECTIVES for operation in operations)

    def is_weighted_mean(self, mean: ResultKey, weight: ResultKey) -> bool:
        """Whether the parts' `mean`s, averaged by their `weight`s, give the whole batch's."""
        count = self.results[weight]
        if self.law(weight) is not Law.SUM:
            return False
        if isinstance(self.kinds[count], Shared):
            return self.law(mean) is Law.MEAN
        return self._is_sum_over(self.results[mean], count)

    def _is_sum_over(self, value: Value, count: Value) -> bool:
        kind = self.kinds[value]
        operation = value.producer
        if isinstance(kind, Shared):
            return kind.degree == 0
        if operation is None or any(operand.has_rows for operand in operation.operands):
            return False
        operands = operation.operands
        if _row_rules.is_true_division(operation) and self.kinds[operands[0]] == Pooled(1):
            return _are_same(self._unguarded(operands[1]), count)
        if operation.name == "select_n" and _asks_if_empty(operands[0], count):
            return all(self._is_sum_over(case, count) for case in operands[1:])
        varies = [not isinstance(self.kinds[operand], Shared) for operand in operands]
        is_linear = _row_rules.is_linear(operation, varies)
        return is_linear and all(self._is_sum_over(operand, count) for operand in operands)

    def _unguarded(self, divisor: Value) -> Value:
        """Takes `maximum(count, 1)` and `count + 1e-8` for `count`, where no weight can tell."""
        divisor = _uncast(divisor)
        operation = divisor.producer
        if operation is None or operation.name not in ("max", "add"):
            return divisor
        for count, guard in (operation.operands, operation.operands[::-1]):
            is_whole = jnp.issubdtype(_uncast(count).dtype, jnp.integer)
            limit = 1 if operation.name == "max" and is_whole else _LARGEST_EPSILON
            if 0 <= _number(guard) <= limit:
                return count
        return divisor


def _uncast(value: Value) -> Value:
    """Goes back through the operations that change no number."""
    while (operation := value.producer) is not None:
        is_cast = operation.name == "convert_element_type" and _row_rules.linear_operands(operation)
        if not (is_cast or operation.name == "stop_gradient"):
            break
        value = operation.operands[0]
    return value


def _number(value: Value) -> float:
    """The value of a real, scalar constant, or else NaN."""
    value = _uncast(value)
    if value.producer or value.is_argument or value.shape or np.iscomplexobj(value.constant):
        return np.nan
    return float(np.asarray(value.constant))


def _asks_if_empty(condition: Value, count: Value) -> bool:
    operation = condition.producer
    if operation is None or operation.name not in ("eq", "ne", "gt"):
        return False
    return _number(operation.operands[1]) == 0 and _are_same(operation.operands[0], count)


def _are_same(first: Value, second: Value) -> bool:
    """Whether two values are computed alike, as those of two calls of `mask.sum()` are."""
    pending: list[Sequence[Value]] = [(first, second)]
    seen = set()
    while pending:
        one, other = map(_uncast, pending.pop())
        if one is other or (one, other) in seen or _number(one) == _number(other):
            continue
        seen.add((one, other))
        a, b = one.producer, other.producer
        if a is None or b is None or a.name != b.name or str(a.params) != str(b.params):
            return False
        if len(a.operands) != len(b.operands) or a.results.index(one) != b.results.index(other):
            return False
        pending.extend(zip(a.operands, b.operands, strict=True))
    return True
