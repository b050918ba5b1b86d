"""A stage that runs less often than the loop yields."""

import math
import time

import pytest

from flax_extra import combinator as cb
from flax_extra.checkpoint import Checkpoint, CheckpointFileReader, CheckpointFileWriter, every


def run(stage, steps, after=None, **fields):
    """Passes on checkpoints as a loop does that starts from the checkpoint `after`."""
    after = after or Checkpoint(0)
    previous = after.step
    for step in steps:
        checkpoint = after.replace(step=step, n_completed_steps=step - previous, is_preempted=False)
        result, previous = stage(checkpoint.replace(**fields)), step
    return result


def noting(seen, **spans):
    return every(lambda checkpoint: seen.append(checkpoint.step), **spans)


def test_the_first_of_each_span_and_the_last():
    stage = noting(seen := [], steps=10)
    last = run(stage, [1, 4, 10, 11, 20, 45, 47])
    run(stage, [48], last, is_last=True)
    run(stage, [1, 2], run_id="another")
    assert seen == [1, 11, 45, 48, 1]


@pytest.mark.parametrize("stop", [1, 7, 13, 16])
@pytest.mark.parametrize("is_stored", [True, False], ids=["before the writer", "behind it"])
def test_a_resume_keeps_the_phase(stop, is_stored):
    steps, seen = range(1, 35, 3), []
    stopped = run(noting(seen, steps=10), [step for step in steps if step <= stop])
    stopped = stopped if is_stored else Checkpoint(stop)
    run(noting(seen, steps=10), [step for step in steps if step > stop], stopped)
    assert seen == [1, 13, 22, 31]


@pytest.mark.parametrize("preempted_at", [9, 12, 13])
def test_a_preempted_checkpoint_passes_and_shifts_nothing(tmp_path, preempted_at):
    def save():
        return every(CheckpointFileWriter(tmp_path, keep=None), steps=10)

    with save() as stage:
        run(stage, [preempted_at], run(stage, [1, 7]), is_preempted=True)
    with save() as stage:
        run(stage, [13, 19, 25], CheckpointFileReader(tmp_path).read())
    assert CheckpointFileReader(tmp_path).steps() == sorted({1, preempted_at, 13, 25})
    assert not CheckpointFileReader(tmp_path).read(13).is_preempted


def test_seconds_count_across_a_resume(monkeypatch):
    now, seen = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def slow(stage):
        return lambda checkpoint: now.insert(0, now[0] + 25) or stage(checkpoint)

    stopped = run(slow(noting(seen, seconds=60)), range(1, 6))
    now[0] += 1e6
    run(slow(noting(seen, seconds=60)), range(6, 10), stopped, elapsed_time=25)
    assert seen == [1, 4, 6, 9]  # At 0, 75, 125 and 200 seconds.


def test_two_with_the_same_span_do_not_take_each_others_turn():
    first, second = [], []

    def stages():
        return cb.serial(noting(first, steps=2), noting(second, steps=2))

    run(stages(), [3, 4], run(stages(), [1, 2]))
    assert first == second == [1, 3]


def test_the_stages_own_state_is_on_the_steps_that_it_skips():
    stage = every(lambda c: c.replace(stage_state={**c.stage_state, "ran": c.step}), steps=3)
    assert run(stage, range(1, 7), stage_state={"ran": 0}).stage_state["ran"] == 4


def test_it_enters_and_closes_its_stage(tmp_path):
    events = []

    class Closable:
        def __call__(self, checkpoint):
            return checkpoint

        def close(self):
            events.append("close")

    class Manager(Closable):
        def __enter__(self):
            events.append("enter")

        def __exit__(self, kind, *_):
            events.append(kind)

    every(Closable(), steps=1).close()
    with every(Closable(), steps=1):
        pass
    with pytest.raises(KeyError), cb.serial(every(cb.serial(Manager()), steps=1)):
        raise KeyError
    assert events == ["close", "close", "enter", KeyError]
    assert repr(every(abs, steps=5)) == "every(abs, steps=5)"


@pytest.mark.parametrize(
    ("stage", "spans", "message"),
    [
        (print, {}, "needs a span"),
        (print, {"steps": 0}, "steps must be"),
        (print, {"seconds": math.nan}, "seconds must be"),
        (print, {"seconds": "60"}, "seconds must be"),
        ([print], {"steps": 1}, "stage must be"),
    ],
)
def test_bad_arguments(stage, spans, message):
    with pytest.raises(ValueError, match=message):
        every(stage, **spans)
