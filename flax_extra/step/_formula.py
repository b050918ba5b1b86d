"""Computes results such as a masked mean, a root or Dice from sums over the parts of a batch."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal import jaxpr as jaxprs
from flax_extra.step import _row_rules
from flax_extra.step._dependence import (
    Graph,
    Operation,
    TraceMismatchError,
    Value,
    compute,
    graph_of,
)
from flax_extra.step._row_kinds import Extreme, Pooled, Shared, depends_on_size
from flax_extra.step._separability import ResultKey, Results, Separation
from flax_extra.typing import PyTree

T = TypeVar("T")


class Statistic(NamedTuple):
    """Something that each part measures, and that a formula is a function of.

    Attributes:
        value: Where it is in the graph of the whole batch.
        kind: How the parts' values combine.
        is_from_data: Whether it reads examples but no weights, so that it can be measured ahead.
    """

    value: Value
    kind: Shared | Pooled | Extreme
    is_from_data: bool

    def total(self, measured: PyTree, shares: PyTree) -> PyTree:
        """Combines the values of parts that have these `shares` of the rows, along axis 0.

        It takes NumPy's arrays or JAX's.
        """
        if isinstance(self.kind, Extreme):
            return measured.max(0) if self.kind.is_max else measured.min(0)
        if isinstance(self.kind, Shared) and not jnp.issubdtype(self.value.dtype, jnp.inexact):
            return measured[0]
        if self.kind.degree == 1:
            return measured.sum(0)
        factors = shares ** (1 - (self.kind.degree or 0))
        return (measured * factors.reshape(-1, *[1] * (measured.ndim - 1))).sum(0)

    def extrapolated(self, measured: jax.Array, share: float) -> jax.Array:
        """The whole batch's value, if all its parts were like this one."""
        degree = self.kind.degree if isinstance(self.kind, Pooled) else 0
        return measured * share**-degree if degree else measured


class Formula:
    """The last operations of some results, which start where the examples have been pooled.

    Attributes:
        keys: The results.
        statistics: What the formula needs of each part.
    """

    def __init__(self, separation: Separation, keys: Sequence[ResultKey]) -> None:
        self.keys = tuple(keys)
        self._separation = separation
        self._results = [separation.results[key] for key in keys]
        graph = separation.graph
        self._unknown = graph.depending_on(lambda value: value.is_argument)
        self._operations = graph.leading_to(self._results, self._is_statistic)
        operands = [value for operation in self._operations for value in operation.operands]
        used = list(dict.fromkeys([*operands, *self._results]))
        self.statistics = [self._statistic(value) for value in used if self._is_statistic(value)]
        constants = (value for value in used if value.producer is None and not value.is_argument)
        self._sizes = [value for value in constants if self._degree(value) != 0]

    def __call__(
        self,
        totals: Sequence[PyTree],
        *,
        keys: Sequence[ResultKey] = (),
        sizes: Sequence[float] | None = None,
    ) -> Results:
        """Returns all results or some, for the batch that was traced or for one of other sizes."""
        values = [statistic.value for statistic in self.statistics]
        known = dict(zip(values, totals, strict=True))
        if sizes is not None:
            known.update(zip(self._sizes, sizes, strict=True))
        typed = {value: jnp.asarray(array, value.dtype) for value, array in known.items()}
        keys = keys or self.keys
        wanted = [self._separation.results[key] for key in keys]
        operations = self._separation.graph.leading_to(wanted, self._is_statistic)
        # Without the context of the trace, since it also runs on one device's share.
        results = compute(operations, typed, wanted, jaxprs.bind)
        return dict(zip(keys, map(jnp.asarray, results), strict=True))

    @property
    def fits_any_size(self) -> bool:
        """Whether the batch's size enters only as counts, such as that of a mean's terms."""
        are_counts = all(self._degree(value) == 1 and not value.shape for value in self._sizes)
        return are_counts and not any(map(depends_on_size, self._operations))

    @property
    def outline(self) -> Hashable:
        """What must be equal for the statistics of two formulas to be combined."""
        statistics = tuple((s.kind, s.value.shape) for s in self.statistics)
        return self.keys, statistics, tuple(operation.name for operation in self._operations)

    def sizes(self, n_rows: int) -> list[float]:
        """The counts in the formula, for a batch of `n_rows`."""
        scale = n_rows / self._separation.n_rows
        return [float(np.asarray(value.constant)) * scale for value in self._sizes]

    def is_linear(self, key: ResultKey) -> bool:
        """Whether a result is linear in the sums that depend on the weights.

        It is then the mean of what the parts extrapolate, and needs no second pass.
        """
        live = [s for s in self.statistics if not (s.is_from_data or isinstance(s.kind, Shared))]
        varying = {statistic.value for statistic in live}
        curved = {s.value for s in live if isinstance(s.kind, Extreme)}
        for operation in self._operations:
            varies = [value in varying for value in operation.operands]
            if not any(varies):
                continue
            varying.update(operation.results)
            is_pooled = all(
                isinstance(self._separation.kinds[v], Pooled) for v in operation.results
            )
            keeps_straight = is_pooled or _row_rules.is_linear(operation, varies)
            if curved.intersection(operation.operands) or not keeps_straight:
                curved.update(operation.results)
        return self._separation.results[key] not in curved

    def measure(
        self, function: Callable[[], tuple[Results, T]], *, only_data: bool = False
    ) -> tuple[list[PyTree], T]:
        """Runs the function on a part, as far as the statistics and its second result need.

        With `only_data`, a statistic that depends on the weights is `None`.

        Raises:
            TraceMismatchError: If the part's operations are not those of the whole batch.
        """

        def in_order() -> tuple[list[jax.Array], T]:
            results, rest = function()
            return [jnp.asarray(results[key]) for key in self.keys], rest

        jaxpr, rebuild = jaxprs.trace(in_order)
        graph = graph_of(jaxpr)
        results = graph.outputs[: len(self.keys)]
        twins = self._twins(graph, results)
        chosen = [s for s in self.statistics if s.is_from_data or not only_data]
        if any(statistic.value not in twins for statistic in chosen):
            raise TraceMismatchError
        wanted = [twins[statistic.value] for statistic in chosen] + graph.outputs[len(results) :]
        arrays = compute(graph.leading_to(wanted), {}, wanted)
        measured = dict(zip((s.value for s in chosen), map(jnp.asarray, arrays), strict=False))
        _, rest = rebuild([*[jnp.zeros(())] * len(results), *arrays[len(chosen) :]])
        return [measured.get(statistic.value) for statistic in self.statistics], rest

    def _twins(self, part: Graph, results: list[Value]) -> dict[Value, Value]:
        """Finds values of the whole batch's graph in a part's.

        The graphs need not be alike: with one row, JAX leaves out some broadcasts and reshapes. So
        operations are paired among those that have the same primitive and types of results.
        """
        of_whole = _by_signature(self._separation.graph.leading_to(self._results))
        of_part = _by_signature(part.leading_to(results))
        twins = dict(zip(self._results, results, strict=True))
        in_formula = set(self._operations)
        for signature, operations in of_whole.items():
            if len(operations) != len(of_part[signature]):
                continue
            for operation, twin in zip(operations, of_part[signature], strict=True):
                twins.update(zip(operation.results, twin.results, strict=True))
                if operation in in_formula:
                    twins.update(zip(operation.operands, twin.operands, strict=False))
        return twins

    def _is_statistic(self, value: Value) -> bool:
        kind = self._separation.kinds[value]
        operands = value.producer.operands if value.producer else []
        reads_rows = any(operand.has_rows for operand in operands)
        if isinstance(kind, Shared):
            return reads_rows or (kind.degree == 0 and value in self._unknown)
        return isinstance(kind, Pooled | Extreme) and reads_rows

    def _statistic(self, value: Value) -> Statistic:
        kind = self._separation.kinds[value]
        assert isinstance(kind, Shared | Pooled | Extreme)
        is_from_data = not isinstance(kind, Shared) and value not in self._separation.from_weights
        return Statistic(value, kind, is_from_data)

    def _degree(self, constant: Value) -> int | None:
        kind = self._separation.kinds[constant]
        return kind.degree if isinstance(kind, Shared) else None


def _by_signature(operations: Sequence[Operation]) -> dict[Hashable, list[Operation]]:
    groups: dict[Hashable, list[Operation]] = defaultdict(list)
    for operation in operations:
        types = tuple((value.shape, value.dtype) for value in operation.results)
        groups[operation.name, types].append(operation)
    return groups
