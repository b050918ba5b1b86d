"""One training step, as a pure function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from flax_extra._internal.batch import Batch
from flax_extra.optimizer import did_update, find_loss_scale
from flax_extra.sharding import Placement
from flax_extra.step import Forward, Scores
from flax_extra.training._gradients import BatchGradients, TrainState, same_types
from flax_extra.training._task import TrainTask, full_optimizer

# Up to this size, launching a reduction costs more than copying its input.
_SMALL_LEAF = 2**13


class StepReport(NamedTuple):
    scores: Scores  # The loss, then the task's metrics.
    gradients_norm: jax.Array
    skipped: jax.Array


class TrainStep:
    """Maps a state, a key and a batch to the next state and a report."""

    def __init__(
        self, task: TrainTask, forward: Forward, placement: Placement, *, in_loop: bool = False
    ) -> None:
        self._gradients = BatchGradients(task, forward, placement, in_loop)
        self._optimizer = full_optimizer(task)

    def __call__(
        self, state: TrainState, key: jax.Array, batch: Batch
    ) -> tuple[TrainState, StepReport]:
        grads, curvature, model_state, scores = self._gradients(state, key, batch)
        grads = jax.tree.map(lambda grad, param: grad.astype(param.dtype), grads, state.params)
        extras = {} if curvature is None else {"curvature": curvature}
        loss = jnp.where(scores.weights[0] == 0, 0, scores.means[0])
        updates, optimizer_state = self._optimizer.update(
            grads, state.optimizer_state, state.params, value=loss, **extras
        )
        skipped = jnp.zeros((), bool)
        if (loss_scale := find_loss_scale(state.optimizer_state)) is not None:
            skipped = ~jnp.asarray(did_update(optimizer_state))
            model_state = optax.tree.where(skipped, state.model_state, model_state)
            grads = jax.tree.map(lambda grad: grad / loss_scale.scale, grads)
        new = TrainState(optax.apply_updates(state.params, updates), model_state, optimizer_state)
        return same_types(state, new), StepReport(scores, global_norm(grads), skipped)


def global_norm(tree: Any) -> jax.Array:
    """Returns the L2 norm over all leaves, summed in at least single precision."""
    leaves = [leaf.astype(jnp.promote_types(leaf, jnp.float32)) for leaf in jax.tree.leaves(tree)]
    small = [leaf.ravel() for leaf in leaves if leaf.size <= _SMALL_LEAF]
    parts = [leaf for leaf in leaves if leaf.size > _SMALL_LEAF]
    if small:
        parts.append(jnp.concatenate(small))
    return jnp.sqrt(sum(jnp.sum((part * part.conj()).real) for part in parts))
