"""Turns what the taps recorded into each layer's structured statistics."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from flax_extra._internal.jaxpr import Site
from flax_extra.optimizer._singd import _taps as taps
from flax_extra.optimizer._singd._curvature import LayerCurvature
from flax_extra.optimizer._singd._factors import Factors, over_stack, when
from flax_extra.optimizer._singd._structures import Matrix, Structure
from flax_extra.optimizer._singd._transform import Plan, SINGDState, load_factors
from flax_extra.optimizer._singd._uses import Use

T = TypeVar("T")


class _Operands(NamedTuple):
    """The arrays that turn a recording into statistics."""

    factors: Factors
    scale: ArrayLike


def is_in_layer_scan(use: Use) -> bool:
    return bool(use.loops) and all(loop.over_layers for loop in use.loops)


def probe(state: SINGDState, use: Use, scale: ArrayLike, *, shared: bool) -> taps.Probe:
    """What to tap a use with.

    Most taps keep their recording, so that all time steps go into one large product. A scan over
    layers sums up each layer at once, or the recordings would undo what `remat` saves there.

    Args:
        state: Holds the layer and its factors.
        use: Where the tap goes.
        scale: What the loss was multiplied by.
        shared: Whether the equation serves other layers too.
    """
    if shared or not is_in_layer_scan(use):
        return taps.recorder(use)

    def summarise(context: _Operands, recording: taps.Recording) -> LayerCurvature:
        return _summarise(plan, use._replace(loops=()), context, recording)

    plan = state.plan
    context = _context(state, use, scale)
    shapes = jax.eval_shape(lambda: _summarise(plan, use, context, taps.blank(use)))
    scales = jnp.broadcast_to(scale, [loop.length for loop in use.loops])
    return taps.Probe(use, summarise, zeros(shapes), _Operands(context.factors, scales))


def of_layer(
    state: SINGDState,
    uses: Sequence[Use],
    tapped: Mapping[Site, taps.Recording | LayerCurvature],
    scale: ArrayLike,
    weight: ArrayLike | None,
) -> LayerCurvature:
    """One layer's statistics.

    Args:
        state: Holds the layer and its factors.
        uses: The layer's uses.
        tapped: What the tap at each use returned.
        scale: What the loss was multiplied by.
        weight: The number of terms in the loss, if the loss gave it.
    """

    def of_use(use: Use) -> LayerCurvature:
        if isinstance(returned := tapped[use.site], LayerCurvature):
            return returned
        return _summarise(state.plan, use, _context(state, use, scale), returned)

    total: LayerCurvature = functools.reduce(optax.tree.add, map(of_use, uses))
    if weight is None and state.plan.loss_average == "batch+sequence":
        return total
    n_terms = max(map(taps.n_examples, uses)) if weight is None else weight
    return dataclasses.replace(total, n_terms=jnp.full_like(total.n_terms, n_terms))


def or_zeros(condition: jax.Array | bool, compute: Callable[[], T]) -> T:
    return when(condition, compute, lambda: zeros(jax.eval_shape(compute)))


def zeros(shapes: T) -> T:
    filled: T = jax.tree.map(jnp.zeros_like, shapes)
    return filled


def _context(state: SINGDState, use: Use, scale: ArrayLike) -> _Operands:
    return _Operands(load_factors(state, use.layer, use.layout), scale)


def _summarise(
    plan: Plan, use: Use, context: _Operands, recording: taps.Recording
) -> LayerCurvature:
    def compute(recording: taps.Recording, factors: Factors, scale: ArrayLike) -> LayerCurvature:
        # Widen, then unscale, then square: any other order overflows or underflows in float16.
        inputs, grads, live = optax.tree.cast(recording, jax.tree.leaves(factors)[0].dtype)
        recording = taps.arranged(use, taps.Recording(inputs, grads / scale, live))
        return over_stack(functools.partial(_of_use, plan, use), use.n_stacked)(factors, recording)

    statistics: LayerCurvature = taps.replicated(compute, recording, context.factors, context.scale)
    return statistics


def _of_use(plan: Plan, use: Use, factors: Factors, recording: taps.Recording) -> LayerCurvature:
    inputs, grads, live = recording
    pooled = plan.kfac_approx == "reduce"
    if use.is_lookup:
        of_inputs = _of_indices(plan.structures[0], factors.k, use, recording, pooled)
    else:
        inputs = jnp.concatenate([inputs, live], -1) if use.layer.bias else inputs
        input_rows = (
            _mean_by_example(inputs, live) if pooled else inputs.reshape(-1, inputs.shape[-1])
        )
        of_inputs = plan.structures[0].gram_of_product(input_rows, factors.k)
    rows = grads.sum((0, 2)) if pooled else grads.reshape(-1, grads.shape[-1])
    of_outputs = plan.structures[1].gram_of_product(rows, factors.c)
    calls = live[:, 0, 0, 0]
    n_positions = calls.sum() * (live.size // len(calls))
    n_rows = calls.max() * live.shape[1] if pooled else n_positions
    statistics = LayerCurvature(of_inputs, of_outputs, n_rows, n_positions, use.layer, use.layout)
    if not plan.is_scale_free:
        return statistics
    # A one-hot row holds a single one, and a bias adds another.
    ones = n_rows * (1 + bool(use.layer.bias))
    return dataclasses.replace(
        statistics,
        input_squares=ones if use.is_lookup else jnp.square(input_rows).sum(),
        output_squares=jnp.square(rows).sum(),
    )


def _mean_by_example(inputs: jax.Array, live: jax.Array) -> jax.Array:
    return inputs.sum((0, 2)) / jnp.maximum(live.sum((0, 2)), 1)


def _of_indices(
    structure: Structure, factor: Matrix, use: Use, recording: taps.Recording, pooled: bool
) -> Matrix:
    """The statistic of one-hot inputs, without making them."""
    indices = recording.inputs.astype(jnp.int32)
    live = recording.live
    n_entries = use.layer.shape[-2]
    counts = jnp.zeros(n_entries + bool(use.layer.bias), live.dtype)
    if not (pooled or use.layer.bias):
        return structure.weighted_gram(factor, counts.at[indices].add(live))
    if not pooled:
        indices = indices.reshape(1, -1, 1, 1)
        live = live.reshape(1, -1, 1, 1)
    sums = jax.vmap(lambda at, ran: counts.at[at].add(ran), 1)(indices, live)
    if use.layer.bias:
        sums = sums.at[:, -1].set(live.sum((0, 2, 3)))
    return structure.gram_of_product(sums / jnp.maximum(live.sum((0, 2)), 1), factor)
