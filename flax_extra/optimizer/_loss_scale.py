"""Loss scaling: keeps small gradients within float16's range, and skips steps that overflow."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from flax_extra._internal import checks
from flax_extra._internal.trees import as_vector, nodes_of_type
from flax_extra.optimizer import _ranges
from flax_extra.typing import PyTree

# Far enough inside float32's range for the scale and its reciprocal to be normal numbers.
_SMALLEST_SCALE = 2.0**-14
_LARGEST_SCALE = 2.0**126
_MAX_FUTILE_SKIPS = 50


class LossScaleState(NamedTuple):
    """The state of `dynamic_loss_scale` and `static_loss_scale`.

    Attributes:
        scale: What the next step's loss is to be multiplied by.
        good_steps: The steps taken since the scale last changed or a step was skipped.
        futile_skips: The skips since the last good step that could not lower the scale.
        updated: Whether the last step was taken.
        inner_state: The state of the wrapped optimizer.
    """

    scale: jax.Array
    good_steps: jax.Array
    futile_skips: jax.Array
    updated: jax.Array
    inner_state: optax.OptState

    @property
    def is_exhausted(self) -> jax.Array:
        """Whether the scale has fallen as far as it can."""
        return self.scale <= _SMALLEST_SCALE


class _LossScaled(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """An optimizer that can be told to have a loss scale before it has a state."""


class _StaticallyScaled(_LossScaled):
    """An optimizer whose loss scale is a setting, where a dynamic one's is learned."""


# From the state and whether the step and its loss were finite, to `scale` and `good_steps`.
_Adjust = Callable[[LossScaleState, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


def dynamic_loss_scale(
    inner: optax.GradientTransformation,
    *,
    init_scale: float = 2.0**15,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer in a loss scale that stays about as large as it can be.

    `update` takes the gradients of the scaled loss, from `value_and_grad` or `scale_loss`, and
    gives the true ones to `inner`. If one is not finite, or the `value` or `curvature` passed
    along is not, the step is skipped: the updates are zero and `inner`'s state stays as it was.
    It must be the outermost transformation.

    Args:
        inner: The whole optimizer, with its clipping, groups and schedules.
        init_scale: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` good steps in a row.
        backoff_factor: Multiplies the scale after a skipped step.
        growth_interval: How many good steps to wait before trying a larger scale.

    Examples:
        >>> optimizer = dynamic_loss_scale(optax.sgd(0.1), init_scale=8.0)
        >>> state = optimizer.init(jnp.ones(1))
        >>> updates, state = optimizer.update(jnp.array([jnp.inf]), state)
        >>> bool(did_update(state)), float(state.scale)
        (False, 4.0)
    """
    _check_scale("init_scale", init_scale)
    _ranges.check("growth_factor", growth_factor, "of at least 1", lambda x: x >= 1)
    _ranges.check("backoff_factor", backoff_factor, "between 0 and 1", lambda x: 0 < x < 1)
    checks.whole_number("growth_interval", growth_interval)

    def adjust(
        state: LossScaleState, finite: jax.Array, finite_loss: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        grows = state.good_steps + 1 >= growth_interval
        grown = jnp.clip(state.scale * growth_factor, max=jnp.maximum(state.scale, _LARGEST_SCALE))
        # No scale cures a loss that is itself not finite, so a run of bad batches must not leave
        # behind a scale that shrinks the gradients.
        floor = jnp.minimum(state.scale, jnp.where(finite_loss, _SMALLEST_SCALE, 1.0))
        lowered = jnp.maximum(state.scale * backoff_factor, floor)
        scale = jnp.where(finite, jnp.where(grows, grown, state.scale), lowered)
        return scale.astype(jnp.float32), jnp.where(finite & ~grows, state.good_steps + 1, 0)

    return _LossScaled(*_loss_scale(inner, init_scale, adjust))


def static_loss_scale(
    inner: optax.GradientTransformation, scale: float
) -> optax.GradientTransformationExtraArgs:
    """As `dynamic_loss_scale`, with a scale that never changes. Overflows still skip the step."""
    _check_scale("scale", scale)

    def adjust(
        state: LossScaleState, finite: jax.Array, _: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return state.scale, jnp.where(finite, optax.safe_increment(state.good_steps), 0)

    return _StaticallyScaled(*_loss_scale(inner, scale, adjust))


def scale_loss(loss: jax.Array, opt_state: optax.OptState) -> jax.Array:
    """Multiplies a loss by the optimizer's loss scale, if it has one, for use with `jax.grad`."""
    scale = current_scale(opt_state)
    return loss if scale is None else loss * scale


def current_scale(opt_state: optax.OptState) -> jax.Array | None:
    """What to multiply the loss by, if anything. Outside `jit` it raises if training is stuck."""
    state = find_loss_scale(opt_state)
    if state is None:
        return None
    if not isinstance(state.futile_skips, jax.core.Tracer):
        raise_if_stuck(state)
    return jnp.asarray(state.scale)


def did_update(opt_state: optax.OptState) -> jax.Array:
    """False if the loss scale skipped the last step, and True otherwise.

    Use it to keep the old batch statistics after a skipped step. It works under `jit`.
    """
    state = find_loss_scale(opt_state)
    return jnp.asarray(True if state is None else state.updated)


def raise_if_stuck(opt_state: optax.OptState) -> None:
    """Raises a `ValueError` if the loss scale keeps skipping steps, with no scale left to try.

    `TrainLoop` and a step that is not compiled check this by themselves. A compiled step cannot
    without making every step wait for the host, so call this outside it, now and then.
    """
    state = find_loss_scale(opt_state)
    if state is not None:
        _raise_if_futile(*jax.device_get((state.futile_skips, state.scale)))


def is_loss_scaled(optimizer: optax.GradientTransformation) -> bool:
    """Whether this is what `dynamic_loss_scale` or `static_loss_scale` returned."""
    return isinstance(optimizer, _LossScaled)


def is_static_loss_scale(optimizer: optax.GradientTransformation) -> bool:
    """Whether this is what `static_loss_scale` returned."""
    return isinstance(optimizer, _StaticallyScaled)


def find_loss_scale(opt_state: optax.OptState) -> LossScaleState | None:
    """The optimizer's loss-scale state, if it has one. Raises unless that is outermost."""
    if isinstance(opt_state, LossScaleState):
        return opt_state
    _refuse_loss_scale(opt_state)
    return None


def _refuse_loss_scale(opt_state: optax.OptState) -> None:
    if nodes_of_type(opt_state, LossScaleState):
        raise ValueError(
            "a loss scale must be the outermost transformation, but this one is inside another: "
            "wrap the whole optimizer, once, as in dynamic_loss_scale(optax.chain(...))"
        )


def _raise_if_futile(futile_skips: NDArray[np.int32], scale: NDArray[np.float32]) -> None:
    if futile_skips.max() >= _MAX_FUTILE_SKIPS:
        raise ValueError(
            f"training is stuck: at least {futile_skips.max()} steps in a row were skipped because "
            f"the loss or its gradients are not finite, even at a loss scale of {scale.min():g}. "
            "Look for NaN or infinity in the data, lower the learning rate or a static scale, "
            "or use bfloat16 if the activations overflow float16"
        )


def _check_scale(name: str, scale: float) -> None:
    limits = np.finfo(np.float32)
    low = float(limits.tiny)
    high = float(limits.max)
    _ranges.check(name, scale, "that is positive and fits float32", lambda x: low <= x <= high)


def _loss_scale(
    inner: optax.GradientTransformation, init_scale: float, adjust: _Adjust
) -> optax.GradientTransformationExtraArgs:
    checks.check_optimizer(inner, "inner")
    wrapped = optax.with_extra_args_support(inner)

    def init(params: optax.Params) -> LossScaleState:
        inner_state = wrapped.init(params)
        _refuse_loss_scale(inner_state)
        return LossScaleState(
            scale=jnp.array(init_scale, jnp.float32),
            good_steps=jnp.zeros((), jnp.int32),
            futile_skips=jnp.zeros((), jnp.int32),
            updated=jnp.array(True),
            inner_state=inner_state,
        )

    def update(
        updates: optax.Updates,
        state: LossScaleState,
        params: optax.Params | None = None,
        **extra_args: PyTree,
    ) -> tuple[optax.Updates, LossScaleState]:
        grads = jax.tree.map(lambda grad: (grad / state.scale).astype(grad.dtype), updates)
        finite_loss = _all_finite(extra_args.get("value"))
        finite = finite_loss & _all_finite((grads, extra_args.get("curvature")))
        # Selecting fuses with the update and works in place, where lax.cond would copy the state.
        updates, inner_state = wrapped.update(grads, state.inner_state, params, **extra_args)
        inner_state = jax.tree.map(
            lambda new, old: jnp.where(finite, new, old), inner_state, state.inner_state
        )
        # Adding -0.0 changes no bit of any number, where adding 0.0 would change -0.0.
        updates = jax.tree.map(lambda step: jnp.where(finite, step, -0.0), updates)
        scale, good_steps = adjust(state, finite, finite_loss)
        futile_skips = jnp.where(finite, 0, state.futile_skips + (scale >= state.scale))
        return updates, LossScaleState(scale, good_steps, futile_skips, finite, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _all_finite(tree: PyTree) -> jax.Array:
    return as_vector((jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)), bool).all()
