"""The record that the regular writer keeps, as `read_runs` finds it."""

import argparse
import dataclasses
import getpass
import json
import math
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

from flax_extra import combinator as cb
from flax_extra.checkpoint import (
    Checkpoint,
    CheckpointFileReader,
    CheckpointFileWriter,
    LowestCheckpointFileWriter,
    _provenance,
    _record,
    read_runs,
)
from flax_extra.data import ArrayData
from flax_extra.report import History
from tests.checkpoint.samples import flip_bit
from tests.mounts import KINDS, killed_at_every_change, mounted
from tests.toys import LINEAR, arrays, linear_loop

pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:.* aside")


@pytest.fixture(autouse=True)
def short_pages(monkeypatch):
    monkeypatch.setattr(_record, "_ROWS_A_PAGE", 2)


def scored(step, score=None, run="a", **fields):
    metrics = {"eval": {"score": float(step) if score is None else score}}
    return Checkpoint(step, **{"n_completed_steps": 1, "metrics": metrics, **fields}, run_id=run)


def save(folder, *checkpoints, **options):
    with CheckpointFileWriter(folder, **{"keep": 1, **options}) as write:
        for checkpoint in checkpoints:
            write(scored(checkpoint) if isinstance(checkpoint, int) else checkpoint)


def scores(folder):
    history = read_runs(folder).history()
    return list(zip(history["step"], history["eval/score"], strict=True))


def starts(folder):
    files = sorted(folder.glob("record/start-*.json"))
    return [json.loads(file.read_text())["content"] for file in files]


@pytest.mark.slow
@pytest.mark.parametrize("background", [False, True])
def test_a_loop_that_resumes_and_rolls_back_is_recorded_as_history_has_it(tmp_path, background):
    history = History()
    for n_steps in (4, 9):
        reader = CheckpointFileReader(tmp_path, LINEAR.init)
        data = ArrayData(*arrays(8), 4)
        loop = linear_loop(data, reader, n_steps=n_steps, n_steps_per_checkpoint=2)
        writer = CheckpointFileWriter(tmp_path, keep=1, background=background)
        seen = []
        with cb.serial(history, writer) as stages:
            for checkpoint in map(stages, loop):
                seen.append(checkpoint)
                if [c.step for c in seen] == [5, 7, 9]:
                    loop.continue_from(seen[0])
    assert [row["step"] for row in history.rows] == [1, 3, 4, 5, 7, 9]
    assert read_runs(tmp_path).history().drop(columns="run").to_dict("records") == history.rows
    assert [start["devices"] for start in starts(tmp_path)] == [
        {jax.devices()[0].device_kind: 1}
    ] * 2


def test_a_rollback_drops_the_rows_and_the_last_values_that_it_abandons(tmp_path):
    rare = [scored(1).with_metrics("test", {"a": 1}), scored(4).with_metrics("test", {"a": 4})]
    save(tmp_path, rare[0], 2, 3, rare[1], 5, 6, 7)
    assert next(iter(read_runs(tmp_path))).metrics == {"eval/score": 7, "test/a": 4}
    save(tmp_path, scored(5, -5, n_completed_steps=2))
    assert scores(tmp_path) == [(1, 1), (2, 2), (3, 3), (5, -5)]
    assert next(iter(read_runs(tmp_path))).metrics == {"eval/score": -5, "test/a": 1}


def test_a_step_that_comes_again_adds_to_its_row(tmp_path):
    with_array = {"eval": {"score": 2.0, "confusion": np.eye(2)}}
    save(tmp_path, 1, scored(2, math.nan, is_preempted=True).with_metrics("train", {"loss": 0.5}))
    assert next(iter(read_runs(tmp_path))).metrics["eval/score"] == 1
    save(tmp_path, scored(2, metrics=with_array, repeat_reason="unfinished"))
    save(tmp_path, scored(2, metrics={"test": {"score": math.inf}}, repeat_reason="ended"))
    row = {"step": 2, "eval/score": 2, "train/loss": 0.5, "test/score": math.inf}
    assert read_runs(tmp_path).history().drop(columns="run").to_dict("records")[1:] == [row]


def test_a_refused_save_records_nothing(tmp_path):
    save(tmp_path, 1, 2)
    with pytest.raises(FileExistsError):
        save(tmp_path, scored(1, run="b"), overwrite=False)
    with pytest.raises(ValueError, match="not finite"):
        save(tmp_path, scored(1, run="b", model_params={"w": math.nan}))
    assert scores(tmp_path) == [(1, 1), (2, 2)]
    assert len(starts(tmp_path)) == 1


@pytest.mark.parametrize("before", ["nothing", "a best writer", "deleting the steps"])
def test_a_new_run_sets_the_record_aside(tmp_path, capsys, before):
    save(tmp_path, 1, 2, 3, settings={"rate": 1})
    if before == "a best writer":
        LowestCheckpointFileWriter(tmp_path, "score")(scored(1, run="b"))
    if before == "deleting the steps":
        shutil.rmtree(tmp_path / "3")
    save(tmp_path, scored(1, 9, run="b"), settings={"rate": 2})
    table = read_runs(tmp_path, tmp_path / "set-aside/*").history()
    assert table[["step", "rate"]].values.tolist() == [[1, 2], [1, 1], [2, 1], [3, 1]]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("kind", KINDS)
def test_restarts_on_a_mount(tmp_path, kind):
    for step in (1, 2, 3, 2):
        with mounted(tmp_path / "run", kind, host=step):
            save(tmp_path / "run", step)
            assert scores(tmp_path / "run") == [(n, n) for n in range(1, step + 1)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("event", ["a step", "a rollback", "a new run"])
def test_after_any_kill_each_step_is_there_once(tmp_path, kind, event):
    folder = tmp_path / "run"
    save(folder, 1, 2, 3, keep=None)
    step, run = {"a step": (4, "a"), "a rollback": (2, "a"), "a new run": (1, "b")}[event]
    old = [(1, 1), (2, 2), (3, 3)]
    new = [*old[: step - 1], (step, 0)]

    def action():
        save(folder, scored(step, 0, run), keep=None)

    for _ in killed_at_every_change(folder, kind, action, stride=5):
        if run == "a":
            found = scores(folder)
            assert found in (new, old[: len(found)])
            assert found[-1][0] >= CheckpointFileReader(folder).steps()[-1]
        action()
        assert scores(folder) == new
        if run == "b":
            assert old in [scores(aside.parent) for aside in folder.glob("set-aside/*/record")]


def test_a_save_and_a_resume_touch_as_many_files_at_any_length(tmp_path):
    def n_opened(step):
        with mounted(tmp_path / "run", "gcsfuse") as mount:
            save(tmp_path / "run", step)
            read_runs(tmp_path / "run")
        return sum(name == "open" and "/record/" in path for name, path in mount.operations)

    save(tmp_path / "run", 1, 2, 3)
    early = n_opened(4)
    save(tmp_path / "run", *range(5, 12))
    assert n_opened(12) == early
    assert max(file.stat().st_size for file in tmp_path.glob("run/record/metrics-*")) < 300


def test_damage_costs_only_its_own_rows(tmp_path):
    save(tmp_path, 1, 2, 3, 4, 5, 6, settings={"rate": 1})
    flip_bit(tmp_path / "record/metrics-000003.json")
    with pytest.warns(UserWarning, match="metrics-000003.json fails its checksum"):
        save(tmp_path, 7)
    assert [step for step, _ in scores(tmp_path)] == [1, 2, 3, 4, 6, 7]  # Step 6 was kept.
    (tmp_path / "record/metrics-000001.json").unlink()
    with pytest.warns(UserWarning, match="metrics-000001.json is missing"):
        assert [step for step, _ in scores(tmp_path)] == [3, 4, 6, 7]


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_a_folder_of_an_earlier_release_is_a_run_and_goes_on(tmp_path, capsys, name):
    stored = next((Path(__file__).parent / name).rglob("checkpoint.json"))
    source = next(p for p in stored.parents[1:] if not p.name.startswith(("lowest", "highest")))
    folder = shutil.copytree(source, tmp_path / "run")
    reader = CheckpointFileReader(folder)
    steps, last = reader.steps(), reader.read()
    [run] = read_runs(folder)
    assert (run.step, run.settings, run.metrics) == (last.step, {}, last.flat_metrics)
    assert read_runs(folder).history()["step"].tolist() == steps

    save(folder, scored(last.step + 1, run=last.run_id), settings={"rate": 1})
    assert read_runs(folder).history()["step"].tolist() == [*steps, last.step + 1]
    assert capsys.readouterr().err == ""


@dataclasses.dataclass
class Config:
    widths: tuple = (4, 4)
    clip: float = math.nan
    optimizer: dict = dataclasses.field(default_factory=lambda: {"rate": np.float32(0.5)})


def test_a_resume_names_each_changed_setting_and_no_other(tmp_path, capsys):
    save(tmp_path, 1, settings=Config())
    save(tmp_path, 2, settings=argparse.Namespace(**vars(Config(widths=[4, 4]))))
    save(tmp_path, 3)
    assert capsys.readouterr() == ("", "")
    save(tmp_path, 4, 5, settings={"widths": [4, 4], "optimizer": {"rate": 0.25}, "tag": "\x1b[2J"})
    assert capsys.readouterr().err.splitlines()[1:] == [
        "  clip was nan, and is gone",
        "  optimizer.rate was 0.5, and is now 0.25",
        "  tag is new, and is '\\x1b[2J'",
    ]
    assert read_runs(tmp_path).history()["optimizer.rate"].tolist() == [0.5] * 3 + [0.25] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([1], "settings must be a dict"),
        ({"model": {"activation": math.tanh}}, r"settings\['model'\]\['activation'\] is tanh"),
        ({"weights": np.ones(3)}, r"settings\['weights'\]"),
    ],
)
def test_settings_that_are_no_json_are_refused_at_once(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        CheckpointFileWriter(tmp_path, settings=settings)


def test_the_scripts_commit_is_recorded_and_nothing_private(tmp_path, monkeypatch):
    if not shutil.which("git"):
        pytest.skip("needs git")

    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", "-C", tmp_path, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def start(step, script):
        _provenance._git_state.cache_clear()  # As in a new process.
        monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__=script))
        paths = {"data": tmp_path / "a/set", "other": str(tmp_path / "b/set"), "home": Path.home()}
        paths["inner"] = f"--data={paths['data']} --ratio 1 / 2"
        save(tmp_path / "run", step, settings={**paths, "relative": Path("a/set"), "mark": "/"})

    monkeypatch.setattr(sys, "argv", ["train.py", "--key=hidden"])
    monkeypatch.setenv("SOME_KEY", "hidden")
    script = tmp_path / "train.py"
    script.touch()
    git("init")
    start(1, script)
    git("add", script)
    git("commit", "--no-gpg-sign", "-m", "First")
    start(2, script)
    start(3, shutil.copy(script, tmp_path / "untracked.py"))
    script.write_text("edited")
    start(4, script)

    states = [{"commit": git("rev-parse", "HEAD"), "dirty": dirty} for dirty in (False, True, True)]
    found = starts(tmp_path / "run")
    assert [start["git"] for start in found] == [None, *states]
    assert found[0]["versions"]["jax"] == jax.__version__
    settings = found[0]["settings"]
    assert (settings["relative"], settings["mark"]) == ("a/set", "/")
    assert settings["data"].startswith(".../set#")
    assert settings["data"] != settings["other"]
    assert settings["inner"] == f"--data={settings['data']} --ratio 1 / 2"
    for private in ("hidden", tmp_path.name, f"/{getpass.getuser()}", f'"{os.uname().nodename}"'):
        assert private not in json.dumps(found)
