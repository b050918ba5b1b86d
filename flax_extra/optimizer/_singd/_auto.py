"""`auto_singd`: a whole model's optimizer, with only the learning rate to choose."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from flax_extra._internal.trees import KeyPath
from flax_extra.optimizer import _ranges
from flax_extra.optimizer._singd import _factors, _transform
from flax_extra.optimizer._singd._curvature import Curvature
from flax_extra.optimizer._singd._layers import find_layers, leaves_by_name, path_name
from flax_extra.optimizer._singd._structures import BySize, Structure, as_structures
from flax_extra.optimizer._singd._transform import KFACApprox, LossAverage, SINGDState
from flax_extra.typing import PyTree

_STRUCTURE = BySize(dense=160, blocks=8192)
_EPSILON = 1e-8
# A squared gradient below this share of its layer's mean is rounding noise, as an attention key's
# bias has. Adam would scale it up, and the layer's step would then depend on the order of a sum.
_NOISE = 1e-6
# From each step on: the steps between refreshes, and `lr_cov`. At the start the curvature changes
# fast, and factors that lag behind it send a transformer's steps along its steepest directions.
_PHASES = ((0, 1, 0.8), (30, 5, 0.8), (100, 10, 0.5), (200, 20, 0.5))


class AutoSINGDState(NamedTuple):
    """The factors, and Adam's two moments."""

    singd: SINGDState
    mu: optax.Updates
    nu: optax.Updates


def auto_singd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: ArrayLike = 0.2,
    momentum: ArrayLike = 0.85,
    b2: ArrayLike = 0.99,
    clip_norm: ArrayLike | None = 1.0,
    damping: ArrayLike = 0.3,
    alpha1: ArrayLike = 0.0,
    update_every: int | None = None,
    lr_cov: optax.ScalarOrSchedule | None = None,
    structures: Sequence[str | Structure] | None = None,
    kfac_approx: KFACApprox = "expand",
    loss_average: LossAverage = "batch",
    preconditioner_dtype: DTypeLike | None = None,
    kernel_axes: Mapping[str, tuple[int, int]] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """SINGD for a whole model, with AdamW for whatever SINGD cannot precondition.

    Each kernel and its bias step along their preconditioned Nesterov momentum, as far as AdamW
    would move that layer, which is known as grafting. Each step of a factor has the spectral bound.
    Embeddings, norms and kernels that are altered before their use get AdamW. `update` needs the
    parameters, and the `curvature` that `value_and_grad` returns.

    Args:
        learning_rate: A number or a schedule, on AdamW's scale.
        weight_decay: Decoupled weight decay, as in AdamW. Biases and scales get none.
        momentum: The decay of the gradients' moving average, which is AdamW's `b1`.
        b2: The decay of AdamW's average of squared gradients.
        clip_norm: The limit on the gradients' global norm, or `None` for no clipping.
        damping: Added to each factor's curvature, as a multiple of its mean eigenvalue.
        alpha1: The momentum of the factors.
        update_every: The steps between refreshes of the factors. By default it is 1 for the
            first 30 steps, 5 up to step 100, 10 up to step 200, and then 20.
        lr_cov: The factors' learning rate, below 1, or a schedule of it. By default it is 0.8 up
            to step 100, and then 0.5.
        structures: A pair, as for `singd`, for all layers. By default a factor is dense up to a
            side of 160, block-diagonal up to 8,192, and diagonal beyond.
        kfac_approx: `"expand"` counts each position or token as a sample, and `"reduce"` pools
            them into one for each example.
        loss_average: The step does not depend on it. `None` only tells `value_and_grad` to sum
            the devices' losses where it would average them.
        preconditioner_dtype: The type that the factors are stored in. By default it is the
            kernel's, and float32 at least.
        kernel_axes: By a kernel's path, how many of its leading axes are stacked layers, and how
            many after those are inputs. It saves memory where the shapes alone do not tell.

    Examples:
        >>> from flax_extra.optimizer import value_and_grad
        >>> params = {"kernel": jnp.ones((3, 2)), "scale": jnp.ones(2)}
        >>> optimizer = auto_singd(0.01)
        >>> state = optimizer.init(params)
        >>> def loss_fn(params, x):
        ...     return jnp.mean((x @ params["kernel"] * params["scale"]) ** 2)
        >>> loss, grads, curvature = value_and_grad(loss_fn, state)(params, jnp.eye(3))
        >>> updates, state = optimizer.update(grads, state, params, curvature=curvature)
        >>> bool(loss_fn(optax.apply_updates(params, updates), jnp.eye(3)) < loss)
        True
    """
    # The options are spelled out because inject_hyperparams cannot pass on a **options.
    _ranges.rate("learning_rate", learning_rate)
    _ranges.non_negative("weight_decay", weight_decay)
    for name, decay in {"momentum": momentum, "b2": b2}.items():
        _ranges.check(name, decay, "of at least 0 and below 1", lambda x: 0 <= x < 1)
    _ranges.check("damping", damping, "above 0", lambda x: x > 0)
    _ranges.fraction("alpha1", alpha1)
    if clip_norm is not None:
        _ranges.check("clip_norm", clip_norm, "above 0, or None", lambda x: x > 0)
    if lr_cov is not None:
        _ranges.rate("lr_cov", lr_cov)
    pair = (_STRUCTURE, _STRUCTURE) if structures is None else as_structures(structures)
    plan = _transform.blank_plan(pair, kfac_approx, loss_average, update_every)
    plan = plan._replace(is_scale_free=True)
    dtype = _transform.storage_dtype(preconditioner_dtype)

    def init(params: optax.Params) -> AutoSINGDState:
        leaves = leaves_by_name(params)
        layers = [layer for layer in find_layers(leaves) if not layer.is_embedding]
        singd = _transform.initial_state(plan, leaves, layers, kernel_axes, dtype)
        mu, nu = (jax.tree.map(lambda x: _widened(jnp.zeros_like(x)), params) for _ in range(2))
        return AutoSINGDState(singd, mu, nu)

    def advance(state: SINGDState, seen: _transform.Seen) -> SINGDState:
        rate = _phase(state.count)[1] if lr_cov is None else lr_cov
        rate = rate(state.count) if callable(rate) else rate
        rates = _factors.Rates(damping, alpha1, rate, False, "spectral", averaged=False)
        factors = _transform.refreshed(state, seen, rates)
        count = optax.safe_increment(state.count)
        interval = _phase(count)[0] if update_every is None else update_every
        return SINGDState(count, count % interval == 0, factors, state.plan)

    def update(
        updates: optax.Updates,
        state: AutoSINGDState,
        params: optax.Params | None = None,
        *,
        curvature: Curvature | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, AutoSINGDState]:
        seen = _transform.own_statistics(state.singd, curvature)
        singd = advance(state.singd, seen)
        grads = _clipped(jax.tree.map(_widened, updates), clip_norm)
        mu = optax.tree.cast_like(optax.tree.update_moment(grads, state.mu, momentum, 1), state.mu)
        nu = optax.tree.update_moment_per_elem_norm(grads, state.nu, b2, 2)
        nu = optax.tree.cast_like(nu, state.nu)
        ahead = leaves_by_name(optax.tree.update_moment(grads, mu, momentum, 1))
        means = leaves_by_name(optax.tree.bias_correction(mu, momentum, singd.count))
        squares = leaves_by_name(optax.tree.bias_correction(nu, b2, singd.count))
        steps = {name: means[name] / (jnp.sqrt(squares[name]) + _EPSILON) for name in means}
        steps |= _transform.preconditioned(ahead, singd, seen, _grafted_step, means, squares)
        steps = jax.tree.map_with_path(lambda path, _: steps[path_name(path)], updates)
        return steps, AutoSINGDState(singd, mu, nu)

    return optax.chain(
        optax.GradientTransformationExtraArgs(init, update),
        optax.stateless(lambda steps, params: _decayed(steps, params, weight_decay)),
        optax.scale_by_learning_rate(learning_rate),
    )


def _phase(count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The default interval between refreshes, and `lr_cov`, at this step."""
    starts, intervals, rates = map(jnp.array, zip(*_PHASES, strict=True))
    index = (starts <= count).sum() - 1
    return intervals[index], rates[index]


def _widened(leaf: jax.Array) -> jax.Array:
    return jnp.asarray(leaf, jnp.promote_types(jnp.result_type(leaf), jnp.float32))


def _clipped(grads: optax.Updates, clip_norm: ArrayLike | None) -> optax.Updates:
    if clip_norm is None:
        return grads
    return optax.tree.scale(clip_norm / jnp.maximum(optax.tree.norm(grads), clip_norm), grads)


def _grafted_step(
    structures: _factors.Structures,
    factors: _factors.Factors,
    blocks: Sequence[jax.Array],
    means: Sequence[jax.Array],
    squares: Sequence[jax.Array],
) -> list[jax.Array]:
    """One layer's preconditioned `blocks`, with the norm of Adam's step for those two moments."""
    blocks, size = _factors.precondition(structures, factors, blocks), optax.tree.size(blocks)
    floor = _NOISE * optax.tree.sum(squares) / size + _EPSILON**2
    adams = [mean**2 / (square + floor) for mean, square in zip(means, squares, strict=True)]
    own = optax.tree.norm(blocks, squared=True) + size * _EPSILON**2
    return [block * jnp.sqrt(optax.tree.sum(adams) / own) for block in blocks]


def _decayed(steps: optax.Updates, params: optax.Params, weight_decay: ArrayLike) -> PyTree:
    if params is None:
        raise ValueError(
            "auto_singd needs the parameters for its weight decay: call "
            "optimizer.update(grads, opt_state, params, curvature=curvature)"
        )

    def decay(path: KeyPath, step: jax.Array, param: jax.Array) -> jax.Array:
        # A stack of layers gives biases and scales a second axis, so the rank alone cannot tell.
        role = path_name(path).rpartition("/")[2]
        is_weight = step.ndim > 1 and role not in ("bias", "scale")
        return step + weight_decay * param if is_weight else step

    return jax.tree.map_with_path(decay, steps, params)
