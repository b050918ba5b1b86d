"""The task sets a model's mode, and nothing that the model does is lost without a word."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from flax_extra.cross_validation import Learner
from flax_extra.evaluation import EvalLoop, EvalTask, predict
from flax_extra.state import Checkpoint
from flax_extra.training import TrainLoop, TrainTask, objective
from tests.toys import KEY, Net, assert_close, assert_same, batches, last, mse, variables_of
from tests.training.modes_b304279 import scripts

ONES = np.ones((4, 3), np.float32)
DATA = batches(8, 8)


def trained(init, apply, data=((ONES, ()),), loss=jnp.mean, rate=0.0, n_steps=None, **task):
    task = TrainTask(apply, optax.sgd(rate), loss, list(data), **task)
    return last(TrainLoop(init, task, KEY, n_steps=n_steps, devices=1, stdout=False))


def predicted(apply, variables, x=ONES):
    return predict(apply, variables, x, devices=1)


def evaluated(apply, variables, metric=jnp.mean, **options):
    task = EvalTask(apply, {"it": metric}, [(ONES, ())])
    return EvalLoop(task, KEY, devices=1, **options)(Checkpoint(1, variables["params"])).metric(
        "it"
    )


class Compact(nn.Module):
    """Runs a function as a model that has no switch of its own."""

    body: Callable

    @nn.compact
    def __call__(self, x):
        return self.body(self, x * self.param("w", nn.initializers.ones, ()))


W = {"params": {"w": np.float32(1)}}


class Tell(nn.Module):
    """Doubles its input in training."""

    def __call__(self, x, train=False):
        return x * (1 + train)

    def other(self, x, *, deterministic=True):
        return x * (2 - deterministic)


class TellByDefault(nn.Module):
    def __call__(self, x, is_training=True):
        return x * (1 + is_training)


class TellByNumber(nn.Module):
    def __call__(self, x, train=0):
        return x * (1 + train)


class TellOrFail(nn.Module):
    def __call__(self, x, training):
        return x * (1 + training)


class TellByField(nn.Module):
    deterministic: bool | None = None

    def __call__(self, x, deterministic=None):
        return x * (2 - nn.merge_param("deterministic", self.deterministic, deterministic))


class Outer(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return Tell()(x)


JITTED = jax.jit(Tell().apply)
JittedTell = nn.jit(Tell)
UNBOUND = {
    "plain": Tell().apply,
    "true by default": TellByDefault().apply,
    "0 by default": TellByNumber().apply,
    "no default": TellOrFail().apply,
    "no field": TellByField().apply,
    "method": partial(Tell().apply, method="other"),
    "jit": JITTED,
    "partial of jit": partial(jax.jit(Tell().apply, static_argnames="method"), method="other"),
    "lambda": lambda variables, x: Tell().apply(variables, x),
    "lambda of jit": lambda variables, x: JITTED(variables, x),
    "vmap": lambda variables, x: jax.vmap(partial(Tell().apply, variables))(x),
    "remat": nn.remat(Tell)().apply,
    "inner": Outer().apply,
    "inner under nn.jit": lambda v, x: Compact(lambda _, x: JittedTell()(x)).apply(v, x),
}


@pytest.mark.parametrize("name", UNBOUND)
def test_an_unbound_switch_is_set_by_the_task(name):
    assert trained(W, UNBOUND[name]).loss == 2
    assert_same(predicted(UNBOUND[name], W), ONES)


def test_the_users_own_calls_keep_their_default():
    trained(W, UNBOUND["lambda of jit"])
    assert_same(JITTED(W, ONES), ONES)


@pytest.mark.parametrize(
    "bind",
    [
        lambda train: partial(Tell().apply, train=train),
        lambda train: lambda variables, x: Tell().apply(variables, x, train),
        lambda train: TellByField(deterministic=not train).apply,
        lambda train: Compact(lambda _, x: Tell()(x, train=train)).apply,
    ],
)
def test_a_binding_wins(bind):
    assert trained(W, bind(False)).loss == 1
    assert_same(predicted(bind(True), W), 2 * ONES)


def test_a_switch_in_the_batch_wins_and_so_does_one_around_a_module():
    assert trained(W, Tell().apply, [((ONES, np.zeros((4, 1), bool)), ())]).loss == 1
    assert trained(W, partial(Outer().apply, train=False)).loss == 1


def test_an_objectives_calls_get_the_tasks_mode():
    @objective
    def both(model, x):
        return (10 * model(x) + model(x, train=False) + 100 * model(x, method="other")).mean()

    assert trained(W, Tell().apply, loss=both).loss == 221
    assert evaluated(TellByDefault().apply, W, objective(lambda model, x: model(x).mean())) == 1


NOISY = Net(dropout=0.5, batch_norm=True)


class Off(Net):
    @nn.compact
    def __call__(self, x, train=False):
        return super().__call__(x, train)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_lambda_that_passes_nothing_on_trains_as_apply_does(precision):
    model = Off(dropout=0.5, batch_norm=True)
    run = partial(trained, model.init, data=DATA, loss=mse, rate=0.1, precision=precision)
    expected = run(partial(model.apply, train=True))
    assert expected.model_state["batch_stats"]["BatchNorm_0"]["mean"].all()
    for apply in [
        lambda v, x: model.apply(v, x),
        lambda v, x, rngs: model.apply(v, x, rngs=rngs),
        lambda v, x, mutable: model.apply(v, x, mutable=mutable),
    ]:
        assert_same(run(apply).variables, expected.variables)


def test_state_comes_back_from_parts_of_the_variables_and_from_each_call():
    norm = nn.BatchNorm(momentum=0.5)
    one = norm.init(KEY, ONES, use_running_average=True)

    def apply(variables, x):
        a, b = ({name: variables[name][part] for name in variables} for part in "ab")
        return norm.apply(a, x) + norm.apply(b, 2 * x) + norm.apply(b, 2 * x)

    found = trained({name: {"a": v, "b": v} for name, v in one.items()}, apply).model_state
    assert found["batch_stats"]["a"]["mean"].tolist() == [0.5] * 3
    assert found["batch_stats"]["b"]["mean"].tolist() == [1.5] * 3


@pytest.mark.parametrize("transform", [lambda apply: apply, jax.jit])
def test_a_model_with_variables_of_its_own_is_left_alone(transform):
    teacher = Off(dropout=0.5, batch_norm=True)
    fixed, apply = variables_of(teacher), transform(teacher.apply)
    found = trained(W, lambda v, x: v["params"]["w"] * apply(fixed, x))
    assert_close(found.loss, teacher.apply(fixed, ONES).mean())


# init


class Required(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        calls = self.variable("counters", "calls", jnp.zeros, ())
        first = self.variable("counters", "first", jnp.zeros, ())
        if self.is_initializing():
            first.value = x.sum()
        if train:
            calls.value += 1
            self.variable("counters", "late", jnp.zeros, ()).value += 1
            self.sow("notes", "sum", x.sum(), reduce_fn=jnp.add, init_fn=lambda: 0.0)
        return nn.Dense(1)(x)


@pytest.mark.parametrize("wrap", [lambda init: init, jax.jit, lambda f: lambda *a: f(*a)])
def test_init_makes_what_training_needs_and_is_no_step(wrap):
    found = trained(wrap(Required().init), Required().apply, n_steps=3).model_state
    assert_same(found, {"counters": {"calls": 3, "first": 12, "late": 3}})


def test_a_head_that_only_training_has_is_made_or_asked_for():
    model = scripts.AuxiliaryHead()
    assert set(trained(model.init, model.apply).model_params) == {"auxiliary", "head"}
    with pytest.raises(ValueError, match=r"set train=True.*training mode.*auxiliary"):
        trained(model.init(KEY, ONES), model.apply)


@pytest.mark.parametrize("behind_lambda", [False, True])
def test_a_variable_that_starts_anew_at_each_step_is_refused(behind_lambda):
    def body(module, x):
        module.variable("memory", "kept", jnp.zeros, ())
        if not module.is_initializing():
            module.variable("memory", "pair", lambda: (0.0, 0.0))
        return x

    model = Compact(body)
    apply = (lambda v, x: model.apply(v, x)) if behind_lambda else model.apply
    with pytest.raises(ValueError, match=r"creates memory/pair.*create it in init"):
        trained(model.init, apply)


def test_sown_values_and_perturbations_need_not_be_in_the_variables():
    def body(module, x):
        module.sow("notes", "last", x, reduce_fn=lambda _, new: new)
        return module.perturb("probe", x)

    assert trained(W, Compact(body).apply).model_state == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", scripts.SCRIPTS)
def test_a_released_run_goes_on_with_the_script_that_wrote_it(name, tmp_path):
    stored = Path(scripts.__file__).parent
    folder = shutil.copytree(stored / name, tmp_path / name)
    expected = json.loads((stored / "step_4.json").read_text())[name]
    for n_steps in 3, 4:
        with pytest.warns(UserWarning, match="a new run would be refused"):
            found = scripts.run(name, folder, n_steps).variables
    assert_close(jax.tree.map(lambda leaf: leaf.tolist(), found), expected, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auxiliary_head", "counter"])
def test_a_new_run_resumes_with_what_only_training_creates(name, tmp_path):
    scripts.run(name, tmp_path / "resumed", 2)
    found = scripts.run(name, tmp_path / "resumed", 4).variables
    assert_same(found, scripts.run(name, tmp_path / "whole", 4).variables)
    assert "auxiliary" in found["params"] or found["counters"]["calls"] == 4


# Frozen statistics


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.BatchNorm(use_running_average=False, epsilon=0)(x), None


class OwnNorm(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        mean = self.variable("batch_stats", "mean", jnp.zeros, ())
        return self.param("gain", nn.initializers.ones, ()) * (
            x - (x.mean() if train else mean.value)
        )


JittedBlock = nn.jit(Block)
AXES = {"params": 0, "batch_stats": 0}
NORMS = {
    "field": lambda _, x: nn.BatchNorm(False, epsilon=0)(x),
    "positional": lambda _, x: nn.BatchNorm(epsilon=0)(x, False),
    "unbound": lambda _, x: nn.BatchNorm(epsilon=0)(x),
    "own": lambda _, x: OwnNorm()(x, train=True),
    "remat": lambda _, x: nn.remat(Block)()(x, None)[0],
    "jit": lambda _, x: JittedBlock()(x, None)[0],
    "scan": lambda _, x: nn.scan(Block, AXES, split_rngs={"params": True}, length=2)()(x, None)[0],
}


@pytest.mark.parametrize("name", NORMS)
def test_a_frozen_batch_norm_uses_its_stored_statistics(name):
    model, data = Compact(NORMS[name]), [(np.arange(4.0)[:, None], ())]
    # The stored mean is 0 and the variance 1, so those change nothing.
    assert_close(trained(model.init, model.apply, data).loss, 0)
    assert trained(model.init, model.apply, data, trainable="w").loss == 1.5


def test_a_frozen_batch_norm_in_a_part_of_the_variables():
    norm, data = nn.BatchNorm(False, epsilon=0), [(np.arange(4.0)[:, None], ())]
    one = norm.init(KEY, data[0][0])

    def apply(variables, x):
        a, b = ({name: variables[name][part] for name in variables} for part in "ab")
        return norm.apply(a, x) + 10 * norm.apply(b, x)

    variables = {name: {"a": v, "b": v} for name, v in one.items()}
    assert_close(trained(variables, apply, data, trainable="b/*").loss, 1.5)


# Sown losses


def penalised(module, x):
    module.sow("losses", "penalty", 10 * x.mean())
    return x


PENALISED = Compact(penalised)


class Cell(nn.Module):
    def __call__(self, x, _):
        return penalised(self, x), None


@pytest.mark.parametrize(
    "apply",
    [
        lambda v, x: PENALISED.apply(v, x),
        lambda v, x, mutable: PENALISED.apply(v, x, mutable=["batch_stats"]),
        lambda v, x: PENALISED.apply(jax.tree.map(jnp.abs, v), x),
        Compact(lambda _, x: nn.scan(Cell, {"losses": 0}, length=1)()(x, None)[0]).apply,
    ],
)
def test_a_sown_loss_counts_however_apply_is_wrapped(apply):
    found = trained(W, apply, rate=0.01)
    assert_close((found.loss, found.model_params["w"]), (11, 0.89))


@pytest.mark.parametrize(
    "apply",
    [
        Compact(lambda m, x: nn.scan(Cell, length=2)()(penalised(m, x), None)[0]).apply,
        Compact(lambda _, x: nn.vmap(Cell, variable_axes={}, split_rngs={})()(x, None)[0]).apply,
        lambda v, x: jax.vmap(partial(PENALISED.apply, v))(x),
        lambda v, x: PENALISED.apply(v, x, mutable=True)[0],
        lambda v, x, **keywords: (PENALISED.apply(v, x, **keywords)[0], {}),
    ],
)
def test_a_sown_loss_that_cannot_count_is_refused(apply):
    with pytest.raises(ValueError, match=r'into "losses".*another collection'):
        trained(W, apply)


def test_a_wrapper_may_add_the_sown_losses_itself():
    jitted = nn.jit(Cell)
    model = Compact(lambda _, x: jitted()(x, None)[0])

    def apply(variables, x):
        outputs, collections = model.apply(variables, x, mutable="losses")
        return outputs + sum(jax.tree.leaves(collections))

    assert trained(W, apply).loss == 11


# Dropout in evaluation


def by_hand(module, x):
    return 2 * x * jax.random.bernoulli(module.make_rng("dropout"), shape=x.shape)


LEFT_ON = Compact(lambda _, x: nn.Dropout(0.5, deterministic=False)(x))
ATTENTION = partial(nn.MultiHeadAttention, 1, dropout_rate=0.5, deterministic=False)


@pytest.mark.parametrize("model", [LEFT_ON, Compact(by_hand), Compact(lambda _, x: ATTENTION()(x))])
def test_dropout_that_is_left_on_is_refused_until_its_key_is_given(model):
    variables = jax.jit(model.init)(KEY, ONES)
    for run in predicted, evaluated:
        for apply in model.apply, lambda v, x: model.apply(v, x):
            with pytest.raises(ValueError, match=r"dropout is on.*Monte Carlo"):
                run(apply, variables)
    apply = partial(model.apply, rngs={"dropout": jax.random.key(3)})
    assert_close(predicted(apply, variables), apply(variables, ONES))


def test_monte_carlo_dropout():
    variables, x = variables_of(NOISY), np.tile(DATA[0][0], (2, 1))
    found = predicted(partial(NOISY.apply, train=True), variables, x)
    assert not np.allclose(found[:8], found[8:])
    assert_same(predicted(lambda v, x: NOISY.apply(v, x, train=True), variables, x), found)
    assert evaluated(LEFT_ON.apply, W, jnp.max, rng_streams={"apply": ["dropout"]}) == 2


class Draws(nn.Module):
    @nn.jit
    def jitted(self, x):
        return x

    def __call__(self, x):
        self.make_rng("dropout")
        return self.jitted(x) + 0 * jax.random.normal(self.make_rng("params"))


@pytest.mark.parametrize(
    "body",
    [
        lambda _, x: nn.Dropout(0.0, deterministic=False)(x),
        lambda _, x: nn.Dropout(0.5)(x),
        lambda _, x: Draws()(x),
    ],
)
def test_a_model_that_drops_nothing_is_not_refused(body):
    assert_same(predicted(Compact(body).apply, W), ONES)


@pytest.mark.slow
def test_a_learner_turns_off_dropout_that_has_no_switch():
    x, y = DATA[0]
    model = nn.Sequential([nn.Dense(1), nn.Dropout(0.5, deterministic=False)])
    found = Learner(model, n_epochs=1).fit(x, y[:, 0]).predict(np.ones((16, 3)))
    assert np.ptp(found) < 1e-6
