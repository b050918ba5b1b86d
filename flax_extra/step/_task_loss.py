"""A training task's loss and metrics, on a batch or on a part of one."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from flax_extra._internal.batch import Batch
from flax_extra._internal.whole_set import is_per_batch
from flax_extra.sharding import Placement
from flax_extra.state import TrainState
from flax_extra.step._apply import Forward
from flax_extra.step._contract import LOSS, SOWN_LOSS
from flax_extra.step._pooling import MEAN, Planner, Pooling, Probe, Scored
from flax_extra.step._scores import Mean
from flax_extra.step._scoring import Scoring
from flax_extra.step._tasks import TrainTask, check_metric_names
from flax_extra.step._term_count import count_terms
from flax_extra.typing import Metric, Params, PyTree, Variables

T = TypeVar("T")


class TaskLoss:
    """Calls a task's functions at the step `number`.

    Attributes:
        functions: The loss, then the metrics, by name.
    """

    def __init__(self, task: TrainTask, forward: Forward, number: jax.Array) -> None:
        self._forward = forward
        self._number = number
        self.functions: dict[str, Metric] = {LOSS: task.loss, **(task.metrics or {})}

    def scoring(
        self, variables: Variables, rows: Batch, key: jax.Array, *, is_probe: bool = False
    ) -> Scoring:
        return Scoring(self._forward, variables, rows, key, self._number, is_probe=is_probe)

    def score(self, scoring: Scoring, functions: Mapping[str, Metric]) -> Scored:
        """Calls some of the functions. The loss, if it is among them, includes what was sown."""
        loss = None
        if LOSS in functions:
            loss = Mean.of("the loss", scoring.call(functions[LOSS], LOSS))
        else:
            scoring.call(lambda *_: 0.0, LOSS)  # The model's state and sown losses still count.
        named = scoring.metrics({n: function for n, function in functions.items() if n != LOSS})
        check_metric_names(named)
        sown = scoring.first_model.sown_loss
        if sown is not None and SOWN_LOSS not in named:
            named[SOWN_LOSS] = Mean(sown, None if loss is None else loss.weight)
            scoring.sources[SOWN_LOSS] = LOSS
        if loss is None:
            return scoring, named
        return scoring, {LOSS: with_sown(loss, sown), **named}


def with_sown(loss: Mean, sown: jax.Array | None) -> Mean:
    """Adds the sown losses to a loss, which is zero if it has no terms."""
    value = loss.value if loss.weight is None else jnp.where(loss.weight == 0, 0, loss.value)
    return Mean(value if sown is None else value + sown, loss.weight)


class LossAnalysis:
    """What traces of a task's functions show for one batch, as one device would see it whole."""

    def __init__(
        self,
        loss: TaskLoss,
        placement: Placement,
        whole: Callable[[Params], Params],
        state: TrainState,
        key: jax.Array,
        batch: Batch,
    ) -> None:
        def score(weights: PyTree, rows: Batch, functions: Mapping[str, Metric]) -> Scored:
            params, model_state = weights
            variables = {"params": whole(params), **model_state}
            return loss.score(loss.scoring(variables, rows, key, is_probe=True), functions)

        self._placement = placement
        self._batch = batch
        weights = state.params, state.model_state
        self._probe = Probe(score, loss.functions, weights, batch)

    def pooling(self, *, has_one_batch: bool, on_outputs: list[str], is_sum: bool) -> Pooling:
        planner = Planner(self._probe, is_evaluation=False, has_one_batch=has_one_batch)
        pooling = self._on_one_device(lambda: planner.plan(self._batch, on_outputs=on_outputs))
        if is_sum and is_per_batch(self._probe.functions[LOSS]):
            pooling.sums |= {LOSS, SOWN_LOSS}
        return pooling

    def n_terms(self) -> float | None:
        """How many terms the loss is a mean of, if that can be told. A sum has one."""
        probe = self._probe
        separation = self._on_one_device(
            lambda: probe.separation(probe.functions) or probe.separation([LOSS])
        )
        if separation is None:
            return None
        return count_terms(separation, (MEAN, LOSS), self._batch.n_rows)

    def _on_one_device(self, analyse: Callable[[], T]) -> T:
        """Gives collectives an axis of size one. The result is no array, so it goes around JAX."""
        found: list[T] = []
        self._placement.as_one_device(lambda: found.append(analyse()))
        return found[0]
