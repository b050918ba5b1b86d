"""`Throughput` and `Profiler`."""

import jax
import pytest

from flax_extra.report import Profiler, Throughput
from flax_extra.state import Checkpoint, Interval
from tests.report.events import small_loop


def test_throughput_divides_by_the_elapsed_time():
    def figures(interval, **metrics):
        point = Checkpoint(1, elapsed_time=2.0, metrics={"train": metrics})
        return Throughput()(point.replace(interval=interval)).metrics["train"]

    assert figures(None) == {}
    assert figures(Interval(0, 10, None, 0.5)) == {
        "examples_per_second": 5,
        "data_wait_fraction": 0.25,
    }
    assert figures(Interval(0, 10, 80, 0), examples_per_second=1) == {
        "examples_per_second": 1,
        "terms_per_second": 40,
        "data_wait_fraction": 0,
    }


def test_throughput_in_a_loop():
    for point in map(Throughput(), small_loop(6, n_steps_per_checkpoint=5)):
        n_examples = point.metric("examples_per_second", "train") * point.elapsed_time
        assert n_examples == pytest.approx(8 * point.n_completed_steps)
        assert 0 <= point.metric("data_wait_fraction", "train") <= 1
    assert point.step == 6


def traced_marks(folder):
    (trace,) = folder.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    names = (event.name for plane in planes for line in plane.lines for event in line.events)
    return sorted(name for name in names if name.startswith("mark "))


def mark(step):
    with jax.profiler.TraceAnnotation(f"mark {step}"):
        pass


# JAX's reader of traces has types that Python warns of.
@pytest.mark.filterwarnings("ignore:builtin type:DeprecationWarning")
def test_the_profiler_traces_one_interval_and_is_closed_after_a_break(tmp_path):
    profiler = Profiler(tmp_path / "run", after_step=2)
    for point in small_loop(9, n_steps_per_checkpoint=2, on_step=lambda p: mark(p.step)):
        assert profiler(point) is point
    assert traced_marks(tmp_path / "run") == ["mark 4", "mark 5"]

    with Profiler(tmp_path / "left") as profiler:
        profiler(Checkpoint(1))
        mark(2)
    assert traced_marks(tmp_path / "left") == ["mark 2"]


def test_a_run_too_short_to_profile_says_so(tmp_path):
    profiler = Profiler(tmp_path, after_step=50)
    profiler(Checkpoint(60, is_last=True, is_preempted=True))
    with pytest.warns(UserWarning, match="ended at step 9.*after_step=50"):
        profiler(Checkpoint(9, is_last=True))
    assert not list(tmp_path.iterdir())
