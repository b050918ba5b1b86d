"""The manual's own evaluator, early stopper and meter behave as the built-in ones do."""

import dataclasses
import math
import signal

import numpy as np
import pytest

from flax_extra import combinator as cb
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter, every
from flax_extra.data import ArrayData
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.report import EarlyStopping, Throughput
from flax_extra.stage import StatefulStage
from flax_extra.state import Checkpoint
from tests.pages import ROOT, run_page
from tests.toys import KEY, LINEAR, arrays, batches, linear_loop, mse

X, Y = arrays(24)


class Job:
    """One set of stages, which serves every loop of a scenario, and all that came out of it."""

    def __init__(self, is_own, folder, *signals):
        self.is_own, self.folder, self.signals = is_own, folder, set(signals)
        self.step, self.seen = 0, []
        self.restart()

    def restart(self):
        """Makes the stages anew, as a new process does."""
        if self.is_own:
            page = run_page(ROOT / "docs" / "stages.md")
            evaluate = page.evaluator(lambda v, x, y: mse(LINEAR.apply(v, x), y), self)
            self.stages = evaluate, page.examples_per_second, page.stop_without_gain(3)
        else:
            evaluate = EvalLoop(EvalTask(LINEAR.apply, {"loss": mse}, self), KEY)
            self.stages = evaluate, Throughput(), EarlyStopping("loss", mode="min", patience=3)

    def __iter__(self):
        """The held-out batches, whose best weights lie on the way to the training data's."""
        yield X[:12], Y[:12] / 2
        self.signal_at("evaluation", self.step)
        yield X[12:], Y[12:] / 2

    def signal_at(self, *moment):
        if moment in self.signals:
            self.signals.remove(moment)
            signal.raise_signal(signal.SIGTERM)

    def run(self, *, resumes=True, rollbacks=None):
        init = CheckpointFileReader(self.folder, LINEAR.init) if resumes else LINEAR.init
        loop = linear_loop(
            ArrayData(X, Y, 4, shuffle=True),
            init,
            n_steps=999,
            n_steps_per_checkpoint=10,
            on_step=lambda progress: self.signal_at("step", progress.step),
        )
        rollbacks, kept = dict(rollbacks or {}), {}
        writers = [CheckpointFileWriter(self.folder)] if resumes else []
        with cb.serial(*self.stages, *writers) as stages:
            for fresh in loop:
                self.step = fresh.step
                checkpoint = stages(fresh)
                kept[self.step] = {"staged": checkpoint, "fresh": fresh}
                self.note(checkpoint)
                if self.step in rollbacks:
                    step, kind = rollbacks.pop(self.step)
                    loop.continue_from(kept[step][kind])
                elif checkpoint.should_stop:
                    break
        return checkpoint

    def note(self, checkpoint):
        rate = checkpoint.metric("examples_per_second", "train")
        assert rate * checkpoint.elapsed_time == pytest.approx(4 * checkpoint.n_completed_steps)
        assert checkpoint.n_examples == 4 * checkpoint.step
        flags = checkpoint.is_preempted, checkpoint.is_last, checkpoint.should_stop
        loss = checkpoint.metric("loss")
        self.seen.append((checkpoint.step, checkpoint.repeat_reason, flags, loss))


def assert_alike(own, built_in):
    assert [seen[:3] for seen in own.seen] == [seen[:3] for seen in built_in.seen]
    losses = [[seen[3] for seen in job.seen] for job in (own, built_in)]
    np.testing.assert_allclose(*losses, rtol=1e-5)


@pytest.fixture(scope="module")
def stop_step():
    job = Job(False, None)
    step = job.run(resumes=False).step
    losses = [seen[3] for seen in job.seen]
    assert np.argmin(losses) == len(losses) - 4
    return step


def test_under_sigterm_and_resumes(stop_step, tmp_path):
    signals = [("evaluation", 1), ("evaluation", stop_step - 10), ("evaluation", stop_step)]
    jobs = [Job(is_own, tmp_path / str(is_own), *signals) for is_own in (True, False)]
    for job in jobs:
        for _ in signals:
            with pytest.raises(SystemExit, match="143"):
                job.run()
            job.restart()
        assert job.run().step == stop_step
        job.restart()
        assert job.run().repeat_reason == "stopped"
    assert_alike(*jobs)
    assert [seen[1] for seen in jobs[0].seen[:4]] == [None, "unfinished", "unfinished", None]


@pytest.mark.parametrize("is_own", [True, False])
def test_under_sigterm_in_the_middle_of_an_interval(is_own, stop_step, tmp_path):
    job = Job(is_own, tmp_path, ("step", stop_step - 19))
    with pytest.raises(SystemExit, match="143"):
        job.run()
    assert math.isnan(job.seen[-1][3])
    job.restart()
    assert job.run().step == stop_step


@pytest.mark.parametrize("kind", ["staged", "fresh"])
def test_under_rollbacks_and_in_a_new_run(kind, stop_step):
    jobs = [Job(is_own, None) for is_own in (True, False)]
    for job in jobs:
        rollbacks = {stop_step - 10: (stop_step - 20, kind), stop_step: (1, kind)}
        assert job.run(resumes=False, rollbacks=rollbacks).step == stop_step
        assert job.run(resumes=False).step == stop_step
    assert_alike(*jobs)


def counter():
    return StatefulStage(
        lambda checkpoint, n: (checkpoint, n + checkpoint.n_completed_steps), "n", 0
    )


def test_a_stage_ahead_of_one_that_gives_up_counts_its_step_once(tmp_path):
    job = Job(False, tmp_path, ("evaluation", 11))
    job.stages = counter(), *job.stages
    with pytest.raises(SystemExit, match="143"):
        job.run()
    job.restart()
    job.stages = counter(), *job.stages
    final = job.run()
    assert final.stage_state["n"] == final.step


def test_state_follows_a_jump_forward_and_a_stage_that_runs_rarely():
    loop, count = linear_loop(batches(4), n_steps=99), counter()
    kept = [count(loop.next_step()) for _ in range(5)]
    loop.continue_from(kept[0])
    assert count(loop.next_step()).stage_state["n"] == 2
    loop.continue_from(kept[4])
    assert count(loop.next_step()).stage_state["n"] == 6
    loop.continue_from(kept[1])
    skipped = [loop.next_step() for _ in range(6)]
    assert count(skipped[-1]).stage_state["n"] == 3


def test_state_behind_the_writer_is_refused_and_a_rhythm_is_not(tmp_path):
    def by_hand(checkpoint):
        return checkpoint.replace(stage_state={**checkpoint.stage_state, "seen": True})

    saved = CheckpointFileWriter(tmp_path)(next(linear_loop(batches(4))))
    stopping = EarlyStopping("loss", group="train", mode="min", patience=1)
    for stage in counter(), by_hand, stopping, every(counter(), steps=5):
        with pytest.raises(ValueError, match="put that stage ahead of the CheckpointFileWriter"):
            stage(saved)
    assert every(Throughput(), steps=5)(saved).metric("examples_per_second", "train") > 0
    assert counter()(saved.replace(is_saved=False)).stage_state["n"] == 1


def test_an_early_stop_reaches_a_writer_that_runs_rarely(tmp_path):
    def stop_at_three(checkpoint):
        return checkpoint.replace(should_stop=checkpoint.step == 3)

    def run():
        loop = linear_loop(batches(4), CheckpointFileReader(tmp_path, LINEAR.init), n_steps=9)
        with cb.serial(stop_at_three, every(CheckpointFileWriter(tmp_path), seconds=600)) as stages:
            return next(c.step for c in map(stages, loop) if c.should_stop)

    assert [run(), run()] == [3, 3]
    assert CheckpointFileReader(tmp_path).steps() == [1, 3]


def test_no_key_of_the_stage_state_changes_a_resume():
    first = next(linear_loop(batches(4), n_steps=9))
    marked = first.replace(stage_state={"stopped/early_stopping/mine": True})
    assert next(linear_loop(batches(4), marked, n_steps=9)).step == 2


def test_a_checkpoint_has_no_private_field():
    assert not [field for field in dataclasses.fields(Checkpoint) if field.name.startswith("_")]


def test_an_update_that_returns_no_state_is_named():
    with pytest.raises(ValueError, match=r"must return \(checkpoint, state\)"):
        StatefulStage(lambda checkpoint, state: checkpoint, "n", 0)(Checkpoint(1))
