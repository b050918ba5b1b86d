"""A resume names a changed model, loss or optimizer, and says nothing of any other change."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.nnx import adapt
from flax_extra.optimizer import auto_singd
from flax_extra.training import StepTask, TrainLoop, TrainTask, objective
from tests.toys import KEY, batches, last, mse, run_python


class Model(nn.Module):
    activation: object = nn.relu
    dropout: float = 0.1

    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(self.dropout, deterministic=False)(self.activation(nn.Dense(4)(x)))
        return nn.Dense(2)(x)


def weighted(weights):
    return lambda outputs, targets: jnp.mean(np.float32(weights) * (outputs - targets) ** 2)


def train(start=None, model=None, optimizer=None, loss=None, n_rows=8, loop=None, **options):
    model = model or Model()
    optimizer = optimizer or optax.sgd(0.1)
    task = TrainTask(model.apply, optimizer, loss or weighted([1, 2]), batches(n_rows), **options)
    loop = {"devices": 1, "stdout": False, "skip_on_resume": False} | (loop or {})
    n_steps = start.step + 1 if start else 1
    return last(TrainLoop(start or model.init, task, KEY, n_steps=n_steps, **loop))


@pytest.fixture(scope="module")
def first():
    return train()


@pytest.fixture
def named(capsys):
    return lambda: re.findall(r"changed the (\w+) since", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model": Model(nn.tanh)}, ["model"]),
        ({"loss": weighted([1, 3])}, ["loss"]),
        ({"optimizer": optax.sgd(0.2)}, ["optimizer"]),
        ({"model": Model(lambda renamed: nn.relu(renamed))}, []),
        pytest.param({"model": Model(dropout=0.2), "n_rows": 4}, ["model"], marks=pytest.mark.slow),
    ],
)
def test_what_has_changed_is_named_once(first, named, change, expected):
    resumed = train(first, **change)
    assert named() == expected
    assert train(resumed, **change).step == 3
    assert named() == []


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.adam(0.1), auto_singd(0.1)], ids=["adam", "singd"])
def test_how_a_step_is_carried_out_is_no_change(named, optimizer):
    checkpoint = train(optimizer=optimizer)
    for options in [
        {"n_rows": 12, "metrics": {"mse": mse}},
        {"n_micro_batches": 2, "remat": True, "skip_non_finite": 1},
        {"loop": {"n_steps_per_dispatch": 2}},
        {"loop": {"devices": 2, "strategy": "pmap"}},
        {"loop": {"devices": 2, "strategy": "fsdp"}},
    ]:
        checkpoint = train(checkpoint, optimizer=optimizer, **options)
        assert named() == [], options


@pytest.mark.slow
def test_singd_an_objective_and_an_nnx_model(named):
    def build(activation):
        return adapt(lambda rngs: nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), activation))

    @objective
    def loss(model, x, y, scale=1):
        return scale * mse(model(x), y)

    options = {"model": build(nnx.relu), "loss": loss, "optimizer": auto_singd(0.1)}
    start = train(**options)
    train(start, **options | {"optimizer": auto_singd(0.2)})
    assert named() == ["optimizer"]
    train(start, **options | {"model": build(nnx.tanh), "loss": functools.partial(loss, scale=2)})
    assert named() == ["loss", "model"]


def test_a_step_of_the_users(named):
    def train(start, rate, n_rows=4):
        def step(state, batch, key, number):
            loss, grads = jax.value_and_grad(lambda w: (w * batch[0][0]).sum() / n_rows)(
                state.params
            )
            return state._replace(params=state.params - rate * grads), {"loss": loss}

        options = {"devices": 1, "stdout": False, "skip_on_resume": False}
        loop = TrainLoop(start, StepTask(step, batches(n_rows)), KEY, n_steps=9, **options)
        return loop.next_step()

    start = train({"params": jnp.ones(3)}, 0.1)
    train(start, 0.1)
    train(start, 0.1, n_rows=2)
    assert named() == []
    train(start, 0.2)
    assert named() == ["step"]


@pytest.mark.slow
def test_a_model_that_takes_only_the_new_batches_goes_on(first):
    assert train(first, Model(lambda x: nn.relu(x.reshape(4, 4))), n_rows=4).step == 2


@pytest.mark.slow
def test_another_process_finds_the_same(first, tmp_path, monkeypatch):
    CheckpointFileWriter(tmp_path)(first)
    code = """
        import sys, optax
        from tests.training.test_fingerprints import CheckpointFileReader, train
        train(CheckpointFileReader(sys.argv[1]).read(), optimizer=optax.sgd(0.5))
    """
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    result = run_python(code, tmp_path)
    assert re.findall(r"changed the (\w+) since", result.stderr) == ["optimizer"], result.stderr
    assert CheckpointFileReader(tmp_path).read().loop_state == first.loop_state
