"""The stage that evaluates each checkpoint."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass

import jax
import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra._internal.checks import one_of, whole_number
from flax_extra._internal.describe import describe_call
from flax_extra._internal.output import is_main_process
from flax_extra._internal.whole_set import WholeSet
from flax_extra.data import check_iterable
from flax_extra.evaluation._runner import BatchRunner, joined, placement_for
from flax_extra.precision import Policy, as_policy
from flax_extra.sharding import STRATEGIES, Peers, recorded_splits
from flax_extra.stage import preemption_requested
from flax_extra.state import Checkpoint, Layout
from flax_extra.step import (
    SOWN_LOSS,
    Forward,
    Mean,
    Scores,
    Scoring,
    StreamNames,
    Streams,
    as_arguments,
    as_key,
    check_function,
    check_metrics,
)
from flax_extra.typing import Apply, Data, Devices, Metric, PyTree, Strategy, Variables


@dataclass(frozen=True, eq=False, repr=False)
class EvalTask:
    """A model, metrics and the data to compute them on.

    Attributes:
        apply: The model's `apply`, in evaluation mode.
        metrics: Names and functions. Each gets `(*outputs, *targets)`, or is an `objective` or a
            `whole_set`. It returns the mean over the batch, `(mean, weight)` when averaging over
            something other than examples, or a dict of such, whose keys name the results.
        data: Yields `(inputs, targets)` batches.
        precision: A `Policy` or a dtype's name, for mixed precision.
    """

    apply: Apply
    metrics: Mapping[str, Metric]
    data: Data
    _: KW_ONLY
    precision: Policy | str | None = None

    def __post_init__(self) -> None:
        check_function("apply", self.apply)
        check_metrics(self.metrics)
        check_iterable(self.data)
        as_policy(self.precision)
        if not self.metrics:
            raise ValueError("metrics is empty: name at least one, as in dict(loss=loss_fn)")

    def __repr__(self) -> str:
        return describe_call(self)


class EvalLoop:
    """A stage that evaluates a checkpoint's `eval_variables`, and adds a group of metrics.

    Batches are combined by weight, so the result is that of the whole set at any batch size. After
    SIGTERM it skips or abandons its pass, gives NaN, and marks the checkpoint `is_preempted`.

    Args:
        task: What to evaluate.
        rnkey: The key of the model's random streams. Every call draws the same ones.
        n_steps: The batches to take in each call; by default all. Data that can be iterated again
            starts from its beginning each time. A one-shot iterator is read onward, and needs this.
        rng_streams: The names of the random streams, as `dict(apply=[...])`.
        collections: Another name for `rng_streams`.
        group: Where the results go in `checkpoint.metrics`.
        devices: A list of devices, how many, or a mesh. By default those that trained the
            checkpoint.
        strategy: `"jit"`, `"pmap"` or `"fsdp"`. By default the one that trained the checkpoint.
        axis_name: The axis that splits the batch, or several. By default the checkpoint's.
    """

    def __init__(
        self,
        task: EvalTask,
        rnkey: jax.Array | int,
        *,
        n_steps: int | None = None,
        rng_streams: StreamNames | None = None,
        collections: StreamNames | None = None,
        group: str = "eval",
        devices: Devices = None,
        strategy: Strategy | None = None,
        axis_name: str | tuple[str, ...] | None = None,
    ) -> None:
        if not isinstance(task, EvalTask):
            raise ValueError(f"task must be an EvalTask, but got a {type(task).__name__}")
        if n_steps is None and isinstance(task.data, Iterator):
            raise ValueError(
                "the evaluation data is a one-shot iterator, which the first call would use up: "
                "pass n_steps, or data that can be iterated again, such as a list"
            )
        if strategy is not None:
            one_of("strategy", strategy, STRATEGIES)
        self._task, self._group, self._key = task, group, as_key(rnkey)
        self._n_steps = None if n_steps is None else whole_number("n_steps", n_steps)
        self._devices, self._strategy, self._axis_name = devices, strategy, axis_name
        streams = Streams.of(rng_streams, collections).apply
        self._forward = Forward(task.apply, as_policy(task.precision), streams, None)
        self._whole_set = {n: fn for n, fn in task.metrics.items() if isinstance(fn, WholeSet)}
        self._runners: dict[Layout, BatchRunner] = {}
        self._names = list(task.metrics)  # Those of the latest pass.

    def __repr__(self) -> str:
        return f"EvalLoop(metrics={list(self._task.metrics)}, group={self._group!r})"

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the checkpoint with this loop's group added."""
        if not isinstance(checkpoint, Checkpoint):
            raise ValueError(
                f"an EvalLoop takes a Checkpoint, but got a {type(checkpoint).__name__}: "
                "use .run(checkpoints) for several, and a reader's .read() for a stored one"
            )
        if preemption_requested():
            return self._preempted(checkpoint)
        results = self._results(checkpoint)
        if preemption_requested():  # The pass may have ended early.
            return self._preempted(checkpoint)
        metrics = self._metrics(results)
        self._names = list(metrics)
        return checkpoint.with_metrics(self._group, metrics)

    def run(self, checkpoints: Iterable[Checkpoint]) -> Iterator[Checkpoint]:
        """Evaluates each checkpoint, of a list or of a `TrainLoop`, as it comes."""
        for checkpoint in checkpoints:
            yield self(checkpoint)

    def _preempted(self, checkpoint: Checkpoint) -> Checkpoint:
        values = _Unevaluated(checkpoint.metrics.get(self._group, {}))
        values.update(dict.fromkeys(self._names, math.nan))
        metrics = {**checkpoint.metrics, self._group: values}
        return checkpoint.replace(metrics=metrics, is_preempted=True, is_last=True)

    def _results(self, checkpoint: Checkpoint) -> list[tuple[Scores, PyTree]]:
        """Returns each batch's totals, and its outputs and targets if a metric needs them."""
        trained = checkpoint.layout
        placement = placement_for(trained, self._devices, self._strategy, self._axis_name)
        if placement.layout not in self._runners:
            # The loop that trained the checkpoint has already warned of its annotations.
            runner = BatchRunner(self._on_device, placement, warn=placement.layout != trained)
            self._runners[placement.layout] = runner
        results = self._runners[placement.layout].results(
            checkpoint.eval_variables,
            recorded_splits(checkpoint),
            self._task.data,
            self._key,
            checkpoint.step,
            self._n_steps,
            is_preemptible=True,
        )
        return [result for _, result in results]

    def _on_device(
        self, variables: Variables, rows: Batch, key: jax.Array, step: jax.Array, peers: Peers
    ) -> tuple[Scores, PyTree]:
        scoring = Scoring(self._forward, variables, rows, key, step)
        functions = {n: fn for n, fn in self._task.metrics.items() if n not in self._whole_set}
        named, kept = scoring.metrics(functions), None
        if self._whole_set:
            targets = Batch((), rows.given_targets).map_rows(peers.concatenate).targets
            outputs = jax.tree.map(jax.numpy.atleast_1d, as_arguments(scoring.outputs))
            kept = (*peers.concatenate(outputs), *targets)
        if (sown := scoring.sown_loss) is not None and SOWN_LOSS not in self._whole_set:
            named.setdefault(SOWN_LOSS, Mean(sown))
        return peers.sum(Scores.of(named, rows.n_rows).totals()), kept

    def _metrics(self, results: list[tuple[Scores, PyTree]]) -> dict[str, object]:
        if not results:
            raise ValueError(
                f"the data of the group {self._group!r} is empty: it gave no batch. "
                "A generator runs out; a list or ArrayData serves every checkpoint"
            )
        batches: dict[str, list[tuple[int, float, float]]] = {}
        for number, (totals, _) in enumerate(results, 1):
            for name, total, weight in zip(
                totals.names, totals.means.tolist(), totals.weights.tolist(), strict=True
            ):
                batches.setdefault(name, []).append((number, total, weight))
        metrics: dict[str, object] = {name: self._mean(name, b) for name, b in batches.items()}
        arrays = joined([kept for _, kept in results], "whole_set") if self._whole_set else ()
        for name, function in self._whole_set.items():
            result: PyTree = function(*arrays)
            for key, value in result.items() if isinstance(result, Mapping) else [(name, result)]:
                if key in metrics:
                    raise ValueError(f"two metrics are named {key!r}: rename one")
                metrics[key] = value = (
                    value[0] if type(value) is tuple and len(value) == 2 else value
                )
                if np.ndim(value) == 0 and value != value:
                    self._warn_of_nan(key, _first_bad_batch([kept for _, kept in results]))
        # In the task's order, whichever way each was computed.
        return {name: metrics[name] for name in self._task.metrics if name in metrics} | metrics

    def _mean(self, name: str, batches: list[tuple[int, float, float]]) -> float:
        _, totals, weights = zip(*batches, strict=True)
        mean = sum(totals) / weight if (weight := sum(weights)) else math.nan
        if math.isnan(mean):
            bad = (n for n, total, weight in batches if not math.isfinite(total + weight))
            self._warn_of_nan(name, next(bad, None), "its weight is 0 in every batch")
        return float(mean)

    def _warn_of_nan(
        self, name: str, batch: int | None, otherwise: str = "no batch is to blame"
    ) -> None:
        if is_main_process():
            cause = otherwise if batch is None else f"batch {batch} is the first that is not finite"
            warnings.warn(
                f"the metric {self._group}/{name} is NaN, and {cause}: check the data",
                stacklevel=2,
            )


class _Unevaluated(dict[str, float]):
    """NaN under any name, since a metric that returns a dict may not have shown its names yet."""

    def __missing__(self, name: str) -> float:
        return math.nan


def _first_bad_batch(parts: list[PyTree]) -> int | None:
    bad = (
        n
        for n, part in enumerate(parts, 1)
        for x in jax.tree.leaves(part)
        if not np.isfinite(x).all()
    )
    return next(bad, None)
