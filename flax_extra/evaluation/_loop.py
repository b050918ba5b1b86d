"""The stage that evaluates each checkpoint."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import jax

from flax_extra._internal.checks import one_of, whole_number
from flax_extra._internal.describe import describe_call
from flax_extra.data import check_iterable, split_by
from flax_extra.evaluation._kept_stream import KeptStream
from flax_extra.evaluation._runner import BatchRunner, placement_for
from flax_extra.evaluation._set_metrics import BatchResult, SetMetrics
from flax_extra.precision import Policy, as_policy
from flax_extra.sharding import STRATEGIES, recorded_splits
from flax_extra.stage import preemption_requested
from flax_extra.state import Checkpoint, Layout
from flax_extra.step import Forward, StreamNames, Streams, as_key, check_function, check_metrics
from flax_extra.typing import Apply, Data, Devices, Metric, Strategy


@dataclass(frozen=True, eq=False, repr=False)
class EvalTask:
    """A model, metrics and the data to compute them on.

    Attributes:
        apply: The model's `apply`. A switch such as `train` that is unbound is set to evaluation.
        metrics: Names and functions. Each gets `(*outputs, *targets)`, or is an `objective` or a
            `whole_set`. It returns a scalar, `(mean, weight)` when averaging over something other
            than examples, or a dict of such, whose keys name the results.
        data: Yields `(inputs, targets)` batches.
        targets: A key, or a tuple of keys, if each batch is one `Mapping`. Those entries are the
            targets, and the others reach `apply` as keyword arguments.
        precision: A `Policy` or a dtype's name, for mixed precision.
    """

    apply: Apply
    metrics: Mapping[str, Metric]
    data: Data
    _: KW_ONLY
    targets: str | Sequence[str] | None = None
    precision: Policy | str | None = None

    def __post_init__(self) -> None:
        check_function("apply", self.apply)
        check_metrics(self.metrics)
        check_iterable(self.data)
        split_by(self.targets)
        as_policy(self.precision)
        if not self.metrics:
            raise ValueError("metrics is empty: name at least one, as in dict(loss=loss_fn)")

    def __repr__(self) -> str:
        return describe_call(self)


class EvalLoop:
    """A stage that evaluates a checkpoint's `eval_variables`, and adds a group of metrics.

    Each metric has its value on the whole set, at any batch size, unless it is `per_batch`. After
    SIGTERM it skips or abandons its pass, gives NaN, and marks the checkpoint `is_preempted`.

    Args:
        task: What to evaluate.
        rnkey: The key of the model's random streams. Every call draws the same ones.
        n_steps: The batches to take in each call; by default all. Every call takes the same
            ones: a one-shot iterator's are kept on the host, up to 1 GiB.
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
        if strategy is not None:
            one_of("strategy", strategy, STRATEGIES)
        self._task = task
        self._group = group
        self._key = as_key(rnkey)
        self._n_steps = None if n_steps is None else whole_number("n_steps", n_steps)
        self._devices = devices
        self._strategy = strategy
        self._axis_name = axis_name
        streams = Streams.of(rng_streams, collections).apply
        forward = Forward(task.apply, as_policy(task.precision), streams, None)
        self._metrics = SetMetrics(forward, task.metrics, group)
        self._data = task.data
        self._split = split_by(task.targets)
        if isinstance(task.data, Iterator):
            self._data = KeptStream(task.data, self._split)
            self._split = None  # What it keeps has been split already.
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
        metrics = self._metrics.of_set(results)
        self._names = list(metrics)
        values = {**checkpoint.metrics.get(self._group, {}), **metrics}
        return checkpoint.replace(metrics={**checkpoint.metrics, self._group: values})

    def run(self, checkpoints: Iterable[Checkpoint]) -> Iterator[Checkpoint]:
        """Evaluates each checkpoint, of a list or of a `TrainLoop`, as it comes."""
        for checkpoint in checkpoints:
            yield self(checkpoint)

    def _preempted(self, checkpoint: Checkpoint) -> Checkpoint:
        values = _Unevaluated(checkpoint.metrics.get(self._group, {}))
        values.update(dict.fromkeys(self._names, math.nan))
        metrics = {**checkpoint.metrics, self._group: values}
        return checkpoint.replace(metrics=metrics, is_preempted=True, is_last=True)

    def _results(self, checkpoint: Checkpoint) -> list[BatchResult]:
        trained = checkpoint.layout
        placement = placement_for(trained, self._devices, self._strategy, self._axis_name)
        if placement.layout not in self._runners:
            # The loop that trained the checkpoint has already warned of its annotations.
            warn = placement.layout != trained
            runner = BatchRunner(self._metrics.on_device, placement, warn=warn)
            self._runners[placement.layout] = runner
        results = self._runners[placement.layout].results(
            checkpoint.eval_variables,
            recorded_splits(checkpoint),
            self._data,
            self._key,
            checkpoint.step,
            self._n_steps,
            split=self._split,
            is_preemptible=True,
        )
        with contextlib.closing(results):  # So that a refusal releases the loader.
            return self._metrics.collect(result for _, result in results)


class _Unevaluated(dict[str, float]):
    """NaN under any name, since a metric that returns a dict may not have shown its names yet."""

    def __missing__(self, name: str) -> float:
        return math.nan
