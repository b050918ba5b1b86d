"""Evaluation, as a stage."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax
import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra._internal.checks import one_of, whole_number
from flax_extra._internal.in_flight import InFlight
from flax_extra.data import Cursor, check_iterable
from flax_extra.precision import Policy, as_policy
from flax_extra.sharding import STRATEGIES, Peers, Placement
from flax_extra.state import Checkpoint, Layout
from flax_extra.step import (
    Forward,
    Scores,
    Streams,
    as_key,
    check_function,
    check_metrics,
    explained,
)
from flax_extra.typing import Devices

__all__ = ["EvalLoop", "EvalTask"]


@dataclass(frozen=True, eq=False)
class EvalTask:
    """A model, metrics and the data to compute them on.

    Attributes:
        apply: The model's `apply`, in evaluation mode.
        metrics: Names and functions. Each gets `(*outputs, *targets)`, and returns the mean over
            the batch, or `(mean, weight)` where the terms counted are not the rows.
        data: Yields `(inputs, targets)` batches.
        precision: A `Policy` or a dtype's name.
    """

    apply: Callable[..., Any]
    metrics: Mapping[str, Callable[..., Any]]
    data: Iterable[Any] = field(repr=False)
    _: KW_ONLY
    precision: Policy | str | None = None

    def __post_init__(self) -> None:
        check_function("apply", self.apply)
        check_metrics(self.metrics)
        check_iterable(self.data)
        as_policy(self.precision)
        if not self.metrics:
            raise ValueError("metrics is empty: name at least one, as in dict(loss=loss_fn)")


class EvalLoop:
    """A stage that adds a group of metrics to each checkpoint.

    Batches are combined by weight, so the result is that of the whole set at any batch size.

    Args:
        task: What to evaluate.
        rnkey: The key of the model's random streams. Every call draws the same ones.
        n_steps: The batches to take in each call; by default all. Data that can be iterated again
            starts from its beginning each time. A one-shot iterator is read onward, and needs this.
        collections: The random streams, as `dict(apply=[...])`.
        group: Where the results go in `checkpoint.metrics`.
        devices: As in `TrainLoop`; by default those that the checkpoint was trained on.
        strategy: Likewise.
        axis_name: Likewise.
    """

    def __init__(
        self,
        task: EvalTask,
        rnkey: jax.Array,
        *,
        n_steps: int | None = None,
        collections: Mapping[str, Sequence[str]] | None = None,
        group: str = "eval",
        devices: Devices = None,
        strategy: str | None = None,
        axis_name: str | None = None,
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
        self._task, self._group = task, group
        self._n_steps = None if n_steps is None else whole_number("n_steps", n_steps)
        self._devices, self._strategy, self._axis_name = devices, strategy, axis_name
        self._key = as_key(rnkey)
        self._forward = Forward(
            task.apply, as_policy(task.precision), Streams.of(collections).apply
        )
        self._compiled: dict[Layout, Any] = {}

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the checkpoint with this loop's group added."""
        if not isinstance(checkpoint, Checkpoint):
            raise ValueError(
                f"an EvalLoop takes a Checkpoint, but got a {type(checkpoint).__name__}: "
                "use .run(checkpoints) for several, and a reader's .read() for a stored one"
            )
        sums, weights = self._totals(checkpoint.variables, self._placement(checkpoint.layout))
        with np.errstate(invalid="ignore"):  # A metric that counted no terms is NaN.
            means = dict(zip(self._task.metrics, sums / weights, strict=True))
        return checkpoint.with_metrics(self._group, means)

    def run(self, checkpoints: Iterable[Checkpoint]) -> Iterator[Checkpoint]:
        """Evaluates each checkpoint, of a list or of a `TrainLoop`, as it comes."""
        for checkpoint in checkpoints:
            yield self(checkpoint)

    def _placement(self, trained: Layout | None) -> Placement:
        devices, strategy, axis_name = trained or (None, "jit", "batch")
        return Placement(
            devices if self._devices is None else self._devices,
            self._strategy or strategy,
            self._axis_name or axis_name,
        )

    def _totals(self, variables: Any, placement: Placement) -> Any:
        if placement.layout not in self._compiled:
            self._compiled[placement.layout] = _compile(self._task, self._forward, placement)
        evaluate = self._compiled[placement.layout]
        variables = placement.put(variables, placement.weight_shardings(variables))
        key = placement.put(self._key)
        in_flight: InFlight[None] = InFlight()
        totals = np.zeros((2, len(self._task.metrics)), np.float64)
        for number, batch in self._batches(placement, in_flight):
            with explained("apply", training=False):
                result = evaluate(variables, key, np.uint32(number), placement.put_batch(batch))
            in_flight.add(result, None)
            totals += sum(np.asarray(done, np.float64) for done, _ in in_flight.finished())
        rest = in_flight.finished(wait_for_all=True)
        return totals + sum(np.asarray(done, np.float64) for done, _ in rest)

    def _batches(
        self, placement: Placement, in_flight: InFlight[None]
    ) -> Iterator[tuple[int, Batch]]:
        cursor = Cursor(self._task.data, placement, wait_for_devices=in_flight.wait)
        for number in itertools.islice(itertools.count(1), self._n_steps):
            fetched = cursor.take(number, may_restart=False)
            if fetched is None and number == 1:
                raise ValueError(
                    f"the data of the group {self._group!r} is empty: it gave no batch. "
                    "A generator runs out; a list or ArrayData serves every checkpoint"
                )
            if fetched is None:
                return
            yield number, fetched.batch


def _compile(task: EvalTask, forward: Forward, placement: Placement) -> Any:
    def on_device(shared: tuple[Any, jax.Array], rows: Batch, peers: Peers) -> jax.Array:
        variables, key = shared
        outputs, _ = forward(variables, rows.inputs, peers.own_key(key))
        return peers.sum(Scores.of(task.metrics, outputs, rows).totals())

    def eval_step(variables: Any, key: jax.Array, number: Any, batch: Batch) -> jax.Array:
        return placement.spread(on_device, (variables, jax.random.fold_in(key, number)), batch)

    return jax.jit(eval_step, out_shardings=placement.replicated)
