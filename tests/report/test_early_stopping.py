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
