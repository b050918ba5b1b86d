"""`auto_singd`, against NumPy and optax's AdamW. Any warning fails a test."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.linalg import block_diag

from flax_extra.optimizer import (
    auto_singd,
    dynamic_loss_scale,
    singd,
    value_and_grad,
)
from flax_extra.optimizer._singd import _auto_step
from tests.equations import products_in
from tests.optimizer.cases import assert_close, make_step, random_params, train

pytestmark = pytest.mark.usefixtures("quick_compilation")
X = np.random.default_rng(0).normal(size=(3, 8, 5, 4))
LAYER = {"kernel": X[0, 0, :4, :3], "bias": X[0, 1, 0, :3]}


def layer_loss(params, x):
    return jnp.sin(x @ params["kernel"] + params["bias"]).mean()


def evened(matrix):
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    norm = np.linalg.norm(values, 4)
    values /= norm
    for _ in range(2):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values * norm) @ right


@pytest.mark.parametrize(
    ("n_inputs", "n_outputs", "input_blocks", "output_blocks", "groups"),
    [
        (4, 3, [5], [3], [3]),
        (130, 6, [44, 44, 43], [6], [6]),
        (69, 133, [35, 35], [45, 45, 43], [70]),
        (69, 133, [35, 35], [45, 45, 43], [24, 24, 22]),
    ],
)
def test_a_layer_steps_along_the_damped_inverses_of_its_curvature(
    float64, monkeypatch, n_inputs, n_outputs, input_blocks, output_blocks, groups
):
    monkeypatch.setattr(_auto_step, "_WIDEST", groups[0])
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8, 5, n_inputs)) * rng.uniform(0.2, 5, n_inputs) + 1
    layer = {"kernel": rng.normal(size=(n_inputs, n_outputs)), "bias": rng.normal(size=n_outputs)}
    optimizer = auto_singd(1.0, weight_decay=0.5, damping=0.1, update_every=1)

    @jax.jit
    def step(state):
        _, grads, curvature = value_and_grad(layer_loss, state)(layer, x)
        return optimizer.update(grads, state, layer, curvature=curvature)

    state = optimizer.init(layer)
    for _ in range(200):
        updates, state = step(state)

    def whitening(rows, blocks, damping):
        gram = rows.T @ rows * block_diag(*(np.ones((size, size)) for size in blocks))
        width = len(blocks) * blocks[0] ** 2 / len(gram)
        damping = (damping + width / len(rows)) * gram.diagonal().mean()
        values, vectors = np.linalg.eigh(gram + damping * np.eye(len(gram)))
        return vectors / np.sqrt(values) @ vectors.T

    a = np.column_stack([x.reshape(40, n_inputs), np.ones(40)])
    g = np.cos(a @ np.vstack([layer["kernel"], layer["bias"]]))
    gradient, k, c = a.T @ g, whitening(a, input_blocks, 0.5), whitening(g, output_blocks, 0.1)
    whitened = k.T @ gradient @ c
    axis = np.argmin(whitened.shape)
    parts = np.split(whitened, np.cumsum(groups[:-1], dtype=int), axis)
    direction = k @ np.concatenate(list(map(evened, parts)), axis) @ c.T
    # The gradient never changes, so Adam's step is all but its sign, and is added in full.
    adam = gradient / np.sqrt(gradient**2 + 1e-6 * np.mean(gradient**2))
    agreement = np.sqrt(np.mean(adam**2)) - np.sqrt(0.15 / 1.85)
    length = 1.6 * (1 + 2.5 * agreement) * np.linalg.norm(adam)
    expected = -length * direction / np.linalg.norm(direction) - adam
    expected = {"kernel": expected[:-1] - 0.5 * layer["kernel"], "bias": expected[-1]}
    assert_close(updates, expected, 1e-5)


def linear_steps(inputs):
    """The last steps of auto_singd and of Adam, on a loss whose gradient each input sets."""
    params, adam = {"kernel": np.zeros((inputs.shape[-1],) * 2)}, optax.adam(0.1, 0.85, 0.99)
    optimizer = auto_singd(0.1, weight_decay=0.0, clip_norm=None)

    @jax.jit
    def step(ours, theirs, x):
        _, grads, curvature = value_and_grad(lambda p: jnp.trace(x @ p["kernel"]), ours)(params)
        found = optimizer.update(grads, ours, params, curvature=curvature)
        return found, adam.update(grads, theirs)

    ours, theirs = optimizer.init(params), adam.init(params)
    for x in inputs:
        (found, ours), (expected, theirs) = step(ours, theirs, x)
    return found["kernel"], expected["kernel"]


def test_gradients_that_disagree_step_no_further_than_a_multiple_of_adams_length(float64):
    found, adam = linear_steps(np.array([X[0, 0, :4], -X[0, 0, :4]] * 5))
    np.testing.assert_allclose(np.linalg.norm(found), 1.6 * np.linalg.norm(adam), rtol=1e-4)


@pytest.mark.parametrize("n_steps", [1, 3, 10, 100])
def test_noise_is_not_taken_for_agreement_while_the_momentum_is_young(float64, n_steps):
    found, adam = linear_steps(np.random.default_rng(0).normal(size=(n_steps, 64, 64)))
    np.testing.assert_allclose(np.linalg.norm(found), 1.6 * np.linalg.norm(adam), rtol=0.02)


@pytest.mark.slow
def test_uncentred_targets_are_learnt_as_fast_as_by_adamw():
    model, x = nn.Sequential([nn.Dense(16), jnp.tanh, nn.Dense(4)]), X.reshape(-1, 4) + 1

    def loss_fn(params, x):
        return jnp.square(model.apply({"params": params}, x) - jnp.sin(x) - 3).mean()

    params, batches = random_params(model, x), np.split(x, 4) * 40
    ours = train(auto_singd(3e-3), loss_fn, params, batches)
    theirs = train(optax.with_extra_args_support(optax.adamw(3e-3)), loss_fn, params, batches)
    assert loss_fn(ours, x) < loss_fn(theirs, x)


def test_what_it_cannot_precondition_gets_adamw(float64):
    def loss_fn(params, x):
        hidden = x @ jnp.tril(params["masked"]["kernel"]) * params["scale"]
        odd = jnp.einsum("ij,ijo->o", jnp.ones((256, 32)), params["unlikely"]["kernel"])
        tied = (hidden + params["table"][np.arange(5)]) @ params["table"].T
        return jnp.sin(tied + odd).mean() + (x @ params["idle"]).mean() * 0

    params = {
        "masked": {"kernel": X[1, 0, :4]},
        "unlikely": {"kernel": np.ones((256, 32, 1))},
        "scale": X[1, 1, 0],
        "table": X[1, 2],
        "idle": np.zeros((4, 2)),  # A layer, as there must be one, but with no gradient.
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


def side_by_side(params, x):
    return sum(layer_loss(layer, x * (1 + int(name))) for name, layer in params.items())


def test_layers_of_one_shape_each_get_the_step_that_they_would_alone(float64):
    optimizer = auto_singd(0.1, clip_norm=None)
    params = {str(i): optax.tree.scale(1 - 0.8 * i, LAYER) for i in range(3)}
    together = train(optimizer, side_by_side, params, X)
    for name, layer in params.items():
        assert_close(together[name], train(optimizer, side_by_side, {name: layer}, X)[name])


def test_more_layers_of_one_shape_add_no_products_to_the_update():
    def n_products(n_layers):
        optimizer, params = auto_singd(0.1), {str(i): LAYER for i in range(n_layers)}
        state = optimizer.init(params)
        _, grads, curvature = jax.eval_shape(value_and_grad(side_by_side, state), params, X[0])
        traced = jax.make_jaxpr(optimizer.update)(grads, state, params, curvature=curvature)
        return len(products_in(traced.jaxpr))

    assert 0 < n_products(6) == n_products(2)


def test_the_arithmetic_for_each_weight_stops_growing_with_a_layers_width():
    def multiplications_a_weight(width):
        params = {"kernel": jax.ShapeDtypeStruct((width, width), np.float32)}
        optimizer = auto_singd(0.1)
        step = make_step(optimizer, lambda params, x: jnp.sin(x @ params["kernel"]).sum())
        jaxpr = jax.make_jaxpr(step)(params, jax.eval_shape(optimizer.init, params), np.ones(width))
        total = 0
        for eqn in products_in(jaxpr):
            (summed, _), _ = eqn.params["dimension_numbers"]
            total += eqn.outvars[0].aval.size * np.take(eqn.invars[0].aval.shape, summed).prod()
        return total / width**2

    assert multiplications_a_weight(4096) < multiplications_a_weight(1024)


def test_refreshes_grow_rarer():
    optimizer, refreshing = auto_singd(0.01), []
    step, carry = jax.jit(make_step(optimizer, layer_loss)), (LAYER, optimizer.init(LAYER))
    for count in range(250):
        before, carry = carry[1][0].singd.factors, step(*carry, X[count % 3])
        if (carry[1][0].singd.factors["kernel"].factors != before["kernel"].factors).any():
            refreshing.append(count)
    assert refreshing == [*range(8), *range(8, 32, 4), *range(32, 128, 16), 128, 160, 192, 224]


def test_wide_layers_get_sparser_factors():
    params = {"kernel": jax.ShapeDtypeStruct((512, 50_000), jnp.float32), "small": LAYER}
    factors = jax.eval_shape(auto_singd(0.1).init, params)[0].singd.factors
    assert 8 * 64**2 + 50_000 <= factors["kernel"].factors.size < 90_000
    assert factors["small/kernel"].factors.size == 5**2 + 3**2


@pytest.mark.slow
def test_a_momentum_of_the_factors_is_kept_from_step_to_step(float64):
    def trained(n_steps, **options):
        return train(auto_singd(0.1, **options), layer_loss, LAYER, X[:n_steps])["kernel"]

    # The momentum starts at zero, so the first refresh is only a shorter one.
    assert_close(trained(1, alpha1=0.5, lr_cov=0.8), trained(1, lr_cov=0.4))
    assert np.abs(trained(3, alpha1=0.5, lr_cov=0.8) - trained(3, lr_cov=0.4)).max() > 1e-4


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


@pytest.mark.slow
@pytest.mark.parametrize("split", [("model", None), (None, "model")])
@pytest.mark.parametrize("n_outputs", [2, 6])
@pytest.mark.devices(2)
@pytest.mark.parametrize("widest", [1024, 2])
def test_a_kernel_may_be_split_along_an_explicit_axis(monkeypatch, split, n_outputs, widest):
    monkeypatch.setattr(_auto_step, "_WIDEST", widest)

    def loss_fn(params, x, **options):
        return jnp.sin(jnp.dot(x, params["w"], **options) + params["b"]).mean()

    params = optax.tree.cast({"w": X[1, :n_outputs, 0].T, "b": X[2, :n_outputs, 0, 0]}, "float32")
    xs = np.float32(X[:2, :, 0])
    expected = train(auto_singd(0.1), loss_fn, params, xs)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))):
        params = jax.device_put(params, {"w": jax.P(*split), "b": jax.P()})
        found = train(auto_singd(0.1), partial(loss_fn, out_sharding=jax.P()), params, xs)
    assert_close(found, expected, 1e-5)
