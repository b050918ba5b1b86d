"""`auto_singd` finds layers by their use, so how a model is written does not change its steps."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.metrics import mean_squared_error
from flax_extra.optimizer import auto_singd, value_and_grad
from flax_extra.training import TrainLoop, TrainTask
from tests.optimizer.cases import assert_close, make_step, random_params, train

pytestmark = pytest.mark.usefixtures("float64", "quick_compilation")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def trained(apply, params, xs):
    return train(auto_singd(0.1), lambda p, x: jnp.sin(apply(p, x)).mean(), params, xs)


def layers(apply, params, x, optimizer=None):
    """Each preconditioned kernel's bias, by their paths."""
    state = jax.eval_shape((optimizer or auto_singd(0.1)).init, params)

    def measure(state):
        return value_and_grad(lambda params: apply(params, x).sum(), state)(params)[2]

    return {name: of.layer.bias for name, of in jax.eval_shape(measure, state).items() if of}


def dense(params, x):
    return x @ params["kernel"] + params["bias"]


@pytest.mark.slow
def test_names_and_orientation_change_no_step():
    kernel, bias, xs = normal(3, 2), normal(2), normal(3, 4, 3)
    expected = trained(dense, {"kernel": kernel, "bias": bias}, xs)
    found = trained(lambda p, x: (p[0] @ x.T + p[1]).T, (kernel.T, bias[:, None]), xs)
    assert_close({"kernel": found[0].T, "bias": found[1][:, 0]}, expected)


@pytest.mark.slow
def test_each_layer_of_a_transposed_stack_is_a_layer_of_its_own():
    def scanned(stack, x):
        return jax.lax.scan(lambda x, p: (jnp.tanh(x @ p[0].T + p[1]), None), x, stack)[0]

    def apart(params, x):
        return jnp.tanh(dense(params[1], jnp.tanh(dense(params[0], x))))

    def unstacked(stack):
        return [{"kernel": weight.T, "bias": bias} for weight, bias in zip(*stack, strict=True)]

    stack, xs = (normal(2, 3, 3), normal(2, 3)), normal(2, 4, 3)
    assert_close(unstacked(trained(scanned, stack, xs)), trained(apart, unstacked(stack), xs))


@pytest.mark.slow
def test_an_equinox_model_takes_the_steps_of_its_flax_twin():
    eqx = pytest.importorskip("equinox")
    key, xs = jax.random.key(0), normal(2, 4, 3, 3, 2)
    model = [eqx.nn.Conv2d(2, 5, (3, 2), key=key), eqx.nn.Linear(10, 3, key=key)]
    twin = nn.Sequential([nn.Conv(5, (3, 2), padding=0), lambda x: x.reshape(4, 10), nn.Dense(3)])

    def apply(model, x):
        return jax.vmap(lambda image: model[1](model[0](image.transpose(2, 0, 1)).T.ravel()))(x)

    def as_flax(model):
        conv, linear = model
        return {
            "layers_0": {"kernel": conv.weight.transpose(2, 3, 1, 0), "bias": conv.bias.ravel()},
            "layers_2": {"kernel": linear.weight.T, "bias": linear.bias},
        }

    expected = trained(lambda p, x: twin.apply({"params": p}, x), as_flax(model), xs)
    assert_close(as_flax(trained(apply, model, xs)), expected)


@pytest.mark.slow
def test_an_equinox_model_trains_and_resumes_in_the_loop(tmp_path):
    eqx = pytest.importorskip("equinox")
    params, static = eqx.partition(eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)), eqx.is_array)
    x = normal(8, 3)

    def apply(variables, x):
        return jax.vmap(eqx.combine(variables["params"], static))(x)

    def run():
        task = TrainTask(apply, auto_singd(0.01), mean_squared_error, [(x, x[:, :2])])
        reader = CheckpointFileReader(tmp_path, {"params": params})
        return list(TrainLoop(reader, task, 0, n_steps=4, devices=1, stdout=False))

    whole = run()
    with CheckpointFileWriter(tmp_path) as writer:
        writer(whole[1])
    resumed = run()
    assert len(resumed) == 2
    assert resumed[-1].loss == whole[-1].loss < whole[0].loss


def test_joined_gates_each_get_their_own_bias():
    cell, carry, x = nn.OptimizedLSTMCell(4), (normal(2, 4),) * 2, normal(2, 3)
    found = layers(
        lambda p, x: cell.apply({"params": p}, carry, x)[1], random_params(cell, carry, x), x
    )
    of_inputs = {f"i{gate}/kernel": None for gate in "ifgo"}
    assert found == of_inputs | {f"h{gate}/kernel": f"h{gate}/bias" for gate in "ifgo"}


def test_learnt_inputs_are_neither_layers_nor_biases_and_hide_no_layer():
    def apply(p, x):
        return (x @ p["first"] + p["positions"]) @ p["second"] + p["queries"] @ p["third"]

    shapes = {"first": (3, 4), "second": (4, 2), "third": (6, 2)}
    shapes |= {"positions": (5, 4), "queries": (5, 6)}
    params = {name: normal(*shape) for name, shape in shapes.items()}
    assert layers(apply, params, normal(5, 3)) == {"first": None, "second": None, "third": None}


def test_a_group_may_hold_only_biases():
    groups = {"weights": auto_singd(0.1), "rest": auto_singd(0.2)}
    optimizer = optax.partition(groups, {"kernel": "weights", "bias": "rest"})
    params = {"kernel": normal(3, 2), "bias": normal(2)}
    assert layers(dense, params, normal(4, 3), optimizer) == {"kernel": None}


@pytest.mark.parametrize("shape", [(3,), (3, 3)])
def test_a_model_with_no_layer_is_refused(shape):
    with pytest.raises(ValueError, match=r"no layer.*\(gain\).*optax.adamw"):
        layers(lambda p, x: x * p["gain"], {"gain": normal(*shape)}, normal(3, 3))


def test_an_update_without_curvature_is_refused_whatever_the_parameters():
    optimizer, params = auto_singd(0.1), {"gain": jnp.ones(2)}
    with pytest.raises(ValueError, match="needs the curvature"):
        optimizer.update(params, optimizer.init(params), params)


def test_it_prints_once_what_each_array_gets(capsys):
    def loss_fn(p, tokens):
        return (p["table"][tokens] @ p["w"].T + p["b"]).mean()

    params = {"table": normal(7, 3), "w": normal(2, 3), "b": normal(2)}
    optimizer = auto_singd(0.1, verbose=True)
    for tokens in np.arange(4), np.arange(5):
        jax.eval_shape(make_step(optimizer, loss_fn), params, optimizer.init(params), tokens)
    assert capsys.readouterr().out.splitlines() == [
        "b (2,)        preconditioned: the bias of w",
        "table (7, 3)  AdamW",
        "w (2, 3)      preconditioned: 3 inputs, 2 outputs",
    ]
