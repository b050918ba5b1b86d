import math

import pytest

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.report import EarlyStopping
from tests.report.events import MODEL, checkpoint, small_loop


def stops_at(values, **options):
    stopping = EarlyStopping("score", **options)
    for step, value in enumerate(values, start=1):
        stopping(checkpoint(step, eval={"score": value}))
        if stopping.should_stop:
            return step
    return None


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([3, 2, 2, 2, 1], {"mode": "min", "patience": 2}, 4),
        ([3, 4, 2, 4, 1], {"mode": "min", "patience": 2}, None),
        ([1, 2, 1, 1, 3], {"mode": "max", "patience": 2}, 4),
        ([3, 2, 2], {"mode": "min", "patience": 0}, 3),
        ([3, 2.9, 2.8], {"mode": "min", "patience": 2, "min_delta": 0.5}, 3),
        ([3, 2.7, 2.4, 2.3], {"mode": "min", "patience": 2, "min_delta": 0.5}, None),
        ([math.nan, 3, math.nan, -math.inf], {"mode": "min", "patience": 2}, 4),
    ],
)
def test_when_it_stops(values, options, expected):
    assert stops_at(values, **options) == expected


def test_patience_survives_a_resume(tmp_path):
    def run(n_steps):
        stopping = EarlyStopping("score", mode="min", patience=3)
        init = CheckpointFileReader(tmp_path, MODEL.init)
        with CheckpointFileWriter(tmp_path) as writer:
            for point in small_loop(n_steps, init):
                writer(stopping(point.with_metrics("eval", {"score": point.step})))
                if stopping.should_stop:
                    break
        return point.step, stopping.should_stop, stopping.best_step

    assert run(2) == (2, False, 1)
    assert run(100) == (4, True, 1)
    assert run(100) == (4, True, 1)  # It has stopped, and trains no further.


def test_another_run_starts_afresh():
    stopping = EarlyStopping("score", mode="min", patience=1)
    stopping(checkpoint(1, eval={"score": 0.0}).replace(run_id="first"))
    stopping(checkpoint(2, eval={"score": 5.0}).replace(run_id="second"))
    assert (stopping.should_stop, stopping.best_metric) == (False, 5.0)


def test_an_unknown_metric_lists_the_known():
    with pytest.raises(ValueError, match=r"no metric eval/los .*train/loss"):
        EarlyStopping("los", mode="min", patience=1)(checkpoint(1, train={"loss": 1.0}))


@pytest.mark.parametrize("bad", [{"mode": "low"}, {"patience": -1}, {"min_delta": math.nan}])
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        EarlyStopping("loss", **{"mode": "min", "patience": 1, **bad})


def scored(step, value, state=None, **fields):
    return checkpoint(step, eval={"score": value}).replace(stage_state=state or {}, **fields)


def test_preemptions_do_not_move_the_stop():
    """Each checkpoint meets a new stage, which has only what the one before it stored."""
    state, stops = {}, []
    events = [(1, 1.0), (4, None), (11, None), (11, 2.0), (11, 2.0), (15, None), (21, 3.0)]
    for step, value in events:
        stopping = EarlyStopping("score", mode="min", patience=2)
        point = scored(step, value or math.nan, state, is_preempted=value is None)
        state = stopping(point).stage_state
        stops.append(stopping.should_stop)
    assert stops == [False] * 6 + [True]
    assert "best 1 at step 1, 2 of 2" in repr(stopping)


def test_a_preempted_checkpoint_needs_no_metric_and_its_value_never_wins():
    stopping = EarlyStopping("score", mode="min", patience=1)
    stopping(scored(1, 1.0))
    before = repr(stopping)
    assert not stopping(checkpoint(2).replace(is_preempted=True)).should_stop
    assert not stopping(scored(3, 0.0, is_preempted=True)).should_stop
    assert repr(stopping) == before


@pytest.mark.parametrize(("patience", "stays"), [(1, True), (2, False)])
def test_a_stopped_run_stays_stopped_unless_it_gets_more_patience(patience, stays):
    first = EarlyStopping("score", mode="min", patience=1)
    first(scored(1, 1.0))
    stopped = first(scored(2, 2.0))
    assert stopped.should_stop
    resumed = EarlyStopping("score", mode="min", patience=patience)
    for point in scored(2, 2.0, stopped.stage_state), scored(3, 0.5, stopped.stage_state):
        assert resumed(point).should_stop == resumed.should_stop == stays
    assert resumed.best_step == (1 if stays else 3)
