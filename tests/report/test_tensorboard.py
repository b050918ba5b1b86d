"""`SummaryWriter`, as TensorBoard's own readers see it."""

import io
import math
import shutil
import subprocess
import time
from pathlib import Path

import grpc
import jax.numpy as jnp
import numpy as np
import pytest
import tensorboard_data_server
from PIL import Image
from tensorboard import context
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.data import grpc_provider
from tensorboard.util import tensor_util

from flax_extra.checkpoint import Checkpoint, SummaryWriter
from tests.mounts import KINDS, killed_at_every_change, mounted
from tests.report.events import trained
from tests.report.visdom_server import eventually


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


def test_a_rollback_hides_a_step_that_the_run_does_not_report_again(tmp_path):
    writer = SummaryWriter(tmp_path)
    write_run(writer, [1, 6, 8], 1.0)
    write_run(writer, [11], 2.0, after=6)
    assert losses(tmp_path) == [(1, 1), (6, 1), (11, 2)]


def test_events_of_the_last_release_are_continued(tmp_path):
    shutil.copytree(Path(__file__).parent / "released" / "logs", tmp_path, dirs_exist_ok=True)
    before = losses(tmp_path)
    SummaryWriter(tmp_path)(Checkpoint(1).with_metrics("test", {"a": 1}))
    assert losses(tmp_path) == before
    write_run(SummaryWriter(tmp_path), [7, 10], 2.0, after=4)
    assert losses(tmp_path) == [*before[:2], (7, 2), (10, 2)]


def evaluate_during_training(folder):
    """Trains to step 5, while another writer evaluates earlier steps, and not in their order."""
    trainer = SummaryWriter(folder)
    for step in (1, 2, 3, 4):
        trainer(trained(step, eval={"a": 1}))
        trainer.text("sample", "words", trained(step))
    evaluator = SummaryWriter(folder)
    for step in (3, 1, 2, 2):
        evaluator(trained(step, test={"a": step}))
    evaluator(trained(2, eval={"a": 2}))
    trainer(trained(5, eval={"a": 1}))
    return {
        "train/seconds_per_step": [(step, 1 + step / 1024) for step in range(1, 6)],
        "train/loss": [(step, 1) for step in range(1, 6)],
        "eval/a": [(1, 1), (2, 2), (3, 1), (4, 1), (5, 1)],
        "test/a": [(1, 1), (2, 2), (3, 3)],
    }


def test_evaluations_in_any_order_during_training(tmp_path):
    expected = evaluate_during_training(tmp_path)
    assert scalars(tmp_path) == expected
    assert losses(tmp_path) == expected["train/loss"]
    events = plugin_event_accumulator.EventAccumulator(str(tmp_path), {"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("sample")] == [1, 2, 3, 4]


@pytest.mark.slow
def test_tensorboards_fast_reader_shows_the_same(tmp_path):
    """The default reader ignores restart marks, and cuts each curve where a step goes back."""
    binary = tensorboard_data_server.server_binary()
    if binary is None:
        pytest.skip("TensorBoard has no fast reader on this platform")
    expected = evaluate_during_training(tmp_path / "logs")
    port_file = tmp_path / "port"
    options = ["--logdir", tmp_path / "logs", "--port-file", port_file, "--die-after-stdin"]
    command = [binary, "--host", "127.0.0.1", "--port", "0", "--reload", "once", *options]

    def shown():
        runs = provider.read_scalars(
            context.RequestContext(), experiment_id="", plugin_name="scalars", downsample=100
        )
        return {tag: [(p.step, p.value) for p in curve] for tag, curve in runs.get(".", {}).items()}

    with subprocess.Popen(command, stdin=subprocess.PIPE):
        eventually(lambda: port_file.exists() and port_file.read_text().endswith("\n"))
        address = f"127.0.0.1:{int(port_file.read_text())}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            provider = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel))
            eventually(lambda: 5 in dict(shown().get("eval/a", [])))
            assert shown() == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_loses_no_more_than_the_checkpoint_under_way(tmp_path, kind):
    folder = tmp_path / "mount" / "logs"
    with mounted(folder.parent, kind):
        write_run(SummaryWriter(folder), [1, 2], 1.0)
    done = []

    def action():
        done.clear()
        writer = SummaryWriter(folder)
        for step in (3, 4, 5):
            writer(trained(step))
            done.append((step, 1))

    for _ in killed_at_every_change(folder.parent, kind, action):
        kept = [(1, 1), (2, 1), *done]
        assert losses(folder)[: len(kept)] == kept
        SummaryWriter(folder)(trained(len(kept), attempt=2))
        assert losses(folder) == [*kept[:-1], (len(kept), 2)]
    assert len(done) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_later_evaluation_on_a_mount(tmp_path, kind):
    with mounted(tmp_path / "mount", kind) as mount:
        expected = evaluate_during_training(mount.folder)
        mount.kill()
    assert scalars(mount.folder) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_neither_a_write_nor_a_resume_does_more_in_a_longer_log(tmp_path, kind):
    def n_operations(action):
        mount.operations.clear()
        action()
        return len(mount.operations)

    with mounted(tmp_path / "mount", kind) as mount:
        writer = SummaryWriter(mount.folder)
        counts = [n_operations(lambda n=n: writer(trained(n))) for n in range(1, 41)]
        assert counts[-1] == counts[1]
        assert "list" not in dict(mount.operations)
        n_operations(lambda: SummaryWriter(mount.folder)(trained(41)))
        assert len({path for name, path in mount.operations if name == "open"}) <= 3
