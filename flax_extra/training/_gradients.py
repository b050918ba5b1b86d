"""The gradients of one batch, gathered over micro-batches and devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from flax_extra._internal.batch import Batch
from flax_extra._internal.jaxpr.core import canonical_convolutions
from flax_extra.optimizer import value_and_grad, weigh
from flax_extra.sharding import Peers, Placement
from flax_extra.state import TrainState as TrainState
from flax_extra.step import Forward, Scores, score
from flax_extra.training._collections import carried_over, sown_loss
from flax_extra.training._task import TrainTask


class Gradients(NamedTuple):
    """What a backward pass yields. `scores` holds the loss, then the task's metrics."""

    grads: Any
    curvature: Any
    model_state: Any
    scores: Scores


class BatchGradients:
    """Differentiates a task's loss. However a batch is cut, the result is the whole batch's."""

    def __init__(
        self, task: TrainTask, forward: Forward, placement: Placement, in_loop: bool
    ) -> None:
        self._loss, self._metrics = task.loss, dict(task.metrics or {})
        self._n_micro_batches, self._is_mean = task.n_micro_batches, task.reduction == "mean"
        self._forward, self._placement = forward, placement
        # Inside a compiled loop, XLA misses its fast CPU kernel for a convolution's gradient.
        self._needs_canonical = placement.is_cpu and (in_loop or task.n_micro_batches > 1)

    def __call__(self, state: TrainState, key: jax.Array, batch: Batch) -> Gradients:
        n_parts = min(self._n_micro_batches, batch.n_rows)
        if n_parts == 1:
            return self._over_devices(state, key, batch)
        return self._over_micro_batches(state, key, batch, n_parts)

    def _over_micro_batches(
        self, state: TrainState, key: jax.Array, batch: Batch, n_parts: int
    ) -> Gradients:
        @jax.jit  # So that the model is traced once for its shapes and for the scan.
        def weighted(model_state: Any, key: jax.Array, part: Batch) -> tuple[Any, Any]:
            found = self._over_devices(state._replace(model_state=model_state), key, part)
            return found.model_state, self._as_terms(found)

        def add(carry: tuple[Any, Any], key_and_part: tuple[jax.Array, Batch]) -> Any:
            model_state, terms = weighted(carry[0], *key_and_part)
            return (model_state, jax.tree.map(jnp.add, carry[1], terms)), None

        runs = _equal_runs(batch, jax.random.split(key, n_parts), self._placement)
        first = jax.tree.map(lambda leaf: leaf[0], runs[0])
        _, shapes = jax.eval_shape(weighted, state.model_state, *first)
        carry = (state.model_state, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))
        for run in runs:
            carry, _ = jax.lax.scan(add, carry, run)
        return self._from_terms(carry[0], *carry[1])

    def _as_terms(self, part: Gradients) -> tuple[Any, Any, jax.Array]:
        """Returns a micro-batch's results in a form that adds up."""
        scores = part.scores
        weight = scores.weights[0]
        return _scaled(part.grads, weight), weigh(part.curvature, weight), scores.totals()

    def _from_terms(self, model_state: Any, grads: Any, curvature: Any, totals: Any) -> Gradients:
        scores = Scores.from_totals(totals if self._is_mean else totals.at[1, 0].set(1))
        factor = _ratio(1, scores.weights[0])
        return Gradients(_scaled(grads, factor), weigh(curvature, factor), model_state, scores)

    def _over_devices(self, state: TrainState, key: jax.Array, batch: Batch) -> Gradients:
        work = canonical_convolutions(self._on_device) if self._needs_canonical else self._on_device
        return self._placement.spread(work, (state, key), batch)

    def _on_device(self, shared: tuple[TrainState, Any], rows: Batch, peers: Peers) -> Gradients:
        state, key = shared

        def objective(params: Any) -> tuple[Any, Any]:
            variables = {"params": params, **state.model_state}
            outputs, mutated = self._forward(variables, rows.inputs, peers.own_key(key))
            loss, weight = self._weighted_loss(outputs, mutated, rows, peers)
            model_state = carried_over(state.model_state, mutated)
            return loss, (model_state, weight, Scores.of(self._metrics, outputs, rows))

        differentiate = value_and_grad(objective, state.optimizer_state, has_aux=True)
        (loss, (model_state, weight, metrics)), grads, curvature = differentiate(state.params)
        if weight is not None:
            grads, curvature = _cleared_if_empty((grads, curvature), weight)
        if not self._is_mean:
            loss, grads, curvature = peers.sum((loss, grads, curvature))
            weight = 1
        elif peers.size > 1:
            loss, grads = peers.mean((loss, grads))
            curvature = weigh(peers.sum(curvature), 1 / peers.size)
        if self._is_mean:
            weight = peers.sum(rows.n_rows if weight is None else weight)
        model_state = same_types(state.model_state, model_state, peers.agree)
        return Gradients(grads, curvature, model_state, metrics.across(peers).after(loss, weight))

    def _weighted_loss(
        self, outputs: tuple[Any, ...], mutated: Any, rows: Batch, peers: Peers
    ) -> tuple[Any, jax.Array | None]:
        """Returns what to differentiate on this device, and the weight that the loss gave."""
        loss, weight = score("the loss", self._loss, outputs, rows)
        if weight is None:
            return loss + sown_loss(mutated), None
        loss, mean_weight = jnp.where(weight == 0, 0, loss), peers.mean(weight)
        if peers.size > 1 and self._is_mean:
            # Ahead of the backward pass, in which collectives mix the devices' gradients.
            loss *= _ratio(weight, mean_weight)
        loss += sown_loss(mutated)
        return ((loss, mean_weight) if self._is_mean else loss), weight


def same_types(old: Any, new: Any, if_changed: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """Returns `new` in the dtypes of `old`, so that a step's results fit the next step."""

    def convert(path: Any, before: Any, after: Any) -> Any:
        if after is before:
            return after
        after = jnp.asarray(after)
        was_float, is_float = (jnp.issubdtype(x.dtype, jnp.inexact) for x in (before, after))
        if after.shape != before.shape or (is_float and not was_float):
            raise ValueError(
                f"a step turns {jax.tree_util.keystr(path)} from {before.dtype}{before.shape} into "
                f"{after.dtype}{after.shape}: initialise it with the type and shape that it keeps"
            )
        return if_changed(strongly_typed(after, before.dtype))

    return jax.tree.map_with_path(convert, old, new)


def strongly_typed(array: jax.Array, dtype: Any) -> Any:
    is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    return array if is_key else jax.lax.convert_element_type(array, dtype)


def _equal_runs(batch: Batch, keys: jax.Array, placement: Placement) -> list[tuple[Any, Batch]]:
    """Cuts a batch into a part for each key, and stacks the parts of each size for a scan."""
    size, n_larger = divmod(batch.n_rows, len(keys))

    def stacked(keys: jax.Array, first_row: int, size: int) -> tuple[jax.Array, Batch]:
        def cut(leaf: jax.Array) -> Any:
            if not leaf.ndim:
                return jnp.broadcast_to(leaf, len(keys))
            rows = leaf[first_row : first_row + len(keys) * size]
            return placement.keep_by_rows(rows.reshape(len(keys), size, *leaf.shape[1:]), axis=1)

        return keys, jax.tree.map(cut, batch)

    smaller = stacked(keys[n_larger:], n_larger * (size + 1), size)
    return [stacked(keys[:n_larger], 0, size + 1), smaller] if n_larger else [smaller]


def _cleared_if_empty(tree: Any, weight: jax.Array) -> Any:
    """Clears the NaN that a part with nothing but padding gets from dividing 0 by 0."""
    return jax.tree.map(lambda x: jnp.where((weight == 0) & ~jnp.isfinite(x), 0, x), tree)


def _scaled(tree: Any, factor: jax.Array) -> Any:
    return jax.tree.map(lambda leaf: leaf * factor, tree)


def _ratio(part: Any, total: jax.Array) -> Any:
    return part / jnp.where(total == 0, 1, total)
