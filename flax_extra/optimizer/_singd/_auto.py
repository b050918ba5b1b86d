"""`auto_singd`: a whole model's optimizer, with only the learning rate to choose."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from flax_extra._internal.output import is_main_process
from flax_extra.optimizer import _ranges
from flax_extra.optimizer._singd import _auto_factors, _factors, _transform
from flax_extra.optimizer._singd._auto_refresh import AutoRates, refreshed
from flax_extra.optimizer._singd._auto_step import EPSILON, Moments, layer_steps, length_of_noise
from flax_extra.optimizer._singd._curvature import Curvature
from flax_extra.optimizer._singd._kernels import Layer
from flax_extra.optimizer._singd._layers import leaves_by_name
from flax_extra.optimizer._singd._structures import BySize, Structure, as_structures
from flax_extra.optimizer._singd._transform import KFACApprox, LossAverage, SINGDState

# 65 is a width of 64 with a bias.
_STRUCTURE = BySize(dense=65, blocks=8192)
# From each step on, the steps between refreshes. At the start the curvature changes fast, and
# factors that lag behind it send a transformer's steps along its steepest directions.
_INTERVALS = {0: 1, 8: 4, 32: 16, 128: 32}
_LR_COV = 0.8


class AutoSINGDState(NamedTuple):
    """The factors, and Adam's two moments with the number of gradients in them."""

    singd: SINGDState
    mu: optax.Updates
    nu: optax.Updates
    n_steps: jax.Array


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
    verbose: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """SINGD for a whole model, with AdamW for whatever SINGD cannot precondition.

    A layer is an array that multiplies or convolves its inputs, whatever its name or orientation,
    with the bias that is added to the result. It steps along its Nesterov momentum, preconditioned
    and orthogonalised, for a length that follows AdamW's. While its gradients agree, it goes
    further, and takes AdamW's step as well. Embeddings, norms and kernels that are altered before
    their use get AdamW alone, and a model with no layer is an error. `update` needs the
    parameters, and the `curvature` that `value_and_grad` returns.

    Args:
        learning_rate: A number or a schedule, on AdamW's scale.
        weight_decay: Decoupled weight decay, as in AdamW. Biases and scales get none.
        momentum: The decay of the gradients' moving average, which is AdamW's `b1`.
        b2: The decay of AdamW's average of squared gradients.
        clip_norm: The limit on the gradients' global norm, or `None` for no clipping.
        damping: Added to the curvature of a layer's outputs, as a multiple of its mean
            eigenvalue. That of its inputs gets five times as much, and a batch with few rows for
            the factor's size gets more.
        alpha1: The momentum of the factors.
        update_every: The steps between refreshes of the factors. By default it is 1 for the
            first 8 steps, 4 up to step 32, 16 up to step 128, and then 32.
        lr_cov: The factors' learning rate, below 1, or a schedule of it. By default it is 0.8.
        structures: A pair, as for `singd`, for all layers. By default a factor is dense up to a
            side of 65, block-diagonal up to 8,192, and diagonal beyond.
        kfac_approx: `"expand"` counts each position or token as a sample, and `"reduce"` pools
            them into one for each example.
        loss_average: The step does not depend on it. `None` only tells `value_and_grad` to sum
            the devices' losses where it would average them.
        preconditioner_dtype: The type that the factors are stored in. By default it is the
            kernel's, and float32 at least.
        kernel_axes: By a kernel's path, how many of its leading axes are stacked layers, and how
            many after those are inputs. It saves memory where the shapes alone do not tell.
        verbose: Whether to print which arrays are preconditioned, when the first step is traced.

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
    has_momenta = not isinstance(alpha1, int | float) or alpha1 > 0
    allocate = functools.partial(_auto_factors.make_room, has_momenta=has_momenta)
    print_once = functools.cache(print)  # A loop may trace its step several times.

    def init(params: optax.Params) -> AutoSINGDState:
        leaves = leaves_by_name(params)
        arrays = [Layer(name, leaf.shape) for name, leaf in leaves.items() if _may_be_kernel(leaf)]
        singd = _transform.initial_state(plan, leaves, arrays, kernel_axes, dtype, allocate)
        mu, nu = (jax.tree.map(lambda x: _widened(jnp.zeros_like(x)), params) for _ in range(2))
        return AutoSINGDState(singd, mu, nu, jnp.zeros((), jnp.int32))

    def advance(state: SINGDState, seen: _transform.Seen) -> SINGDState:
        rate = _LR_COV if lr_cov is None else lr_cov
        rate = rate(state.count) if callable(rate) else rate
        rates = AutoRates(damping, alpha1, rate)
        factors = _factors.when(
            state.is_refreshing,
            lambda: refreshed(state.factors, seen, pair, state.count, rates),
            lambda: state.factors,
        )
        count = optax.safe_increment(state.count)
        interval = _interval(count) if update_every is None else update_every
        return SINGDState(count, count % interval == 0, factors, state.plan)

    def update(
        updates: optax.Updates,
        state: AutoSINGDState,
        params: optax.Params | None = None,
        *,
        curvature: Curvature | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, AutoSINGDState]:
        if params is None:
            raise ValueError(
                "auto_singd needs the parameters for its weight decay: call "
                "optimizer.update(grads, opt_state, params, curvature=curvature)"
            )
        weights = leaves_by_name(params)
        seen = _transform.own_statistics(state.singd, curvature)
        if verbose and is_main_process():
            print_once(_table(weights, seen))
        singd = advance(state.singd, seen)

        n_steps = optax.safe_increment(state.n_steps)
        grads = _clipped(jax.tree.map(_widened, updates), clip_norm)
        mu = optax.tree.cast_like(optax.tree.update_moment(grads, state.mu, momentum, 1), state.mu)
        nu = optax.tree.update_moment_per_elem_norm(grads, state.nu, b2, 2)
        nu = optax.tree.cast_like(nu, state.nu)
        ahead = leaves_by_name(optax.tree.update_moment(grads, mu, momentum, 1))
        means = leaves_by_name(optax.tree.bias_correction(mu, momentum, n_steps))
        squares = leaves_by_name(optax.tree.bias_correction(nu, b2, n_steps))

        steps = {name: means[name] / (jnp.sqrt(squares[name]) + EPSILON) for name in means}
        noise = length_of_noise(momentum, n_steps)
        steps |= layer_steps(Moments(ahead, means, squares), singd, seen, noise)
        for name in _decaying(weights, seen):
            steps[name] += weight_decay * weights[name]
        updates = jax.tree.unflatten(jax.tree.structure(updates), list(steps.values()))
        return updates, AutoSINGDState(singd, mu, nu, n_steps)

    return optax.chain(
        optax.GradientTransformationExtraArgs(init, update),
        optax.identity(),  # Stored runs have the rate's state in the third place.
        optax.scale_by_learning_rate(learning_rate),
    )


def _may_be_kernel(leaf: jax.Array) -> bool:
    return jnp.ndim(leaf) > 1 and leaf.size > 0 and jnp.issubdtype(leaf.dtype, jnp.floating)


def _interval(count: jax.Array) -> jax.Array:
    """The default number of steps between refreshes, at this step."""
    interval = jnp.ones_like(count)
    for start, steps in _INTERVALS.items():
        interval = jnp.where(count >= start, steps, interval)
    return interval


def _widened(leaf: jax.Array) -> jax.Array:
    return jnp.asarray(leaf, jnp.promote_types(jnp.result_type(leaf), jnp.float32))


def _clipped(grads: optax.Updates, clip_norm: ArrayLike | None) -> optax.Updates:
    if clip_norm is None:
        return grads
    return optax.tree.scale(clip_norm / jnp.maximum(optax.tree.norm(grads), clip_norm), grads)


def _decaying(weights: Mapping[str, jax.Array], layers: Collection[Layer]) -> Iterator[str]:
    """The paths of all but the biases and scales."""
    kernels = {layer.name for layer in layers}
    biases = {layer.bias for layer in layers}
    for name, weight in weights.items():
        # A stack of layers gives biases and scales a second axis, so the rank alone cannot tell.
        is_matrix = jnp.ndim(weight) > 1 and name.rpartition("/")[2] not in ("bias", "scale")
        if name in kernels or (is_matrix and name not in biases):
            yield name


def _table(weights: Mapping[str, jax.Array], seen: _transform.Seen) -> str:
    """Says what each array gets."""
    treatments: dict[str | None, str] = {}
    for layer, found in seen.items():
        stack, inputs, outputs = found.layout.split(layer.shape)
        sizes = f"{math.prod(inputs)} inputs, {math.prod(outputs)} outputs"
        if stack:
            sizes = f"{math.prod(stack)} layers of {sizes}"
        treatments[layer.name] = f"preconditioned: {sizes}"
        treatments[layer.bias] = f"preconditioned: the bias of {layer.name}"
    labels = {name: f"{name} {jnp.shape(weight)}" for name, weight in weights.items()}
    width = max(map(len, labels.values()), default=0)
    lines = [f"{labels[name]:{width}}  {treatments.get(name, 'AdamW')}" for name in weights]
    return "\n".join(lines)
