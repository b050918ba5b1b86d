"""Every reporter behind a real loop, which is rolled back, resumed and evaluated afterwards."""

from pathlib import Path

import pytest

from flax_extra import combinator as cb
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter, SummaryWriter
from flax_extra.report import History, LivePlot
from flax_extra.state import Checkpoint
from tests.report.events import MODEL, small_loop
from tests.report.test_history_files import column, set_aside
from tests.report.test_tensorboard import scalars


def drawn(plot):
    (axes,) = plot.figure().axes
    return {line.get_label(): list(line.get_xdata()) for line in axes.lines}


def logged(folder):
    return {tag: [step for step, _ in curve] for tag, curve in scalars(folder).items()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The checkpoints of steps 1, 4, 7 and 8, and of 7 and 10 after a rollback to step 4."""
    folder = tmp_path_factory.mktemp("run")
    loop = small_loop(8, n_steps_per_checkpoint=3)
    points = list(loop)
    loop.continue_from(points[1])
    loop.n_steps = 10
    points += loop
    with CheckpointFileWriter(folder) as write:
        write(points[1])
    return points, CheckpointFileReader(folder).read()


@pytest.mark.parametrize("is_stored", [False, True], ids=["held", "stored"])
@pytest.mark.parametrize("same_reporters", [False, True])
@pytest.mark.parametrize("group", ["test", "eval"])
def test_it_adds_to_its_step_and_hides_nothing(run, tmp_path, group, same_reporters, is_stored):
    points, stored = run
    history = History()
    plot = LivePlot("loss")
    writer = SummaryWriter(tmp_path)
    path = tmp_path / "history.csv"
    for point in points:
        cb.serial(history, plot, writer)(point.with_metrics("eval", {"loss": 1}))
        history.to_csv(path)
    if not same_reporters:
        history = History()
        writer = SummaryWriter(tmp_path)
    point = stored if is_stored else points[1]
    cb.serial(history, plot, writer)(point.with_metrics(group, {"loss": 2}))
    history.to_csv(path)

    steps = [1, 4, 7, 10]
    expected = {"train": steps, "eval": steps} | ({"test": [4]} if group == "test" else {})
    assert drawn(plot) == expected
    assert {name: logged(tmp_path)[f"{name}/loss"] for name in expected} == expected
    assert dict(scalars(tmp_path)[f"{group}/loss"])[4] == 2
    assert column(path) == steps
    assert column(path, f"{group}/loss") == (
        [1, 2, 1, 1] if group == "eval" else [None, 2, None, None]
    )


def test_a_kept_checkpoint_that_was_never_reported_is_no_rollback(run, tmp_path):
    points, _ = run
    history = History()
    plot = LivePlot("loss")
    stages = cb.serial(history, plot, SummaryWriter(tmp_path))
    for point in points[-1], points[0], points[1]:
        stages(point)
    assert [row["step"] for row in history.rows] == [1, 4, 10]
    assert drawn(plot)["train"] == logged(tmp_path)["train/loss"] == [1, 4, 10]


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_a_checkpoint_of_an_earlier_release_hides_nothing(tmp_path, name):
    stored = CheckpointFileReader(Path(__file__).parents[1] / "checkpoint" / name).read()
    later = stored.step + 5
    writer = SummaryWriter(tmp_path)
    writer(Checkpoint(later, metrics=stored.metrics))
    writer(stored.with_metrics("test", {"loss": 2}))
    assert logged(tmp_path)["eval/top/1"] == [stored.step, later]


@pytest.mark.slow
def test_a_history_of_single_steps_knows_its_run(tmp_path):
    def train(folder, n_steps, is_reported=True):
        history = History()
        loop = small_loop(n_steps, CheckpointFileReader(folder, MODEL.init), on_step=history)
        with CheckpointFileWriter(folder) as write:
            write(list(loop)[-1])
        if is_reported:
            history.to_csv(path)

    path = tmp_path / "history.csv"
    train(tmp_path / "a", 2)
    train(tmp_path / "a", 4)
    train(tmp_path / "b", 2, is_reported=False)
    train(tmp_path / "b", 3)
    assert [column(file) for file in (path, *set_aside(path))] == [[3], [1, 2, 3, 4]]
