"""The step of a `TrainTask`: differentiate the loss, and run the optimizer once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax.core.scope import Filter

from flax_extra._internal.batch import Batch
from flax_extra._internal.trees import with_leaves
from flax_extra.optimizer import (
    check_average_is_outermost,
    dynamic_loss_scale,
    find_loss_scale,
    is_loss_scaled,
)
from flax_extra.precision import as_policy
from flax_extra.sharding import Placement
from flax_extra.state import TrainState
from flax_extra.step import _optimizer
from flax_extra.step._apply import Forward
from flax_extra.step._collections import lasting_state
from flax_extra.step._contract import GRADIENTS_NORM, SKIPPED, all_finite, global_norm, same_types
from flax_extra.step._freezing import Frozen, freeze
from flax_extra.step._gradients import BatchGradients, Gradients
from flax_extra.step._scores import Scores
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
    ) -> None:
        self._task, self._placement, self._in_loop = task, placement, in_loop
        self.policy = policy = as_policy(task.precision)
        self._forward = Forward(
            task.apply, policy, streams.apply, mutable, trainable=task.trainable
        )
        needs_scale = policy is not None and policy.compute_dtype == jnp.float16
        if needs_scale and not is_loss_scaled(task.optimizer):
            self._optimizer = dynamic_loss_scale(task.optimizer)
        else:
            self._optimizer = optax.with_extra_args_support(task.optimizer)
        self.max_skips = task.skip_non_finite

    def initial_state(
        self, variables: Variables, inputs: tuple[PyTree, ...] | None, key: jax.Array
    ) -> tuple[TrainState, Frozen]:
        def mutate() -> Variables:
            if inputs is None:
                return {}
            return self._placement.as_one_device(lambda: self._forward(variables, inputs, key)[1])

        params, frozen = freeze(variables["params"], self._task.trainable)
        model_state = lasting_state(variables, mutate)
        if self.policy is not None:
            params, model_state = self.policy.to_master((params, model_state))
        return TrainState(params, model_state, self._optimizer.init(params)), frozen

    def review(self, state: TrainState) -> None:
        _optimizer.refuse_unfit(state.optimizer_state)
        check_average_is_outermost(state.optimizer_state)
        _optimizer.warn_if_complex_weights_climb(self._optimizer, state.params)

    def __call__(
        self,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
        number: jax.Array,
        whole: Callable[[Params], Params],
    ) -> tuple[TrainState, Scores]:
        differentiate = BatchGradients(
            self._task, self._forward, self._placement, number, whole, in_loop=self._in_loop
        )

        def loss_and_gradients_at(params: Params) -> tuple[jax.Array, Params]:
            found = differentiate(state._replace(params=params), key, batch)
            return _loss(found), _unscaled(found.grads, state)

        found = differentiate(state, key, batch)
        grads = optax.tree.cast_like(found.grads, state.params)
        loss, true_grads = _loss(found), _unscaled(grads, state)
        given = {"value": loss} | (
            {} if found.curvature is None else {"curvature": found.curvature}
        )
        on_demand = {
            "grad": true_grads,
            "value_fn": _optimizer.differentiable(loss_and_gradients_at),
        }
        # As under `nnx.grad`, the update is added to what the model wrote into its parameters.
        params = optax.tree.cast_like(with_leaves(state.params, found.written), state.params)
        updates, optimizer_state = _optimizer.update_optimizer(
            self._optimizer, grads, state.optimizer_state, params, given, on_demand
        )
        params = optax.apply_updates(params, updates)
        new = same_types(state, TrainState(params, found.model_state, optimizer_state))
        new, skipped = self._undone_if_bad(state, new, loss, true_grads)
        if found.written and skipped is not None:
            new = new._replace(params=optax.tree.where(skipped, state.params, new.params))
        extras = {} if skipped is None else {SKIPPED: skipped}
        norm = global_norm(true_grads, sharded=self._placement.may_split_weights)
        return new, found.scores.adding({GRADIENTS_NORM: norm, **extras})

    def _undone_if_bad(
        self, old: TrainState, new: TrainState, loss: jax.Array, grads: Params
    ) -> tuple[TrainState, jax.Array | None]:
        """Returns the state to go on from, and whether the step was skipped, if it can be."""
        skipped = _optimizer.was_skipped(new.optimizer_state)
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


def _loss(found: Gradients) -> jax.Array:
    return jnp.where(found.scores.weights[0] == 0, 0, found.scores.means[0])


def _unscaled(grads: Params, state: TrainState) -> Params:
    if (loss_scale := find_loss_scale(state.optimizer_state)) is None:
        return grads
    return jax.tree.map(lambda grad: grad / loss_scale.scale, grads)
