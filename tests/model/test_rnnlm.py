import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_extra.model import RNNLM
from flax_extra.optimizer import auto_singd, label_by_layer, singd, value_and_grad
from flax_extra.precision import Policy
from tests.equations import equations
from tests.model import compare

MODEL = RNNLM(vocab_size=11, d_model=8)
TOKENS = np.random.default_rng(0).integers(0, 11, (4, 6), np.int32)


@pytest.fixture(scope="module")
def variables():
    return compare.random_variables(MODEL, TOKENS)


def stock(variables, tokens):
    """The same weights in Flax's own cells, which keep a dense layer for each gate."""
    params = variables["params"]
    shifted = np.concatenate([np.zeros_like(tokens[:, :1]), tokens[:, :-1]], axis=1)
    x = nn.Embed(11, 8).apply({"params": params["embed"]}, shifted)
    for layer in (params["lstm_0"], params["lstm_1"]):
        cell = {}
        for index, gate in enumerate("ifgo"):
            part = jax.tree.map(lambda w, i=index: w[..., 8 * i : 8 * i + 8], layer)
            cell[f"i{gate}"] = {"kernel": part["input"]["kernel"]}
            cell[f"h{gate}"] = {"kernel": part["hidden"]["kernel"], "bias": part["input"]["bias"]}
        x = nn.RNN(nn.LSTMCell(8)).apply({"params": {"cell": cell}}, x)
    return nn.Dense(11).apply({"params": params["output"]}, x)


def loss(variables, tokens, apply=MODEL.apply):
    return jnp.square(apply(variables, tokens)).sum()


@pytest.fixture(scope="module")
def stock_gradient(variables):
    return jax.jit(jax.grad(lambda v: loss(v, TOKENS, stock)))(variables)


def test_the_notebooks_size():
    assert compare.n_weights(RNNLM(vocab_size=256, d_model=128), TOKENS) == 328_960


@pytest.mark.slow
@pytest.mark.parametrize(
    "tokens", [TOKENS, TOKENS[:2, :2].astype(np.uint8)], ids=["vocabulary projected", "tokens"]
)
def test_outputs_and_gradients_equal_those_of_flaxs_cells(variables, tokens):
    wanted = compare.outputs_and_gradients(lambda v: stock(v, tokens), variables)
    found = compare.outputs_and_gradients(lambda v: MODEL.apply(v, tokens), variables)
    compare.assert_close(found, wanted)


def test_a_prediction_sees_only_earlier_tokens(variables):
    changed = TOKENS.copy()
    changed[:, 3] = (changed[:, 3] + 1) % 11
    apply = jax.jit(MODEL.apply)
    differs = (apply(variables, TOKENS) != apply(variables, changed)).any(axis=(0, 2))
    assert differs.tolist() == [False] * 4 + [True] * 2


def test_dropout_acts_on_the_last_lstms_outputs(variables):
    training = MODEL.clone(dropout_rate=1.0, deterministic=False)
    logits = jax.jit(training.apply)(variables, TOKENS, rngs={"dropout": jax.random.key(0)})
    assert (np.asarray(logits) == variables["params"]["output"]["bias"]).all()


def test_a_token_outside_the_vocabulary_gives_nan_in_training_too(variables):
    value, _ = jax.jit(jax.value_and_grad(loss))(variables, np.full_like(TOKENS, 11))
    assert np.isnan(value)


@pytest.mark.parametrize("tuned", [True, False])
def test_a_negative_token_is_padding_at_the_end_and_gives_nan_elsewhere(variables, tuned):
    model = MODEL.clone(tuned=tuned)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(variables, tokens):
        logits = model.apply(variables, tokens)
        return (jnp.square(logits) * (np.arange(6) < 4)[:, None]).sum(), logits

    padded, holed = TOKENS.copy(), TOKENS.copy()
    padded[:, 4:] = -100
    holed[0, 2] = -1
    wanted, _ = gradient(variables, TOKENS)
    found, logits = gradient(variables, padded)
    compare.assert_close(found, wanted)
    assert (np.asarray(logits[:, 5]) == variables["params"]["output"]["bias"]).all()
    is_nan = np.isnan(gradient(variables, holed)[1]).all(-1)
    assert is_nan.tolist() == [[False] * 3 + [True] * 3] + [[False] * 6] * 3


@pytest.mark.parametrize("strategy", ["jit", "shard_map"])
@pytest.mark.devices(2)
def test_gradients_on_two_devices(variables, stock_gradient, strategy):
    found = compare.gradient_on_devices(loss, strategy, variables, TOKENS)
    compare.assert_close(found, stock_gradient)


def test_singd_sees_every_layer(variables):
    def curvature(model):
        def gather(params):
            state = singd(0.1, update_every=1).init(params)
            objective = value_and_grad(lambda p: loss({"params": p}, TOKENS, model.apply), state)
            return objective(params)[2]

        return jax.jit(gather)(variables["params"])

    assert set(jax.tree.leaves(label_by_layer(variables["params"]))) == {"dense", "embed"}
    found = curvature(MODEL)
    assert sum(statistics is not None for statistics in found.values()) == 6
    compare.assert_close(found, curvature(MODEL.clone(tuned=False)))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the path is tuned for CPUs")
def test_between_refreshes_singd_keeps_the_tuned_gradient(variables, stock_gradient):
    params = variables["params"]

    def gradient(state):
        return value_and_grad(lambda p: loss({"params": p}, TOKENS), state)(params)[1]

    refreshing = auto_singd(0.1).init(params)
    between = jax.tree.map(lambda leaf: leaf & False if leaf.dtype == bool else leaf, refreshing)
    for state in (refreshing, between):
        compare.assert_close(jax.jit(gradient)(state), stock_gradient["params"])

    def writes_in_place(jaxpr):
        return any(eqn.primitive.name == "dynamic_update_slice" for eqn in equations(jaxpr))

    [either] = [e for e in jax.make_jaxpr(gradient)(between).eqns if e.primitive.name == "cond"]
    assert [writes_in_place(branch) for branch in either.params["branches"]] == [True, False]


def test_half_precision_reaches_every_matrix_product(variables, stock_gradient):
    gradient = jax.jit(
        jax.grad(lambda v: loss(v, TOKENS, Policy("bfloat16").autocast(MODEL.apply)))
    )
    products = [line for line in gradient.lower(variables).as_text().split("\n") if "dot_g" in line]
    assert products
    assert all("xbf16>, tensor" in line for line in products)
    compare.assert_close(gradient(variables), stock_gradient, 0.05)


def test_the_plain_path_has_forward_mode_derivatives(variables, stock_gradient):
    def plain(variables):
        return loss(variables, TOKENS, MODEL.clone(tuned=False).apply)

    grads = stock_gradient
    _, slope = jax.jit(lambda v, t: jax.jvp(plain, (v,), (t,)))(variables, grads)
    assert slope == pytest.approx(sum(np.square(g).sum() for g in jax.tree.leaves(grads)), 1e-4)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the path is tuned for CPUs")
def test_the_gates_are_updated_in_place():
    tokens = jax.ShapeDtypeStruct((32, 256), jnp.int32)
    gates_bytes = 32 * 256 * 4 * 128 * 4
    # A layer keeps its gates, and its cells and outputs, which are a quarter of that each.
    assert compare.step_memory(RNNLM(4, 128), tokens) < 4 * gates_bytes


def test_other_platforms_get_the_plain_path(variables, monkeypatch):
    assert "custom_vjp" in str(jax.make_jaxpr(lambda: loss(variables, TOKENS))())
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "custom_vjp" not in str(jax.make_jaxpr(lambda: loss(variables, TOKENS))())


@pytest.mark.parametrize("tokens", [TOKENS[0], TOKENS[:, :0], TOKENS.astype(np.float32)])
def test_bad_tokens(tokens):
    with pytest.raises(ValueError, match=r"integer tokens of shape \[batch, length\], but got"):
        MODEL.init(jax.random.key(0), tokens)


def test_bad_size():
    with pytest.raises(ValueError, match="n_layers must be an integer of at least 1, but got 0"):
        RNNLM(11, n_layers=0).init(jax.random.key(0), TOKENS)
