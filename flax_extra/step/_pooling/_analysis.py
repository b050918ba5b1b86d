"""Traces losses and metrics at two sizes of a batch, to see how each depends on the examples."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
from flax.errors import FlaxError

from flax_extra._internal.batch import Batch
from flax_extra.step._dependence import TraceMismatchError, graph_of
from flax_extra.step._pooling import _rules
from flax_extra.step._pooling._kinds import Kind, Mixed, Pooled, Rows, Shared, kinds_in
from flax_extra.step._pooling._weighted_mean import is_sum_over
from flax_extra.step._scores import Mean
from flax_extra.typing import PyTree

MEAN = "mean"
WEIGHT = "weight"
OUTPUT = "output"
SIZE = "code that depends on the size of the batch"

Key = tuple[str, str]
"""Names a result: `MEAN` or `WEIGHT` and a metric's name, or `OUTPUT` and a leaf's number."""
Results = dict[Key, jax.Array]

# What code that is written for one size of batch raises at another. A real fault shows again when
# the functions are run.
_SHAPE_ERRORS = (TypeError, ValueError, IndexError, AssertionError, FlaxError)


class NoWholeError(Exception):
    """A function runs on parts of one size only, so it has no value on the whole to be equal to."""


class Found(NamedTuple):
    """What some functions said of a batch, and the model's outputs if they are wanted."""

    named: Mapping[str, Mean]
    outputs: PyTree

    def by_key(self) -> Results:
        results = {}
        for name, mean in self.named.items():
            results[MEAN, name] = mean.value
            if mean.weight is not None:
                results[WEIGHT, name] = mean.weight
        for index, leaf in enumerate(jax.tree.leaves(self.outputs)):
            if isinstance(leaf, jax.Array):
                results[OUTPUT, str(index)] = leaf
        return results


class Analysis:
    """What two traces of `function(weights, batch)` show. It computes nothing.

    Attributes:
        n_rows: The size of the batch that `graph` is for. It is that of `batch`, but at least 2,
            since JAX leaves operations out for an axis of size 1.
        graph: The function's operations.
        results: The value of each result.
        kinds: How each value depends on the examples.
        from_weights: The values that depend on the weights. The others follow from the data alone.

    Raises:
        NoWholeError: If the function fails on the whole: `batch` if it `is_whole`, or a larger one.
        TraceMismatchError: If its operations depend on the batch's size.
    """

    def __init__(
        self,
        function: Callable[[PyTree, Batch], Found],
        weights: PyTree,
        batch: Batch,
        *,
        is_whole: bool,
    ) -> None:
        def results(weights: PyTree, batch: Batch) -> Results:
            found = function(weights, batch)
            leaves, self._structure = jax.tree.flatten(found.outputs)
            self._constants = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
            return found.by_key()

        self.n_rows = max(batch.n_rows, 2)
        trace = jax.make_jaxpr(results, return_shape=True)
        try:
            doubled, _ = trace(weights, _with_rows(batch, 2 * self.n_rows))
        except _SHAPE_ERRORS:
            doubled = None
        try:
            jaxpr, shapes = trace(weights, _with_rows(batch, self.n_rows))
        except _SHAPE_ERRORS as error:
            raise NoWholeError from error
        if doubled is None:
            raise TraceMismatchError if is_whole else NoWholeError
        self.graph = graph_of(jaxpr, doubled)
        self.results = dict(zip(sorted(shapes), self.graph.outputs, strict=True))
        inputs = self.graph.inputs
        given: list[Kind] = [Rows(n_sweeps=1) if value.has_rows else Shared() for value in inputs]
        self.kinds = kinds_in(self.graph, given, self.n_rows)
        of_weights = set(inputs[: len(jax.tree.leaves(weights))])
        self.from_weights = self.graph.depending_on(of_weights.__contains__)

    def kind(self, key: Key) -> Kind:
        return self.kinds[self.results[key]]

    def has_degree(self, key: Key, degree: int) -> bool:
        """Whether a result is a mean over the examples, for 0, or a sum, for 1."""
        kind = self.kind(key)
        return isinstance(kind, Shared | Pooled) and kind.degree == degree

    def reads_examples(self, key: Key) -> bool:
        return not isinstance(self.kind(key), Shared)

    def is_mean(self, name: str) -> bool:
        """Whether the parts' results, averaged by their rows or their weights, give the whole's."""
        weight = WEIGHT, name
        if weight not in self.results or self.kind(weight) == Shared(degree=1):
            return self.has_degree((MEAN, name), 0)
        is_over_weight = is_sum_over(self.results[MEAN, name], self.results[weight], self.kinds)
        return is_over_weight and self.has_degree(weight, 1)

    def obstacle(self, key: Key) -> str | None:
        """Names what keeps a result from being computed from the parts, if anything does."""
        kind = self.kind(key)
        if isinstance(kind, Mixed):
            return kind.cause
        is_joinable = isinstance(kind, Rows) and kind.degree == 0
        return SIZE if self.results[key].has_rows and not is_joinable else None

    def combines_devices(self, key: Key) -> bool:
        """Whether a result comes from a collective, other than one between the model's layers."""
        result = [self.results[key]]
        operations = [op for op in self.graph.leading_to(result) if not op.in_model]
        operations += self.graph.leading_to(result, lambda value: value.has_rows)
        return any(operation.name in _rules.COLLECTIVES for operation in operations)

    def as_found(self, results: Results) -> Found:
        """Undoes `Found.by_key`, for those of the metrics that are among `results`."""
        names = [name for role, name in results if role == MEAN]
        named = {name: Mean(results[MEAN, name], results.get((WEIGHT, name))) for name in names}
        leaves = [results.get((OUTPUT, str(i)), leaf) for i, leaf in enumerate(self._constants)]
        return Found(named, jax.tree.unflatten(self._structure, leaves))


def _with_rows(batch: Batch, n_rows: int) -> Batch:
    """The shapes of a batch like this one, of `n_rows` examples."""

    def resized(leaf: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((n_rows, *leaf.shape[1:]), leaf.dtype)

    return batch.map_rows(resized, lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
