"""SIGTERM as schedulers send it: to every process of a job, at any moment, and many times."""

import contextlib
import itertools
import os
import signal
import threading

import numpy as np
import pytest

from flax_extra import combinator as cb
from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    LowestCheckpointFileReader,
    LowestCheckpointFileWriter,
)
from flax_extra.data import ArrayData
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.report import EarlyStopping
from tests.parallel.pair import run_two
from tests.toys import (
    KEY,
    LINEAR,
    arrays,
    assert_same,
    batches,
    last,
    linear_loop,
    mse,
    run_python,
    start_python,
)
from tests.training.preempted_job import make_data


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(fork|set_vital|worker processes)")
@pytest.mark.parametrize(
    ("kind", "moment"), [("torch", "training"), ("torchdata", "evaluation"), ("grain", "training")]
)
def test_sigterm_to_a_job_with_workers_and_a_long_evaluation(kind, moment, tmp_path):
    pytest.importorskip(kind)
    code = "from tests.training.preempted_job import main; main()"
    with start_python(code, tmp_path, kind, moment, start_new_session=True) as job:
        try:
            assert job.stdout.readline() == "now\n", job.stderr.read()
            os.killpg(job.pid, signal.SIGTERM)
            stdout, stderr = job.communicate(timeout=120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    assert (job.returncode, stdout) == (143, ""), stderr
    saved = CheckpointFileReader(tmp_path).read()
    assert saved.is_preempted
    assert saved.step == 13 if moment == "evaluation" else saved.step >= 13
    assert f"score {saved.step} True" in stderr
    assert "Traceback" not in stderr

    options = {"n_steps": saved.step + 12, "n_steps_per_checkpoint": 999}
    resumed = linear_loop(make_data(kind, workers=True), CheckpointFileReader(tmp_path), **options)
    expected = linear_loop(make_data(kind, workers=False), **options)
    assert_same(last(resumed).variables, last(expected).variables)


def test_a_fetch_that_never_returns_is_interrupted():
    data, seen = batches(*[4] * 9), []

    def stuck():
        yield from data[:5]
        signal.raise_signal(signal.SIGTERM)
        threading.Event().wait(300)
        seen.append("waited")

    with pytest.raises(SystemExit, match="143"):
        seen.extend(linear_loop(stuck(), n_steps_per_checkpoint=99))
    assert [(c.step, c.is_preempted) for c in seen] == [(1, False), (5, True)]
    assert_same(last(linear_loop(data, seen[-1])).variables, last(linear_loop(data)).variables)


def test_a_loader_that_fails_just_before_the_signal_arrives_costs_no_checkpoint():
    def dying():
        yield from batches(4, 4, 4)
        threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGTERM]).start()
        raise EOFError

    seen = []
    with pytest.raises(SystemExit, match="143"):
        seen.extend(linear_loop(dying(), n_steps_per_checkpoint=99))
    assert [(c.step, c.is_preempted) for c in seen] == [(1, False), (3, True)]


def test_a_dead_worker_still_raises_when_there_is_no_sigterm():
    def as_torch_does(*_):
        raise RuntimeError("worker is killed")

    previous = signal.signal(signal.SIGCHLD, as_torch_does)
    try:
        with pytest.raises(RuntimeError, match="worker is killed"):
            [signal.raise_signal(signal.SIGCHLD) for _ in linear_loop(batches(4))]
        assert signal.getsignal(signal.SIGCHLD) is as_torch_does
    finally:
        signal.signal(signal.SIGCHLD, previous)


class Scheduler:
    """Sends SIGTERM when the run first comes to each of the given moments."""

    def __init__(self, *moments):
        self.left = set(moments)

    def at(self, *moment):
        if moment in self.left:
            self.left.remove(moment)
            signal.raise_signal(signal.SIGTERM)


def run_once(folder, scheduler, scores):
    x, y = arrays(24)
    step = 0

    class HeldOut:  # Its best weights lie on the way to those of the training data.
        def __iter__(self):
            yield x[:12], y[:12] / 2
            scheduler.at("evaluation", step)
            yield x[12:], y[12:] / 2

    def log(checkpoint):
        scheduler.at("stage", step)
        if not np.isnan(score := checkpoint.metric("mse")):
            scores[step] = score
        return checkpoint

    loop = linear_loop(
        ArrayData(x, y, 4, shuffle=True),
        CheckpointFileReader(folder, LINEAR.init),
        n_steps=999,
        n_steps_per_checkpoint=10,
        on_step=lambda progress: scheduler.at("step", progress.step),
    )
    stopping = EarlyStopping("mse", mode="min", patience=3)
    evaluate = EvalLoop(EvalTask(LINEAR.apply, {"mse": mse}, HeldOut()), KEY)
    writers = LowestCheckpointFileWriter(folder, "mse"), CheckpointFileWriter(folder)
    with cb.serial(evaluate, log, stopping, *writers) as stages:
        for checkpoint in loop:
            step = checkpoint.step
            checkpoint = stages(checkpoint)
            if stopping.should_stop:
                break
    return checkpoint


@pytest.mark.slow
def test_a_run_preempted_many_times_ends_as_an_undisturbed_one(tmp_path):
    expected_scores, scores = {}, {}
    expected = run_once(tmp_path / "calm", Scheduler(), expected_scores)
    best = LowestCheckpointFileReader(tmp_path / "calm", metric="mse").read()
    assert 1 < best.step == expected.step - 30
    scheduler = Scheduler(
        ("evaluation", 1),
        ("step", 2),
        ("evaluation", best.step),
        ("stage", best.step + 10),
        ("step", best.step + 20),
        ("evaluation", expected.step),
    )
    for n_preemptions in itertools.count():
        assert n_preemptions <= 6
        with contextlib.suppress(SystemExit):
            found = run_once(tmp_path / "rough", scheduler, scores)
            break
    assert (n_preemptions, found.step, scores) == (6, expected.step, expected_scores)
    assert_same(found.variables, expected.variables)
    found_best = LowestCheckpointFileReader(tmp_path / "rough", metric="mse").read()
    assert found_best.step == best.step
    assert_same(found_best.variables, best.variables)
    assert run_once(tmp_path / "rough", Scheduler(), scores).step == expected.step


@pytest.mark.slow
def test_two_processes_stop_in_an_evaluation_and_on_a_signal_during_start_up(tmp_path):
    code = """
        import os, signal, time
        import jax, pytest
        from flax_extra.checkpoint import CheckpointFileWriter
        from flax_extra.data import ArrayData
        from flax_extra.evaluation import EvalLoop, EvalTask
        from tests.parallel.pair import join
        from tests.toys import KEY, LINEAR, arrays, linear_loop, mse

        (folder,) = join(shutdown_timeout_seconds=60)
        data = ArrayData(*arrays(16), 8)
        if jax.process_index() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        with pytest.raises(SystemExit, match="143"):
            list(linear_loop(data, devices=None, n_steps=10**8, n_steps_per_checkpoint=10**8))
        jax._src.distributed.global_state.client.key_value_delete("RECEIVED_PREEMPTION_NOTICE")

        class HeldOut:
            def __iter__(self):
                yield arrays(4)
                if jax.process_index() == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                    time.sleep(60)
                    print("evaluated")
                while True:
                    yield arrays(4)

        evaluate = EvalLoop(EvalTask(LINEAR.apply, {"mse": mse}, HeldOut()), KEY)
        for checkpoint in linear_loop(data, devices=None, n_steps=99):
            checkpoint = CheckpointFileWriter(folder)(evaluate(checkpoint))
            print("saved", checkpoint.step, checkpoint.is_preempted, checkpoint.metric("mse"))
    """
    statuses, outputs = run_two(code, tmp_path)
    assert statuses == [143, 143], "".join(stderr for _, stderr in outputs)
    assert [stdout for stdout, _ in outputs] == ["saved 1 True nan\n" * 2] * 2
    assert CheckpointFileReader(tmp_path).read().is_preempted


@pytest.mark.slow
def test_a_script_may_end_holding_a_half_used_iterator():
    # The script's own function keeps its globals alive until `signal` has been torn down.
    result = run_python("""
        import jax, numpy as np, optax
        from flax import linen as nn
        from flax_extra.training import TrainLoop, TrainTask
        model = nn.Dense(1)
        def loss(a, b): return ((a - b) ** 2).mean()
        task = TrainTask(model.apply, optax.sgd(0.1), loss, [(np.ones((2, 2)), np.ones((2, 1)))])
        loop = TrainLoop(model.init, task, jax.random.key(0), n_steps=9, stdout=False)
        it = iter(loop)
        print(next(it).step)
    """)
    assert (result.returncode, result.stdout) == (0, "1\n"), result.stderr
    assert "Error" not in result.stderr
