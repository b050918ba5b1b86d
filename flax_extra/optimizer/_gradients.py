"""One backward pass that gives an optimizer all that it needs."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from flax_extra._internal import checks
from flax_extra._internal.jaxpr import core as _jaxpr
from flax_extra._internal.jaxpr import taps
from flax_extra._internal.jaxpr.uses import Use, survey
from flax_extra._internal.layers import Layer
from flax_extra.optimizer._loss_scale import find_loss_scale, scale_loss
from flax_extra.optimizer._singd import _statistics
from flax_extra.optimizer._singd._curvature import Curvature, weigh
from flax_extra.optimizer._singd._diagnosis import check_uses
from flax_extra.optimizer._singd._layers import leaves_by_name
from flax_extra.optimizer._singd._transform import SINGDState
from flax_extra.optimizer._states import find_states


class _Result(NamedTuple):
    loss: Any
    weight: Any
    aux: Any


def value_and_grad(
    fn: Callable[..., Any],
    opt_state: optax.OptState,
    *,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
    reduction: str | None = None,
) -> Callable[..., tuple[Any, optax.Updates, Curvature | None]]:
    """As `jax.value_and_grad`, but it also scales the loss and measures curvature for SINGD.

    Args:
        fn: Takes the parameters first. It returns a scalar loss, or `(mean, weight)` where the
            terms of the mean are not the batch's rows.
        opt_state: The optimizer's current state, which says what is needed.
        has_aux: Whether `fn` returns `(loss, aux)`.
        axis_name: Under `pmap` or `shard_map`, the axis that the batch is split over. The loss,
            gradients and curvature are then the whole batch's. `aux` stays each device's own.
        reduction: Whether the devices' losses make a `"mean"` or a `"sum"`. By default it is a
            mean, unless SINGD was told that the loss is a sum by `loss_average=None`.

    Returns:
        A function with the arguments of `fn` that returns `(loss, grads, curvature)`, or
        `((loss, aux), grads, curvature)`. Only the gradients are scaled: give them to the
        optimizer's `update`, with `curvature=curvature`. Without SINGD the curvature is `None`.

    >>> from flax_extra.optimizer import static_loss_scale
    >>> state = static_loss_scale(optax.sgd(0.1), 8.0).init(3.0)
    >>> loss, grad, curvature = value_and_grad(jnp.square, state)(3.0)
    >>> float(loss), float(grad), curvature
    (9.0, 48.0, None)
    """
    checks.one_of("reduction", reduction, ("mean", "sum", None))
    find_loss_scale(opt_state)  # Refuses a misplaced one now, rather than during the trace.
    groups = _singd_states(opt_state)
    if reduction is None:
        summed = groups and all(group.plan.loss_average is None for group in groups)
        reduction = "sum" if summed else "mean"

    def evaluate(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Curvature | None]:
        def run(params: Any) -> _Result:
            return _read(fn(params, *args, **kwargs), has_aux)

        curvature: Curvature | None = None
        params = _varying(params, axis_name)
        if groups:
            result, grads, curvature = _with_curvature(run, params, opt_state, groups, axis_name)
        else:
            result, grads = _differentiate(run, params, opt_state)
        loss = result.loss
        if axis_name is not None:
            share = 1.0 if reduction == "sum" else _share(result.weight, axis_name)
            loss, grads, curvature = _over_devices(loss, grads, curvature, share, axis_name)
        return (loss, result.aux) if has_aux else loss, grads, curvature

    return evaluate


def _singd_states(opt_state: optax.OptState) -> list[SINGDState]:
    if find_states(find_states(opt_state, optax.MultiStepsState), SINGDState):
        raise ValueError(
            "SINGD cannot run under optax.MultiSteps, which keeps only the last micro-batch's "
            "curvature: use TrainTask(n_micro_batches=...), or average the gradients and the "
            "curvature of the micro-batches yourself"
        )
    return find_states(opt_state, SINGDState)


def _read(returned: Any, has_aux: bool) -> _Result:
    if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise ValueError("with has_aux=True, fn must return (loss, aux)")
    loss, aux = returned if has_aux else (returned, None)
    loss, weight = loss if isinstance(loss, tuple) and len(loss) == 2 else (loss, None)
    for part in (loss,) if weight is None else (loss, weight):
        if not jnp.isscalar(part):
            raise ValueError(
                "fn must return a scalar loss or a (mean, weight) pair of scalars, but got "
                f"{jax.tree.map(jnp.shape, part)} in shape: take the mean, or pass has_aux=True"
            )
    return _Result(loss, weight, aux)


def _differentiate(
    run: Callable[[Any], _Result], inputs: Any, opt_state: optax.OptState
) -> tuple[_Result, Any]:
    def scaled(inputs: Any) -> tuple[jax.Array, _Result]:
        result = run(inputs)
        return scale_loss(result.loss, opt_state), result

    grads, result = jax.grad(scaled, has_aux=True)(inputs)
    return result, grads


def _with_curvature(
    run: Callable[[Any], _Result],
    params: Any,
    opt_state: optax.OptState,
    groups: Sequence[SINGDState],
    axis_name: Hashable | None,
) -> tuple[_Result, Any, Curvature]:
    leaves, structure = leaves_by_name(params), jax.tree.structure(params)
    layers = _layers_of(groups, leaves)
    jaxpr, rebuild = _jaxpr.trace(
        lambda *flat: run(jax.tree.unflatten(structure, flat)), *leaves.values()
    )
    found = survey(jaxpr, list(leaves), layers)
    loss_scale = find_loss_scale(opt_state)
    scale = 1.0 if loss_scale is None else loss_scale.scale
    probes = _probes(groups, found.uses, scale)
    dummies = _varying({site: probe.dummy for site, probe in probes.items()}, axis_name)

    def run_tapped(inputs: Any) -> Any:
        return rebuild(taps.evaluate(jaxpr, jax.tree.leaves(inputs[0]), probes, inputs[1]))

    result, (grads, tapped) = _differentiate(run_tapped, (params, dummies), opt_state)
    curvature: Curvature = {}
    for group in groups:
        check_uses(group.plan, found, weighted=result.weight is not None)
        curvature |= _statistics.measure(group, found.uses, tapped, scale, result.weight)
    return result, grads, curvature


def _probes(
    groups: Sequence[SINGDState], uses: Sequence[Use], scale: Any
) -> dict[_jaxpr.Site, taps.Probe]:
    owners = {name: group for group in groups for name in group.factors}
    n_layers = Counter(use.site for use in uses)
    return {
        use.site: _statistics.probe(
            owners[use.layer.name], use, scale, shared=n_layers[use.site] > 1
        )
        for use in uses
    }


def _layers_of(groups: Sequence[SINGDState], leaves: dict[str, Any]) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    for layer in (layer for group in groups for layer in group.plan.layers):
        if layer.name in layers:
            raise ValueError(f"two SINGDs precondition {layer.name}: put it in one group only")
        if layer.name not in leaves or jnp.shape(leaves[layer.name]) != layer.shape:
            raise ValueError(
                f"the optimizer's state is for a {layer.name} of shape {layer.shape}, which the "
                "first argument lacks: pass the same tree of parameters as to optimizer.init"
            )
        layers[layer.name] = layer
    return layers


def _varying(tree: Any, axis_name: Hashable | None) -> Any:
    """Stops `shard_map` from summing over the devices by itself, before the parts are weighed."""

    def vary(leaf: Any) -> Any:
        names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
        already = jax.typeof(leaf).manual_axis_type.varying
        return lax.pcast(leaf, tuple(name for name in names if name not in already), to="varying")

    return tree if axis_name is None else jax.tree.map(vary, tree)


def _share(weight: Any, axis_name: Hashable) -> Any:
    """This device's part in the mean."""
    if weight is None:
        return 1 / lax.psum(1, axis_name)
    total = lax.psum(weight, axis_name)
    return weight / jnp.where(total == 0, 1, total)


def _over_devices(
    loss: Any, grads: Any, curvature: Curvature | None, share: Any, axis_name: Hashable
) -> Any:
    parts = (
        *jax.tree.map(lambda x: (x * share).astype(x.dtype), (loss, grads)),
        weigh(curvature, share),
    )
    # A device that holds only padding has a mean of 0 / 0.
    parts = jax.tree.map(lambda x: jnp.where((share == 0) & ~jnp.isfinite(x), 0, x), parts)
    return lax.psum(parts, axis_name)
