"""Computes results such as a masked mean, a root or Dice from what the parts of a batch measure."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal import jaxpr as jaxprs
from flax_extra.step._dependence import Operation, TraceMismatchError, Value, compute, graph_of
from flax_extra.step._pooling import _rules
from flax_extra.step._pooling._analysis import MEAN, Analysis, Found, Key, Results
from flax_extra.step._pooling._kinds import Extreme, Kind, Pooled, Rows, Shared, depends_on_size
from flax_extra.typing import PyTree

T = TypeVar("T")


class Statistic(NamedTuple):
    """What each part measures for a formula: a sum, an extreme, a shared value or its own rows.

    Attributes:
        value: Where it is in the graph of the whole batch.
        kind: How the parts' values combine.
        is_from_data: Whether it reads examples but no weights, so that it can be measured ahead.
    """

    value: Value
    kind: Kind
    is_from_data: bool

    @property
    def degree(self) -> int:
        return getattr(self.kind, "degree", 0) or 0

    def total(self, stacks: Sequence[PyTree], n_rows: Sequence[int]) -> PyTree:
        """Combines the parts' values, which are NumPy's arrays or JAX's.

        Each stack holds, along axis 0, parts that have its `n_rows` each.
        """
        concatenate = np.concatenate if isinstance(stacks[0], np.ndarray) else jnp.concatenate
        if isinstance(self.kind, Rows):
            axis = self.value.row_axis or 0
            by_sweep = [_side_by_side(stack, axis, self.kind.n_sweeps or 1) for stack in stacks]
            joined = concatenate(by_sweep, axis + 1)
            return joined.reshape(*joined.shape[:axis], -1, *joined.shape[axis + 2 :])
        measured = concatenate(stacks)
        if isinstance(self.kind, Extreme):
            return measured.max(0) if self.kind.is_max else measured.min(0)
        if not jnp.issubdtype(self.value.dtype, jnp.inexact):
            if self.degree == 1:
                return measured.sum(0)
            if isinstance(self.kind, Shared):
                return measured[0]
        sizes = np.repeat(n_rows, [len(stack) for stack in stacks])
        factors = (sizes / sizes.sum()) ** (1 - self.degree)
        return (measured * factors.reshape(-1, *[1] * (measured.ndim - 1))).sum(0)


class Formula:
    """The last operations of some results, which start where the examples have been pooled.

    Attributes:
        keys: The results.
        statistics: What the formula needs of each part.
    """

    def __init__(self, analysis: Analysis, keys: Sequence[Key]) -> None:
        self.keys = tuple(keys)
        self._analysis = analysis
        self._kinds = analysis.kinds
        self._results = [analysis.results[key] for key in keys]
        self._unknown = analysis.graph.depending_on(lambda value: value.is_argument)
        self._operations = analysis.graph.leading_to(self._results, self._is_statistic)
        operands = [value for operation in self._operations for value in operation.operands]
        used = list(dict.fromkeys([*operands, *self._results]))
        self.statistics = [self._statistic(value) for value in used if self._is_statistic(value)]
        constants = [value for value in used if value.producer is None]
        self._sizes = [value for value in constants if self._is_size(value)]

    def __call__(self, totals: Sequence[PyTree], sizes: Sequence[float] | None = None) -> Found:
        """Returns the results, for the batch that was traced or for one of other `sizes`."""
        values = [statistic.value for statistic in self.statistics]
        known = dict(zip(values, totals, strict=True))
        if sizes is not None:
            known.update(zip(self._sizes, sizes, strict=True))
        typed = {value: jnp.asarray(array, value.dtype) for value, array in known.items()}
        # Without the context of the trace, since it also runs on one device's share.
        results = compute(self._operations, typed, self._results, jaxprs.bind)
        return self._analysis.as_found(dict(zip(self.keys, map(jnp.asarray, results), strict=True)))

    def totals(self, stacks: Sequence[Sequence[PyTree]], n_rows: Sequence[int]) -> list[PyTree]:
        """Applies `Statistic.total` to each statistic that was measured."""
        by_statistic = zip(self.statistics, *stacks, strict=True)
        return [None if own[0] is None else s.total(own, n_rows) for s, *own in by_statistic]

    def extrapolated(
        self, measured: Sequence[PyTree], share: float, known: Sequence[PyTree] | None
    ) -> list[PyTree]:
        """The totals that are `known`, and the others as if all parts were like this one."""
        totals = []
        for index, statistic in enumerate(self.statistics):
            if known is not None and known[index] is not None:
                totals.append(known[index])
            elif statistic.degree:
                totals.append(measured[index] / share**statistic.degree)
            else:
                totals.append(measured[index])
        return totals

    @property
    def fits_any_size(self) -> bool:
        """Whether the batch's size enters only as counts, such as that of a mean's terms."""
        are_counts = all(self._kinds[v] == Shared(degree=1) and not v.shape for v in self._sizes)
        return are_counts and not any(map(depends_on_size, self._operations))

    def sizes(self, n_rows: int) -> list[float]:
        """The counts in the formula, for a batch of `n_rows`."""
        scale = n_rows / self._analysis.n_rows
        return [float(np.asarray(value.constant)) * scale for value in self._sizes]

    @property
    def outline(self) -> object:
        """What must be equal for the statistics of two formulas to be combined."""
        statistics = []
        for statistic in self.statistics:
            value = statistic.value
            shape = tuple(n for axis, n in enumerate(value.shape) if axis != value.row_axis)
            statistics.append((type(statistic.kind), statistic.degree, value.row_axis, shape))
        return self.keys, tuple(statistics), tuple(op.name for op in self._operations)

    def is_linear(self, name: str) -> bool:
        """Whether it has this result, and that is linear in the sums that depend on the weights.

        It is then the mean of what the parts extrapolate, and needs no second pass.
        """
        live = [s for s in self.statistics if not (s.is_from_data or isinstance(s.kind, Shared))]
        varying = {statistic.value for statistic in live}
        curved = {s.value for s in live if not isinstance(s.kind, Pooled)}
        for operation in self._operations:
            varies = [value in varying for value in operation.operands]
            if not any(varies):
                continue
            varying.update(operation.results)
            is_pooled = all(isinstance(self._kinds[value], Pooled) for value in operation.results)
            keeps_straight = is_pooled or _rules.is_linear(operation, varies)
            if curved.intersection(operation.operands) or not keeps_straight:
                curved.update(operation.results)
        return (MEAN, name) in self.keys and self._analysis.results[MEAN, name] not in curved

    def measure(
        self, function: Callable[[], tuple[Results, T]], *, only_data: bool = False
    ) -> tuple[list[PyTree], T]:
        """Runs the function on a part. Returns the statistics, and the function's second result.

        With `only_data`, it runs no more than the statistics that need no weights, and gives
        `None` for the others.

        Raises:
            TraceMismatchError: If the part's operations are not those of the whole batch.
        """

        def in_order() -> tuple[list[jax.Array], T]:
            results, rest = function()
            return [results[key] for key in self.keys], rest

        values = [statistic.value for statistic in self.statistics]
        if values == self._results and not only_data:
            return in_order()
        jaxpr, rebuild = jaxprs.trace(in_order)
        graph = graph_of(jaxpr)
        results = graph.outputs[: len(self.keys)]
        twins = self._twins(graph.leading_to(results))
        twins.update(zip(self._results, results, strict=True))
        chosen = [s.value for s in self.statistics if s.is_from_data or not only_data]
        if any(value not in twins for value in chosen):
            raise TraceMismatchError
        wanted = [twins[value] for value in chosen] + graph.outputs[len(results) :]
        arrays = compute(graph.leading_to(wanted) if only_data else graph.operations, {}, wanted)
        measured = dict(zip(chosen, map(jnp.asarray, arrays), strict=False))
        _, rest = rebuild([*[jnp.zeros(())] * len(results), *arrays[len(chosen) :]])
        return [measured.get(value) for value in values], rest

    def _twins(self, of_part: Sequence[Operation]) -> dict[Value, Value]:
        """Finds values of the whole batch's graph in a part's.

        With one row, JAX leaves out some broadcasts and reshapes. Operations are then paired among
        those that have the same primitive and types of results.
        """
        of_whole = self._analysis.graph.leading_to(self._results)
        are_alike = [op.name for op in of_whole] == [op.name for op in of_part]
        candidates = _grouped(of_part, by_type=not are_alike)
        in_formula = set(self._operations)
        twins: dict[Value, Value] = {}
        for signature, operations in _grouped(of_whole, by_type=not are_alike).items():
            if len(operations) != len(candidates[signature]):
                continue
            for operation, twin in zip(operations, candidates[signature], strict=True):
                twins.update(zip(operation.results, twin.results, strict=True))
                if operation in in_formula:
                    twins.update(zip(operation.operands, twin.operands, strict=False))
        return twins

    def _is_statistic(self, value: Value) -> bool:
        kind = self._kinds[value]
        if value.has_rows or (value.producer and value.producer.reads_rows):
            return True
        if isinstance(kind, Shared):
            return kind.degree == 0 and value in self._unknown
        return isinstance(kind, Pooled) and value in self._results

    def _statistic(self, value: Value) -> Statistic:
        kind = self._kinds[value]
        is_pooled = isinstance(kind, Pooled | Extreme)
        return Statistic(value, kind, is_pooled and value not in self._analysis.from_weights)

    def _is_size(self, constant: Value) -> bool:
        kind = self._kinds[constant]
        return isinstance(kind, Shared) and kind.degree != 0


def _grouped(operations: Sequence[Operation], *, by_type: bool) -> dict[Hashable, list[Operation]]:
    groups: dict[Hashable, list[Operation]] = defaultdict(list)
    for operation in operations:
        types = tuple((value.shape, value.dtype) for value in operation.results)
        groups[operation.name, types if by_type else ()].append(operation)
    return groups


def _side_by_side(stack: PyTree, axis: int, n_sweeps: int) -> PyTree:
    """Turns `[parts, ..., sweeps * rows, ...]` into `[..., sweeps, parts * rows, ...]`."""
    n_parts, *shape = stack.shape
    before = shape[:axis]
    after = shape[axis + 1 :]
    in_sweeps = stack.reshape(n_parts, math.prod(before) * n_sweeps, -1).swapaxes(0, 1)
    return in_sweeps.reshape(*before, n_sweeps, -1, *after)
