"""One backward pass that gives an optimizer all that it needs."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from flax_extra._internal import checks
from flax_extra._internal.trees import by_name, nodes_of_type
from flax_extra.optimizer._loss_scale import current_scale, find_loss_scale
from flax_extra.optimizer._singd._backward import Backward, Pool, Result
from flax_extra.optimizer._singd._curvature import Curvature, weigh
from flax_extra.optimizer._singd._transform import SINGDState
from flax_extra.typing import Params, PyTree, Reduction

Differentiated = Callable[..., tuple[PyTree, optax.Updates, Curvature | None]]


def value_and_grad(
    fn: Callable[..., PyTree],
    opt_state: optax.OptState,
    *,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
    reduction: Reduction | None = None,
) -> Differentiated:
    """As `jax.value_and_grad`, but it also scales the loss and measures curvature for SINGD.

    Args:
        fn: Takes the parameters first. It returns a scalar loss, or `(mean, weight)` where the
            terms of the mean are not the batch's rows.
        opt_state: The optimizer's current state, which says what is needed.
        has_aux: Whether `fn` returns `(loss, aux)`.
        axis_name: Under `pmap` or `shard_map`, the axis that the batch is split over. The loss,
            gradients and curvature are then the whole batch's. `aux` stays each device's own.
        reduction: Whether the devices' losses make a `"mean"` or a `"sum"`. By default it is a
            mean, unless SINGD was told that the loss is a sum by `loss_average=None`. `"sum"`
            also tells that to a SINGD which was given no `loss_average`.

    Returns:
        A function with the arguments of `fn` that returns `(loss, grads, curvature)`, or
        `((loss, aux), grads, curvature)`. Only the gradients are scaled: give them to the
        optimizer's `update`, with `curvature=curvature`. Without SINGD the curvature is `None`.
        Between SINGD's refreshes it is zero, and is neither computed nor exchanged.

    Examples:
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

    def share(result: Result) -> ArrayLike:
        return 1.0 if reduction == "sum" else _share(result.weight, axis_name)

    def pool(curvature: Curvature, result: Result) -> Curvature | None:
        if axis_name is None:
            return curvature
        part = share(result)
        pooled: Curvature | None = _summed(weigh(curvature, part), part, axis_name)
        return pooled

    def evaluate(params: Params, *args: PyTree, **kwargs: PyTree) -> PyTree:
        result, grads, curvature = _differentiate(
            lambda params: _read(fn(params, *args, **kwargs), has_aux),
            params,
            opt_state,
            pool,
            axis_name,
            counted=["auto"] if reduction == "sum" else [],
        )
        if reduction == "sum" and curvature is not None:
            curvature = _of_summed_loss(curvature, groups)
        loss = result.loss
        if axis_name is not None:
            part = share(result)
            parts = jax.tree.map(lambda x: (x * part).astype(x.dtype), (loss, grads))
            loss, grads = _summed(parts, part, axis_name)
        return (loss, result.aux) if has_aux else loss, grads, curvature

    return evaluate


def pooled_value_and_grad(
    fn: Callable[[Params], PyTree],
    opt_state: optax.OptState,
    pool: Callable[[Curvature, PyTree], Curvature | None],
) -> Differentiated:
    """As `value_and_grad` with `has_aux`, for a caller that combines the devices' results itself.

    `pool(curvature, aux)` combines the curvature, and runs only on the steps that refresh it.
    The caller then passes the whole batch's curvature through `with_term_count`.
    """

    def pooled(curvature: Curvature, result: Result) -> Curvature | None:
        return pool(curvature, result.aux)

    def evaluate(params: Params) -> PyTree:
        result, grads, curvature = _differentiate(
            lambda params: _read(fn(params), has_aux=True),
            params,
            opt_state,
            pooled,
            counted=["auto", "batch"],
        )
        return (result.loss, result.aux), grads, curvature

    return evaluate


def preconditioned(params: Params, opt_state: optax.OptState) -> list[jax.Array]:
    """The kernels whose inputs and output gradients SINGD must see."""
    names = {
        layer.name
        for group in _singd_states(opt_state)
        for layer in group.plan.layers
        # `auto_singd` keeps room for any matrix, but leaves a table to AdamW.
        if not (group.plan.is_scale_free and layer.is_embedding)
    }
    return [leaf for name, leaf in by_name(params).items() if name in names]


def needs_term_count(opt_state: optax.OptState) -> bool:
    """Whether the optimizer holds a SINGD that is to be told how many terms the loss averages."""
    return any(map(_reads_loss, _singd_states(opt_state)))


def with_term_count(
    curvature: Curvature, opt_state: optax.OptState, counts: Mapping[str, ArrayLike | None]
) -> Curvature:
    """Sets the terms of the loss, in the curvature of a whole batch.

    Args:
        curvature: What `pooled_value_and_grad` gave.
        opt_state: The optimizer's state.
        counts: The terms for each `loss_average`. `None` leaves those that each layer counted.
    """
    counted = dict(curvature)
    for group in _singd_states(opt_state):
        count = counts.get(group.plan.loss_average or "")
        for name in group.factors:
            statistics = counted[name]
            if statistics is not None and count is not None:
                filled = jnp.full_like(statistics.n_terms, count)
                counted[name] = dataclasses.replace(statistics, n_terms=filled)
    return counted


def _reads_loss(group: SINGDState) -> bool:
    return group.plan.loss_average == "auto" and not group.plan.is_scale_free


def _of_summed_loss(curvature: Curvature, groups: Sequence[SINGDState]) -> Curvature:
    names = {name for group in groups if _reads_loss(group) for name in group.factors}
    return {
        name: statistics and dataclasses.replace(statistics, is_sum=name in names)
        for name, statistics in curvature.items()
    }


def _singd_states(opt_state: optax.OptState) -> list[SINGDState]:
    if nodes_of_type(nodes_of_type(opt_state, optax.MultiStepsState), SINGDState):
        raise ValueError(
            "SINGD cannot run under optax.MultiSteps, which keeps only the last micro-batch's "
            "curvature: use TrainTask(n_micro_batches=...), or average the gradients and the "
            "curvature of the micro-batches yourself"
        )
    return nodes_of_type(opt_state, SINGDState)


def _read(returned: PyTree, has_aux: bool) -> Result:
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
    return Result(loss, weight, aux)


def _differentiate(
    run: Callable[[Params], Result],
    params: Params,
    opt_state: optax.OptState,
    pool: Pool,
    axis_name: Hashable | None = None,
    *,
    counted: Sequence[str],
) -> tuple[Result, Params, Curvature | None]:
    vary = functools.partial(_varying, axis_name=axis_name)
    params = vary(params)
    scale = current_scale(opt_state)
    if groups := _singd_states(opt_state):
        return Backward(run, params, groups, scale, vary, counted=counted).run(pool)

    def scaled(params: Params) -> tuple[jax.Array, Result]:
        result = run(params)
        return result.loss if scale is None else result.loss * scale, result

    grads, result = jax.grad(scaled, has_aux=True)(params)
    return result, grads, None


def _varying(tree: PyTree, axis_name: Hashable | None) -> PyTree:
    """Stops `shard_map` from summing over the devices by itself, before the parts are weighed."""

    def vary(leaf: jax.Array) -> PyTree:
        names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
        already = jax.typeof(leaf).manual_axis_type.varying
        return lax.pcast(leaf, tuple(name for name in names if name not in already), to="varying")

    return tree if axis_name is None else jax.tree.map(vary, tree)


def _share(weight: ArrayLike | None, axis_name: Hashable) -> ArrayLike:
    """This device's part in the mean."""
    if weight is None:
        return 1 / lax.axis_size(axis_name)
    total: jax.Array = lax.psum(weight, axis_name)
    return weight / jnp.where(total == 0, 1, total)


def _summed(parts: PyTree, share: ArrayLike, axis_name: Hashable) -> PyTree:
    # A device that holds only padding has a mean of 0 / 0.
    parts = jax.tree.map(lambda x: jnp.where((share == 0) & ~jnp.isfinite(x), 0, x), parts)
    return lax.psum(parts, axis_name)
