"""Turns what the taps recorded into each layer's structured statistics."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from flax_extra._jaxpr import Site
from flax_extra.optimizer import _taps
from flax_extra.optimizer._curvature import Curvature, Statistics
from flax_extra.optimizer._factors import Factors, over_stack
from flax_extra.optimizer._singd import Plan, SINGDState, load_factors
from flax_extra.optimizer._structures import Matrix, Structure
from flax_extra.optimizer._uses import Survey, Use


def measure(
    state: SINGDState,
    uses: Sequence[Use],
    recordings: Mapping[Site, _taps.Recording],
    scale: Any,
    weight: Any,
) -> Curvature:
    """The curvature of one SINGD's layers. Between refreshes it is zero, and costs nothing.

    Args:
        state: Holds the layers and their factors.
        uses: The uses of all layers.
        recordings: What the taps recorded at each use.
        scale: What the loss was multiplied by.
        weight: The number of terms in the loss, if the loss gave it.
    """
    curvature: Curvature = {}
    for layer in state.plan.layers:
        own = [use for use in uses if use.layer == layer]
        compute = functools.partial(_of_layer, state, own, recordings, scale, weight)
        if not own:
            curvature[layer.name] = None
        elif state.plan.always_refreshes:
            curvature[layer.name] = compute()
        else:
            # One branch for each layer lets its recording go as soon as it has been read.
            curvature[layer.name] = _if(state.refreshes, compute)
    return curvature


def _if(condition: jax.Array, compute: Any) -> Any:
    compute = jax.jit(compute)  # So that finding its shapes does not trace it a second time.
    shapes = compute.eval_shape()

    def zeros(shape: Any) -> jax.Array:
        return jnp.zeros(shape.shape, shape.dtype)

    return jax.lax.cond(condition, compute, lambda: jax.tree.map(zeros, shapes))


def _of_layer(
    state: SINGDState,
    uses: Sequence[Use],
    recordings: Mapping[Site, _taps.Recording],
    scale: Any,
    weight: Any,
) -> Statistics:
    layout = uses[0].layout
    factors = load_factors(state, uses[0].layer, layout)
    dtype = jax.tree.leaves(factors)[0].dtype
    parts = []
    for use in uses:
        # Widen, then unscale, then square: any other order overflows or underflows in float16.
        inputs, grads, live = optax.tree.cast(recordings[use.site], dtype)
        recording = _taps.arranged(use, _taps.Recording(inputs, grads / scale, live))
        parts.append(
            over_stack(functools.partial(_of_use, state.plan, use), layout)(factors, recording)
        )
    total: Statistics = functools.reduce(optax.tree.add, parts)
    if weight is None and state.plan.loss_average == "batch+sequence":
        return total
    n_terms = max(map(_n_examples, uses)) if weight is None else weight
    n_terms = jnp.full_like(total.n_terms, n_terms)
    return Statistics(total.inputs, total.outputs, total.n_rows, n_terms, layout)


def _of_use(plan: Plan, use: Use, factors: Factors, recording: _taps.Recording) -> Statistics:
    inputs, grads, live = recording
    pooled = plan.kfac_approx == "reduce"
    if use.eqn.primitive.name == "gather":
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
    structure: Structure, factor: Matrix, use: Use, recording: _taps.Recording, pooled: bool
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


def _n_examples(use: Use) -> int:
    shapes = jax.eval_shape(lambda: _taps.arranged(use, _taps.blank(use)))
    return int(shapes.live.shape[-3])


def check_uses(plan: Plan, found: Survey, *, weighted: bool) -> None:
    """Says where the computation is not what SINGD's options and state assume."""
    uses = [use for use in found.uses if use.layer in plan.layers]
    seen = {use.layer: use.layout for use in uses}
    declared = dict(plan.layouts)
    for layer, layout in seen.items():
        if declared.get(layer.name, layout)[:2] != layout[:2]:
            raise ValueError(
                f"kernel_axes gives {declared[layer.name][:2]} for {layer.name}, but the model "
                f"uses it as {layout[:2]}: pass that"
            )
    if unseen := [layer.name for layer in plan.layers if layer not in seen]:
        warnings.warn(
            f"SINGD finds no matrix product, convolution or look-up that uses {', '.join(unseen)} "
            "as a layer does, and trains them with plain momentum. Such a kernel is unused, "
            "altered before its use, or inside a custom_vjp or custom_jvp",
            stacklevel=2,
        )
    if tied := [layer.name for layer in seen if layer in found.hidden]:
        warnings.warn(
            f"SINGD sees only part of the curvature of {', '.join(tied)}: the weight is tied to a "
            "second use, such as a transposed one. Its gradient is complete. Untie it, or give "
            "it another optimizer with optax.partition",
            stacklevel=2,
        )
    if (plan.loss_average == "batch" and not weighted) or plan.kfac_approx == "reduce":
        _check_batch_axes(uses)


def _check_batch_axes(uses: Sequence[Use]) -> None:
    # A table of positions is looked up without a batch axis, and rightly so.
    products = (use for use in uses if use.eqn.primitive.name != "gather")
    sizes = {_n_examples(use): use.layer.name for use in products}
    if len(sizes) > 1:
        listed = ", ".join(f"{size} at {name}" for size, name in sizes.items())
        warnings.warn(
            f"SINGD takes axis 0 of each layer's input for the batch, but its size is {listed}. "
            "Keep the batch on axis 0, or use loss_average='batch+sequence' with "
            "kfac_approx='expand', which need no batch axis",
            stacklevel=2,
        )
