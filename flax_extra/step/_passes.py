"""The gradients of one batch, accumulated over micro-batches and devices.

Each part differentiates a target, and the mean of these gradients is the whole batch's. The target
is the cheapest of three that is exact:

1. The part's own loss, if the loss is a mean over the examples or their terms.
2. The loss as the part extrapolates it, if it is linear in sums over them. What it divides these
   by, such as the count of a mask, is taken from the data ahead of the pass.
3. The part's sums or outputs, times the whole loss's gradient for them. That takes a forward pass
   ahead, with the same keys and states.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from flax_extra._internal.batch import Batch
from flax_extra._internal.jaxpr import canonical_convolutions, needed_leaves
from flax_extra._internal.trees import by_name
from flax_extra.optimizer import (
    Curvature,
    find_loss_scale,
    pooled_value_and_grad,
    preconditioned,
    weigh,
)
from flax_extra.sharding import Peers
from flax_extra.state import TrainState
from flax_extra.step._contract import LOSS, same_types
from flax_extra.step._freezing import keeping_frozen_statistics
from flax_extra.step._memory._blockwise import may_have_large_logits, with_blockwise_logits
from flax_extra.step._memory._remat import rematerialised
from flax_extra.step._micro_batches import MicroBatches
from flax_extra.step._model._collections import FP8_SCALES
from flax_extra.step._pooling import SOWN, Formula, Pooling, Scored
from flax_extra.step._scores import Mean, Scores
from flax_extra.step._scoring import Scoring
from flax_extra.typing import Params, PyTree, Variables

if TYPE_CHECKING:
    from flax_extra.step._gradients import BatchGradients

Runs = list[list[PyTree]]
"""For each run of equal micro-batches, an array `[micro-batches, devices, ...]` a statistic."""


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


class _PartResults(NamedTuple):
    """What the function that a part differentiates returns beside its target."""

    model_state: Variables
    written: dict[str, jax.Array]
    scores: Scores
    statistics: list[PyTree]
    weight: jax.Array | None  # Of the part's own loss, where the parts are combined by that.


@dataclasses.dataclass(frozen=True)
class Passes:
    """The passes over the parts of one batch, by one plan."""

    step: "BatchGradients"
    state: TrainState
    key: jax.Array
    batch: Batch
    parts: MicroBatches
    pooling: Pooling

    @property
    def formula(self) -> Formula:
        assert self.pooling.formula is not None
        return self.pooling.formula

    def gradients(self) -> Gradients:
        if self.pooling.formula is None:
            return self._backward(None)[0]
        if LOSS in self.pooling.pooled and not self.formula.is_linear(LOSS):
            named, cotangents = self._cotangents(self._forward_ahead())
            found, _ = self._backward(cotangents)
        else:
            found, runs = self._backward(self._data_totals())
            named = self._of_whole(runs)
        if LOSS in named:
            cleared = _cleared_if_empty((found.grads, found.curvature), named[LOSS].weight)
            found = found._replace(grads=cleared[0], curvature=cleared[1])
        return found._replace(scores=Scores.of(found.scores.named() | named, self.batch.n_rows))

    # The whole batch

    def _data_totals(self) -> Runs | None:
        """Gives each part the totals of the statistics that need no weights, if a loss has any."""

        def on_device(shared: PyTree, rows: Batch, peers: Peers) -> PyTree:
            state, key = shared
            score = functools.partial(self._score, state, key, rows, peers)
            return peers.stack(self.pooling.measure_data(score))

        def visit(_: None, key: jax.Array, rows: Batch, __: None) -> PyTree:
            return None, self.step.placement.spread(on_device, (self.state, key), rows)

        def for_each_part(total: jax.Array, measured: jax.Array) -> jax.Array:
            return jnp.broadcast_to(total, measured.shape)

        has_any = any(statistic.is_from_data for statistic in self.formula.statistics)
        if LOSS not in self.pooling.pooled or not has_any:
            return None
        _, runs = self.parts.scan(visit, None)
        totals = self._totals(runs)
        return [jax.tree.map(for_each_part, totals, run) for run in runs]

    def _forward_ahead(self) -> Runs:
        def on_device(shared: PyTree, rows: Batch, peers: Peers) -> PyTree:
            state, key = shared
            _, statistics, (model_state, _) = self._measure(state, key, rows, peers)
            return _carried(state.model_state, model_state, peers), peers.stack(statistics)

        def visit(model_state: Variables, key: jax.Array, rows: Batch, _: None) -> PyTree:
            state = self.state._replace(model_state=model_state)
            return self._spread(on_device, (state, key), rows)

        return self.parts.scan(visit, self.state.model_state)[1]

    def _cotangents(self, runs: Runs) -> tuple[dict[str, Mean], Runs]:
        """Returns the whole batch's results, and the gradient of its loss for the statistics."""
        # Scaled, since the statistics may be in half precision.
        loss_scale = find_loss_scale(self.state.optimizer_state)
        scale = 1 if loss_scale is None else loss_scale.scale

        def scaled(floats: Runs) -> tuple[jax.Array, dict[str, Mean]]:
            named = self._of_whole(jax.tree.map(_or_else, runs, floats))
            return named[LOSS].value * scale, OrderedDict(named)  # A dict would be sorted.

        def unscaled(leaf: jax.Array) -> jax.Array:
            return leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32)) / scale

        floats = jax.tree.map(lambda leaf: leaf if _is_inexact(leaf) else None, runs)
        # A zero cotangent for a metric's statistic would meet its derivative, which may be NaN.
        floats = needed_leaves(lambda floats: scaled(floats)[0], floats)
        cotangents, named = jax.grad(scaled, has_aux=True)(floats)
        return dict(named), jax.tree.map(unscaled, cotangents)

    def _of_whole(self, runs: Runs) -> dict[str, Mean]:
        """The results that no part can compute alone."""
        by_formula, outputs = self.formula(self._totals(runs))
        if not self.pooling.on_outputs:
            return dict(by_formula)

        def score() -> Mapping[str, Mean]:
            scoring = Scoring(self.step.forward, {}, self.batch, self.key, self.step.number)
            functions = {name: self.step.functions[name] for name in self.pooling.on_outputs}
            return OrderedDict(self.step.score(scoring.with_outputs(outputs), functions))

        named = {**by_formula, **self.step.placement.as_one_device(score)}
        if LOSS in self.pooling.on_outputs:
            named[LOSS] = with_sown(named[LOSS], by_formula)
        return named

    def _totals(self, runs: Runs) -> list[PyTree]:
        if not self.formula.statistics:
            return []
        n_devices = [jax.tree.leaves(run)[0].shape[1] for run in runs]
        n_rows = [size // n for size, n in zip(self.parts.sizes, n_devices, strict=True)]
        by_part = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), runs)
        return self.formula.totals(by_part, n_rows)

    # The backward pass

    def _backward(self, given: Runs | None) -> tuple[Gradients, Runs]:
        """Accumulates the parts' gradients. Each is `given` cotangents, or the data's totals."""

        def of_part(model_state: Variables, key: jax.Array, rows: Batch, own: PyTree) -> PyTree:
            state = self.state._replace(model_state=model_state)
            return self._spread(self._backward_on_device, (state, key, own), rows)

        if self.parts.count == 1:
            found, statistics = of_part(self.state.model_state, *self.parts.first(given))
            return found, [[statistic[None] for statistic in statistics]]

        @jax.jit  # So that the model is traced once for its shapes and for the scan.
        def weighted(model_state: Variables, key: jax.Array, rows: Batch, own: PyTree) -> PyTree:
            found, statistics = of_part(model_state, key, rows, own)
            weight = found.scores.weights[0]
            terms = _scaled(found.grads, weight), weigh(found.curvature, weight)
            return found.model_state, statistics, found.written, (*terms, found.scores.totals())

        def add(carry: PyTree, key: jax.Array, rows: Batch, own: PyTree) -> PyTree:
            model_state, statistics, written, terms = weighted(carry[0], key, rows, own)
            return (model_state, written, jax.tree.map(jnp.add, carry[2], terms)), statistics

        _, _, *shapes = jax.eval_shape(weighted, self.state.model_state, *self.parts.first(given))
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        carry, runs = self.parts.scan(add, (self.state.model_state, *zeros), given)
        model_state, written, (grads, curvature, totals) = carry
        scores = totals.from_totals()
        factor = _ratio(1, scores.weights[0])
        grads = _scaled(grads, factor)
        return Gradients(grads, weigh(curvature, factor), model_state, written, scores), runs

    def _backward_on_device(
        self, shared: PyTree, rows: Batch, peers: Peers
    ) -> tuple[Gradients, list[PyTree]]:
        state, key, given = shared
        overwritten = {name: v for name, v in state.model_state.items() if name == FP8_SCALES}

        def target_of(inputs: Params) -> PyTree:
            params, scales = _taken_apart(inputs) if overwritten else (inputs, {})
            varied = TrainState(params, {**state.model_state, **scales}, ())
            return self._target(varied, key, rows, peers, peers.unstack(given))

        def pool(curvature: Curvature, part: _PartResults) -> Curvature | None:
            total = peers.sum(_cleared_if_empty(curvature, part.weight))
            return weigh(total, 1 / peers.size) if peers.size > 1 else total

        differentiate = pooled_value_and_grad(target_of, state.optimizer_state, pool)
        inputs = {**state.params, **overwritten} if overwritten else state.params
        (_, part), grads, curvature = differentiate(inputs)
        model_state = part.model_state
        if overwritten:
            grads, scales = _taken_apart(grads)
            grads = jax.tree.unflatten(jax.tree.structure(state.params), jax.tree.leaves(grads))
            model_state = {**model_state, **peers.max(scales)}
        found = Gradients(
            peers.mean(_cleared_if_empty(grads, part.weight)),
            curvature,
            _carried(state.model_state, model_state, peers),
            jax.tree.map(peers.agree, part.written),
            part.scores.across(peers),
        )
        return found, peers.stack(part.statistics)

    def _target(
        self, state: TrainState, key: jax.Array, rows: Batch, peers: Peers, given: PyTree
    ) -> tuple[PyTree, _PartResults]:
        """Returns what to differentiate on this device."""
        own, statistics, (model_state, written) = self._measure(state, key, rows, peers)
        share = rows.n_rows / self.batch.n_rows
        if LOSS in own:
            loss = own[LOSS]
        elif self.formula.is_linear(LOSS):
            totals = self.formula.extrapolated(statistics, share, given)
            loss = Mean(self.formula(totals).named[LOSS].value)
        else:
            loss = Mean(_inner_product(given, statistics) / share)
            statistics = []
        scores = Scores.of({LOSS: loss, **own}, rows.n_rows)
        part = _PartResults(model_state, written, scores, statistics, loss.weight)
        if loss.weight is None:
            return loss.value, part
        if peers.size == 1:
            return (loss.value, loss.weight), part
        # Ahead of the backward pass, in which collectives mix the devices' gradients.
        mean_weight = peers.mean(loss.weight)
        return (loss.value * _ratio(loss.weight, mean_weight), mean_weight), part

    # One part

    def _spread(self, work: Callable[..., PyTree], shared: PyTree, rows: Batch) -> PyTree:
        step = self.step
        # Inside a compiled loop, XLA misses its fast CPU kernel for a convolution's gradient.
        if step.placement.is_cpu and (step.in_loop or step.task.n_micro_batches > 1):
            work = canonical_convolutions(work)
        return step.placement.spread(work, shared, rows)

    def _score(self, state: TrainState, key: jax.Array, rows: Batch, peers: Peers) -> Scored:
        step = self.step
        variables = peers.unannotated({"params": step.whole(state.params), **state.model_state})
        scoring = Scoring(step.forward, variables, rows, peers.own_key(key), step.number)
        functions = {n: fn for n, fn in step.functions.items() if n not in self.pooling.on_outputs}
        # Where the analysis says nothing, the task's word decides between a mean and a sum.
        is_added = step.task.reduction == "sum" and LOSS not in self.pooling.proven
        share = rows.n_rows / self.batch.n_rows if is_added else 1
        return scoring, step.score(scoring, functions, share)

    def _measure(
        self, state: TrainState, key: jax.Array, rows: Batch, peers: Peers
    ) -> tuple[Mapping[str, Mean], list[PyTree], tuple[Variables, dict[str, jax.Array]]]:
        """Returns a part's own results, its statistics, and the state and weights that it wrote."""

        def score() -> tuple[Scored, tuple[Variables, dict[str, jax.Array]]]:
            scoring, named = self._score(state, key, rows, peers)
            model = scoring.first_model
            trainable = by_name(state.params)
            names = by_name(model.params), trainable
            model_state = keeping_frozen_statistics(state.model_state, model.state, *names)
            written = {name: leaf for name, leaf in model.written.items() if name in trainable}
            return (scoring, named), (model_state, written)

        measure = functools.partial(self.pooling.measure, score)
        weights = jax.eval_shape(self.step.whole, self.state.params), state.model_state
        if may_have_large_logits(weights, rows):
            tapped = preconditioned(state.params, self.state.optimizer_state)
            n_shards = self.step.placement.n_shards
            measure = functools.partial(with_blockwise_logits, measure, n_shards, tapped)
        return rematerialised(measure) if self.step.task.remat else measure()


def with_sown(loss: Mean, named: Mapping[str, Mean]) -> Mean:
    return Mean(loss.value + named[SOWN].value, loss.weight) if SOWN in named else loss


def _carried(old: Variables, new: Variables, peers: Peers) -> Variables:
    """The model's state for the next part, with the annotations that "pmap" took off."""
    if by_name(old).keys() == by_name(new).keys():
        new = jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(new))
    carried: Variables = same_types(old, new, peers.agree)
    return carried


def _taken_apart(inputs: Params) -> tuple[Params, Variables]:
    params = dict(inputs)
    return params, {FP8_SCALES: params.pop(FP8_SCALES)}


def _is_inexact(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def _or_else(fallback: jax.Array, leaf: jax.Array | None) -> jax.Array:
    return fallback if leaf is None else leaf


def _inner_product(cotangents: Sequence[PyTree], statistics: Sequence[PyTree]) -> jax.Array:
    pairs = zip(cotangents, statistics, strict=True)
    terms = [jnp.sum(cotangent * leaf).real for cotangent, leaf in pairs if cotangent is not None]
    return sum(terms, jnp.zeros(()))


def _cleared_if_empty(tree: PyTree, weight: jax.Array | None) -> PyTree:
    """Clears the NaN that a part with nothing but padding gets from dividing 0 by 0."""
    if weight is None:
        return tree
    return jax.tree.map(lambda x: jnp.where((weight == 0) & ~jnp.isfinite(x), 0, x), tree)


def _scaled(tree: PyTree, factor: jax.Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf * factor, tree)


def _ratio(part: jax.Array | int, total: jax.Array) -> jax.Array:
    return part / jnp.where(total == 0, 1, total)
