"""Writers and readers around a real `TrainLoop`."""

import runpy
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    DamagedCheckpointError,
    LowestCheckpointFileReader,
    SummaryWriter,
    _shards,
)
from flax_extra.training import TrainTask
from tests.checkpoint.job import MODEL, TASK, loop, reader, train
from tests.checkpoint.samples import bits, contents, damage_arrays
from tests.environment import with_cpu_devices
from tests.toys import (
    LINEAR,
    ROOT,
    arrays,
    assert_close,
    batches,
    last,
    linear_loop,
    mse,
    run_python,
)


def state_bits(checkpoint):
    return bits((checkpoint.variables, checkpoint.optimizer_state))


def curve(folder, tag="train/loss"):
    return [(e.step, e.value) for e in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def best(folder, target=None):
    return LowestCheckpointFileReader(folder, target, metric="score")


@pytest.fixture(scope="module")
def uninterrupted():
    return list(loop(MODEL.init))


def assert_as_uninterrupted(folder, uninterrupted):
    assert state_bits(CheckpointFileReader(folder).read()) == state_bits(uninterrupted[-1])
    assert state_bits(best(folder).read()) == state_bits(uninterrupted[1])
    assert curve(folder / "events") == [(c.step, np.float32(c.loss)) for c in uninterrupted]


@pytest.mark.slow
def test_a_new_process_resumes_from_any_checkpoint_bit_for_bit(tmp_path, uninterrupted):
    folders = {step: tmp_path / f"stopped at {step}" for step in (1, 4, 7)}  # An epoch is 4 steps.
    for step, folder in folders.items():
        train(folder, n_steps=step)
    code = """
        import pathlib, sys
        from tests.checkpoint.job import train
        print([train(pathlib.Path(folder))[0].step for folder in sys.argv[1:]])
    """
    result = run_python(code, *folders.values())
    assert result.stdout.strip() == "[4, 7, 10]", result.stderr
    for folder in folders.values():
        assert_as_uninterrupted(folder, uninterrupted)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["--kills 4 --processes 1", "--kills 2 --processes 2"])
def test_kill_9_at_random_moments(arguments):
    command = [sys.executable, "-m", "benchmarks.kill_resume", *arguments.split()]
    environment = with_cpu_devices(1) | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert "exact at step" in result.stdout, result.stderr


def test_the_background_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["background_save.py", "--megabytes", "0.1", "--runs", "1"])
    runpy.run_path(str(ROOT / "benchmarks" / "background_save.py"), run_name="__main__")
    assert "ratio" in capsys.readouterr().out


def test_the_benchmark_of_kept_steps_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["kept_steps.py", "--steps", "1", "--saves", "1"])
    runpy.run_path(str(ROOT / "benchmarks" / "kept_steps.py"))["main"]()
    assert "| `keep=None` | 10 |" in capsys.readouterr().out


def test_background_saves_hold_their_own_step_while_training_goes_on(tmp_path, uninterrupted):
    with CheckpointFileWriter(tmp_path, background=True) as write:
        for checkpoint in loop(MODEL.init, 100):
            if write(checkpoint).step == 7:
                break
    for expected in uninterrupted[:3]:
        assert state_bits(reader(tmp_path).read(expected.step)) == state_bits(expected)


def test_after_damage_the_run_repeats_steps_and_ends_the_same(tmp_path, uninterrupted):
    train(tmp_path)
    damage_arrays(tmp_path / "10")
    (tmp_path / "7" / "checkpoint.json").unlink()
    with pytest.warns(UserWarning, match="is damaged|moved steps 7, 10") as caught:
        assert [checkpoint.step for checkpoint in train(tmp_path)] == [7, 10]
    assert len(caught) == 3
    assert_as_uninterrupted(tmp_path, uninterrupted)


def test_a_loop_never_starts_from_scratch_silently(tmp_path, capsys):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        loop(CheckpointFileReader(tmp_path, MODEL.init, required=True))
    train(tmp_path, n_steps=1, stdout=True)
    assert "from scratch" in capsys.readouterr().out
    damage_arrays(tmp_path / "1")
    with pytest.raises(DamagedCheckpointError, match="no intact checkpoint"):
        loop(reader(tmp_path))


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(tmp_path):
    data, write = batches(4, 4, 4), CheckpointFileWriter(tmp_path, keep=1)
    data[2][0][0, 0] = np.nan
    with pytest.raises((ArithmeticError, ValueError), match="step 3"):
        list(map(write, linear_loop(data)))
    assert CheckpointFileReader(tmp_path).read().step == 2


def test_a_rollback_to_the_best(tmp_path, uninterrupted):
    train(tmp_path)
    with pytest.warns(UserWarning, match="moved steps 7, 10 aside"):
        assert [c.step for c in train(tmp_path, best(tmp_path, MODEL.init))] == [7, 10]
    assert_as_uninterrupted(tmp_path, uninterrupted)


def test_a_new_run_in_an_old_folder(tmp_path):
    old = train(tmp_path)[-1]
    with pytest.warns(UserWarning, match="lowest-eval-score/4, 4, 7, 10 aside"):
        (new,) = train(tmp_path, MODEL.init, n_steps=1)
    assert reader(tmp_path).read().run_id == best(tmp_path).read().run_id == new.run_id
    assert [step for step, _ in curve(tmp_path / "events")] == [1]
    aside = tmp_path / "set-aside" / "001"
    assert reader(aside).read().run_id == best(aside).read().run_id == old.run_id != new.run_id


def test_a_finished_run_is_left_as_it_is(tmp_path):
    train(tmp_path)
    before = contents(tmp_path)
    assert train(tmp_path) == []
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_run_moves_between_device_counts_and_strategies(tmp_path):
    task = TrainTask(LINEAR.apply, optax.sgd(0.1, momentum=0.9), mse, batches(8, 8))
    layouts = [(4, "jit"), (1, "jit"), (2, "pmap"), (4, "fsdp"), (2, "jit"), (4, "pmap")]
    for step, (devices, strategy) in enumerate(layouts, 1):
        init = CheckpointFileReader(tmp_path, LINEAR.init)
        (checkpoint,) = loop(init, step, task, devices=devices, strategy=strategy)
        CheckpointFileWriter(tmp_path)(checkpoint)
    assert_close(init.variables(), last(loop(LINEAR.init, len(layouts), task)).variables)


@pytest.mark.parametrize("donate", [False, True])
def test_a_frozen_base_is_stored_once_across_a_resume(tmp_path, monkeypatch, donate):
    data = batches(8, 8)
    task = TrainTask(LINEAR.apply, optax.sgd(0.1, 0.9), mse, data, trainable="bias")

    def go_on(n_steps):
        init = CheckpointFileReader(tmp_path, LINEAR.init)
        with CheckpointFileWriter(tmp_path, background=True) as write:
            for checkpoint in loop(init, n_steps, task, devices=None, donate_checkpoints=donate):
                write(checkpoint)
                monkeypatch.setattr(_shards, "content_hash", pytest.fail)

    go_on(4)
    go_on(10)
    assert len(list(tmp_path.glob("frozen-*"))) == 1
    expected = last(loop(LINEAR.init, 10, task, devices=None))
    assert state_bits(CheckpointFileReader(tmp_path).read()) == state_bits(expected)


def test_the_variables_apply_and_start_a_new_run(tmp_path):
    trained, x = train(tmp_path, n_steps=4)[-1], arrays(5)[0]
    variables = CheckpointFileReader(tmp_path).variables()
    predict = jax.jit(lambda variables: MODEL.apply(variables, x, train=False))
    np.testing.assert_array_equal(predict(variables), predict(trained.variables))
    tuned = next(loop(variables))
    assert (tuned.step, tuned.run_id == trained.run_id) == (1, False)


@pytest.mark.parametrize(
    ("model", "optimizer", "message"),
    [
        (nn.Dense(5), optax.sgd(0.1, 0.9), r"model_params/kernel .* \(3, 2\) .* \(3, 5\)"),
        (nn.Dense(2, param_dtype="complex64"), optax.sgd(0.1, 0.9), "bias is float32 .* complex64"),
        (LINEAR, optax.adam(0.1), "optimizer_state/0/count is absent in the checkpoint"),
    ],
)
def test_a_changed_model_or_optimizer_is_named(tmp_path, model, optimizer, message):
    CheckpointFileWriter(tmp_path)(last(linear_loop(batches(4))))
    task = TrainTask(model.apply, optimizer, mse, TASK.data)
    with pytest.raises(ValueError, match=message):
        loop(CheckpointFileReader(tmp_path, model.init), task=task)


def test_tensorboard_has_every_metric_of_the_loop_at_once(tmp_path):
    write = SummaryWriter(tmp_path)
    for checkpoint in map(write, loop(MODEL.init, 4)):
        assert len(checkpoint.metrics["train"]) >= 4
        for name, value in checkpoint.metrics["train"].items():
            assert curve(tmp_path, f"train/{name}")[-1] == (checkpoint.step, np.float32(value))
