import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flax_extra.optimizer import (
    did_update,
    dynamic_loss_scale,
    is_static_loss_scale,
    raise_if_stuck,
    scale_loss,
    static_loss_scale,
    value_and_grad,
)
from tests.optimizer.cases import assert_identical

pytestmark = pytest.mark.usefixtures("quick_compilation")
PARAMS = np.array([1.0, -0.0, 0.0], np.float32)


def run(optimizer, grads, **extra_args):
    """The last state, and the scale after each of a series of one-number gradients."""

    def step(state, grad):
        _, state = optimizer.update(jnp.full(3, grad), state, PARAMS, **extra_args)
        return state, state.scale

    return jax.lax.scan(step, optimizer.init(PARAMS), np.array(grads, np.float32))


def test_clipping_sees_the_true_gradients():
    optimizer = static_loss_scale(optax.chain(optax.clip(5.0), optax.sgd(1.0)), 1024.0)
    state = optimizer.init(PARAMS)
    grads = jax.grad(lambda p: scale_loss(p @ jnp.array([2.0, 3.0, 9.0]), state))(PARAMS)
    updates, state = optimizer.update(grads, state)
    assert grads.tolist() == [2048, 3072, 9216]
    assert updates.tolist() == [-2, -3, -5]
    assert did_update(state)


@pytest.mark.parametrize(
    ("grad", "extra_args"),
    [(np.inf, {}), (np.nan, {}), (1.0, {"value": np.nan}), (1.0, {"curvature": [np.inf]})],
)
def test_a_skipped_step_changes_no_bit(grad, extra_args):
    optimizer = dynamic_loss_scale(optax.adamw(optax.linear_schedule(1.0, 0.0, 9)))
    update = jax.jit(optimizer.update)
    _, before = update(np.ones(3, np.float32), optimizer.init(PARAMS), PARAMS)
    updates, after = update(np.array([0, 1, grad], np.float32), before, PARAMS, **extra_args)
    assert_identical(optax.apply_updates(PARAMS, updates), PARAMS)
    assert_identical(after.inner_state, before.inner_state)
    assert not did_update(after)
    assert after.scale == before.scale / 2


def test_the_scale_backs_off_and_grows_after_a_full_interval():
    options = {"init_scale": 64.0, "growth_factor": 4.0, "backoff_factor": 0.25}
    optimizer = dynamic_loss_scale(optax.sgd(1.0), growth_interval=2, **options)
    _, scales = run(optimizer, [1, np.inf, 1, 1, 1, 1])
    assert scales.tolist() == [64, 16, 16, 64, 64, 256]


@pytest.mark.parametrize("grad", [0.0, np.inf])
def test_the_scale_never_reaches_zero_or_infinity(grad):
    _, scales = run(dynamic_loss_scale(optax.sgd(1.0), growth_interval=1), [grad] * 400)
    assert scales.min() > 0
    assert np.isfinite(scales).all()
    assert scales[-1] != scales[0]


def test_bad_batches_leave_no_scale_below_one():
    _, scales = run(dynamic_loss_scale(optax.sgd(1.0)), [np.nan] * 40, value=np.nan)
    assert scales[-1] == 1


@pytest.mark.parametrize(
    "optimizer", [dynamic_loss_scale(optax.sgd(1.0)), static_loss_scale(optax.sgd(1.0), 8.0)]
)
def test_endless_skipping_is_an_error_until_a_step_is_taken(optimizer):
    state, _ = run(optimizer, [np.nan] * 100)
    with pytest.raises(ValueError, match=r"stuck.*skipped"):
        raise_if_stuck(state)
    with pytest.raises(ValueError, match="stuck"):
        value_and_grad(jnp.sum, state)(PARAMS)
    raise_if_stuck(optimizer.update(PARAMS, state)[1])


def test_a_huge_scale_that_is_still_backing_off_is_not_stuck():
    state, scales = run(dynamic_loss_scale(optax.sgd(1.0), init_scale=2.0**120), [np.inf] * 100)
    raise_if_stuck(state)
    assert scales[-1] == 2.0**20


def test_without_a_scale_the_helpers_change_nothing():
    state = optax.adam(1.0).init(PARAMS)
    assert scale_loss(3.0, state) == 3.0
    assert did_update(state)
    ours = jax.make_jaxpr(lambda p: value_and_grad(jnp.linalg.norm, state)(p)[:2])(PARAMS)
    assert str(ours) == str(jax.make_jaxpr(jax.value_and_grad(jnp.linalg.norm))(PARAMS))


@pytest.mark.parametrize(
    "use", [did_update, lambda s: scale_loss(1.0, s), lambda s: value_and_grad(jnp.sum, s)]
)
def test_a_scale_that_is_not_outermost_is_refused(use):
    optimizer = optax.chain(optax.clip(1.0), dynamic_loss_scale(optax.sgd(1.0)))
    with pytest.raises(ValueError, match="outermost"):
        use(optimizer.init(PARAMS))


def test_two_scales_are_refused():
    with pytest.raises(ValueError, match="outermost"):
        dynamic_loss_scale(static_loss_scale(optax.sgd(1.0), 2.0)).init(PARAMS)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("init_scale", 0.0),
        ("init_scale", 1e39),
        ("init_scale", float("nan")),
        ("growth_factor", 0.5),
        ("backoff_factor", 1.0),
        ("growth_interval", 0),
        ("inner", 1024.0),
    ],
)
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match=name):
        dynamic_loss_scale(**{"inner": optax.sgd(1.0), name: value})


def test_a_static_scale_can_be_told_from_a_dynamic_one():
    inner = optax.sgd(0.1)
    assert is_static_loss_scale(static_loss_scale(inner, 8.0))
    assert not is_static_loss_scale(dynamic_loss_scale(inner))
    assert not is_static_loss_scale(inner)


def test_an_update_holds_no_empty_constant():
    # JAX 0.11.2 crashes when it compiles a `shard_map` that has one.
    optimizer, params = static_loss_scale(optax.sgd(0.1), 8.0), jnp.ones(2)
    traced = jax.make_jaxpr(optimizer.update)(params, optimizer.init(params))
    assert [constant for constant in traced.consts if constant.size == 0] == []
