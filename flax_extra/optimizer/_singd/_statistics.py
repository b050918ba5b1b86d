"""Turns what the taps recorded into each layer's structured statistics."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from flax_extra._internal.jaxpr import taps
from flax_extra._internal.jaxpr.core import Site
from flax_extra._internal.jaxpr.uses import Use
from flax_extra.optimizer._singd._curvature import Curvature, Statistics
from flax_extra.optimizer._singd._factors import Factors, over_stack, when
from flax_extra.optimizer._singd._structures import Matrix, Structure
from flax_extra.optimizer._singd._transform import Plan, SINGDState, load_factors


class _Context(NamedTuple):
    """The arrays that turn a recording into statistics."""

    factors: Factors
    scale: Any
    refreshes: Any


def probe(state: SINGDState, use: Use, scale: Any, *, shared: bool) -> taps.Probe:
    """What to tap a use with. `shared` says that the equation serves other layers too.

    Most taps keep their recording, so that all time steps go into one large product. A scan over
    layers sums up each layer at once, or the recordings would undo what `remat` saves there.
    """
    if shared or not use.loops or not all(loop.over_layers for loop in use.loops):
        return taps.recorder(use)

    def summarise(context: _Context, recording: taps.Recording) -> Statistics:
        compute = functools.partial(_summarise, plan, use._replace(loops=()), context, recording)
        return _or_zeros(plan.always_refreshes or context.refreshes, compute)

    plan, context = state.plan, _context(state, use, scale)
    shapes = jax.eval_shape(lambda: _summarise(plan, use, context, taps.blank(use)))
    lengths = [loop.length for loop in use.loops]
    scale, refreshes = (jnp.broadcast_to(x, lengths) for x in (scale, state.refreshes))
    return taps.Probe(use, summarise, _zeros(shapes), _Context(context.factors, scale, refreshes))


def measure(
    state: SINGDState, uses: Sequence[Use], tapped: Mapping[Site, Any], scale: Any, weight: Any
) -> Curvature:
    """The curvature of one SINGD's layers. Between refreshes it is zero, and is not computed.

    Args:
        state: Holds the layers and their factors.
        uses: The uses of all layers.
        tapped: What the tap at each use returned.
        scale: What the loss was multiplied by.
        weight: The number of terms in the loss, if the loss gave it.
    """

    def of_use(use: Use) -> Statistics:
        if isinstance(returned := tapped[use.site], Statistics):
            return returned
        return _summarise(state.plan, use, _context(state, use, scale), returned)

    def of_layer(own: Sequence[Use]) -> Statistics:
        total: Statistics = functools.reduce(optax.tree.add, map(of_use, own))
        if weight is None and state.plan.loss_average == "batch+sequence":
            return total
        n_terms = max(map(taps.n_examples, own)) if weight is None else weight
        return dataclasses.replace(total, n_terms=jnp.full_like(total.n_terms, n_terms))

    curvature: Curvature = dict.fromkeys(state.factors)
    for layer in state.plan.layers:
        if own := [use for use in uses if use.layer == layer]:
            # One branch for each layer lets its recording go as soon as it has been read.
            curvature[layer.name] = _or_zeros(state.is_refreshing, functools.partial(of_layer, own))
    return curvature


def _context(state: SINGDState, use: Use, scale: Any) -> _Context:
    return _Context(load_factors(state, use.layer, use.layout), scale, state.refreshes)


def _or_zeros(condition: Any, compute: Callable[[], Statistics]) -> Statistics:
    return when(condition, compute, lambda: _zeros(jax.eval_shape(compute)))


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, shapes)


def _summarise(plan: Plan, use: Use, context: _Context, recording: taps.Recording) -> Statistics:
    def compute(recording: taps.Recording, factors: Factors, scale: Any) -> Any:
        # Widen, then unscale, then square: any other order overflows or underflows in float16.
        inputs, grads, live = optax.tree.cast(recording, jax.tree.leaves(factors)[0].dtype)
        recording = taps.arranged(use, taps.Recording(inputs, grads / scale, live))
        return over_stack(functools.partial(_of_use, plan, use), use.n_stacked)(factors, recording)

    statistics: Statistics = taps.replicated(compute, recording, context.factors, context.scale)
    return statistics


def _of_use(plan: Plan, use: Use, factors: Factors, recording: taps.Recording) -> Statistics:
    inputs, grads, live = recording
    pooled = plan.kfac_approx == "reduce"
    if use.is_lookup:
        of_inputs = _of_indices(plan.structures[0], factors.k, use, recording, pooled)
    else:
        inputs = jnp.concatenate([inputs, live], -1) if use.layer.bias else inputs
        rows = _mean_by_example(inputs, live) if pooled else inputs.reshape(-1, inputs.shape[-1])
        of_inputs = plan.structures[0].gram_of_product(rows, factors.k)
    rows = grads.sum((0, 2)) if pooled else grads.reshape(-1, grads.shape[-1])
    of_outputs = plan.structures[1].gram_of_product(rows, factors.c)
    calls = live[:, 0, 0, 0]
    n_positions = calls.sum() * (live.size // len(calls))
    n_rows = calls.max() * live.shape[1] if pooled else n_positions
    return Statistics(of_inputs, of_outputs, n_rows, n_positions, use.layout)


def _mean_by_example(inputs: jax.Array, live: jax.Array) -> jax.Array:
    return inputs.sum((0, 2)) / jnp.maximum(live.sum((0, 2)), 1)


def _of_indices(
    structure: Structure, factor: Matrix, use: Use, recording: taps.Recording, pooled: bool
) -> Matrix:
    """The statistic of one-hot inputs, without making them."""
    indices, live = recording.inputs.astype(jnp.int32), recording.live
    n_entries = use.layer.shape[-2]
    counts = jnp.zeros(n_entries + bool(use.layer.bias), live.dtype)
    if not (pooled or use.layer.bias):
        return structure.weighted_gram(factor, counts.at[indices].add(live))
    if not pooled:
        indices, live = indices.reshape(1, -1, 1, 1), live.reshape(1, -1, 1, 1)
    sums = jax.vmap(lambda at, ran: counts.at[at].add(ran), 1)(indices, live)
    if use.layer.bias:
        sums = sums.at[:, -1].set(live.sum((0, 2, 3)))
    return structure.gram_of_product(sums / jnp.maximum(live.sum((0, 2)), 1), factor)
