"""The step of a `TrainTask`: differentiate the loss, and run the optimizer once."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import optax
from flax.core.scope import Filter

from flax_extra._internal import jaxpr
from flax_extra._internal.batch import Batch
from flax_extra._internal.eval_weights import STATISTICS, average_state, with_statistics
from flax_extra._internal.trees import with_leaves
from flax_extra.optimizer import (
    check_average_is_outermost,
    dynamic_loss_scale,
    find_loss_scale,
    is_loss_scaled,
    is_static_loss_scale,
)
from flax_extra.precision import as_policy
from flax_extra.sharding import Placement
from flax_extra.state import TrainState
from flax_extra.step import _optimizer
from flax_extra.step._complex import conjugated, needing_conjugation
from flax_extra.step._contract import GRADIENTS_NORM, SKIPPED, all_finite, global_norm, same_types
from flax_extra.step._freezing import Frozen, freeze
from flax_extra.step._gradients import BatchGradients
from flax_extra.step._layer_metrics import layer_metrics
from flax_extra.step._master_weights import MasterWeights
from flax_extra.step._model._apply import Forward
from flax_extra.step._model._collections import lasting_state
from flax_extra.step._passes import Gradients
from flax_extra.step._scores import Scores
from flax_extra.step._scoring import Scoring
from flax_extra.step._streams import Streams
from flax_extra.step._tasks import TrainTask
from flax_extra.typing import Params, PyTree, Variables


class DefaultStep:
    """A `TaskStep`. `in_loop` says that it will be traced inside a compiled loop."""

    def __init__(
        self,
        task: TrainTask,
        placement: Placement,
        streams: Streams,
        mutable: Filter,
        *,
        in_loop: bool,
        is_old_run: bool = False,
    ) -> None:
        self._task = task
        self._placement = placement
        self._in_loop = in_loop
        policy = as_policy(task.precision)
        self.policy = policy
        self._forward = Forward(
            task.apply,
            policy,
            streams.apply,
            mutable,
            trainable=task.trainable,
            is_old_run=is_old_run,
        )
        self._uses_float16 = policy is not None and policy.compute_dtype == jnp.float16
        if self._uses_float16 and not is_loss_scaled(task.optimizer):
            self._optimizer = dynamic_loss_scale(task.optimizer)
        else:
            self._optimizer = optax.with_extra_args_support(task.optimizer)
        self.max_skips = task.skip_non_finite
        self.has_static_loss_scale = is_static_loss_scale(task.optimizer)
        self.optimizer_sees_batch = False  # A trace shows it, as of SINGD or a line search.
        self._master_weights = MasterWeights()
        self._to_conjugate: frozenset[str] = frozenset()

    def initial_state(
        self, variables: Variables, inputs: tuple[PyTree, ...] | None, key: jax.Array
    ) -> tuple[TrainState, Frozen]:
        def mutate(variables: Variables = variables) -> Variables:
            if inputs is None:
                return {}
            return self._placement.as_one_device(lambda: self._forward(variables, inputs, key)[1])

        params, frozen = freeze(variables["params"], self._task.trainable)
        model_state = lasting_state(variables, mutate)
        if self.policy is None:
            params = self._master_weights.widened(
                params, lambda params: mutate({"params": frozen.merged(params), **model_state})
            )
        else:
            params, model_state = self.policy.to_master((params, model_state))
        optimizer_state = self._optimizer.init(params)
        if STATISTICS in model_state:
            optimizer_state = with_statistics(optimizer_state, model_state[STATISTICS])
        return TrainState(params, model_state, optimizer_state), frozen

    def review(self, state: TrainState) -> None:
        _optimizer.refuse_unfit(state.optimizer_state)
        check_average_is_outermost(state.optimizer_state)
        self._to_conjugate = needing_conjugation(self._optimizer, state.params)

    @property
    def rematerialises(self) -> bool:
        return bool(self._task.remat)

    def with_task(self, task: TrainTask) -> Self:
        """Returns the reviewed step for a task that differs only in how it saves memory."""
        other = copy.copy(self)
        other._task = task
        return other

    def on(self, placement: Placement) -> Self:
        other = copy.copy(self)
        other._placement = placement
        other._in_loop = False
        return other

    def loss_of(
        self, variables: Variables, batch: Batch, key: jax.Array, number: jax.Array
    ) -> object:
        """Traces the loss of a whole batch, with the model's calls marked, and no gradient."""
        variables = {**variables, "params": self._master_weights.for_model(variables["params"])}
        scoring = Scoring(self._forward, variables, batch, key, number, marks_model=True)
        return scoring.call(self._task.loss)

    def __call__(
        self,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
        number: jax.Array,
        whole: Callable[[Params], Params],
    ) -> tuple[TrainState, Scores]:
        def for_model(params: Params) -> Params:
            return whole(self._master_weights.for_model(params))

        differentiate = BatchGradients(
            self._task, self._forward, self._placement, number, for_model, in_loop=self._in_loop
        )

        def loss_and_gradients_at(params: Params) -> tuple[jax.Array, Params]:
            self.optimizer_sees_batch = True
            found = differentiate(state._replace(params=params), key, batch)
            return _loss(found), _unscaled(found.grads, state)

        if is_loss_scaled(self._optimizer) and not self._uses_float16:  # The model itself may.
            traced = jaxpr.trace(lambda: differentiate(state, key, batch).grads)
            self._uses_float16 = jaxpr.computes_in(traced.jaxpr, jnp.float16)

        found = differentiate(state, key, batch)
        loss = _loss(found)
        grads = optax.tree.cast_like(found.grads, state.params)
        true_grads = _unscaled(grads, state)
        given: dict[str, object] = {"value": loss}
        if found.curvature is not None:
            self.optimizer_sees_batch = True
            given["curvature"] = found.curvature
        on_demand = {
            "grad": optax.tree.conj(true_grads),  # As optax's line searches take it.
            "value_fn": _optimizer.differentiable(loss_and_gradients_at),
        }
        # As under `nnx.grad`, the update is added to what the model wrote into its parameters.
        params = optax.tree.cast_like(with_leaves(state.params, found.written), state.params)
        grads = conjugated(grads, self._to_conjugate)
        with jax.named_scope(jaxpr.UPDATE_SCOPE):
            updates, optimizer_state = _optimizer.update_optimizer(
                self._optimizer, grads, state.optimizer_state, params, given, on_demand
            )
        optimizer_state = _with_fitting_statistics(
            state, optimizer_state, lambda averaged: differentiate(averaged, key, batch).model_state
        )
        params = optax.apply_updates(params, updates)
        new = same_types(state, TrainState(params, found.model_state, optimizer_state))
        new, skipped = self._undone_if_bad(state, new, loss, true_grads)
        if found.written and skipped is not None:
            new = new._replace(params=optax.tree.where(skipped, state.params, new.params))
        extras = {} if skipped is None else {SKIPPED: skipped}
        sharded = self._placement.may_split_weights
        norm = global_norm(true_grads, sharded=sharded)
        scores = found.scores.adding({GRADIENTS_NORM: norm, **extras})
        if self._task.layer_metrics:
            if skipped is not None:
                updates = optax.tree.where(skipped, optax.tree.zeros_like(updates), updates)
            layers = layer_metrics(true_grads, updates, new.params, sharded=sharded)
            scores = dataclasses.replace(scores, layers=layers)
        return new, scores

    def _undone_if_bad(
        self, old: TrainState, new: TrainState, loss: jax.Array, grads: Params
    ) -> tuple[TrainState, jax.Array | None]:
        """Returns the state to go on from, and whether the step was skipped, if it can be."""
        # In float16 a loss scale is there for overflows, and none cures a loss that is not finite.
        # With no float16 it can only have been asked for because it skips.
        may_scale_skip = jnp.isfinite(loss) | (not self._uses_float16)
        skipped = _optimizer.was_skipped(new.optimizer_state, may_scale_skip=may_scale_skip)
        if skipped is not None:
            kept = optax.tree.where(skipped, old.model_state, new.model_state)
            new = new._replace(model_state=kept)
        if not self.max_skips:
            return new, skipped
        # Gradients that overflow are the loss scale's business: it must get to lower the scale.
        is_scaled = find_loss_scale(old.optimizer_state) is not None
        watched = loss if is_scaled else (loss, grads)
        is_bad = ~all_finite(watched, sharded=self._placement.may_split_weights)
        return optax.tree.where(is_bad, old, new), is_bad if skipped is None else is_bad | skipped


def _with_fitting_statistics(
    old: TrainState, optimizer_state: optax.OptState, run: Callable[[TrainState], Variables]
) -> optax.OptState:
    """Runs the batch through the averaged weights too, if they have batch statistics.

    An average of the training weights' statistics would not fit: averaging the weights takes noise
    out of the activations. Nothing reads this pass's gradients, so they are never computed.
    """
    average = average_state(optimizer_state)
    if average is None or average.statistics is None:
        return optimizer_state
    averaged = old._replace(
        params=optax.tree.cast_like(average.average, old.params),
        model_state={**old.model_state, STATISTICS: average.statistics},
    )
    is_skipped = average.n_averaged == average_state(old.optimizer_state).n_averaged
    statistics = optax.tree.where(is_skipped, average.statistics, run(averaged)[STATISTICS])
    return with_statistics(optimizer_state, statistics)


def _loss(found: Gradients) -> jax.Array:
    return jnp.where(found.scores.weights[0] == 0, 0, found.scores.means[0])


def _unscaled(grads: Params, state: TrainState) -> Params:
    if (loss_scale := find_loss_scale(state.optimizer_state)) is None:
        return grads
    return jax.tree.map(lambda grad: grad / loss_scale.scale, grads)
