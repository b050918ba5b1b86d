"""The metrics of a whole evaluation set, from what each of its batches gives."""

import functools
import math
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra._internal.jax_internals import MISSING
from flax_extra._internal.output import is_main_process
from flax_extra._internal.whole_set import WholeSet, is_per_batch, value_of
from flax_extra.evaluation._runner import joined
from flax_extra.sharding import Peers
from flax_extra.step import (
    SOWN_LOSS,
    Forward,
    Mean,
    Planner,
    Pooling,
    Scored,
    Scores,
    Scoring,
    TraceMismatchError,
    as_arguments,
    is_objective,
)
from flax_extra.typing import Metric, PyTree, Variables

# For a metric that needs all the outputs and was not marked so: what is kept, and what it may use.
_MOST_KEPT_BYTES = 2**28
_MOST_TEMPORARY_BYTES = 2**30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BatchResult:
    """What one batch gives.

    Attributes:
        plan: The number of the plan for batches of its shape.
        totals: The metrics that are means, times their weights.
        statistics: Each device's share toward the other metrics.
        targets: Its targets, if a metric needs them all.
        whole_set: The arguments of the `whole_set` metrics.
    """

    plan: int = field(metadata={"static": True})
    totals: Scores
    statistics: list[PyTree]
    targets: Batch | None
    whole_set: PyTree


class _Plan(NamedTuple):
    pooling: Pooling
    n_rows: int  # Of one device.
    n_devices: int

    @property
    def sizes(self) -> list[float]:
        formula = self.pooling.formula
        return formula.sizes(self.n_rows * self.n_devices) if formula else []

    @property
    def outline(self) -> object:
        """What must be equal for the batches of two plans to be combined."""
        formula = self.pooling.formula
        return self.pooling.pooled, formula and formula.outline


class SetMetrics:
    """Computes a task's metrics on each batch, and then gives those of the set."""

    def __init__(self, forward: Forward, metrics: Mapping[str, Metric], group: str) -> None:
        self._forward = forward
        self._order = list(metrics)
        self._group = group
        self._whole_set = {n: fn for n, fn in metrics.items() if isinstance(fn, WholeSet)}
        self._compiled = {n: fn for n, fn in metrics.items() if n not in self._whole_set}
        self._plans: list[_Plan] = []
        self._score_outputs = jax.jit(self._on_outputs, static_argnums=0)

    def on_device(
        self, variables: Variables, rows: Batch, key: jax.Array, step: jax.Array, peers: Peers
    ) -> BatchResult:
        """Traces what is done with one batch."""
        first = Scoring(self._forward, variables, rows, key, step)
        are_plain = not any(map(is_objective, self._compiled.values()))
        # The usual case, in which the analysis starts from the outputs and leaves the model out.
        from_outputs = are_plain and _has_one_row_axis(first.outputs, rows.n_rows)

        def analysed(_: None, batch: Batch, functions: Mapping[str, Metric]) -> Scored:
            scoring = Scoring(self._forward, variables, batch, key, step, marks_model=True)
            if from_outputs:
                scoring.with_outputs(batch.given_inputs)
            return scoring, scoring.metrics(functions)

        batch = Batch(first.outputs, rows.given_targets) if from_outputs else rows
        planner = Planner(analysed, self._compiled, None, batch, is_whole=False)
        # The library's own metrics are means, which needs no proof where JAX allows none.
        is_on_trust = bool(MISSING) and all(map(_is_ready_made, self._compiled.values()))
        pooling = Pooling() if is_on_trust else planner.plan(trusts_collectives=True)
        functions = {n: fn for n, fn in self._compiled.items() if n not in pooling.on_outputs}

        def score() -> tuple[Scored, tuple[jax.Array | None, PyTree]]:
            # A formula's sums are looked for in a trace of their own, like the analysed one.
            is_anew = pooling.formula and not from_outputs
            scoring = Scoring(self._forward, variables, rows, key, step) if is_anew else first
            named = scoring.metrics(functions)
            outputs = scoring.outputs if self._whole_set or pooling.on_outputs else ()
            return (scoring, named), (scoring.sown_loss, outputs if self._whole_set else ())

        try:
            named, statistics, (sown, outputs) = pooling.measure(score)
        except TraceMismatchError:
            reason = f"and its sums cannot be found in a batch of {rows.n_rows}"
            raise _refusal(min(pooling.pooled), "the shape of the batch", reason) from None
        if sown is not None and SOWN_LOSS not in [*self._order, *named, *pooling.pooled]:
            named = {**named, SOWN_LOSS: Mean(sown)}
        targets = Batch((), rows.given_targets).map_rows(peers.concatenate)
        whole_set = None
        if self._whole_set:
            outputs = jax.tree.map(jnp.atleast_1d, as_arguments(outputs))
            whole_set = (*peers.concatenate(outputs), *targets.targets)
        self._plans.append(_Plan(pooling, rows.n_rows, peers.size))
        return BatchResult(
            len(self._plans) - 1,
            peers.sum(Scores.of(named, rows.n_rows).totals()),
            peers.stack(statistics),
            targets if pooling.on_outputs else None,
            whole_set,
        )

    def collect(self, batches: Iterable[BatchResult]) -> list[BatchResult]:
        """Gathers the batches' results, and refuses as soon as a metric cannot be had from them."""
        results = []
        n_parts = 0
        n_bytes = 0
        for result in batches:
            results.append(result)
            plan = self._plans[result.plan]
            n_parts += plan.n_devices
            n_bytes += sum(x.nbytes for x in jax.tree.leaves((result.statistics, result.targets)))
            if n_parts == 1:  # A set of one batch is whole already.
                continue
            for name, cause in plan.pooling.inseparable.items():
                raise _refusal(name, cause, "and it is computed inside an objective or the model")
            for name, cause in plan.pooling.on_outputs.items():
                # Such as `outputs[0]`, which may be meant for each batch of one example.
                if cause in ("slice", "dynamic_slice"):
                    raise _refusal(name, cause, "and it picks rows by their place in the batch")
                if n_bytes > _MOST_KEPT_BYTES:
                    reason = f"and the set's outputs take more than {_MOST_KEPT_BYTES >> 20} MiB"
                    raise _refusal(name, cause, reason)
        return results

    def of_set(self, results: Sequence[BatchResult]) -> dict[str, object]:
        """Returns the metrics, in the task's order whichever way each was computed."""
        if not results:
            raise ValueError(
                f"the data of the group {self._group!r} is empty: it gave no batch. "
                "A generator may have been used up before; a list or ArrayData cannot be"
            )
        plans = [self._plans[result.plan] for result in results]
        _check_alike(plans)
        metrics: dict[str, object] = {}
        found = [
            *self._means(results).items(),
            *self._pooled(results, plans).items(),
            *self._of_whole_set([result.whole_set for result in results]),
        ]
        for name, value in found:
            if name in metrics:
                raise ValueError(f"two metrics are named {name!r}: rename one")
            metrics[name] = value
        return {name: metrics[name] for name in self._order if name in metrics} | metrics

    def _means(self, results: Sequence[BatchResult]) -> dict[str, float]:
        batches: dict[str, list[tuple[int, float, float]]] = {}
        for number, result in enumerate(results, 1):
            scores = result.totals
            columns = scores.names, scores.means.tolist(), scores.weights.tolist()
            for name, total, weight in zip(*columns, strict=True):
                batches.setdefault(name, []).append((number, total, weight))
        metrics = {}
        for name, rows in batches.items():
            _, totals, weights = zip(*rows, strict=True)
            weight = sum(weights)
            metrics[name] = float(sum(totals) / weight) if weight else math.nan
            if math.isnan(metrics[name]):
                bad = (n for n, total, weight in rows if not math.isfinite(total + weight))
                self._warn_of_nan(name, next(bad, None), "its weight is 0 in every batch")
        return metrics

    def _pooled(self, results: Sequence[BatchResult], plans: list[_Plan]) -> dict[str, float]:
        pooling = plans[0].pooling
        if pooling.formula is None:
            return {}
        statistics = [result.statistics for result in results]
        totals = pooling.formula.totals(statistics, [plan.n_rows for plan in plans])
        sizes = [plan.sizes for plan in plans]
        with jax.set_mesh(None):
            named, outputs = pooling.formula(totals, np.sum(sizes, axis=0).tolist())
            if pooling.on_outputs:
                named = {**named, **self._of_all_outputs(pooling, outputs, results)}
        metrics = {}
        for name, mean in named.items():
            is_empty = mean.weight is not None and mean.weight == 0
            metrics[name] = math.nan if is_empty else float(mean.value)
            if is_empty:
                self._warn_of_nan(name, None, "its weight is 0 in every batch")
            elif math.isnan(metrics[name]):
                self._warn_of_nan(name, _first_bad_batch(statistics))
        return metrics

    def _of_all_outputs(
        self, pooling: Pooling, outputs: PyTree, results: Sequence[BatchResult]
    ) -> Mapping[str, Mean]:
        name, cause = next(iter(pooling.on_outputs.items()))
        try:
            batch = Batch(outputs, _joined_targets([result.targets for result in results]))
        except ValueError as error:  # From NumPy's concatenate.
            raise _refusal(name, cause, "and the batches differ in shape") from error
        compiled = self._score_outputs.lower(tuple(pooling.on_outputs), batch).compile()
        n_bytes = getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0)
        if n_bytes > _MOST_TEMPORARY_BYTES and len(results) > 1:
            raise _refusal(name, cause, f"and on the whole set it needs {n_bytes >> 20} MiB")
        named: Mapping[str, Mean] = compiled(batch)
        return named

    def _on_outputs(self, names: tuple[str, ...], batch: Batch) -> Mapping[str, Mean]:
        scoring = Scoring(self._forward, {}, batch, jax.random.key(0), jnp.zeros(()))
        functions = {name: self._compiled[name] for name in names}
        return OrderedDict(scoring.with_outputs(batch.given_inputs).metrics(functions))

    def _of_whole_set(self, batches: list[PyTree]) -> list[tuple[str, object]]:
        arrays = joined(batches, "whole_set") if self._whole_set else ()
        found = []
        for name, function in self._whole_set.items():
            result: PyTree = function(*arrays)
            for key, value in result.items() if isinstance(result, Mapping) else [(name, result)]:
                number = value_of(key, value)
                if isinstance(number, float) and math.isnan(number):
                    self._warn_of_nan(key, _first_bad_batch(batches))
                found.append((key, number))
        return found

    def _warn_of_nan(
        self, name: str, batch: int | None, otherwise: str = "no batch is to blame"
    ) -> None:
        if is_main_process():
            cause = otherwise if batch is None else f"batch {batch} is the first that is not finite"
            warnings.warn(
                f"the metric {self._group}/{name} is NaN, and {cause}: check the data",
                stacklevel=2,
            )


def _has_one_row_axis(outputs: PyTree, n_rows: int) -> bool:
    """Whether the examples are on axis 0 of every output, and can be on no other."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(outputs)]
    are_arrays = all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(outputs))
    return are_arrays and all(
        shape[:1] == (n_rows,) and n_rows not in shape[1:] for shape in shapes
    )


def _joined_targets(batches: list[PyTree]) -> PyTree:
    """Joins the rows. What has no example axis is taken from the first batch."""
    has_rows = batches[0].map_rows(lambda _: True, lambda _: False)

    def join(is_joined: bool, *arrays: PyTree) -> PyTree:
        return np.concatenate(arrays) if is_joined else arrays[0]

    return jax.tree.map(join, has_rows, *batches).given_targets


def _check_alike(plans: list[_Plan]) -> None:
    """Raises unless batches of different shapes are combined in one way."""
    first = plans[0]
    for plan in {id(plan): plan for plan in plans}.values():
        if plan.outline != first.outline:
            names = first.pooling.pooled
            name = min(names ^ plan.pooling.pooled or names)
            raise _refusal(name, "the shape of the batch", "and the batches differ in shape")


def _is_ready_made(metric: Metric) -> bool:
    if isinstance(metric, functools.partial):
        return _is_ready_made(metric.func)
    return is_per_batch(metric) or getattr(metric, "__module__", None) == "flax_extra.metrics"


def _refusal(name: str, cause: str, reason: str) -> ValueError:
    return ValueError(
        f"the metric {name!r} is no mean over examples: it compares them, or may (through "
        f"{cause}), {reason}. For its value on the whole set, compute it in a plain function of "
        "the outputs, wrapped in flax_extra.metrics.whole_set. For the mean of each batch's own "
        "value, wrap it in flax_extra.metrics.per_batch"
    )


def _first_bad_batch(batches: list[PyTree]) -> int | None:
    for number, batch in enumerate(batches, 1):
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(batch)):
            return number
    return None
