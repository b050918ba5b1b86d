"""The gradients of one batch, accumulated over micro-batches and devices.

Each part differentiates a target, and the mean of these gradients is the whole batch's. The target
is the cheapest of three that is exact:

1. The part's own loss, if the loss is a mean or a sum over the examples.
2. The loss as the part extrapolates it, if it is linear in such sums. What it divides them by, such
   as the count of a mask, is taken from the data ahead of the pass.
3. The part's sums or outputs, times the whole loss's gradient for them. That takes a forward pass
   ahead, with the same keys and states.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.batch import Batch, row_arrays
from flax_extra._internal.jaxpr import canonical_convolutions
from flax_extra._internal.trees import by_name
from flax_extra._internal.whole_set import is_per_batch
from flax_extra.optimizer import (
    Curvature,
    find_loss_scale,
    needs_term_count,
    pooled_value_and_grad,
    weigh,
    with_term_count,
)
from flax_extra.sharding import Peers, Placement
from flax_extra.state import TrainState
from flax_extra.step._apply import Forward
from flax_extra.step._collections import FP8_SCALES
from flax_extra.step._contract import LOSS, SOWN_LOSS, same_types
from flax_extra.step._dependence import TraceMismatchError
from flax_extra.step._freezing import keeping_frozen_statistics
from flax_extra.step._micro_batches import MicroBatches
from flax_extra.step._objective import is_objective
from flax_extra.step._pooling import MEAN, Piece, Pooling, Scored, means_in
from flax_extra.step._scores import Mean, Scores
from flax_extra.step._task_loss import LossAnalysis, TaskLoss, with_sown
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
        self._task = task
        self._loss = TaskLoss(task, forward, number)
        self._placement = placement
        self._whole = whole
        self._is_sum = task.reduction == "sum"
        # Inside a compiled loop, XLA misses its fast CPU kernel for a convolution's gradient.
        self._needs_canonical = placement.is_cpu and (in_loop or task.n_micro_batches > 1)

    def __call__(self, state: TrainState, key: jax.Array, batch: Batch) -> Gradients:
        analysis = LossAnalysis(self._loss, self._placement, self._whole, state, key, batch)
        found = self._accumulated(analysis, state, key, batch)
        scores = found.scores
        if self._is_sum:  # The weight of a sum counts no terms.
            is_ours = SOWN_LOSS not in self._loss.functions
            scores = scores.as_sums([LOSS, SOWN_LOSS] if is_ours else [LOSS])
        if found.curvature is None:
            return found._replace(scores=scores)
        weight = scores[LOSS].weight if LOSS in scores.weighted else None
        n_terms: jax.Array | float | None = 1 if self._is_sum else weight
        if n_terms is None and needs_term_count(state.optimizer_state):
            n_terms = analysis.n_terms()
        n_examples = batch.n_rows if weight is None and row_arrays(batch) else weight
        counts = {"auto": n_terms, "batch": n_examples, "batch+sequence": weight}
        curvature = with_term_count(found.curvature, state.optimizer_state, counts)
        return found._replace(curvature=curvature, scores=scores)

    def _accumulated(
        self, analysis: LossAnalysis, state: TrainState, key: jax.Array, batch: Batch
    ) -> Gradients:
        parts = MicroBatches(batch, key, self._task.n_micro_batches, self._placement)

        def run(pooling: Pooling) -> Gradients:
            passes = _Passes(
                self._loss,
                pooling,
                self._placement,
                self._whole,
                self._needs_canonical,
                state,
                key,
                batch,
                parts,
            )
            found = passes.gradients()
            _refuse_inseparable(pooling.inseparable)  # After the trace, whose errors come first.
            return found

        if parts.count == 1 and not _is_split_among_devices(self._placement, batch):
            return run(Pooling())
        plan = functools.partial(
            analysis.pooling, has_one_batch=parts.count == 1, is_sum=self._is_sum
        )
        functions = self._loss.functions.items()
        plain = [name for name, fn in functions if not (is_objective(fn) or is_per_batch(fn))]
        for on_outputs in ([], plain):
            try:
                return run(plan(on_outputs=on_outputs))
            except TraceMismatchError:  # The sums were not found in the trace of a part.
                continue
        raise _inseparable(LOSS, "code that depends on the size of the batch")


class _PartResults(NamedTuple):
    """What the function that a part differentiates returns beside its target."""

    model_state: Variables
    written: dict[str, jax.Array]
    scores: Scores
    piece: Piece
    weight: jax.Array | None  # Of the part's own loss, where the parts are combined by that.


@dataclasses.dataclass(frozen=True)
class _Passes:
    """The passes over the parts of one batch, by one plan."""

    loss: TaskLoss
    pooling: Pooling
    placement: Placement
    whole: Callable[[Params], Params]
    needs_canonical: bool
    state: TrainState
    key: jax.Array
    batch: Batch
    parts: MicroBatches

    def gradients(self) -> Gradients:
        formula = self.pooling.formula
        if LOSS not in self.pooling.on_outputs and not self.pooling.has_formula_for(LOSS):
            found, pieces = self._backward()
        elif formula and self.pooling.has_formula_for(LOSS) and formula.is_linear((MEAN, LOSS)):
            found, pieces = self._backward(data_totals=self._data_totals())
        else:
            pieces = self._forward_ahead()
            named, cotangents = self._cotangents(pieces)
            found, _ = self._backward(cotangents=cotangents)
            return self._completed(found, named)
        return (
            self._completed(found, self._of_whole(pieces)) if self.pooling.needs_pieces else found
        )

    # The whole batch

    def _data_totals(self) -> list[PyTree]:
        """The formula's statistics that need no weights, and `None` for each of the others."""

        def on_device(shared: PyTree, rows: Batch, peers: Peers) -> PyTree:
            state, key = shared
            score = functools.partial(self._score, state, rows, key, peers)
            return peers.stack(self.pooling.data_statistics(score))

        def visit(_: None, key: jax.Array, rows: Batch, __: None) -> PyTree:
            return None, self.placement.spread(on_device, (self.state, key), rows)

        formula = self.pooling.formula
        assert formula is not None
        if not any(statistic.is_from_data for statistic in formula.statistics):
            return [None] * len(formula.statistics)
        _, runs = self.parts.scan(visit, None)
        return self._totals(runs)

    def _forward_ahead(self) -> list[Piece]:
        def on_device(shared: PyTree, rows: Batch, peers: Peers) -> PyTree:
            state, key = shared
            _, piece, (model_state, _) = self._measure(state, rows, key, peers)
            return _carried(state.model_state, model_state, peers), peers.stack(piece)

        def visit(model_state: Variables, key: jax.Array, rows: Batch, _: None) -> PyTree:
            return self._spread(
                on_device, (self.state._replace(model_state=model_state), key), rows
            )

        return self.parts.scan(visit, self.state.model_state)[1]

    def _cotangents(self, pieces: list[Piece]) -> tuple[dict[str, Mean], list[Piece]]:
        """Returns the whole batch's results, and the gradient of its loss for the pieces."""
        # Scaled, since the pieces may be in half precision.
        loss_scale = find_loss_scale(self.state.optimizer_state)
        scale = 1 if loss_scale is None else loss_scale.scale

        def scaled(floats: list[Piece]) -> tuple[jax.Array, dict[str, Mean]]:
            named = self._of_whole(jax.tree.map(_or_else, pieces, floats))
            return named[LOSS].value * scale, OrderedDict(named)  # A dict would be sorted.

        def unscaled(leaf: jax.Array) -> jax.Array:
            return leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32)) / scale

        floats = jax.tree.map(lambda leaf: leaf if _is_inexact(leaf) else None, pieces)
        cotangents, named = jax.grad(scaled, has_aux=True)(floats)
        return dict(named), jax.tree.map(unscaled, cotangents)

    def _of_whole(self, pieces: list[Piece]) -> dict[str, Mean]:
        """The results that no part can compute alone. A loss lacks what the parts sowed alone."""
        formula = self.pooling.formula
        by_formula = formula(self._totals([p.statistics for p in pieces])) if formula else {}
        named = means_in(by_formula)
        if not self.pooling.on_outputs:
            return named
        stacks, n_rows = self._by_part([piece.outputs for piece in pieces])
        outputs = self.pooling.whole_outputs(stacks, n_rows, by_formula)
        sown = named[SOWN_LOSS].value if SOWN_LOSS in named else None

        def score() -> Mapping[str, Mean]:
            scoring = self.loss.scoring({}, self.batch, self.key).with_outputs(outputs)
            functions = {name: self.loss.functions[name] for name in self.pooling.on_outputs}
            found = OrderedDict[str, Mean]()
            if LOSS in functions:
                found[LOSS] = with_sown(
                    Mean.of("the loss", scoring.call(functions.pop(LOSS))), sown
                )
            metrics = scoring.metrics(functions)
            check_metric_names(metrics)
            return found | metrics

        return {**named, **self.placement.as_one_device(score)}

    def _totals(self, runs: Sequence[list[PyTree]]) -> list[PyTree]:
        assert self.pooling.formula is not None
        stacks, n_rows = self._by_part(runs)
        totals: list[PyTree] = []
        for statistic, *arrays in zip(self.pooling.formula.statistics, *stacks, strict=True):
            if arrays[0] is None:
                totals.append(None)
                continue
            shares = np.repeat(n_rows, [len(array) for array in arrays]) / self.batch.n_rows
            totals.append(statistic.total(jnp.concatenate(arrays), shares))
        return totals

    def _by_part(self, runs: Sequence[PyTree]) -> tuple[list[PyTree], list[int]]:
        """Merges the axes of micro-batches and devices, and gives the rows of each run's parts."""
        stacks = [jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), run) for run in runs]
        n_devices = [jax.tree.leaves(run)[0].shape[1] for run in runs]
        return stacks, [size // n for size, n in zip(self.parts.sizes, n_devices, strict=True)]

    def _completed(self, found: Gradients, of_whole: dict[str, Mean]) -> Gradients:
        """Adds the whole batch's results to the parts' own."""
        own = found.scores.named()
        loss = of_whole.get(LOSS, own[LOSS])
        if LOSS in self.pooling.on_outputs and SOWN_LOSS in own:
            loss = Mean(loss.value + own[SOWN_LOSS].value, loss.weight)
        named = own | of_whole | {LOSS: loss}
        # In the task's order, whichever way each was computed.
        named = {name: named[name] for name in self.loss.functions if name in named} | named
        if LOSS in of_whole and loss.weight is not None:
            grads, curvature = _cleared_if_empty((found.grads, found.curvature), loss.weight)
            found = found._replace(grads=grads, curvature=curvature)
        return found._replace(scores=Scores.of(named, self.batch.n_rows))

    # The backward pass

    def _backward(
        self, *, data_totals: list[PyTree] | None = None, cotangents: list[Piece] | None = None
    ) -> tuple[Gradients, list[Piece]]:
        def of_part(model_state: Variables, key: jax.Array, rows: Batch, given: PyTree) -> PyTree:
            shared = self.state._replace(model_state=model_state), key, data_totals, given
            return self._spread(self._backward_on_device, shared, rows)

        if self.parts.count == 1:
            found, piece = of_part(self.state.model_state, *self.parts.first(cotangents))
            return found, [jax.tree.map(lambda leaf: leaf[None], piece)]

        @jax.jit  # So that the model is traced once for its shapes and for the scan.
        def weighted(model_state: Variables, key: jax.Array, rows: Batch, given: PyTree) -> PyTree:
            found, piece = of_part(model_state, key, rows, given)
            weight = found.scores.weights[0]
            terms = _scaled(found.grads, weight), weigh(found.curvature, weight)
            return found.model_state, piece, found.written, (*terms, found.scores.totals())

        def add(carry: PyTree, key: jax.Array, rows: Batch, given: PyTree) -> PyTree:
            model_state, piece, written, terms = weighted(carry[0], key, rows, given)
            return (model_state, written, jax.tree.map(jnp.add, carry[2], terms)), piece

        first = self.parts.first(cotangents)
        _, _, *shapes = jax.eval_shape(weighted, self.state.model_state, *first)
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        carry, pieces = self.parts.scan(add, (self.state.model_state, *zeros), cotangents)
        model_state, written, (grads, curvature, totals) = carry
        scores = totals.from_totals()
        factor = _ratio(1, scores.weights[0])
        grads = _scaled(grads, factor)
        return Gradients(grads, weigh(curvature, factor), model_state, written, scores), pieces

    def _backward_on_device(
        self, shared: PyTree, rows: Batch, peers: Peers
    ) -> tuple[Gradients, Piece]:
        state, key, data_totals, cotangents = shared
        overwritten = {name: v for name, v in state.model_state.items() if name == FP8_SCALES}

        def target_of(inputs: Params) -> PyTree:
            params, scales = _taken_apart(inputs) if overwritten else (inputs, {})
            varied = TrainState(params, {**state.model_state, **scales}, ())
            return self._target(varied, rows, key, peers, data_totals, peers.unstack(cotangents))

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
        return found, peers.stack(part.piece)

    def _target(
        self,
        state: TrainState,
        rows: Batch,
        key: jax.Array,
        peers: Peers,
        data_totals: list[PyTree] | None,
        cotangents: Piece | None,
    ) -> tuple[PyTree, _PartResults]:
        """Returns what to differentiate on this device."""
        measured, piece, (model_state, written) = self._measure(state, rows, key, peers)
        share = rows.n_rows / self.batch.n_rows
        own = dict(measured)
        for name in self.pooling.sums.intersection(own):
            own[name] = Mean(own[name].value / share)
        if cotangents is not None:
            target = _inner_product(cotangents, piece) / share
            if LOSS in self.pooling.on_outputs and SOWN_LOSS in own:
                target += own[SOWN_LOSS].value
            loss = Mean(target)
            piece = Piece([], ())
        elif data_totals is not None:
            loss = Mean(self._extrapolated(piece, data_totals, share))
        else:
            loss = own.pop(LOSS)
        scores = Scores.of({LOSS: loss, **own}, rows.n_rows)
        part = _PartResults(model_state, written, scores, piece, loss.weight)
        if loss.weight is None:
            return loss.value, part
        if peers.size == 1:
            return (loss.value, loss.weight), part
        # Ahead of the backward pass, in which collectives mix the devices' gradients.
        mean_weight = peers.mean(loss.weight)
        return (loss.value * _ratio(loss.weight, mean_weight), mean_weight), part

    def _extrapolated(self, piece: Piece, data_totals: list[PyTree], share: float) -> jax.Array:
        formula = self.pooling.formula
        assert formula is not None
        statistics = zip(formula.statistics, piece.statistics, data_totals, strict=True)
        totals = [
            statistic.extrapolated(measured, share) if total is None else total
            for statistic, measured, total in statistics
        ]
        return formula(totals, keys=[(MEAN, LOSS)])[MEAN, LOSS]

    # One part

    def _spread(self, work: Callable[..., PyTree], shared: PyTree, rows: Batch) -> PyTree:
        work = canonical_convolutions(work) if self.needs_canonical else work
        return self.placement.spread(work, shared, rows)

    def _score(self, state: TrainState, rows: Batch, key: jax.Array, peers: Peers) -> Scored:
        variables = peers.unannotated({"params": self.whole(state.params), **state.model_state})
        functions = self.loss.functions.items()
        on_part = {name: fn for name, fn in functions if name not in self.pooling.on_outputs}
        return self.loss.score(self.loss.scoring(variables, rows, peers.own_key(key)), on_part)

    def _measure(
        self, state: TrainState, rows: Batch, key: jax.Array, peers: Peers
    ) -> tuple[Mapping[str, Mean], Piece, tuple[Variables, dict[str, jax.Array]]]:
        """Returns a part's own results, its piece, and the state and parameters that it wrote."""

        def score() -> tuple[Scored, tuple[Variables, dict[str, jax.Array]]]:
            scoring, named = self._score(state, rows, key, peers)
            model = scoring.first_model
            trainable = by_name(state.params)
            names = by_name(model.params), trainable
            model_state = keeping_frozen_statistics(state.model_state, model.state, *names)
            written = {name: leaf for name, leaf in model.written.items() if name in trainable}
            return (scoring, named), (model_state, written)

        return self.pooling.measure(score)


def _is_split_among_devices(placement: Placement, batch: Batch) -> bool:
    is_pmap = placement.layout.strategy == "pmap" and len(placement.devices) > 1
    return is_pmap and placement.divides(batch.n_rows)


def _refuse_inseparable(causes: Mapping[str, str]) -> None:
    for name, cause in causes.items():
        raise _inseparable(name, cause)


def _inseparable(name: str, cause: str) -> ValueError:
    return ValueError(
        f"{name!r} cannot be computed from parts of the batch, as n_micro_batches and "
        f'strategy="pmap" make them: it compares examples, or may (through {cause}), inside an '
        'objective or the model. Keep the batch whole, with n_micro_batches=1 and strategy="jit"; '
        "or compute it in a plain function of the model's outputs; or wrap the loss or the metric "
        "in flax_extra.metrics.per_batch, for the mean of each part's own value"
    )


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


def _inner_product(cotangents: Piece, piece: Piece) -> jax.Array:
    floats = filter(_is_inexact, jax.tree.leaves(piece))
    pairs = zip(jax.tree.leaves(cotangents), floats, strict=True)
    return sum((jnp.sum(cotangent * leaf).real for cotangent, leaf in pairs), jnp.zeros(()))


def _cleared_if_empty(tree: PyTree, weight: jax.Array | None) -> PyTree:
    """Clears the NaN that a part with nothing but padding gets from dividing 0 by 0."""
    if weight is None:
        return tree
    return jax.tree.map(lambda x: jnp.where((weight == 0) & ~jnp.isfinite(x), 0, x), tree)


def _scaled(tree: PyTree, factor: jax.Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf * factor, tree)


def _ratio(part: jax.Array | int, total: jax.Array) -> jax.Array:
    return part / jnp.where(total == 0, 1, total)
