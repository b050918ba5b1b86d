"""Runs any optax transformation, or says why the default step cannot."""

import re
import warnings
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax

from flax_extra._internal.trees import nodes_of_type
from flax_extra.optimizer import did_update, find_loss_scale
from flax_extra.typing import Params, PyTree

_OWN_STEP = "write the step yourself, as a StepTask"
_UNFIT = {
    optax.LookaheadState: "optax.lookahead keeps two sets of parameters",
    optax.contrib.DifferentiallyPrivateAggregateState: "DP-SGD needs each example's gradient",
    optax.MonitorState: "optax.monitor needs room for a state that grows at the first step",
}
_MAX_PROBE_STEPS = 100


def update_optimizer(
    optimizer: optax.GradientTransformationExtraArgs,
    grads: Params,
    state: optax.OptState,
    params: Params,
    given: Mapping[str, object],
    on_demand: Mapping[str, object],
) -> tuple[Params, optax.OptState]:
    """Calls `optimizer.update`. It gets only those of `on_demand` that it cannot do without."""
    extras = dict(given)
    while True:
        try:
            updates, new_state = optimizer.update(grads, state, params, **extras)
        except ValueError as error:
            # Sophia and opaque SAM take a function that is optional only in their signatures.
            if found := re.match(r"(\w+_fn) must be provided", str(error)):
                raise _needs(found[1]) from error
            raise
        except TypeError as error:
            # SAM says that it takes extra arguments, but refuses the loss.
            if "value" in extras and "unexpected keyword argument 'value'" in str(error):
                del extras["value"]
                continue
            found = re.search(r"missing \d+ required keyword-only arguments?: (.*)", str(error))
            missing = re.findall(r"'(\w+)'", found[1]) if found else []
            if not missing or extras.keys() & missing:
                raise
            if unknown := [name for name in missing if name not in on_demand]:
                raise _needs(unknown[0]) from error
            extras |= {name: on_demand[name] for name in missing}
        else:
            return updates, new_state


def _needs(argument: str) -> ValueError:
    return ValueError(
        f"the optimizer's update needs {argument}=, which a TrainTask cannot give: {_OWN_STEP}"
    )


def differentiable(
    value_and_grads: Callable[[Params], tuple[jax.Array, Params]],
) -> Callable[[Params], jax.Array]:
    """Returns the loss as a function that a line search can differentiate."""

    def with_slope(primals: tuple[Params], tangents: tuple[Params]) -> tuple[jax.Array, jax.Array]:
        value, grads = value_and_grads(*primals)
        terms = jax.tree.map(lambda grad, step: jnp.sum(grad * step).real, grads, tangents[0])
        return value, jnp.asarray(sum(jax.tree.leaves(terms)), value.dtype)

    loss = jax.custom_jvp(lambda params: value_and_grads(params)[0])
    loss.defjvp(with_slope)
    return lambda params: loss(params)


def was_skipped(state: optax.OptState) -> jax.Array | None:
    """Whether a loss scale or `optax.apply_if_finite` dropped the last step, if there is one."""
    guards = nodes_of_type(state, optax.ApplyIfFiniteState)
    flags = [~jnp.array([guard.last_finite for guard in guards]).any()] if guards else []
    if find_loss_scale(state) is not None:
        flags.append(~jnp.asarray(did_update(state)))
    return jnp.array(flags).any() if flags else None


def refuse_unfit(state: optax.OptState) -> None:
    """Raises for an optimizer that takes something other than the batch's gradients."""
    for kind, reason in _UNFIT.items():
        if nodes_of_type(state, kind):
            raise ValueError(f"{reason}, which a TrainTask cannot give: {_OWN_STEP}")


def warn_if_complex_weights_climb(
    optimizer: optax.GradientTransformationExtraArgs, shapes: Params
) -> None:
    """JAX's gradient of a complex weight must be conjugated, which optax leaves to the user."""
    if any(map(_is_complex, jax.tree.leaves(shapes))) and _climbs(optimizer, shapes):
        warnings.warn(
            "the model has complex parameters, and the optimizer does not conjugate their "
            "gradients, so their imaginary parts climb the loss: chain the conjugation first, as "
            "in optax.chain(optax.stateless(lambda g, _: optax.tree.conj(g)), optimizer)",
            stacklevel=2,
        )


def _climbs(optimizer: optax.GradientTransformationExtraArgs, shapes: Params) -> bool:
    """Tries the optimizer on the distance to `1j`, until it first moves."""

    def imaginary(tree: Params) -> jax.Array:
        return jnp.array([x.imag.sum() for x in jax.tree.leaves(tree) if _is_complex(x)]).sum()

    def loss(params: Params) -> jax.Array:
        leaves = filter(_is_complex, jax.tree.leaves(params))
        return jnp.array([jnp.sum(x.real**2 + (x.imag - 1) ** 2) for x in leaves]).sum()

    @jax.jit
    def first_move() -> jax.Array:
        params = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        value, grads = jax.value_and_grad(loss)(params)

        def step(carry: PyTree) -> PyTree:
            extras = {"value": value}, {"grad": grads, "value_fn": loss}
            updates, state = update_optimizer(optimizer, grads, carry[0], params, *extras)
            return optax.tree.cast_like(state, carry[0]), imaginary(updates), carry[2] + 1

        start = optimizer.init(params), imaginary(params), 0
        _, moved, _ = jax.lax.while_loop(
            lambda c: (c[1] == 0) & (c[2] < _MAX_PROBE_STEPS), step, start
        )
        return jnp.asarray(moved)

    try:
        return bool(first_move() < 0)
    except (TypeError, ValueError):  # It needs more than gradients, so there is no telling.
        return True


def _is_complex(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.complexfloating)
