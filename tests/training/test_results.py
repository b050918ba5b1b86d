"""The numbers that the loop computes, against a hand-written loop."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from flax_extra.training import TrainLoop, TrainTask
from tests.toys import (
    KEY,
    LINEAR,
    Net,
    assert_close,
    assert_same,
    batches,
    by_hand,
    last,
    linear_loop,
    make_loop,
    mse,
    variables_of,
)


def norm(tree):
    return np.sqrt(sum(np.sum(np.square(leaf)) for leaf in jax.tree.leaves(tree)))


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1, 0.9), optax.adamw(1e-2, weight_decay=0.1)])
def test_equal_to_a_hand_written_loop(optimizer):
    model, data, seen = Net(batch_norm=True), batches(*[8] * 7), []
    variables = variables_of(model)
    expected, history = by_hand(model, variables, optimizer, data)
    losses = [loss for loss, _ in history]
    task = {"metrics": {"twice": lambda *both: 2 * mse(*both)}}
    loop = make_loop(
        model, data, init=variables, optimizer=optimizer, task=task, on_step=seen.append
    )
    checkpoint = last(loop)

    assert_close(checkpoint.variables, expected, 1e-6)
    assert checkpoint.metrics["train"] == pytest.approx(
        {
            "seconds_per_step": checkpoint.elapsed_time / 6,
            "gradients_l2norm": norm(history[-1][1]),
            "weights_l2norm": norm(expected["params"]),
            "loss": np.mean(losses[1:]),
            "twice": 2 * np.mean(losses[1:]),
        },
        rel=1e-5,
    )
    assert [p.loss for p in seen] == pytest.approx(losses, rel=1e-5)
    assert [p.metrics["twice"] / 2 for p in seen] == pytest.approx(losses, rel=1e-5)


def test_the_mean_loss_of_a_long_interval_does_not_drift():
    task = {"loss": lambda outputs, _: 0.1 + 0 * outputs.sum(), "n_steps_per_dispatch": 500}
    loop = make_loop(LINEAR, batches(1), n_steps=20_001, n_steps_per_checkpoint=20_000, **task)
    assert last(loop).loss == pytest.approx(0.1, rel=1e-6)  # A plain sum is off by 2e-4.


@pytest.mark.slow
def test_several_steps_a_dispatch_change_nothing():
    model, data = Net(dropout=0.3, batch_norm=True), batches(8, 8, 8, 8, 8, 5)
    runs = []
    for k, devices in [(1, 1), (4, 1), (4, 4)]:
        seen = []
        options = {"n_steps": 16, "n_steps_per_checkpoint": 7, "devices": devices}
        loop = make_loop(model, data, n_steps_per_dispatch=k, on_step=seen.append, **options)
        checkpoints = [(c.step, c.loss, c.variables) for c in loop]
        runs.append((checkpoints, [(p.step, p.epoch, p.loss) for p in seen]))
    assert [step for step, *_ in runs[0][0]] == [1, 8, 15, 16]
    assert_close(runs[1], runs[0])
    assert_close(runs[2], runs[0])


class Sowing(nn.Module):
    traces: object

    @nn.compact
    def __call__(self, x):
        self.traces()
        w = self.param("w", nn.initializers.ones, (2,))
        self.sow("losses", "l2", w**2)
        self.sow("losses", "l1", jnp.abs(w).sum(), reduce_fn=jnp.add, init_fn=lambda: 0.0)
        self.sow("intermediates", "x", x)
        self.sow("notes", "x", x)
        pair = self.variable("counters", "pair", lambda: (0, 0.0))
        if not self.is_initializing():
            pair.value = (pair.value[0] + 1, pair.value[1] + 0.5)
        return x[:, :2]


@pytest.mark.parametrize("mutable", [True, ["counters"]])
def test_sown_values_last_one_step_and_sown_losses_train(mutable):
    traces = []
    model = Sowing(lambda: traces.append(1))
    loop = make_loop(model, batches(4), loss=lambda *_: 0.0, n_steps=4, mutable_collections=mutable)
    assert next(loop).loss == 4.0
    n_traces, checkpoint = len(traces), last(loop)
    w = 1.0
    for _ in range(4):
        w -= 0.1 * (2 * w + 1)
    assert_close(checkpoint.model_params["w"], np.full(2, w), 1e-6)
    assert_same(checkpoint.model_state["counters"], {"pair": (4, 2.0)})
    assert set(checkpoint.model_state) == (
        {"counters"} if mutable is True else {"counters", "notes"}
    )
    assert len(traces) == n_traces


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "strategy"), [(1, "jit"), (4, "jit"), (4, "pmap")])
def test_one_compilation_for_each_batch_shape(devices, strategy, caplog):
    a, b, short = batches(8, 8, 3)
    data = [a, jax.tree.map(jnp.asarray, b), jax.tree.map(np.float64, a), short]
    task = TrainTask(LINEAR.apply, optax.adam(0.1), mse, data)
    options = {"devices": devices, "strategy": strategy, "n_steps": 9, "stdout": False}
    with jax.log_compiles():
        list(TrainLoop(LINEAR.init, task, KEY, **options))
        list(
            TrainLoop(
                LINEAR.init, dataclasses.replace(task, data=[b]), jax.random.key(1), **options
            )
        )
    assert caplog.text.count("Finished XLA compilation of jit(_train_step)") == 2


def test_checkpoints_and_the_users_arrays_outlive_donation():
    shared = jnp.ones(2)
    variables = {"params": {"kernel": jnp.ones((3, 2)), "bias": shared}, "extra": {"a": shared}}
    data = jax.tree.map(jnp.asarray, batches(4, 4, 4))
    checkpoints = list(linear_loop(data, init=variables))
    for n, checkpoint in enumerate(checkpoints, 1):
        expected, _ = by_hand(LINEAR, variables, optax.sgd(0.1, momentum=0.9), data[:n])
        assert_close(checkpoint.variables, expected, 1e-6)
        assert np.isfinite(norm(checkpoint.optimizer_state))
    assert shared.tolist() == [1, 1]


class Noise(nn.Module):
    stream: str = "dropout"

    @nn.compact
    def __call__(self, x):
        return jax.random.uniform(self.make_rng(self.stream)) + 0 * nn.Dense(1)(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stream", "collections"),
    [("dropout", None), ("params", None), ("noise", {"init": ["params"], "apply": ["noise"]})],
)
def test_keys_depend_on_the_run_key_and_the_step_alone(stream, collections):
    model = Noise(stream)
    task = TrainTask(model.apply, optax.sgd(0.1), lambda noise, _: noise.mean(), batches(2))

    def draws(key, interval):
        seen = []
        options = {"on_step": seen.append, "collections": collections, "stdout": False}
        list(
            TrainLoop(model.init, task, key, n_steps=5, n_steps_per_checkpoint=interval, **options)
        )
        return [progress.loss for progress in seen]

    assert draws(jax.random.key(1), 1) == draws(jax.random.PRNGKey(1), 3)
    assert len({*draws(1, 1), *draws(2, 1)}) == 10


def test_the_optimizer_gets_the_loss_as_value():
    def update(grads, state, params, *, value):
        return grads, value + 0 * params["bias"].sum()

    optimizer = optax.GradientTransformationExtraArgs(lambda _: jnp.zeros(()), update)
    checkpoint = next(make_loop(LINEAR, batches(4), optimizer=optimizer))
    assert checkpoint.optimizer_state == checkpoint.loss > 0


def test_frozen_groups_stay_bit_identical_in_fine_tuning():
    model = Net()
    variables = variables_of(model)
    groups = {"frozen": optax.set_to_zero(), "tuned": optax.adamw(0.1)}
    optimizer = optax.partition(groups, {"Dense_0": "frozen", "Dense_1": "tuned"})
    tuned = last(make_loop(model, batches(8, 8), init=variables, optimizer=optimizer, devices=4))
    assert_same(tuned.model_params["Dense_0"], variables["params"]["Dense_0"])
    assert norm(tuned.model_params["Dense_1"]["bias"]) > 0.1


def test_an_optimizer_may_keep_a_random_key():
    data, variables, optimizer = batches(4, 4), variables_of(LINEAR), optax.noisy_sgd(0.1, key=0)
    found = last(make_loop(LINEAR, data, init=variables, optimizer=optimizer))
    assert_close(found.variables, by_hand(LINEAR, variables, optimizer, data)[0])


def test_apply_may_be_under_jit_already():
    data = batches(4)
    task = TrainTask(jax.jit(LINEAR.apply), optax.sgd(0.1), mse, data)
    found = last(TrainLoop(LINEAR.init, task, KEY, devices=1, stdout=False))
    assert_close(found.variables, last(linear_loop(data)).variables)
