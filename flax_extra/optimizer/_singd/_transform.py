"""SINGD, structured inverse-free natural gradient descent, as optax transformations."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike, DTypeLike

from flax_extra._internal import checks
from flax_extra.optimizer import _ranges
from flax_extra.optimizer._singd import _auto_factors, _factors
from flax_extra.optimizer._singd._curvature import Curvature, LayerCurvature
from flax_extra.optimizer._singd._kernels import KernelLayout, Layer, possible_layouts
from flax_extra.optimizer._singd._layers import (
    find_layers,
    leaves_by_name,
)
from flax_extra.optimizer._singd._structures import Structure, as_structures
from flax_extra.typing import PyTree

KFACApprox: TypeAlias = Literal["expand", "reduce"]
LossAverage: TypeAlias = Literal["auto", "batch", "batch+sequence"] | None
Seen: TypeAlias = Mapping[Layer, LayerCurvature]


class Plan(NamedTuple):
    """What `value_and_grad` must know, before it runs, of the statistics that SINGD wants."""

    layers: tuple[Layer, ...]
    layouts: tuple[tuple[str, KernelLayout], ...]
    structures: _factors.Structures
    kfac_approx: KFACApprox
    loss_average: LossAverage
    update_every: int | None  # None where it is not known at compile time.
    # As in `auto_singd`, whose factors ignore the curvature's size, and whose `layers` are only
    # the arrays that the trace may show to be kernels.
    is_scale_free: bool = False
    arrays: frozenset[str] = frozenset()  # The paths of all its parameters.

    @property
    def always_refreshes(self) -> bool:
        return self.update_every == 1


@struct.dataclass
class SINGDState:
    """The state of `scale_by_singd`.

    Attributes:
        count: The steps taken.
        refreshes: Whether the next step refreshes the factors.
        factors: Each layer's factors and their momenta, by the path of its kernel.
        plan: The layers and options. It is static: it holds no arrays.
    """

    count: jax.Array
    refreshes: jax.Array
    factors: dict[str, PyTree]
    plan: Plan = struct.field(pytree_node=False)

    @property
    def is_refreshing(self) -> jax.Array | bool:
        """`refreshes`, but known at compile time where every step does."""
        return self.plan.always_refreshes or self.refreshes


def load_factors(state: SINGDState, layer: Layer, layout: KernelLayout) -> _factors.Factors:
    load = _auto_factors.read_room if state.plan.is_scale_free else _factors.load
    return load(state.factors[layer.name], layer, layout, state.plan.structures, state.count)


def singd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: ArrayLike = 0.9,
    weight_decay: ArrayLike = 0.0,
    damping: ArrayLike = 1e-3,
    alpha1: ArrayLike = 0.5,
    update_every: int = 10,
    lr_cov: optax.ScalarOrSchedule = 1e-2,
    structures: Sequence[str | Structure] = ("dense", "dense"),
    kfac_approx: KFACApprox = "expand",
    loss_average: LossAverage = "auto",
    kfac_like: bool = False,
    normalize_lr_cov: _factors.Normalization = "auto",
    preconditioner_dtype: DTypeLike | None = None,
    kernel_axes: Mapping[str, tuple[int, int]] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The SINGD optimizer of Lin et al. (2024), arXiv 2312.05705.

    It is `scale_by_singd`, which describes the other options, followed by weight decay, momentum
    and the learning rate. `update` needs the `curvature` that `value_and_grad` returns.

    Args:
        learning_rate: A number or a schedule.
        momentum: The decay of the running sum of preconditioned gradients.
        weight_decay: Times the weights, this is added to the preconditioned gradient.

    Examples:
        >>> from flax_extra.optimizer import value_and_grad
        >>> params = {"kernel": jnp.ones((3, 2))}
        >>> optimizer = singd(0.1, structures=("dense", "diagonal"))
        >>> state = optimizer.init(params)
        >>> def loss_fn(params, x):
        ...     return jnp.mean((x @ params["kernel"]) ** 2)
        >>> loss, grads, curvature = value_and_grad(loss_fn, state)(params, jnp.eye(3))
        >>> updates, state = optimizer.update(grads, state, params, curvature=curvature)
        >>> bool(loss_fn(optax.apply_updates(params, updates), jnp.eye(3)) < loss)
        True
    """
    # The options are spelled out because inject_hyperparams cannot pass on a **options.
    _ranges.rate("learning_rate", learning_rate)
    _ranges.fraction("momentum", momentum)
    _ranges.non_negative("weight_decay", weight_decay)
    decays = not isinstance(weight_decay, int | float) or weight_decay > 0
    return optax.chain(
        scale_by_singd(
            damping=damping,
            alpha1=alpha1,
            update_every=update_every,
            lr_cov=lr_cov,
            structures=structures,
            kfac_approx=kfac_approx,
            loss_average=loss_average,
            kfac_like=kfac_like,
            normalize_lr_cov=normalize_lr_cov,
            preconditioner_dtype=preconditioner_dtype,
            kernel_axes=kernel_axes,
        ),
        optax.add_decayed_weights(weight_decay) if decays else optax.identity(),
        optax.trace(momentum),
        optax.scale_by_learning_rate(learning_rate),
    )


def scale_by_singd(
    *,
    damping: ArrayLike = 1e-3,
    alpha1: ArrayLike = 0.5,
    update_every: int = 10,
    lr_cov: optax.ScalarOrSchedule = 1e-2,
    structures: Sequence[str | Structure] = ("dense", "dense"),
    kfac_approx: KFACApprox = "expand",
    loss_average: LossAverage = "auto",
    kfac_like: bool = False,
    normalize_lr_cov: _factors.Normalization = "auto",
    preconditioner_dtype: DTypeLike | None = None,
    kernel_axes: Mapping[str, tuple[int, int]] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Preconditions each layer's gradient `G` as `K K' G C C'`, and learns `K` and `C`.

    A layer is a parameter named `kernel` or `embedding`, with the `bias` beside it. Other
    gradients pass unchanged, and a warning names them.

    Args:
        damping: Added to the curvature. It bounds how much a gradient can be amplified.
        alpha1: The momentum of the factors.
        update_every: The factors are refreshed on steps 0, `update_every`, and so on.
        lr_cov: The factors' learning rate: a number, or a schedule over all steps.
        structures: For `K` and for `C`: a `Structure`, or one of `"dense"`, `"diagonal"`,
            `"block30diagonal"`, `"hierarchical15_15"`, `"triltoeplitz"` and `"triutoeplitz"`.
        kfac_approx: `"expand"` counts each position or token as a sample, and `"reduce"` pools
            them into one for each example.
        loss_average: What the loss is a mean over: `"batch"`, `"batch+sequence"` for a loss on
            each token, or `None` for a sum. `"auto"` reads it from the `TrainTask`. In a loop of
            your own it is `"batch"`, unless `value_and_grad` gets `reduction="sum"`.
        kfac_like: Learn each factor on its own and without momentum, as KFAC would.
        normalize_lr_cov: Limit each step of a factor, which allows a larger `lr_cov`.
            `"auto"` is the paper's step with a limit on its spectral norm, so that with `lr_cov`
            below 1 no step overshoots. `False` has no limit. `True` scales the step by
            `1 - alpha1` and limits its largest entry, as the authors' package can, and
            `"spectral"` does that with the spectral norm.
        preconditioner_dtype: The type that the factors are stored in. By default it is the
            kernel's, and float32 at least.
        kernel_axes: By a kernel's path, how many of its leading axes are stacked layers, and how
            many after those are inputs. It saves memory where the shapes alone do not tell.
    """
    if update_every is None:
        checks.whole_number("update_every", update_every)
    checks.one_of("normalize_lr_cov", normalize_lr_cov, ("auto", False, True, "spectral"))
    _ranges.non_negative("damping", damping)
    _ranges.fraction("alpha1", alpha1)
    _ranges.rate("lr_cov", lr_cov)
    plan = blank_plan(as_structures(structures), kfac_approx, loss_average, update_every)
    dtype = storage_dtype(preconditioner_dtype)
    warn_of_others = functools.cache(_warn_of_others)  # A loop may call `init` several times.

    def init(params: optax.Params) -> SINGDState:
        leaves = leaves_by_name(params)
        state = initial_state(
            plan, leaves, find_layers(leaves), kernel_axes, dtype, _factors.allocate
        )
        warn_of_others(_others(leaves, state.plan.layers))
        return state

    def update(
        updates: optax.Updates,
        state: SINGDState,
        params: optax.Params | None = None,
        *,
        curvature: Curvature | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, SINGDState]:
        seen = own_statistics(state, curvature)
        rate = lr_cov(state.count) if callable(lr_cov) else lr_cov
        averaged = loss_average is not None
        rates = _factors.Rates(damping, alpha1, rate, kfac_like, normalize_lr_cov, averaged)
        factors = _refreshed(state, seen, rates)
        count = optax.safe_increment(state.count)
        state = SINGDState(count, count % update_every == 0, factors, state.plan)
        grads = leaves_by_name(updates)
        grads |= _preconditioned(grads, state, seen)
        return jax.tree.unflatten(jax.tree.structure(updates), list(grads.values())), state

    return optax.GradientTransformationExtraArgs(init, update)


def blank_plan(
    structures: _factors.Structures,
    kfac_approx: KFACApprox,
    loss_average: LossAverage,
    update_every: object,
) -> Plan:
    """Checks the options of a plan that has no layers yet."""
    checks.one_of("kfac_approx", kfac_approx, ("expand", "reduce"))
    checks.one_of("loss_average", loss_average, ("auto", "batch", "batch+sequence", None))
    if isinstance(update_every, jax.Array):  # It was injected, and may change from step to step.
        _ranges.check("update_every", update_every, "of at least 1", lambda steps: steps >= 1)
        return Plan((), (), structures, kfac_approx, loss_average, None)
    interval = None if update_every is None else checks.whole_number("update_every", update_every)
    return Plan((), (), structures, kfac_approx, loss_average, interval)


def storage_dtype(preconditioner_dtype: DTypeLike | None) -> DTypeLike | None:
    if preconditioner_dtype is None:
        return None
    return checks.floating_dtype("preconditioner_dtype", preconditioner_dtype)


def initial_state(
    plan: Plan,
    leaves: Mapping[str, jax.Array],
    layers: Sequence[Layer],
    kernel_axes: Mapping[str, tuple[int, int]] | None,
    dtype: DTypeLike | None,
    allocate: Callable[..., PyTree],
) -> SINGDState:
    layouts = _declared_layouts(kernel_axes or {}, layers)
    factors = {}
    for layer in layers:
        own = jnp.result_type(leaves[layer.name], jnp.float32) if dtype is None else dtype
        factors[layer.name] = allocate(layer, layouts.get(layer.name), plan.structures, own)
    plan = plan._replace(
        layers=tuple(layers), layouts=tuple(layouts.items()), arrays=frozenset(leaves)
    )
    return SINGDState(jnp.zeros((), jnp.int32), jnp.array(True), factors, plan)


def _declared_layouts(
    kernel_axes: Mapping[str, tuple[int, int]], layers: Sequence[Layer]
) -> dict[str, KernelLayout]:
    by_name = {layer.name: layer for layer in layers}
    layouts = {}
    for name, axes in kernel_axes.items():
        checks.one_of("kernel in kernel_axes", name, by_name)
        allowed = [layout[:2] for layout in possible_layouts(by_name[name])]
        checks.one_of(f"kernel_axes[{name!r}]", axes, allowed)
        layouts[name] = KernelLayout(*axes)
    return layouts


def _others(leaves: Mapping[str, jax.Array], layers: Sequence[Layer]) -> tuple[str, ...]:
    covered = {name for layer in layers for name in (layer.name, layer.bias)}
    return tuple(name or "an array without a name" for name in leaves if name not in covered)


def _warn_of_others(others: tuple[str, ...]) -> None:
    if others:
        listed = ", ".join(others[:6]) + (f" and {len(others) - 6} more" if others[6:] else "")
        warnings.warn(
            f"SINGD cannot precondition {listed}, and trains them with plain momentum. To give "
            "them another optimizer, use optax.partition with label_by_layer",
            stacklevel=2,
        )


def own_statistics(state: SINGDState, curvature: Curvature | None) -> dict[Layer, LayerCurvature]:
    is_needed = state.factors or state.plan.is_scale_free
    if is_needed and not (
        isinstance(curvature, Mapping) and state.factors.keys() <= curvature.keys()
    ):
        raise ValueError(
            "SINGD needs the curvature of its layers: get it from "
            "flax_extra.optimizer.value_and_grad(loss_fn, opt_state), and call "
            "optimizer.update(grads, opt_state, params, curvature=curvature)"
        )
    return {
        found.layer: found for name in state.factors if curvature and (found := curvature[name])
    }


def _refreshed(
    state: SINGDState, seen: Seen, rates: _factors.Rates
) -> dict[str, _factors.StoredFactors]:
    def refresh_all() -> dict[str, _factors.StoredFactors]:
        stored = dict(state.factors)
        for layer, statistics in seen.items():
            layout = statistics.layout
            old = load_factors(state, layer, layout)
            dims = layout.sizes(layer)[1:]
            step = functools.partial(_factors.refresh, state.plan.structures, dims, rates)
            new = _factors.over_stack(step, layout.n_stacked)(old, statistics)
            stored[layer.name] = _factors.store(new, like=stored[layer.name])
        return stored

    return _factors.when(state.is_refreshing, refresh_all, lambda: state.factors)


def _preconditioned(
    grads: Mapping[str, jax.Array], state: SINGDState, seen: Seen
) -> dict[str, jax.Array]:
    """The kernels and biases of the layers that were seen."""
    one_layer = functools.partial(_factors.precondition, state.plan.structures)
    found = {}
    for layer, statistics in seen.items():
        layout = statistics.layout
        factors = load_factors(state, layer, layout)
        rows = layout.to_rows(layer, grads)
        rows = optax.tree.cast(rows, jnp.result_type(*rows, *jax.tree.leaves(factors)))
        rows = _factors.over_stack(one_layer, layout.n_stacked)(factors, rows)
        for name, grad in layout.from_rows(layer, rows).items():
            found[name] = grad.astype(grads[name].dtype).reshape(grads[name].shape)
    return found
