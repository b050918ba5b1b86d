"""Losses that call the model themselves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.nnx import adapt
from flax_extra.optimizer import singd
from flax_extra.training import TrainLoop, TrainTask, objective
from tests.toys import (
    KEY,
    LINEAR,
    Net,
    assert_close,
    batches,
    last,
    make_loop,
    mse,
    variables_of,
)

DATA = batches(8, 8, 8)


@objective
def as_objective(model, x, y):
    return mse(model(x), y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "task", "options"),
    [
        (Net(dropout=0.3, batch_norm=True), {"n_micro_batches": 2}, {}),
        (Net(), {"precision": "float16"}, {}),
        (Net(), {}, {"optimizer": singd(0.05, update_every=2)}),
        (LINEAR, {"trainable": "bias"}, {"strategy": "pmap", "devices": 4}),
        (adapt(lambda rngs: nnx.Linear(3, 2, rngs=rngs)), {}, {}),
    ],
    ids=["micro-batches", "float16", "singd", "trainable under pmap", "nnx"],
)
def test_it_trains_as_the_plain_loss_does(model, task, options):
    task = task | {"metrics": {"gap": lambda a, b: jnp.abs(a - b).mean()}}
    plain, own = (
        last(make_loop(model, DATA, loss=loss, task=task, **options))
        for loss in (mse, as_objective)
    )
    assert_close(
        (own.variables, own.optimizer_state), (plain.variables, plain.optimizer_state), 1e-6
    )
    untimed = [c.metrics["train"] | {"seconds_per_step": 0} for c in (own, plain)]
    assert untimed[0] == pytest.approx(untimed[1], rel=1e-5)


def test_a_penalty_is_annealed_by_the_step_and_reported_by_name():
    @objective
    def penalised(model, x, y):
        penalty = optax.tree.norm(model.params, squared=True)
        model.report("penalty", penalty)
        model.report("number", model.step)
        return mse(model(x), y) + model.step / 10 * penalty

    seen, params = [], variables_of(LINEAR)["params"]
    options = {"loss": penalised, "on_step": seen.append, "task": {"n_micro_batches": 4}}
    checkpoint = last(make_loop(LINEAR, DATA, init={"params": params}, **options))
    for number, (x, y) in enumerate(DATA, 1):
        penalty = sum(float(np.sum(leaf**2)) for leaf in params.values())
        assert seen[number - 1].metrics == pytest.approx({"penalty": penalty, "number": number})
        error = (x @ params["kernel"] + params["bias"] - y) * 2 / y.size
        grads = {"kernel": x.T @ error, "bias": error.sum(0)}
        params = {n: p - 0.1 * (grads[n] + number / 5 * p) for n, p in params.items()}
    assert_close(checkpoint.model_params, params)
    assert checkpoint.metric("number", "train") == 2.5

    found = EvalLoop(EvalTask(LINEAR.apply, {"loss": penalised}, DATA), KEY)(checkpoint)
    assert list(found.metrics["eval"]) == ["loss", "penalty", "number"]
    assert found.metric("number") == 3


class Counter(nn.Module):
    @nn.compact
    def __call__(self, x, counts=True, sows=False):
        n_calls = self.variable("state", "n_calls", jnp.zeros, ())
        if counts and not self.is_initializing():
            n_calls.value += 1
        if sows:
            self.sow("losses", "penalty", 10.0)
        return nn.Dense(2)(x) * 0 + jax.random.uniform(self.make_rng("dropout"))


def test_calls_carry_state_add_sown_losses_and_draw_afresh():
    @objective
    def twice(model, x, _):
        draws = [model(x, sows=True)[0, 0], model(x, sows=True)[0, 0]]
        draws += [jax.random.uniform(model.key()) for _ in range(2)]
        model.report("closest_draws", jnp.diff(jnp.sort(jnp.array(draws))).min())
        model.report("n_calls", model.variables["state"]["n_calls"])
        return 1.0

    task = {"metrics": {"plain": mse, "own": as_objective}}
    checkpoint = next(make_loop(Counter(), DATA, loss=twice, task=task))
    train = checkpoint.metrics["train"]
    assert (train["loss"], train["sown_loss"], train["n_calls"]) == (21, 20, 2)
    assert checkpoint.model_state["state"]["n_calls"] == 2  # The metrics' calls left no trace.
    assert train["closest_draws"] > 0
    assert train["plain"] == train["own"]


def inside_vmap(**keywords):
    return objective(lambda model, x, _: jax.vmap(functools.partial(model, **keywords))(x).sum())


def test_a_call_that_changes_nothing_works_inside_a_transformation():
    checkpoint = next(make_loop(Counter(), DATA, loss=inside_vmap(counts=False)))
    assert checkpoint.model_state["state"]["n_calls"] == 0


def reporting(*names):
    return objective(lambda model, x, y: [model.report(n, 1.0) for n in names] and mse(model(x), y))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (inside_vmap(), "changes the model's state.*inside a transformation.*train=False"),
        (inside_vmap(counts=False, sows=True), "sows losses inside a transformation"),
        (
            objective(lambda m, x, _: jax.vmap(lambda r: m.report("a", r[0]))(x)),
            "report it outside",
        ),
        (objective(lambda m, x, _: m(x, mutable=True)), "mutable_collections"),
        (reporting("a", "a"), "two metrics are named 'a'"),
        (reporting("loss"), "reports 'loss' itself"),
    ],
)
def test_misuse(loss, message):
    with pytest.raises(ValueError, match=message):
        next(make_loop(Counter(), DATA, loss=loss))


class Penalised(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("losses", "penalty", 100.0)
        self.sow("notes", "inputs", x)
        return nn.Dense(2)(x)


def test_sown_losses_are_reported_however_apply_is_wrapped():
    model = Penalised()

    def for_training(variables, x, **keywords):
        outputs, collections = model.apply(variables, x, **keywords)
        return outputs + 0 * collections["notes"]["inputs"][0].sum(), collections

    def adds_them_itself(variables, x):
        outputs, collections = model.apply(variables, x, mutable="losses")
        return outputs + 0 * collections["losses"]["penalty"][0]

    def loop(apply, **options):
        task = TrainTask(apply, optax.sgd(0.0), mse, DATA[:1], **options)
        return TrainLoop(model.init, task, KEY, devices=1, stdout=False)

    checkpoint = next(loop(for_training))
    error = pytest.approx(checkpoint.loss - 100, abs=1e-4)
    assert checkpoint.metric("sown_loss", "train") == 100
    assert next(loop(adds_them_itself)).loss == error  # And no warning.
    summed = next(loop(model.apply, reduction="sum", n_micro_batches=2))
    assert summed.metric("sown_loss", "train") == 100

    for apply, sown in [
        (model.apply, {"sown_loss": 100}),
        (for_training, {"sown_loss": 100}),
        (lambda v, x, **keywords: model.apply(v, x, **keywords) + 0, {}),
        (lambda v, x: model.apply(v, x), {}),
    ]:
        found = EvalLoop(EvalTask(apply, {"mse": mse}, DATA[:1]), KEY)(checkpoint)
        assert found.metrics["eval"] == {"mse": error, **sown}


def test_a_method_can_be_an_objective():
    class Scaled:
        factor = 2.0

        @objective
        def loss(self, model, x, y):
            return self.factor * mse(model(x), y)

    doubled, plain = (next(make_loop(LINEAR, DATA, loss=loss)) for loss in (Scaled().loss, mse))
    assert doubled.loss == 2 * plain.loss
