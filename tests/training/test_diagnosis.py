"""`DivergenceError.diagnose`: the phase, rows, module and line of each kind of fault."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from flax_extra.data import unsplit
from flax_extra.metrics import cross_entropy
from flax_extra.nnx import adapt
from flax_extra.training import Diagnosis, DivergenceError, StepTask, TrainLoop, objective
from tests.toys import KEY, LINEAR, Net, batches, make_loop, mse

pytestmark = pytest.mark.slow


def line(mark):
    """The place of the line in this file that ends in the comment `mark`."""
    lines = enumerate(Path(__file__).read_text().splitlines(), 1)
    [number] = [number for number, text in lines if text.endswith(f"  # {mark}")]
    return f"{__file__}:{number},"


def diagnose(loop):
    with pytest.raises(DivergenceError) as caught:
        list(loop)
    diagnosis = caught.value.diagnose()
    assert diagnosis.step == caught.value.step
    return diagnosis


def check(diagnosis, step, phase, rows, start, mark=None):
    assert (diagnosis.step, diagnosis.phase, diagnosis.rows) == (step, phase, rows)
    assert diagnosis.where.startswith(start)
    assert line(mark) in diagnosis.where if mark else ".py" not in diagnosis.where


def spoiled(value, rows=(2, 5), side=0):
    """Four batches of eight rows, of which the third has `value` in some."""
    data = batches(8, 8, 8, 8)
    data[2][side][list(rows)] = value
    return data


def tokens(side, value):
    data = [(np.arange(8) % 5, np.arange(8) % 2) for _ in range(4)]
    data[2][side][6] = value
    return data


def length(x):
    return jnp.sqrt((x**2).sum(-1, keepdims=True))  # sqrt


class Scale(nn.Module):
    """Has no gradient for a row of zeros."""

    @nn.compact
    def __call__(self, x, _=None):
        x = nn.Dense(3, use_bias=False)(x)
        return x * length(x), None


class Scaled(nn.Module):
    wrap: str = "plain"

    @nn.compact
    def __call__(self, x):
        scan = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        layer = {
            "plain": lambda: Scale,
            "scan": lambda: nn.scan(Scale, **scan),
            "remat": lambda: nn.scan(nn.remat(Scale), **scan),
            "jit": lambda: nn.jit(Scale),
        }[self.wrap]()
        return nn.Dense(2)(layer(name="scale")(x, None)[0])


class Lookup(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(5, 3, name="table")(ids)  # embed
        return nn.Dense(2)(x)


class NnxScale(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 3, use_bias=False, rngs=rngs)

    def __call__(self, x):
        x = self.linear(x)
        return x * length(x)


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Embed(5, 3, rngs=rngs)
        self.blocks = nnx.List([NnxScale(rngs)])
        self.head = nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, x):
        if x.ndim == 1:
            x = self.table(x)  # nnx embed
        return self.head(self.blocks[0](x))  # nnx head


class NnxStack(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.vmap(lambda key: NnxScale(nnx.Rngs(key)))(jax.random.split(rngs(), 2))

    def __call__(self, x):
        run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return run(x, self.layers)[:, :2]


def log_loss(outputs, targets):
    return mse(outputs, targets) - jnp.log(jnp.abs(targets)).mean()  # log


FOUR = [{"devices": 4, "strategy": strategy} for strategy in ("jit", "pmap", "fsdp")]


@pytest.mark.parametrize("options", [{"n_steps_per_dispatch": 3}, FOUR[1]])
def test_a_nan_input_is_named_with_its_rows(options):
    model = Net(dropout=0.5, batch_norm=True)
    diagnosis = diagnose(make_loop(model, spoiled(np.nan), **options))
    assert (diagnosis.phase, diagnosis.rows, diagnosis.where) == ("data", [2, 5], "inputs")
    assert repr(diagnosis) == "Diagnosis(step=3, phase='data', rows=[2, 5])"
    assert "inputs holds NaN" in str(diagnosis)
    assert "missing target" not in str(diagnosis)


def test_a_missing_target_that_is_masked_too_late_is_told_how_to_be_masked():
    def late(outputs, targets):
        return jnp.nanmean((outputs - targets) ** 2)

    def early(outputs, targets):
        return jnp.mean((outputs - jnp.nan_to_num(targets)) ** 2, where=~jnp.isnan(targets))

    data = spoiled(np.nan, [7], side=1)
    diagnosis = diagnose(make_loop(LINEAR, data, loss=late))
    assert (diagnosis.step, diagnosis.phase, diagnosis.where) == (3, "data", "targets")
    assert "jnp.nan_to_num(targets)" in diagnosis.explanation
    *_, before, after = make_loop(LINEAR, data[:3], loss=early, n_steps_per_checkpoint=1)
    x, y = data[2]
    assert after.loss == pytest.approx(np.nanmean((LINEAR.apply(before.variables, x) - y) ** 2))


def test_an_array_of_the_batch_is_named_by_its_path():
    @objective
    def loss(model, inputs, targets):
        return mse(model(inputs["x"]) * inputs["shared"], targets["y"])

    def nested(data, shared=1.0):
        return [({"x": x, "shared": unsplit(np.full(2, shared))}, {"y": y}) for x, y in data]

    init = LINEAR.init(KEY, np.ones((1, 3)))
    loop = make_loop(LINEAR, nested(spoiled(np.inf, [7], side=1)), init=init, loss=loss)
    check(diagnose(loop), 3, "data", [7], "targets/y")
    loop = make_loop(LINEAR, nested(batches(8), np.nan), init=init, loss=loss)
    check(diagnose(loop), 1, "data", [], "inputs/shared")


def test_a_token_out_of_range():
    diagnosis = diagnose(make_loop(Lookup(), tokens(0, 5), loss=cross_entropy))
    check(diagnosis, 3, "forward", [6], "Lookup/table: gather", "embed")
    assert diagnosis.where.endswith("for a value in inputs")
    assert "out of range" in diagnosis.explanation
    diagnosis = diagnose(make_loop(adapt(NnxNet), tokens(0, 5), loss=cross_entropy))
    check(diagnosis, 3, "forward", [6], "NnxNet/table: gather", "nnx embed")


def test_a_label_out_of_range():
    def loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()  # label

    diagnosis = diagnose(make_loop(Lookup(), tokens(1, 2), loss=loss))
    check(diagnosis, 3, "forward", [6], "gather", "label")
    diagnosis = diagnose(make_loop(Lookup(), tokens(1, -1), loss=cross_entropy))
    check(diagnosis, 3, "forward", [6], "gather")
    assert diagnosis.where.endswith("flax_extra's cross_entropy, for a value in targets")


@pytest.mark.parametrize("options", [{"task": {"n_micro_batches": 2}}, FOUR[1]])
def test_the_log_of_zero_in_a_loss(options):
    diagnosis = diagnose(make_loop(LINEAR, spoiled(0, side=1), loss=log_loss, **options))
    check(diagnosis, 3, "forward", [2, 5], "log at", "log")
    assert "log(0) gave -inf" in str(diagnosis)
    assert "jnp.log(jnp.abs(targets))" in str(diagnosis)


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        ("remat", {}),
        *[("scan", options) for options in FOUR],
        ("jit", {"task": {"trainable": "scale/*"}}),
    ],
)
def test_a_square_root_at_zero_in_the_backward_pass(wrap, options):
    options = {"optimizer": optax.sgd(1e-3)} | options
    diagnosis = diagnose(make_loop(Scaled(wrap), spoiled(0), **options))
    check(diagnosis, 3, "backward", [2, 5], "Scaled/scale: sqrt at", "sqrt")


def test_the_backward_pass_of_nnx_modules():
    diagnosis = diagnose(make_loop(adapt(NnxNet), spoiled(0), optimizer=optax.sgd(1e-3)))
    check(diagnosis, 3, "backward", [2, 5], "NnxNet/blocks/0: sqrt at", "sqrt")
    diagnosis = diagnose(make_loop(adapt(NnxStack), spoiled(0), optimizer=optax.sgd(1e-4)))
    check(diagnosis, 3, "backward", [2, 5], "NnxStack/NnxScale: sqrt at", "sqrt")


def test_the_line_is_found_through_control_flow_and_custom_rules():
    @jax.custom_vjp
    def steep(x):
        return x

    steep.defvjp(lambda x: (x, x), lambda x, g: (g / x,))

    def in_a_rule(outputs, targets):
        return steep(outputs * targets).mean()  # rule

    def in_a_branch(outputs, targets):
        return jax.lax.cond(targets.max() < 9, log_loss, mse, outputs, targets)

    def in_a_while(outputs, targets):
        def body(carry):
            return carry[0] + 1, carry[1] + 1 / targets[carry[0], 0]  # while

        return mse(outputs, targets) + jax.lax.while_loop(lambda c: c[0] < 8, body, (0, 0.0))[1]

    def in_a_norm(outputs, targets):
        jnp.linalg.norm(targets + outputs, axis=-1)  # JAX keeps the trace of this first use.
        return jnp.linalg.norm(outputs * targets, axis=-1).mean()  # norm

    for loss, phase, start, mark in [
        (in_a_rule, "backward", "", "rule"),
        (in_a_branch, "forward", "log at", "log"),
        (in_a_while, "forward", "div at", "while"),
        (in_a_norm, "backward", "sqrt (in norm) at", "norm"),
    ]:
        diagnosis = diagnose(make_loop(LINEAR, spoiled(0, side=1), loss=loss))
        check(diagnosis, 3, phase, [2, 5], start, mark)


def test_infinities_of_a_mask_and_discarded_nan_are_not_the_cause():
    def loss(outputs, targets):
        is_first = jnp.arange(2) == 0
        weights = nn.softmax(jnp.where(is_first, outputs, -jnp.inf) + jnp.log(1.0 * is_first))
        discarded = jnp.sqrt(jnp.where(is_first, 1.0, -1.0))
        roots = jnp.sqrt(targets + 2)  # root
        # One array holds both the NaN that is discarded and the NaN that is not.
        terms = jnp.where(is_first, (discarded + roots).T.reshape(2, 8).T, 0)
        return (weights * outputs).mean() + terms.mean()

    def masks_whole_rows(outputs, targets):
        masked = jnp.where(targets > -2, outputs, -jnp.inf)
        return (nn.softmax(masked) * outputs).mean()  # softmax

    data = spoiled(-3, side=1)
    check(diagnose(make_loop(LINEAR, data, loss=loss)), 3, "forward", [2, 5], "sqrt at", "root")
    diagnosis = diagnose(make_loop(LINEAR, data, loss=masks_whole_rows))
    check(diagnosis, 3, "forward", [2, 5], "sub", "softmax")


def test_a_discarded_nan_that_comes_back_in_the_gradient():
    def loss(outputs, targets):
        roots = jnp.sqrt(targets + 2 + outputs / 100)  # hidden
        return jnp.where(targets > -2, roots, 0).mean()

    diagnosis = diagnose(make_loop(LINEAR, spoiled(-3, side=1), loss=loss))
    check(diagnosis, 3, "backward", [2, 5], "sqrt at", "hidden")


class Wide(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, kernel_init=nn.initializers.ones, name="sum")(x)  # wide


def test_an_overflow_of_float16():
    task = {"precision": "float16", "skip_non_finite": 1}
    data = spoiled(6e4)
    diagnosis = diagnose(make_loop(Wide(), [*data[:3], data[2]], task=task))
    check(diagnosis, 4, "forward", [2, 5], "Wide/sum: dot_general at", "wide")
    assert "overflow of float16" in diagnosis.explanation


def test_a_loss_that_overflows_float16_raises_at_once():
    loop = make_loop(Wide(), spoiled(6e4)[2:3], task={"precision": "float16"}, n_steps=200)
    check(diagnose(loop), 1, "forward", [2, 5], "Wide/sum: dot_general at", "wide")


def test_a_loss_scale_that_is_stuck():
    options = {"task": {"precision": "float16"}, "n_steps": 200, "n_steps_per_checkpoint": 20}
    with pytest.raises(DivergenceError, match="stuck") as caught:
        list(make_loop(adapt(NnxNet), spoiled(0)[2:3], **options))
    diagnosis = caught.value.diagnose()
    assert caught.value.step == 1
    check(diagnosis, 22, "backward", [2, 5], "NnxNet/blocks/0: sqrt at", "sqrt")
    assert "even at a loss scale of" in diagnosis.explanation


@pytest.mark.parametrize("options", [{}, FOUR[2]])
def test_a_step_that_is_too_large(options):
    optimizer = optax.sgd(lambda count: jnp.where(count == 2, 3e38, 0.1))
    diagnosis = diagnose(make_loop(LINEAR, spoiled(9.0), optimizer=optimizer, **options))
    check(diagnosis, 3, "optimizer", [], "params/")
    assert "learning rate" in diagnosis.explanation


def test_steps_that_are_too_large_and_end_in_an_overflow_of_the_loss():
    diagnosis = diagnose(make_loop(LINEAR, batches(8), optimizer=optax.sgd(1e3), n_steps=50))
    assert diagnosis.phase == "forward"
    assert "toys.py" in diagnosis.where
    assert "the loss had grown" in diagnosis.explanation
    assert "lower the learning rate" in diagnosis.explanation


@pytest.mark.parametrize("options", [{}, FOUR[1]])
def test_a_step_of_the_users_own(options):
    model = Scaled()

    def step(state, batch, key, number):
        def loss_of(params):
            return mse(model.apply({"params": params}, batch[0]), batch[1])

        loss, grads = jax.value_and_grad(loss_of)(state.params)
        grads = jax.lax.pmean(grads, "batch") if options else grads
        params = jax.tree.map(lambda p, g: p - g / (1e3 * (4 - number)), state.params, grads)  # own
        return state._replace(params=params), {"loss": loss}

    def run(data):
        settings = {"devices": 1, "stdout": False, "n_steps_per_checkpoint": 9} | options
        return diagnose(TrainLoop(model.init, StepTask(step, data), KEY, **settings))

    check(run(spoiled(0)), 3, "backward", [2, 5], "Scaled/scale: sqrt at", "sqrt")
    check(run(spoiled(1)), 4, "optimizer", [], "params/Dense_0/bias: div at", "own")


@pytest.mark.parametrize("options", [{}, FOUR[1]])
def test_the_replay_draws_the_same_random_numbers(options):
    @objective
    def loss(model, x, y):
        return mse(model(x), y) + jnp.log(jax.random.uniform(model.key()) - 0.02)  # draw

    diagnosis = diagnose(make_loop(LINEAR, batches(8), loss=loss, n_steps=2000, **options))
    assert diagnosis.step > 2
    assert diagnosis.phase == "forward"
    assert line("draw") in diagnosis.where


def test_a_nan_in_the_models_state_alone():
    class Tracker(nn.Module):
        @nn.compact
        def __call__(self, x):
            total = self.variable("stats", "total", jnp.zeros, ())
            total.value += jnp.sqrt(x + 9).sum()  # state
            return nn.Dense(2)(x)

    with pytest.raises(DivergenceError, match="stats/total is non-finite at step 4") as caught:
        for _ in make_loop(Tracker(), spoiled(-10), optimizer=optax.sgd(1e-3)):
            pass
    check(caught.value.diagnose(), 3, "forward", [2, 5], "Tracker: sqrt at", "state")


@pytest.mark.devices(4)
def test_a_mesh_of_the_users_own():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("batch", "model"))
    loop = make_loop(Scaled(), spoiled(0), optimizer=optax.sgd(1e-3), devices=mesh)
    check(diagnose(loop), 3, "backward", [2, 5], "Scaled/scale: sqrt at", "sqrt")


def test_a_shard_map_of_the_users_own_is_one_operation():
    def loss(outputs, targets):
        rows = jax.sharding.PartitionSpec("batch")
        logs = jax.shard_map(jnp.log, in_specs=rows, out_specs=rows)(abs(targets))  # mapped
        return mse(outputs, logs)

    mesh = jax.sharding.Mesh(jax.devices(), ("batch",))
    loop = make_loop(LINEAR, spoiled(0, side=1), loss=loss, devices=mesh)
    check(diagnose(loop), 3, "forward", [2, 5], "shard_map", "mapped")


def test_many_rows_are_cut_short_in_print():
    diagnosis = Diagnosis(1, "data", list(range(100)), "inputs")
    assert repr(diagnosis).endswith("10, 11, and 88 more])")
