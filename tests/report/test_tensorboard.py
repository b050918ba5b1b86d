"""`SummaryWriter`, as TensorBoard's own readers see it."""

import io
import math
import time

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util import tensor_util

from flax_extra.checkpoint import Checkpoint, SummaryWriter


def scalars(folder):
    events = event_accumulator.EventAccumulator(str(folder)).Reload()
    return {t: [(e.step, e.value) for e in events.Scalars(t)] for t in events.Tags()["scalars"]}


def losses(folder):
    """Returns the curve, on which both readers must agree."""
    events = plugin_event_accumulator.EventAccumulator(str(folder)).Reload().Tensors("train/loss")
    curve = [(event.step, tensor_util.make_ndarray(event.tensor_proto).item()) for event in events]
    assert curve == scalars(folder)["train/loss"]
    return curve


def write_run(writer, steps, loss, after=0, run="a"):
    for step in steps:
        metrics = {"train": {"loss": loss}}
        writer(Checkpoint(step, n_completed_steps=step - after, metrics=metrics, run_id=run))
        after = step


def test_every_metric_is_there_as_soon_as_the_stage_returns(tmp_path):
    values = {"a b": 1.0, "a_b": 2.0, "../top/5": 3.0, "précision": math.inf, "huge": 1e300}
    writer = SummaryWriter(tmp_path)
    for step in (1, 2):
        checkpoint = Checkpoint(step).with_metrics("eval", values)
        assert writer(checkpoint) is checkpoint
        assert {tag: curve[-1] for tag, curve in scalars(tmp_path).items()} == {
            f"eval/{name}": (step, value) for name, value in {**values, "huge": math.inf}.items()
        }


@pytest.mark.parametrize("same_writer", [False, True])
@pytest.mark.parametrize("repeated", [[11, 16], [8, 13], [13]])
def test_a_resume_shows_each_step_once(tmp_path, same_writer, repeated):
    writer = SummaryWriter(tmp_path)
    write_run(writer, [1, 6, 11, 16], 1.0)
    write_run(writer if same_writer else SummaryWriter(tmp_path), repeated, 2.0, after=6)
    assert losses(tmp_path) == [(1, 1), (6, 1), *((step, 2) for step in repeated)]


def test_a_new_run_replaces_the_curves(tmp_path):
    write_run(SummaryWriter(tmp_path), [1, 6], 1.0)
    write_run(SummaryWriter(tmp_path), [1], 2.0, run="b")
    assert losses(tmp_path) == [(1, 2)]


def test_many_writers_in_one_second_and_a_clock_that_goes_back(tmp_path, monkeypatch):
    for step in range(1, 13):
        monkeypatch.setattr(time, "time", lambda step=step: 2e9 - step // 6)
        with SummaryWriter(tmp_path) as writer:
            write_run(writer, [step], step, after=step - 1)
    assert losses(tmp_path) == [(step, step) for step in range(1, 13)]


def test_a_record_cut_short_by_a_kill_hides_nothing_later(tmp_path):
    write_run(SummaryWriter(tmp_path), [1, 2], 1.0)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-5])
    write_run(SummaryWriter(tmp_path), [2, 3], 2.0, after=1)
    assert losses(tmp_path) == [(1, 1), (2, 2), (3, 2)]


def test_a_home_path_and_use_after_closing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with SummaryWriter("~/a b/é") as writer:
        write_run(writer, [1], 1.0)
    write_run(writer, [2], 1.0, after=1)
    assert losses(tmp_path / "a b" / "é") == [(1, 1), (2, 1)]


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="could not write the events of step 1"):
        write_run(SummaryWriter(tmp_path / "file"), [1], 1.0)


def test_text_images_and_histograms(tmp_path):
    writer, point = SummaryWriter(tmp_path), Checkpoint(3, metrics={"train": {"loss": 1.0}})
    weights = np.append(np.arange(60.0), np.nan)
    writer.text("settings", "rate: 0.1 é")
    writer.image("grey", jnp.array([[0, 0.2, 7, np.nan]]), point)
    writer(point)
    batch = np.arange(3 * 2 * 4 * 3).reshape(3, 2, 4, 3)
    writer.image("batch", batch, point)
    writer.histogram("w", {"a": {"kernel": weights, "bias": jnp.ones(2, "bfloat16")}}, point)
    writer.histogram("list", [1, 2.0], point)

    events = event_accumulator.EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    (text,) = events.Tensors("settings")
    assert (text.step, text.tensor_proto.string_val) == (0, ["rate: 0.1 é".encode()])
    assert events.SummaryMetadata("settings").plugin_data.plugin_name == "text"
    grey, grid = (
        np.asarray(Image.open(io.BytesIO(image.encoded_image_string)))
        for tag in ("grey", "batch")
        for image in events.Images(tag)
    )
    assert grey.tolist() == [[0, 51, 255, 0]]
    expected = np.vstack([np.hstack(batch[:2]), np.hstack([batch[2], 0 * batch[2]])])
    np.testing.assert_array_equal(grid, expected)
    ((_, step, kernel),) = (vars(e).values() for e in events.Histograms("w/a/kernel"))
    assert (step, kernel.num, kernel.max, kernel.sum, kernel.bucket) == (3, 60, 59, 1770, [2] * 30)
    assert events.Histograms("w/a/bias")[0].histogram_value.bucket == [2]
    assert events.Histograms("list")[0].histogram_value.sum == 3
    assert losses(tmp_path) == [(3, 1)]


@pytest.mark.parametrize("same_writer", [False, True])
def test_a_preempted_step_that_comes_again_is_shown_once(tmp_path, same_writer):
    writer = SummaryWriter(tmp_path)
    write_run(writer, [1], 1.0)
    point = Checkpoint(6, n_completed_steps=5, metrics={"train": {"loss": 2.0}}, run_id="a")
    writer(point.with_metrics("eval", {"a": math.nan}).replace(is_preempted=True))
    assert "eval/a" not in scalars(tmp_path)
    writer = writer if same_writer else SummaryWriter(tmp_path)
    writer.text("sample", "words", point)
    writer(point.with_metrics("eval", {"a": 3.0}))
    assert (losses(tmp_path), scalars(tmp_path)["eval/a"]) == ([(1, 1), (6, 2)], [(6, 3)])
    events = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Tensors("sample")] == [6]


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("text", ("a", {"rate": 1}), "text must be a string"),
        ("text", ("a", "b", 5), "pass the checkpoint itself"),
        ("image", ("a", np.ones((5, 8, 8))), r"\(5, 8, 8\): for a batch of grey"),
        ("histogram", (Checkpoint(1), [1]), "tag must be a name"),
    ],
)
def test_bad_summaries(tmp_path, method, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(SummaryWriter(tmp_path), method)(*arguments)
