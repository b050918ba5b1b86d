"""Runs any optax transformation, or says why the default step cannot."""

import re
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax

from flax_extra._internal.trees import nodes_of_type
from flax_extra.optimizer import did_update, find_loss_scale
from flax_extra.typing import Params

_OWN_STEP = "write the step yourself, as a StepTask"
_UNFIT = {
    optax.LookaheadState: "optax.lookahead keeps two sets of parameters",
    optax.contrib.DifferentiallyPrivateAggregateState: "DP-SGD needs each example's gradient",
    optax.MonitorState: "optax.monitor needs room for a state that grows at the first step",
}


def update_optimizer(
    optimizer: optax.GradientTransformationExtraArgs,
    grads: Params,
    state: optax.OptState,
    params: Params,
    given: Mapping[str, object],
    on_demand: Mapping[str, object],
) -> tuple[Params, optax.OptState]:
    """Calls `optimizer.update`. It gets those of `on_demand` only if it cannot do without.

    A chain's signature hides what its parts take, so a wrong call shows only as a `TypeError`.
    """
    arrays = {name: value for name, value in on_demand.items() if not callable(value)}
    attempts = [
        given,
        {**given, **arrays},  # `optax.MultiSteps` can pass no function on.
        {**given, **on_demand},
        # SAM says that it takes extra arguments, but refuses the loss.
        {name: value for name, value in given.items() if name != "value"},
    ]
    errors: list[Exception] = []
    for extras in attempts:
        try:
            updates, new_state = optimizer.update(grads, state, params, **extras)
        except TypeError as error:
            errors.append(error)
        except ValueError as error:
            _explain_missing_argument([error], extras)
            raise
        else:
            return updates, new_state
    _explain_missing_argument(errors, {**given, **on_demand})
    raise errors[0]


def _explain_missing_argument(errors: list[Exception], offered: Mapping[str, object]) -> None:
    """Raises a clearer error if one of these asks for an argument that a task does not have."""
    for error in errors:
        # Sophia and opaque SAM take a function that is optional only in their signatures.
        names = re.findall(r"^(\w+_fn) must be provided", str(error))
        for listed in re.findall(r"required keyword-only arguments?: (.*)", str(error)):
            names += re.findall(r"'(\w+)'", listed)
        unknown = [name for name in names if name not in offered]
        if unknown:
            raise ValueError(
                f"the optimizer's update needs {unknown[0]}=, which a TrainTask cannot give: "
                f"{_OWN_STEP}"
            ) from error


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


def was_skipped(state: optax.OptState, *, may_scale_skip: jax.Array | bool) -> jax.Array | None:
    """Whether `optax.apply_if_finite` or a loss scale dropped the last step, if there is one.

    A step that a loss scale may not skip counts as taken, so the loop sees its loss and raises.
    """
    guards = nodes_of_type(state, optax.ApplyIfFiniteState)
    flags = []
    if guards:
        flags.append(~jnp.array([guard.last_finite for guard in guards]).any())
    if find_loss_scale(state) is not None:
        is_dropped = ~jnp.asarray(did_update(state))
        flags.append(is_dropped if guards else is_dropped & may_scale_skip)
    return jnp.array(flags).any() if flags else None


def refuse_unfit(state: optax.OptState) -> None:
    """Raises for an optimizer that takes something other than the batch's gradients."""
    for kind, reason in _UNFIT.items():
        if nodes_of_type(state, kind):
            raise ValueError(f"{reason}, which a TrainTask cannot give: {_OWN_STEP}")
