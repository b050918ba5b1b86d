"""Differentiates a task's loss for one batch: chooses how to split it, and reports the scores."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from flax_extra._internal.batch import Batch, row_arrays
from flax_extra.optimizer import (
    needs_term_count,
    with_term_count,
)
from flax_extra.sharding import Placement
from flax_extra.state import TrainState
from flax_extra.step._contract import LOSS, SOWN_LOSS
from flax_extra.step._dependence import TraceMismatchError
from flax_extra.step._micro_batches import MicroBatches
from flax_extra.step._model._apply import Forward
from flax_extra.step._objective import is_objective
from flax_extra.step._passes import Gradients, Passes, with_sown
from flax_extra.step._pooling import SOWN, Planner, Pooling, Scored, count_terms
from flax_extra.step._scores import Mean, Scores
from flax_extra.step._scoring import Scoring
from flax_extra.step._tasks import TrainTask, check_metric_names
from flax_extra.typing import Metric, Params, PyTree

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class BatchGradients:
    """Differentiates a task's loss at one step, with the same result however a batch is split."""

    task: TrainTask
    forward: Forward
    placement: Placement
    number: jax.Array
    whole: Callable[[Params], Params]
    in_loop: bool

    @property
    def functions(self) -> dict[str, Metric]:
        return {LOSS: self.task.loss, **(self.task.metrics or {})}

    def __call__(self, state: TrainState, key: jax.Array, batch: Batch) -> Gradients:
        def score(weights: PyTree, rows: Batch, functions: Mapping[str, Metric]) -> Scored:
            variables = {"params": self.whole(weights[0]), **weights[1]}
            scoring = Scoring(self.forward, variables, rows, key, self.number, marks_model=True)
            return scoring, self.score(scoring, functions)

        weights = state.params, state.model_state
        planner = Planner(score, self.functions, weights, batch, is_whole=True)
        found = self._accumulated(planner, state, key, batch)
        found = found._replace(scores=self._reported(found.scores, batch.n_rows))
        if found.curvature is None:
            return found
        weight = found.scores.named()[LOSS].weight
        n_terms: jax.Array | float | None = 1 if self.task.reduction == "sum" else weight
        if n_terms is None and needs_term_count(state.optimizer_state):
            n_terms = self._as_one_device(lambda: count_terms(planner, LOSS))
        n_examples = batch.n_rows if weight is None and row_arrays(batch) else weight
        counts = {"auto": n_terms, "batch": n_examples, "batch+sequence": weight}
        curvature = with_term_count(found.curvature, state.optimizer_state, counts)
        return found._replace(curvature=curvature)

    def score(
        self, scoring: Scoring, functions: Mapping[str, Metric], share: float = 1
    ) -> dict[str, Mean]:
        """Calls some of the task's functions. The loss is divided by `share`, and gets the sown."""
        loss = None
        if LOSS in functions:
            loss = Mean.of("the loss", scoring.call(functions[LOSS], LOSS))
        elif not is_objective(self.task.loss):
            scoring.call(lambda *_: 0.0, LOSS)  # The model's state and sown losses still count.
        named = scoring.metrics({name: fn for name, fn in functions.items() if name != LOSS})
        check_metric_names(named)
        sown = scoring.sown_for_first
        if sown is not None:
            named[SOWN] = Mean(sown)
            scoring.sources[SOWN] = LOSS
        if loss is None:
            return named
        value = loss.value if loss.weight is None else jnp.where(loss.weight == 0, 0, loss.value)
        loss = Mean(value, loss.weight) if share == 1 else Mean(value / share)
        return {LOSS: with_sown(loss, named), **named}

    def _accumulated(
        self, planner: Planner, state: TrainState, key: jax.Array, batch: Batch
    ) -> Gradients:
        parts = MicroBatches(batch, key, self.task.n_micro_batches, self.placement)
        passes = functools.partial(Passes, self, state, key, batch, parts)
        if parts.count == 1 and not _is_split_among_devices(self.placement, batch):
            return passes(Pooling()).gradients()
        plan = functools.partial(planner.plan, trusts_collectives=parts.count == 1)
        for all_on_outputs in (False, True):
            pooling = self._as_one_device(functools.partial(plan, all_on_outputs=all_on_outputs))
            try:
                found = passes(pooling).gradients()
            except TraceMismatchError:  # The sums were not found in the trace of a part.
                continue
            for name, cause in pooling.inseparable.items():  # The trace's own errors come first.
                raise _inseparable(name, cause)
            return found
        raise _inseparable(LOSS, "code that depends on the size of the batch")

    def _reported(self, scores: Scores, n_rows: int) -> Scores:
        """Puts the results in the task's order, and gives the sown losses their name and weight."""
        named = scores.named()
        named = {name: named[name] for name in self.functions if name in named} | named
        sown = named.pop(SOWN, None)
        losses = [LOSS]
        if sown is not None and SOWN_LOSS not in named:
            named[SOWN_LOSS] = Mean(sown.value, named[LOSS].weight)
            losses.append(SOWN_LOSS)
        if tuple(named) != scores.names:
            scores = Scores.of(named, n_rows)
        return scores.as_sums(losses) if self.task.reduction == "sum" else scores

    def _as_one_device(self, analyse: Callable[[], T]) -> T:
        """Gives collectives an axis of size one. The result is no array, so it goes around JAX."""
        found: list[T] = []
        self.placement.as_one_device(lambda: found.append(analyse()))
        return found[0]


def _is_split_among_devices(placement: Placement, batch: Batch) -> bool:
    is_pmap = placement.layout.strategy == "pmap" and len(placement.devices) > 1
    return is_pmap and placement.divides(batch.n_rows)


def _inseparable(name: str, cause: str) -> ValueError:
    return ValueError(
        f"{name!r} cannot be computed from parts of the batch, as n_micro_batches and "
        f'strategy="pmap" make them: it compares examples, or may (through {cause}), inside an '
        'objective or the model. Keep the batch whole, with n_micro_batches=1 and strategy="jit"; '
        "or compute it in a plain function of the model's outputs; or wrap the loss or the metric "
        "in flax_extra.metrics.per_batch, for the mean of each part's own value"
    )
