"""An exponential moving average of the weights, kept in the optimizer's state."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from flax_extra._internal import checks
from flax_extra._internal.trees import nodes_of_type
from flax_extra.optimizer import _ranges
from flax_extra.optimizer._loss_scale import LossScaleState
from flax_extra.typing import Params, PyTree

_MISPLACED = (
    "average_weights must wrap the whole optimizer, with only a loss scale outside it, but it is "
    "inside another transformation: write average_weights(optax.chain(...)), once"
)


class AverageWeightsState(NamedTuple):
    """The state of `average_weights`. Stored checkpoints record the class's and fields' names.

    Attributes:
        n_averaged: The steps that the average covers.
        average: The normalised average, which before the first step is the initial weights.
        inner_state: The state of the wrapped optimizer.
        statistics: The batch statistics of the averaged weights, which a `TrainLoop` keeps here.
    """

    n_averaged: jax.Array
    average: Params
    inner_state: optax.OptState
    statistics: PyTree = None


def average_weights(
    inner: optax.GradientTransformation, decay: float = 0.999
) -> optax.GradientTransformationExtraArgs:
    """Gives `inner`'s updates, and keeps a moving average of the weights that they lead to.

    After n steps the weights after step i count `decay ** (n - i)`, normalised to sum to one, so
    the initial weights do not hold the average back. It is kept in float32 at least, and leaves
    out the steps that `optax.apply_if_finite` or `optax.MultiSteps` skips. Evaluation uses it
    through `checkpoint.eval_variables`; in your own loop it is the state's `average`.

    Args:
        inner: The whole optimizer, with its clipping, groups and schedules. Only a loss scale may
            go outside `average_weights`.
        decay: From 0, the last weights alone, to 1, the plain mean. The average spans about
            `1 / (1 - decay)` steps.

    Examples:
        >>> optimizer = average_weights(optax.sgd(1.0), decay=0.5)
        >>> weight = jnp.array(0.0)
        >>> state = optimizer.init(weight)
        >>> for _ in range(2):
        ...     update, state = optimizer.update(jnp.array(-3.0), state, weight)
        ...     weight += update
        >>> float(weight), round(float(state.average), 4)
        (6.0, 5.0)
    """
    checks.check_optimizer(inner, "inner")
    if isinstance(decay, jax.core.Tracer):
        raise ValueError(_MISPLACED)
    _ranges.fraction("decay", decay)
    wrapped = optax.with_extra_args_support(inner)

    def init(params: Params) -> AverageWeightsState:
        inner_state = wrapped.init(params)
        if nodes_of_type(inner_state, AverageWeightsState):
            raise ValueError(_MISPLACED)
        if nodes_of_type(inner_state, LossScaleState):
            raise ValueError(
                "a loss scale must be the outermost transformation, but this one is inside "
                "average_weights: write dynamic_loss_scale(average_weights(...))"
            )
        average = jax.tree.map(lambda x: jnp.array(x, _at_least_float32(x)), params)
        return AverageWeightsState(jnp.zeros((), jnp.int32), average, inner_state)

    def update(
        updates: optax.Updates,
        state: AverageWeightsState,
        params: Params = None,
        **extra_args: PyTree,
    ) -> tuple[optax.Updates, AverageWeightsState]:
        if params is None:
            raise ValueError("average_weights needs the weights: call update(grads, state, params)")
        updates, inner_state = wrapped.update(updates, state.inner_state, params, **extra_args)
        n_averaged = optax.safe_increment(state.n_averaged)
        share = _share_of_newest(float(decay), n_averaged)

        def moved(average: jax.Array, weights: jax.Array) -> jax.Array:
            weights = _as_stored(weights)
            # In this form, weights that stay as they are keep exactly their value.
            step = share.astype(average.dtype) * (weights - average)
            return jnp.where(share == 1, weights, average + step)

        average = jax.tree.map(moved, state.average, optax.apply_updates(params, updates))
        is_skipped = _is_skipped(updates, state.inner_state, inner_state)
        if is_skipped is not None:
            average = optax.tree.where(is_skipped, state.average, average)
            n_averaged = jnp.where(is_skipped, state.n_averaged, n_averaged)
        return updates, AverageWeightsState(n_averaged, average, inner_state, state.statistics)

    return optax.GradientTransformationExtraArgs(init, update)


def check_average_is_outermost(opt_state: optax.OptState) -> None:
    """Raises if a transformation other than a loss scale could alter the averaged updates."""
    if isinstance(opt_state, LossScaleState):
        opt_state = opt_state.inner_state
    if any(state is not opt_state for state in nodes_of_type(opt_state, AverageWeightsState)):
        raise ValueError(_MISPLACED)


def _is_skipped(
    updates: optax.Updates, old: optax.OptState, new: optax.OptState
) -> jax.Array | None:
    """Whether a wrapper held the step back, if the optimizer has one that can."""
    flags = [~guard.last_finite for guard in nodes_of_type(new, optax.ApplyIfFiniteState)]
    before = nodes_of_type(old, optax.MultiStepsState)
    after = nodes_of_type(new, optax.MultiStepsState)
    for earlier, later in zip(before, after, strict=True):
        flags.append(earlier.gradient_step == later.gradient_step)
    if not flags:
        return None
    # A wrapper around one group of the parameters does not keep the others from moving.
    has_moved = jnp.array([(update != 0).any() for update in jax.tree.leaves(updates)]).any()
    return jnp.array(flags).any() & ~has_moved


def _at_least_float32(leaf: jax.Array) -> jnp.dtype:
    return jnp.promote_types(jnp.result_type(leaf), jnp.float32)


def _as_stored(weights: jax.Array) -> jax.Array:
    """Keeps XLA from skipping the rounding of half-precision weights on their way to float32."""
    mantissa_bits = {"bfloat16": 7, "float16": 10}.get(weights.dtype.name)
    return jax.lax.reduce_precision(weights, 8, mantissa_bits) if mantissa_bits else weights


def _share_of_newest(decay: float, n_averaged: jax.Array) -> jax.Array:
    """One over the sum of `decay ** i`, without the rounding of `1 - decay ** n` in float32."""
    n = n_averaged.astype(float)
    if decay == 1:
        return 1 / n
    log_decay = math.log(decay) if decay else -math.inf
    return jnp.where(n == 1, 1, (decay - 1) / jnp.expm1(n * log_decay))
