"""Changing a run: in the middle, on a resume, or between two loops in a notebook."""

import contextlib
import itertools
import re
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter, every
from flax_extra.data import ArrayData
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.optimizer import static_loss_scale
from flax_extra.report import EarlyStopping
from flax_extra.training import TrainLoop, TrainTask
from tests.toys import (
    KEY,
    LINEAR,
    arrays,
    assert_close,
    assert_same,
    batches,
    by_hand,
    last,
    linear_loop,
    make_loop,
    mse,
)

DATA = batches(4, 4, 4)
injected_sgd = optax.inject_hyperparams(optax.sgd)


def with_rate(checkpoint, rate):
    state = checkpoint.optimizer_state
    return checkpoint.replace(optimizer_state=state._replace(hyperparams={"learning_rate": rate}))


@pytest.mark.parametrize("devices", [1, 4])
def test_going_back_repeats_the_run_and_compiles_nothing(devices, tmp_path, caplog):
    data = ArrayData(*arrays(12), 4, shuffle=True)
    loop = linear_loop(data, n_steps=7, devices=devices)
    checkpoints = list(loop)
    CheckpointFileWriter(tmp_path)(checkpoints[4])
    for earlier in checkpoints[1], CheckpointFileReader(tmp_path).read(), checkpoints[1]:
        with jax.log_compiles():
            loop.continue_from(earlier)
            again = list(loop)
        assert [(c.step, c.epoch) for c in again] == [
            (n + 1, n // 3) for n in range(earlier.step, 7)
        ]
        assert_same(again[-1].variables, checkpoints[-1].variables)
    assert "Compiling" not in caplog.text
    anew = last(linear_loop(data, checkpoints[1], n_steps=7, devices=devices))
    assert_same(anew.variables, checkpoints[-1].variables)
    assert anew.run_id == checkpoints[0].run_id


@pytest.mark.parametrize("donate", [False, True])
def test_an_edit_takes_effect_even_on_one_shot_data(donate):
    options = {"optimizer": injected_sgd(0.1), "n_steps_per_checkpoint": 1}
    loop = make_loop(LINEAR, iter(DATA), donate_checkpoints=donate, **options)
    first = next(loop)
    pruned = {"kernel": np.zeros((3, 2), np.float32), "bias": first.model_params["bias"]}
    expected, _ = by_hand(LINEAR, {"params": pruned}, optax.sgd(0.01), DATA[1:])
    loop.continue_from(with_rate(first, 0.01).replace(model_params=pruned))
    checkpoint = last(loop)
    assert_close(checkpoint.variables, expected, 1e-6)
    assert checkpoint.metric("learning_rate", "train") == pytest.approx(0.01)
    assert not pruned["kernel"].any()


def test_a_refused_checkpoint_leaves_the_loop_as_it_was():
    loop = linear_loop(iter(DATA))
    first, second = next(loop), next(loop)
    with pytest.raises(ValueError, match="back"):
        loop.continue_from(first)
    with pytest.raises(ValueError, match="bias is absent"):
        loop.continue_from(second.replace(model_params={"kernel": second.model_params["kernel"]}))
    with pytest.raises(ValueError, match="takes a Checkpoint, but got a dict"):
        loop.continue_from(second.variables)
    assert_same(last(loop).variables, last(linear_loop(DATA)).variables)


def test_an_attribute_that_would_be_ignored_cannot_be_set():
    loop = linear_loop(DATA)
    for name in "task", "n_steps_per_checkpoint", "step":
        with pytest.raises(AttributeError, match=f"ignore {name}.*continue_from"):
            setattr(loop, name, 1)


def test_without_look_ahead_the_data_sees_the_newest_weights():
    def on_policy():
        while True:
            seen.append(newest)
            yield DATA[0]

    seen, newest = [], 0
    for checkpoint in linear_loop(
        on_policy(), n_steps=5, n_steps_per_checkpoint=2, look_ahead=False
    ):
        newest = checkpoint.step
    assert seen == [0, 1, 1, 3, 3]


def test_random_streams_have_two_names():
    streams = {"init": ["params"], "apply": []}
    assert next(linear_loop(DATA, rng_streams=streams)).loss == next(linear_loop(DATA)).loss
    with pytest.raises(ValueError, match="rng_streams must look like"):
        linear_loop(DATA, rng_streams=["dropout"])
    with pytest.raises(ValueError, match="two names for one argument"):
        linear_loop(DATA, rng_streams=streams, collections=streams)


def test_a_new_loop_sees_changed_variables_and_reuses_an_unchanged_program(caplog):
    def loss(outputs, targets):
        return number * table.sum() * mse(outputs, targets)

    def losses():
        checkpoint = next(TrainLoop(LINEAR.init, task, KEY, devices=1, stdout=False))
        return checkpoint.loss, EvalLoop(evaluation, KEY)(checkpoint).metric("loss")

    number, table = 1.0, jnp.ones(64)
    task = TrainTask(LINEAR.apply, optax.sgd(0.0), loss, DATA)
    evaluation = EvalTask(LINEAR.apply, {"loss": loss}, DATA)
    before = np.array(losses())
    with jax.log_compiles():
        assert losses() == tuple(before)
    assert "XLA compilation" not in caplog.text
    number = 10.0
    assert losses() == pytest.approx(10 * before)
    table = 2 * table  # On the newer JAX this changes no letter of the program.
    assert losses() == pytest.approx(20 * before)


def test_a_program_is_not_reused_with_another_callback():
    def logging_to(log):
        return lambda outputs, targets: (
            jax.debug.callback(lambda: log.append(1)) or mse(outputs, targets)
        )

    logs = [], []
    for log in logs:
        next(make_loop(LINEAR, DATA, loss=logging_to(log)))
    jax.effects_barrier()
    assert logs == ([1], [1])


def run(folder, optimizer, n_steps, edit=None, key=KEY):
    task = TrainTask(LINEAR.apply, optimizer, mse, ArrayData(*arrays(12), 4))
    options = {"n_steps": n_steps, "devices": 1, "stdout": False}
    checkpoint = None
    for checkpoint in TrainLoop(CheckpointFileReader(folder, LINEAR.init), task, key, **options):
        if checkpoint.is_last:
            CheckpointFileWriter(folder)(edit(checkpoint) if edit else checkpoint)
    return checkpoint


def test_the_scripts_rate_counts_only_when_it_has_changed(tmp_path, capsys):
    def rate_after(*arguments):
        return run(tmp_path, *arguments).metric("learning_rate", "train")

    assert rate_after(injected_sgd(0.5), 1, lambda c: with_rate(c, np.float32(0.25))) == 0.5
    assert rate_after(injected_sgd(0.5), 2) == 0.25
    assert "changed" not in capsys.readouterr().err
    assert rate_after(injected_sgd(0.125), 3) == 0.125
    assert "changed learning_rate: using 0.125, and not 0.25" in capsys.readouterr().err


def test_a_changed_static_scale_and_a_rate_inside_it_take_effect(tmp_path):
    def optimizer(scale, rate):
        schedule = injected_sgd(optax.linear_schedule(1.0, 0.0, 4))
        groups = optax.partition(
            {"a": injected_sgd(rate), "b": schedule}, {"kernel": "a", "bias": "b"}
        )
        return static_loss_scale(groups, scale)

    before = run(tmp_path, optimizer(8.0, 0.5), 1)
    after = run(tmp_path, optimizer(2.0, 0.0), 2)
    found = {
        name: after.metric(name, "train")
        for name in ("loss_scale", "learning_rate/a", "learning_rate/b")
    }
    assert found == {"loss_scale": 2, "learning_rate/a": 0, "learning_rate/b": 0.75}
    assert_same(after.model_params["kernel"], before.model_params["kernel"])


def test_a_changed_key_and_a_finished_run_are_announced(tmp_path, capsys):
    run(tmp_path, optax.sgd(0.1), 1)
    run(tmp_path, optax.sgd(0.1), 2)
    assert not re.search("random key|n_steps", capsys.readouterr().err)
    assert run(tmp_path, optax.sgd(0.1), 2, key=7) is None
    assert re.search("(?s)another random key.*n_steps=2", capsys.readouterr().err)


def test_a_run_that_stopped_early_trains_on_only_with_more_patience(tmp_path):
    def steps(patience):
        stopping, seen = EarlyStopping("step", mode="min", patience=patience), []
        with CheckpointFileWriter(tmp_path, overwrite=False) as write:
            for checkpoint in linear_loop(
                DATA, CheckpointFileReader(tmp_path, LINEAR.init), n_steps=9
            ):
                write(stopping(checkpoint.with_metrics("eval", {"step": checkpoint.step})))
                seen.append(checkpoint.step)
                if stopping.should_stop:
                    break
        return seen

    assert [steps(2), steps(2), steps(4)] == [[1, 2, 3], [3], [3, 4, 5]]


@pytest.mark.slow
def test_many_batch_shapes_get_one_warning():
    with pytest.warns(UserWarning, match="10 distinct batch shapes.*recompiling") as caught:
        last(linear_loop(batches(*range(1, 13)), n_steps_per_checkpoint=99))
    assert len(caught) == 1


def test_every_keeps_its_phase_behind_the_writer_after_a_preemption(tmp_path):
    def data():
        for number in itertools.count(1):
            if number == 12 and not CheckpointFileReader(tmp_path).read().is_preempted:
                signal.raise_signal(signal.SIGTERM)
            yield DATA[0]

    def steps():
        seen, reader = [], CheckpointFileReader(tmp_path, LINEAR.init)
        note = every(lambda checkpoint: seen.append(checkpoint.step), steps=10)
        with CheckpointFileWriter(tmp_path) as write, contextlib.suppress(SystemExit):
            for checkpoint in linear_loop(data(), reader, n_steps=19, n_steps_per_checkpoint=8):
                note(write(checkpoint))
        return seen

    assert [steps(), steps()] == [[1, 12], [17, 19]]


@pytest.mark.parametrize("span", [1, 100])
def test_a_writer_ahead_of_an_abandoned_evaluation_loses_nothing(tmp_path, span):
    class Signalling:
        def __iter__(self):
            if loop.step == 3 and not is_resumed:
                signal.raise_signal(signal.SIGTERM)
            yield DATA[0]

    evaluate, evaluated = EvalLoop(EvalTask(LINEAR.apply, {"loss": mse}, Signalling()), KEY), []
    for is_resumed in False, True:
        loop = linear_loop(DATA, CheckpointFileReader(tmp_path, LINEAR.init), n_steps=5)
        write = every(CheckpointFileWriter(tmp_path, overwrite=False), steps=span)
        with write, contextlib.nullcontext() if is_resumed else pytest.raises(SystemExit):
            evaluated.extend(c.step for c in evaluate.run(map(write, loop)) if not c.is_preempted)
        assert CheckpointFileReader(tmp_path).read().step == (5 if is_resumed else 3)
    assert evaluated == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("interval", "steps"), [(5, [1, 3]), (2, [1, 3, 3])])
def test_without_look_ahead_the_end_of_the_data_is_still_marked(interval, steps):
    found = list(linear_loop(DATA, n_steps_per_checkpoint=interval, look_ahead=False))
    assert [c.step for c in found] == steps
    assert [c.is_last for c in found] == [False] * (len(steps) - 1) + [True]


def test_the_debugging_modes_of_jax_work():
    def loss(outputs, targets):
        seen.append(type(outputs))
        return jnp.log(sign * mse(outputs, targets))

    seen, sign = [], 1
    with jax.disable_jit():
        found = last(make_loop(LINEAR, DATA, loss=loss))
    assert len(seen) > len(DATA)  # It ran at each step.
    assert_close(found.variables, last(make_loop(LINEAR, DATA, loss=loss)).variables)
    sign = -1
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log"):
        next(make_loop(LINEAR, DATA, loss=loss))
