"""Each kind of layer, against the dense implementation or a plainer model that does the same."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from flax_extra._internal import jaxpr as _jaxpr
from flax_extra.optimizer import label_by_layer, scale_by_singd, singd, value_and_grad
from tests.optimizer.cases import assert_close, random_params, train
from tests.optimizer.dense_singd import DenseSINGD, patches

pytestmark = pytest.mark.usefixtures("float64", "quick_compilation")

OPTIONS = {"update_every": 1, "lr_cov": 0.1, "damping": 0.05}
MIXES = [
    {"structures": ("triutoeplitz", "block30diagonal"), "kfac_like": True},
    {"structures": ("hierarchical15_15", "dense"), "kfac_approx": "reduce", "update_every": 2},
    {"structures": ("block30diagonal", "triltoeplitz"), "loss_average": "batch+sequence"},
    {
        "structures": ("dense", "diagonal"),
        "normalize_lr_cov": True,
        "lr_cov": lambda t: 0.5 - t / 8,
    },
    {"structures": ("triltoeplitz", "hierarchical15_15"), "loss_average": None, "alpha1": 0.2},
]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def check_layer(module, xs, rows_of, matrix_of, options):
    """Preconditions one layer's gradient on each of `xs`, and compares with dense matrices."""
    options = OPTIONS | options
    params = random_params(module, xs[0])
    optimizer = scale_by_singd(**{"normalize_lr_cov": False} | options)

    def loss_fn(params, x):
        y = module.apply({"params": params}, x)
        return jnp.sin(y).sum() / y.size, y

    @jax.jit
    def step(state, x):
        (_, y), grads, curvature = value_and_grad(loss_fn, state, has_aux=True)(params, x)
        return y, grads, *optimizer.update(grads, state, curvature=curvature)

    state, oracle = jax.jit(optimizer.init)(params), DenseSINGD(**options)
    for x in xs:
        y, grads, updates, state = jax.device_get(step(state, x))
        a = rows_of(x)
        g = (np.cos(y) / y.size).reshape(*a.shape[:2], -1)
        if "bias" in params:
            a = np.concatenate([a, np.ones((*a.shape[:2], 1))], -1)

        def matrix(tree):
            bias = [tree["bias"].reshape(1, -1)] if "bias" in tree else []
            return np.concatenate([matrix_of(tree), *bias])

        assert_close(matrix(updates), oracle.step(a, g, matrix(grads)), 1e-11)


@pytest.mark.parametrize(
    ("size", "window", "strides", "dilation", "padding", "groups", "bias", "options"),
    [
        ((11,), (3,), (2,), (2,), [(2, 1)], 1, False, MIXES[0]),
        ((7, 6), (3, 4), (2, 1), (1, 1), [(0, 1), (2, 0)], 1, True, MIXES[1]),
        ((4, 5, 4), (2, 3, 3), (1, 2, 1), (2, 1, 1), [(1, 1)] * 3, 2, True, MIXES[2]),
        ((5, 5), (3, 3), (1, 1), (1, 1), [(1, 1)] * 2, 4, False, MIXES[3]),
    ],
)
def test_convolution(size, window, strides, dilation, padding, groups, bias, options):
    module = nn.Conv(8, window, strides, padding, 1, dilation, groups, bias)
    check_layer(
        module,
        normal(3, 2, *size, 4),
        lambda x: patches(x, window, strides, dilation, padding, groups),
        lambda tree: np.moveaxis(tree["kernel"], -2, 0).reshape(-1, 8),
        options,
    )


def test_transposed_convolution():
    def rows_of(x):
        spread = np.zeros((2, 7, 3))
        spread[:, ::2] = x
        return patches(spread, (3,), (1,), (1,), [(2, 2)], 1)

    module = nn.ConvTranspose(5, (3,), (2,), "VALID")
    check_layer(
        module, normal(2, 2, 4, 3), rows_of, lambda t: t["kernel"].swapaxes(0, 1).reshape(9, 5), {}
    )


@pytest.mark.parametrize(
    ("features", "axis", "bias", "options"),
    [
        ((4, 9), -1, False, MIXES[4]),
        ((4, 9), -1, True, {}),
        (36, (-2, -1), False, {}),
        (36, (-2, -1), True, MIXES[1]),
    ],
)
def test_dense_general(features, axis, bias, options):
    width = 4 if axis == -1 else 20
    check_layer(
        nn.DenseGeneral(features, axis, use_bias=bias),
        normal(3, 2, 3, 5, 4),
        lambda x: x.reshape(2, -1, width),
        lambda tree: tree["kernel"].reshape(width, 36),
        options,
    )


@pytest.mark.parametrize("options", [*MIXES, {"structures": ("hierarchical15_15", "diagonal")}])
def test_embedding(options):
    tokens = np.random.default_rng(0).integers(37, size=(3, 4, 6))
    check_layer(nn.Embed(37, 5), tokens, lambda x: np.eye(37)[x], lambda t: t["embedding"], options)


def trained(apply, params, xs, **options):
    def loss_fn(params, x):
        return jnp.sin(apply(params, x)).mean()

    return train(singd(0.5, **OPTIONS | options), loss_fn, params, xs)


def dense(params, x):
    return x @ params["kernel"] + params.get("bias", 0)


@pytest.mark.parametrize(
    "options",
    [{"loss_average": "batch+sequence"}, {"kfac_approx": "reduce", "update_every": 2}, {}],
)
def test_time_steps_of_a_scan_count_as_positions(options):
    def scanned(params, x):
        return jax.lax.map(lambda x_t: dense(params, x_t), x.swapaxes(0, 1))

    params, xs = {"kernel": normal(3, 2), "bias": normal(2)}, normal(3, 4, 5, 3)
    assert_close(trained(scanned, params, xs, **options), trained(dense, params, xs, **options))


@pytest.mark.slow
def test_fused_lstm_gates_are_layers_of_their_own():
    def unrolled(params, x):
        carry, outputs = (jnp.zeros((2, 4)),) * 2, []
        for t in range(x.shape[1]):
            carry, y = nn.LSTMCell(4).apply({"params": params["cell"]}, carry, x[:, t])
            outputs.append(y)
        return jnp.stack(outputs)

    model, xs = nn.RNN(nn.OptimizedLSTMCell(4, param_dtype=jnp.float64)), normal(2, 2, 2, 3)
    params = random_params(model, xs[0])
    options = {"loss_average": "batch+sequence", "structures": ("diagonal", "diagonal")}
    fused = trained(lambda p, x: model.apply({"params": p}, x), params, xs, **options)
    assert_close(fused, trained(unrolled, params, xs, **options))


def test_an_nnx_cell_is_seen_through_its_scan():
    def make():
        cell = nnx.SimpleCell(3, 4, dtype=jnp.float64, param_dtype=jnp.float64, rngs=nnx.Rngs(0))
        return nnx.RNN(cell, rngs=False)

    graph, params, rest = nnx.split(make(), nnx.Param, ...)

    def scanned(params, x):
        return nnx.merge(graph, params, rest, copy=True)(x, initial_carry=jnp.zeros((2, 4)))

    def unrolled(params, x):
        cell = nnx.merge(graph, params, rest, copy=True).cell
        first, _ = cell(jnp.zeros((2, 4)), x[:, 0])
        return jnp.stack([first, cell(first, x[:, 1])[0]])

    xs = normal(2, 2, 2, 3)
    assert_close(trained(scanned, params, xs), trained(unrolled, params, xs))


@pytest.mark.slow
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("mapping", ["scan", "vmap", "shared inputs"])
def test_stacked_layers_each_have_their_own_factors(mapping, bias):
    # With three layers of three inputs, the shapes are also those of an attention kernel.
    stack = {"kernel": normal(3, 3, 3)} | ({"bias": normal(3, 3)} if bias else {})

    def stacked(stack, x):
        if mapping == "scan":
            body = jax.checkpoint(lambda x, layer: (jnp.tanh(dense(layer, x)), None))
            return jax.lax.scan(body, x[0], stack)[0]
        return (
            jax.vmap(dense)(stack, x)
            if mapping == "vmap"
            else jax.vmap(dense, (0, None))(stack, x[0])
        )

    def apart(layers, x):
        if mapping == "scan":
            return jnp.tanh(
                dense(layers[2], jnp.tanh(dense(layers[1], jnp.tanh(dense(layers[0], x[0])))))
            )
        return jnp.stack([dense(layers[i], x[i * (mapping == "vmap")]) for i in range(3)])

    def unstack(stack):
        return [{name: leaf[i] for name, leaf in stack.items()} for i in range(3)]

    xs = normal(2, 3, 4, 3)
    assert_close(unstack(trained(stacked, stack, xs)), trained(apart, unstack(stack), xs))


def _transparent(params, x):
    call = jax.custom_vjp(_jaxpr.transparent(dense))
    call.defvjp(lambda *args: jax.vjp(dense, *args), lambda pull_back, g: pull_back(g))
    return call(params, x)


def _branching(params, x):
    return jax.lax.cond(x[0, 0] < 99, dense, lambda params, x: 2 * dense(params, x + 1), params, x)


@pytest.mark.parametrize(
    "apply",
    [
        jax.jit(dense),
        jax.checkpoint(dense),
        jax.vmap(dense, (None, 0)),
        _branching,
        _transparent,
        lambda params, x: (params["kernel"].T @ x.T).T + params["bias"],
    ],
    ids=["jit", "remat", "vmap", "cond", "transparent", "transposed"],
)
def test_how_a_layer_is_written_does_not_matter(apply):
    params, xs = {"kernel": normal(3, 2), "bias": normal(2)}, normal(2, 4, 3)
    assert_close(trained(apply, params, xs), trained(dense, params, xs))


def test_looking_up_a_kernels_rows_equals_multiplying_by_one_hot_inputs():
    params, tokens = {"kernel": normal(3, 2), "bias": normal(2)}, np.array([[0, 2, 2, 1]] * 2)
    found = trained(lambda params, x: params["kernel"][x] + params["bias"], params, tokens)
    assert_close(found, trained(dense, params, np.eye(3)[tokens]))


def test_boxed_and_frozen_parameters():
    init = nn.with_partitioning(nn.initializers.normal(), (None, None))
    model, xs = nn.Dense(2, kernel_init=init), normal(2, 4, 3)
    boxed = nn.FrozenDict(random_params(model, xs[0]))
    found = trained(lambda params, x: model.apply({"params": params}, x), boxed, xs)
    assert_close(dict(nn.unbox(found)), trained(dense, dict(nn.unbox(boxed)), xs))


def test_labels():
    class Everything(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Conv(4, (3,), name="stem")(nn.Embed(5, 4)(tokens))
            x = nn.Conv(4, (3,), use_bias=False, name="local")(nn.LayerNorm()(x))
            x = nn.MultiHeadDotProductAttention(2, use_bias=False, name="bare")(
                nn.MultiHeadDotProductAttention(2, name="full")(x)
            )
            return nn.Conv(2, (1, 1), name="out")(nn.Dense(2)(nn.RNN(nn.GRUCell(3))(x)))

    labels = label_by_layer(random_params(Everything(), np.zeros((1, 2), int)))
    assert {name: set(jax.tree.leaves(tree)) for name, tree in labels.items()} == {
        "Embed_0": {"embed"},
        "stem": {"conv"},
        "local": {"conv"},
        "LayerNorm_0": {"other"},
        "bare": {"dense"},
        "full": {"dense"},
        "GRUCell_0": {"dense"},
        "Dense_0": {"dense"},
        "out": {"conv"},
    }
