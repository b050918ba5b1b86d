"""A step of the user's own, with all that the loop does around it."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flax_extra import combinator as cb
from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    LowestCheckpointFileWriter,
    SummaryLogger,
    SummaryWriter,
)
from flax_extra.data import unsplit
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.report import EarlyStopping, History, Throughput
from flax_extra.training import DivergenceError, StepTask, TrainLoop, TrainState
from tests.parallel.pair import join, run_two
from tests.toys import KEY, LINEAR, assert_close, batches, by_hand, last, mse, variables_of

DATA = batches(8, 8, 8, 8, 3)
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def descent(average=lambda grads: grads):
    def step(state, batch, key, number):
        x, y = batch
        loss, grads = jax.value_and_grad(lambda p: mse(LINEAR.apply({"params": p}, x), y))(
            state.params
        )
        updates, optimizer_state = OPTIMIZER.update(average(grads), state.optimizer_state)
        params = optax.apply_updates(state.params, updates)
        return TrainState(params, {}, optimizer_state), {"number": number, "loss": loss}

    return step


def own_loop(step, data=DATA, init=LINEAR.init, init_optimizer=OPTIMIZER.init, **options):
    task = StepTask(step, data, init_optimizer=init_optimizer)
    return TrainLoop(init, task, KEY, **{"devices": 1, "stdout": False} | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "options"),
    [
        (descent(), {"n_steps_per_dispatch": 3}),
        (descent(), {"devices": 2, "strategy": "fsdp"}),
        (descent(lambda grads: jax.lax.pmean(grads, "batch")), {"devices": 4, "strategy": "pmap"}),
    ],
    ids=["dispatch", "fsdp", "pmap"],
)
def test_equal_to_a_hand_written_loop(step, options):
    variables, seen = variables_of(LINEAR), []
    expected, history = by_hand(LINEAR, variables, OPTIMIZER, DATA)
    options |= {"n_steps_per_checkpoint": 9, "on_step": seen.append}
    checkpoint = last(own_loop(step, init=variables, **options))
    assert_close(checkpoint.variables, expected)
    assert_close([progress.loss for progress in seen], [loss for loss, _ in history])
    assert [progress.metrics for progress in seen] == [{"number": n} for n in range(1, 6)]
    assert list(checkpoint.metrics["train"]) == [
        "seconds_per_step",
        "weights_l2norm",
        "loss",
        "number",
    ]


def test_every_stage_works_and_the_run_resumes(tmp_path):
    history = History()
    stages = cb.serial(
        EvalLoop(EvalTask(LINEAR.apply, {"loss": mse}, DATA[:1]), KEY),
        Throughput(),
        EarlyStopping("loss", mode="min", patience=9),
        history,
        SummaryLogger(),
        SummaryWriter(tmp_path / "events"),
        LowestCheckpointFileWriter(tmp_path, "loss"),
        CheckpointFileWriter(tmp_path),
    )
    with stages:
        for n_steps in 2, 4:
            reader = CheckpointFileReader(tmp_path, LINEAR.init)
            *_, checkpoint = map(stages, own_loop(descent(), init=reader, n_steps=n_steps))
    assert_close(checkpoint.variables, last(own_loop(descent(), n_steps=4)).variables, 0)
    assert checkpoint.metric("examples_per_second", "train") == 8 / checkpoint.elapsed_time


def test_the_step_gets_the_batch_as_the_data_gave_it():
    def step(state, batch, key, number):
        seen.append((jax.tree.map(jnp.shape, batch), state.optimizer_state, number.dtype))
        return state, {"loss": jax.random.uniform(key), "gradients_l2norm": number}

    seen, x = [], DATA[0][0]
    data = [({"x": x, "mask": unsplit(np.eye(5))}, [x, x])] * 3
    variables = {"params": {"w": 1.0}}
    checkpoints = list(own_loop(step, data, variables, None, n_steps_per_checkpoint=2))
    assert seen == [(({"x": (8, 3), "mask": (5, 5)}, [(8, 3), (8, 3)]), (), jnp.int32)]
    assert checkpoints[0].loss != checkpoints[1].loss
    assert checkpoints[1].metric("gradients_l2norm", "train") == 3  # The last, not the mean.


def test_divergence_is_noticed():
    data = [*DATA[:2], (DATA[0][0] * np.nan, DATA[0][1]), *DATA[:2]]
    with pytest.raises(DivergenceError, match="at step 3") as caught:
        last(own_loop(descent(), data, n_steps_per_checkpoint=9))
    assert caught.value.step == 3


def test_sigterm_gives_a_last_checkpoint():
    def on_step(progress):
        if progress.step == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    checkpoints, options = [], {"n_steps": 1000, "n_steps_per_checkpoint": 500, "on_step": on_step}
    with pytest.raises(SystemExit, match="143"):
        checkpoints.extend(own_loop(descent(), DATA[:1], **options))
    assert [(c.is_preempted, c.is_last) for c in checkpoints] == [(False, False), (True, True)]
    assert 4 <= checkpoints[-1].step < 20


def adding_in_place(state, *_):
    state.params["extra"] = jnp.ones(1)
    return state, {"loss": 0.0}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda s, *_: (s._replace(model_state={"n": 1}), {"loss": 0.0}),
            "structure.*model_state/n",
        ),
        (lambda s, *_: (s._replace(optimizer_state=()), {"loss": 0.0}), "drops.*init_optimizer"),
        (adding_in_place, "adds params/extra"),
        (
            lambda s, *_: (jax.tree.map(jnp.sum, s), {"loss": 0.0}),
            r"float32\(2,\) into float32\(\)",
        ),
        (lambda s, *_: (s, {"error": 0.0}), r"a \"loss\", but got \['error'\]"),
        (lambda s, *_: (s, 0.0), 'a "loss", but got float'),
        (lambda s, *_: s, r"must return \(TrainState, metrics\), but returned \(TrainState\)"),
        (lambda s, batch, *_: (s, {"loss": batch[0]}), "'loss' must be a scalar"),
    ],
)
def test_misuse(step, message):
    with pytest.raises(ValueError, match=message):
        next(own_loop(step))


def test_a_step_that_forgets_to_average_under_pmap_is_caught():
    with pytest.raises(ValueError, match=r"different parameters.*pmean"):
        next(own_loop(descent(), devices=4, strategy="pmap"))


def test_the_optimizer_is_not_mistaken_for_its_init():
    with pytest.raises(ValueError, match=r"optimizer\.init"):
        StepTask(descent(), DATA, init_optimizer=OPTIMIZER)


def train_on_two_processes():
    join()
    variables = variables_of(LINEAR)
    expected, _ = by_hand(LINEAR, variables, OPTIMIZER, DATA[:4])
    shares = [[np.split(side, 2)[jax.process_index()] for side in batch] for batch in DATA[:4]]
    steps = {"jit": descent(), "pmap": descent(lambda grads: jax.lax.pmean(grads, "batch"))}
    for strategy, step in steps.items():
        found = last(own_loop(step, shares, variables, devices=None, strategy=strategy))
        assert_close(found.variables, expected)
        print(strategy, len(found.layout.devices))


@pytest.mark.slow
def test_two_processes_equal_a_hand_written_loop():
    code = "from tests.training.test_step_task import *; train_on_two_processes()"
    statuses, outputs = run_two(code)
    assert statuses == [0, 0], outputs
    assert all("jit 4" in stdout and "pmap 4" in stdout for stdout, _ in outputs)
