"""The gradients of one batch, accumulated over micro-batches and devices."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from flax_extra._internal.batch import Batch
from flax_extra._internal.jaxpr import canonical_convolutions
from flax_extra._internal.trees import by_name
from flax_extra.optimizer import Curvature, pooled_value_and_grad, weigh
from flax_extra.sharding import Peers, Placement
from flax_extra.state import TrainState
from flax_extra.step._apply import Forward
from flax_extra.step._collections import FP8_SCALES
from flax_extra.step._contract import LOSS, SOWN_LOSS, same_types
from flax_extra.step._freezing import keeping_frozen_statistics
from flax_extra.step._scores import Mean, Scores
from flax_extra.step._scoring import Scoring
from flax_extra.step._tasks import TrainTask, check_metric_names
from flax_extra.typing import Params, PyTree, Variables


class Gradients(NamedTuple):
    """What a backward pass yields.

    `written` holds what the model wrote into trainable parameters, by path. `scores` holds the
    loss, then the task's metrics.
    """

    grads: Params
    curvature: Curvature | None
    model_state: Variables
    written: dict[str, jax.Array]
    scores: Scores


class BatchGradients:
    """Differentiates a task's loss at one step, with the same result however a batch is split."""

    def __init__(
        self,
        task: TrainTask,
        forward: Forward,
        placement: Placement,
        number: jax.Array,
        whole: Callable[[Params], Params],
        *,
        in_loop: bool,
    ) -> None:
        self._task, self._forward, self._placement = task, forward, placement
        self._number, self._whole = number, whole
        self._is_mean = task.reduction == "mean"
        # Inside a compiled loop, XLA misses its fast CPU kernel for a convolution's gradient.
        self._needs_canonical = placement.is_cpu and (in_loop or task.n_micro_batches > 1)

    def __call__(self, state: TrainState, key: jax.Array, batch: Batch) -> Gradients:
        n_parts = min(self._task.n_micro_batches, batch.n_rows)
        if n_parts == 1:
            return self._over_devices(state, key, batch)
        return self._over_micro_batches(state, key, batch, n_parts)

    def _over_micro_batches(
        self, state: TrainState, key: jax.Array, batch: Batch, n_parts: int
    ) -> Gradients:
        runs, shared = _equal_runs(batch, jax.random.split(key, n_parts), self._placement)

        @jax.jit  # So that the model is traced once for its shapes and for the scan.
        def weighted(model_state: Variables, key: jax.Array, rows: Batch) -> PyTree:
            part = jax.tree.map(_either, rows, shared, is_leaf=lambda node: node is None)
            found = self._over_devices(state._replace(model_state=model_state), key, part)
            weight = found.scores.weights[0]
            terms = _scaled(found.grads, weight), weigh(found.curvature, weight)
            return found.model_state, found.written, (*terms, found.scores.totals())

        def add(carry: PyTree, key_and_rows: tuple[jax.Array, Batch]) -> PyTree:
            model_state, written, terms = weighted(carry[0], *key_and_rows)
            return (model_state, written, jax.tree.map(jnp.add, carry[2], terms)), None

        first = jax.tree.map(lambda leaf: leaf[0], runs[0])
        _, *shapes = jax.eval_shape(weighted, state.model_state, *first)
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        carry: PyTree = (state.model_state, *zeros)
        for run in runs:
            carry, _ = jax.lax.scan(add, carry, run)
        model_state, written, (grads, curvature, totals) = carry
        scores = totals.from_totals(self._summed(totals))
        factor = _ratio(1, scores.weights[0])
        grads, curvature = _scaled(grads, factor), weigh(curvature, factor)
        return Gradients(grads, curvature, model_state, written, scores)

    def _over_devices(self, state: TrainState, key: jax.Array, batch: Batch) -> Gradients:
        work = canonical_convolutions(self._on_device) if self._needs_canonical else self._on_device
        return self._placement.spread(work, (state, key), batch)

    def _on_device(
        self, shared: tuple[TrainState, jax.Array], rows: Batch, peers: Peers
    ) -> Gradients:
        state, key = shared
        overwritten = {name: v for name, v in state.model_state.items() if name == FP8_SCALES}

        def loss_of(inputs: Params) -> PyTree:
            params, scales = _taken_apart(inputs) if overwritten else (inputs, {})
            variables = {"params": self._whole(params), **state.model_state, **scales}
            return self._loss(variables, params, peers.own_key(key), rows, peers)

        def pool(curvature: Curvature, aux: PyTree) -> Curvature | None:
            *_, weight, _ = aux
            total = peers.sum(curvature if weight is None else _cleared_if_empty(curvature, weight))
            return weigh(total, 1 / peers.size) if self._is_mean and peers.size > 1 else total

        differentiate = pooled_value_and_grad(loss_of, state.optimizer_state, pool)
        inputs = {**state.params, **overwritten} if overwritten else state.params
        (_, (model_state, written, weight, scores)), grads, curvature = differentiate(inputs)
        if overwritten:
            grads, scales = _taken_apart(grads)
            grads = jax.tree.unflatten(jax.tree.structure(state.params), jax.tree.leaves(grads))
            model_state = {**model_state, **peers.max(scales)}
        if weight is not None:
            grads = _cleared_if_empty(grads, weight)
        grads = peers.mean(grads) if self._is_mean else peers.sum(grads)
        model_state = _like(state.model_state, model_state)
        model_state = same_types(state.model_state, model_state, peers.agree)
        scores = scores.across(peers, self._summed(scores))
        return Gradients(grads, curvature, model_state, jax.tree.map(peers.agree, written), scores)

    def _loss(
        self, variables: Variables, trainable: Params, key: jax.Array, rows: Batch, peers: Peers
    ) -> PyTree:
        """Returns what to differentiate on this device, with the new state, weight and scores."""
        scoring = Scoring(self._forward, peers.unannotated(variables), rows, key, self._number)
        loss, weight = Mean.of("the loss", scoring.call(self._task.loss))
        model, metrics = scoring.first_model, scoring.metrics(self._task.metrics or {})
        check_metric_names(metrics)
        target = loss = loss if weight is None else jnp.where(weight == 0, 0, loss)
        if weight is not None and peers.size > 1 and self._is_mean:
            # Ahead of the backward pass, in which collectives mix the devices' gradients.
            target = loss * _ratio(weight, peers.mean(weight))
        share = weight if self._is_mean else jnp.ones(())
        if (sown := model.sown_loss) is not None:
            # The devices' sown losses count alike, whatever weight each has.
            common = peers.mean(sown) if self._is_mean else sown
            target, loss = target + sown, loss + common
            metrics.setdefault(SOWN_LOSS, Mean(common, share))
        scores = Scores.of({LOSS: Mean(loss, share), **metrics}, rows.n_rows)
        if not self._is_mean:  # The weight of a sum counts no terms.
            scores = dataclasses.replace(scores, weighted=scores.weighted - {LOSS})
        names = by_name(variables["params"]), by_name(trainable)
        model_state = keeping_frozen_statistics(variables, model.state, *names)
        written = {name: leaf for name, leaf in model.written.items() if name in names[1]}
        counted = weight is not None and self._is_mean
        found = model_state, written, weight, scores
        return (target, peers.mean(weight)) if counted else target, found

    def _summed(self, scores: Scores) -> list[str]:
        """The scores whose parts are added, and not averaged."""
        if self._is_mean:
            return []
        is_ours = SOWN_LOSS in scores.names and SOWN_LOSS not in (self._task.metrics or {})
        return [LOSS, SOWN_LOSS] if is_ours else [LOSS]


def _equal_runs(
    batch: Batch, keys: jax.Array, placement: Placement
) -> tuple[list[tuple[jax.Array, Batch]], Batch]:
    """Splits a batch into a micro-batch for each key, and stacks those of each size for a scan.

    What has no example axis is returned apart. Each batch has `None` where the other has arrays.
    """
    size, n_larger = divmod(batch.n_rows, len(keys))

    def stacked(keys: jax.Array, first_row: int, size: int) -> tuple[jax.Array, Batch]:
        def cut(leaf: jax.Array) -> jax.Array:
            rows = leaf[first_row : first_row + len(keys) * size]
            return placement.keep_by_rows(rows.reshape(len(keys), size, *leaf.shape[1:]), axis=1)

        return keys, batch.map_rows(cut, lambda _: None)

    smaller = stacked(keys[n_larger:], n_larger * (size + 1), size)
    runs = [stacked(keys[:n_larger], 0, size + 1), smaller] if n_larger else [smaller]
    return runs, batch.map_rows(lambda _: None)


def _either(first: jax.Array | None, second: jax.Array | None) -> jax.Array | None:
    return second if first is None else first


def _taken_apart(inputs: Params) -> tuple[Params, Variables]:
    params = dict(inputs)
    return params, {FP8_SCALES: params.pop(FP8_SCALES)}


def _like(old: Variables, new: Variables) -> Variables:
    """Puts back the annotations that "pmap" took off."""
    if by_name(old).keys() != by_name(new).keys():
        return new
    boxed: Variables = jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(new))
    return boxed


def _cleared_if_empty(tree: PyTree, weight: jax.Array) -> PyTree:
    """Clears the NaN that a part with nothing but padding gets from dividing 0 by 0."""
    return jax.tree.map(lambda x: jnp.where((weight == 0) & ~jnp.isfinite(x), 0, x), tree)


def _scaled(tree: PyTree, factor: jax.Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf * factor, tree)


def _ratio(part: jax.Array | int, total: jax.Array) -> jax.Array:
    return part / jnp.where(total == 0, 1, total)
