"""`auto_singd`, against NumPy and optax's AdamW. Any warning fails a test."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flax_extra.optimizer import (
    auto_singd,
    dynamic_loss_scale,
    singd,
    value_and_grad,
)
from tests.optimizer.cases import assert_close, make_step, random_params, train

pytestmark = pytest.mark.usefixtures("quick_compilation")
X = np.random.default_rng(0).normal(size=(3, 8, 5, 4))
LAYER = {"kernel": X[0, 0, :4, :3], "bias": X[0, 1, 0, :3]}


def layer_loss(params, x):
    return jnp.sin(x @ params["kernel"] + params["bias"]).mean()


def test_a_layer_steps_along_the_damped_inverses_of_its_curvature(float64):
    x = X[0] * [1, 5, 0.2, 1] + 1
    optimizer = auto_singd(1.0, weight_decay=0.5, damping=0.1, update_every=1)

    @jax.jit
    def step(state):
        _, grads, curvature = value_and_grad(layer_loss, state)(LAYER, x)
        return optimizer.update(grads, state, LAYER, curvature=curvature)

    state = optimizer.init(LAYER)
    for _ in range(200):
        updates, state = step(state)

    def damped_inverse(rows):
        gram = rows.T @ rows
        return np.linalg.inv(gram + 0.1 * np.diagonal(gram).mean() * np.eye(len(gram)))

    a = np.column_stack([x.reshape(40, 4), np.ones(40)])
    g = np.cos(a @ np.vstack([LAYER["kernel"], LAYER["bias"]]))
    expected = damped_inverse(a) @ a.T @ g @ damped_inverse(g)
    squares = (a.T @ g) ** 2  # The gradient never changes, so Adam's step is all but its sign.
    size = np.sqrt((squares / (squares + 1e-6 * squares.mean())).sum())
    expected *= -size / np.linalg.norm(expected)
    expected = {"kernel": expected[:4] - 0.5 * LAYER["kernel"], "bias": expected[4]}
    assert_close(updates, expected, 1e-5)


def test_each_layer_of_a_stack_moves_as_far_as_adam_would_move_it(float64):
    def loss_fn(params, x):
        return jax.lax.scan(lambda x, one: (jnp.sin(x @ one), None), x, params["kernel"])[0].mean()

    def norms(updates):
        return np.linalg.norm(updates["kernel"], axis=(1, 2))

    params, adam = {"kernel": X[1, :2, :4]}, optax.adam(0.1, 0.85, 0.99)
    optimizer = auto_singd(0.1, weight_decay=0.0, clip_norm=None)

    @jax.jit
    def step(ours, theirs, x):
        _, grads, curvature = value_and_grad(loss_fn, ours)(params, x)
        return optimizer.update(grads, ours, params, curvature=curvature), adam.update(
            grads, theirs
        )

    ours, theirs = optimizer.init(params), adam.init(params)
    for x in X:
        (found, ours), (expected, theirs) = step(ours, theirs, x)
    np.testing.assert_allclose(norms(found), norms(expected), rtol=1e-4)
    assert np.abs(found["kernel"] - expected["kernel"]).max() > 0.01


def test_what_it_cannot_precondition_gets_adamw(float64):
    def loss_fn(params, x):
        hidden = x @ jnp.tril(params["masked"]["kernel"]) * params["scale"]
        odd = jnp.einsum("ij,ijo->o", jnp.ones((64, 128)), params["unlikely"]["kernel"])
        return jnp.sin(hidden @ params["embedding"].T + params["embedding"][1, 0] + odd).mean()

    params = {
        "masked": {"kernel": X[1, 0, :4]},
        "unlikely": {"kernel": np.ones((64, 128, 1))},
        "scale": X[1, 1, 0],
        "embedding": X[1, 2],
    }
    mask = jax.tree.map(lambda leaf: leaf.ndim > 1, params)
    adamw = optax.adamw(0.1, 0.7, 0.9, weight_decay=0.3, mask=mask)
    expected = train(optax.chain(optax.clip_by_global_norm(0.5), adamw), loss_fn, params, X)
    optimizer = auto_singd(0.1, momentum=0.7, b2=0.9, weight_decay=0.3, clip_norm=0.5)
    assert_close(train(optimizer, loss_fn, params, X), expected)


def test_a_sum_a_mean_and_a_weighted_mean_over_tokens_give_the_same_step(float64):
    optimizer = auto_singd(0.1, clip_norm=None)
    expected = train(optimizer, layer_loss, LAYER, X)
    for loss_fn in (lambda *args: 1e4 * layer_loss(*args), lambda *args: (layer_loss(*args), 17)):
        assert_close(train(optimizer, loss_fn, LAYER, X), expected, 1e-6)


def test_a_loss_scale_and_injected_hyperparameters_change_no_step():
    expected = train(auto_singd(0.1, update_every=2), layer_loss, LAYER, X)
    injected = optax.inject_hyperparams(auto_singd)(optax.constant_schedule(0.1), update_every=2)
    batches = [X[0], X[1] * np.inf, X[1], X[2]]
    assert_close(train(dynamic_loss_scale(injected), layer_loss, LAYER, batches), expected, 1e-5)


def test_refreshes_grow_rarer():
    optimizer, refreshing = auto_singd(0.01), []
    step, carry = jax.jit(make_step(optimizer, layer_loss)), (LAYER, optimizer.init(LAYER))
    for count in range(250):
        before, carry = carry[1][0].singd.factors, step(*carry, X[count % 3])
        if (carry[1][0].singd.factors["kernel"].k != before["kernel"].k).any():
            refreshing.append(count)
    assert refreshing == [*range(30), *range(30, 100, 5), *range(100, 200, 10), 200, 220, 240]


def test_wide_layers_get_sparser_factors():
    params = {"kernel": jax.ShapeDtypeStruct((512, 50_000), jnp.float32), "small": LAYER}
    factors = jax.eval_shape(auto_singd(0.1).init, params)[0].singd.factors
    shapes = {name: (pair.k.shape, pair.c.shape) for name, pair in factors.items()}
    assert shapes == {"kernel": ((4, 128, 128), (50_000,)), "small/kernel": ((5, 5), (3, 3))}


def test_it_trains_boxed_bfloat16_adapters_over_a_frozen_base():
    init = nn.with_partitioning(nn.initializers.normal(), (None, None))
    model = nn.Sequential([nn.Dense(n, use_bias=False, kernel_init=init) for n in (2, 170)])
    params = optax.tree.cast(random_params(model, X[0]), jnp.bfloat16)
    params["layers_1"] = optax.tree.zeros_like(params["layers_1"])  # No gradient passes at first.
    optimizer = auto_singd(0.03)

    @jax.jit
    def step(params, state, base):
        def loss_fn(params):
            outputs = X[0] @ base + model.apply({"params": params}, X[0])
            return jnp.square(outputs).mean()

        loss, grads, curvature = value_and_grad(loss_fn, state)(params)
        updates, state = optimizer.update(grads, state, params, curvature=curvature)
        return loss, optax.apply_updates(params, updates), state

    state, losses = optimizer.init(params), []
    for _ in range(60):
        loss, params, state = step(params, state, jnp.full((4, 170), 0.1))
        losses.append(loss)
    assert losses[-1] < losses[0] / 20
    assert params["layers_0"]["kernel"].value.dtype == jnp.bfloat16


@pytest.mark.parametrize("optimizer", [auto_singd(0.03), singd(0.003, lr_cov=0.1)])
def test_a_loss_may_differentiate_the_model_and_call_it_on_two_batches(optimizer):
    model, x = nn.Sequential([nn.Dense(8), jnp.tanh, nn.Dense(1)]), np.linspace(0, 1, 16)[:, None]

    def loss_fn(params, x):
        def solution(x):
            return model.apply({"params": params}, x).sum()

        slope = jax.jit(jax.grad(solution))(x)
        return jnp.square(slope - 1).mean() + jnp.square(solution(x[:1]))

    params = random_params(model, x)
    assert loss_fn(train(optimizer, loss_fn, params, [x] * 60), x) < loss_fn(params, x) / 20


def test_an_update_without_the_parameters_is_refused():
    optimizer, params = auto_singd(0.1), {"scale": jnp.ones(2)}
    with pytest.raises(ValueError, match=r"needs the parameters.*opt_state, params"):
        optimizer.update(params, optimizer.init(params))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", -0.1),
        ("weight_decay", -1.0),
        ("momentum", 1.0),
        ("b2", 1.0),
        ("clip_norm", 0.0),
        ("damping", 0.0),
        ("lr_cov", -1.0),
        ("update_every", 0),
        ("structures", "dense"),
    ],
)
def test_bad_options(name, value):
    with pytest.raises(ValueError, match=name):
        auto_singd(**{"learning_rate": 0.1, name: value})
