"""The reporters behind a real loop that gets SIGTERM, and resumes."""

import csv
import signal

import jax
import numpy as np
import pytest

from flax_extra import combinator as cb
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter, SummaryWriter
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.report import EarlyStopping, History, Throughput
from tests.report.events import MODEL, small_loop
from tests.report.test_tensorboard import scalars

CONSTANT = EvalTask(MODEL.apply, {"score": lambda _, y: y.mean()}, [(np.ones((1, 3)), np.ones(1))])


def run(folder, preempted_at=None):
    def preempt(checkpoint):
        if checkpoint.step == preempted_at:
            signal.raise_signal(signal.SIGTERM)

    history, stopping = History(), EarlyStopping("score", mode="min", patience=2)
    loop = small_loop(50, CheckpointFileReader(folder, MODEL.init), n_steps_per_checkpoint=3)
    reporters = Throughput(), stopping, history, SummaryWriter(folder / "logs")
    evaluate = EvalLoop(CONSTANT, jax.random.key(0))
    with cb.serial(preempt, evaluate, reporters, CheckpointFileWriter(folder)) as stages:
        for checkpoint in loop:
            stages(checkpoint)
            history.to_csv(folder / "history.csv", keep_earlier=True)
            if stopping.should_stop:
                break
    with (folder / "history.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_every_step_is_reported_once_and_the_run_stays_stopped(tmp_path):
    with pytest.raises(SystemExit):
        run(tmp_path, preempted_at=4)
    assert scalars(tmp_path / "logs")["eval/score"] == [(1, 1)]
    rows = run(tmp_path)
    assert [(row["step"], row["eval/score"]) for row in rows] == [(n, "1.0") for n in "147"]
    assert all(float(row["train/loss"]) > 0 for row in rows)
    curves = scalars(tmp_path / "logs")
    assert [step for step, _ in curves["train/loss"]] == [1, 4, 7]
    assert curves["eval/score"] == [(1, 1), (4, 1), (7, 1)]
    assert run(tmp_path) == rows
    assert scalars(tmp_path / "logs") == curves
