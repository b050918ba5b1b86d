"""Runs side by side: `read_runs`, and the command that prints them."""

import io
import json
import math
import runpy
import shutil
import sys

import numpy as np
import pytest

from flax_extra.checkpoint import Checkpoint, CheckpointFileWriter, _orbax, read_runs
from flax_extra.cli import main
from tests.checkpoint.samples import files, sample
from tests.toys import ROOT

pytest.importorskip("pandas")
pytest.importorskip("matplotlib")

MARKUP = "<b>$\\nocommand{$</b>\x1b[2J\n"


def save(folder, losses, **settings):
    with CheckpointFileWriter(folder, keep=1, settings=settings) as write:
        for step, loss in losses.items():
            write(Checkpoint(step, n_completed_steps=1).with_metrics("eval", {"loss": loss}))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    parent = tmp_path_factory.mktemp("sweep")
    save(parent / "run1", {1: 4, 3: 2, 5: 1}, rate=0.1, seed=0, width=8)
    save(parent / "run2", {1: 6, 2: 5, 3: 4}, rate=0.1, seed=1, width=8)  # It stopped early.
    save(parent / "run10", {1: 9, 3: math.nan}, rate=0.02, seed=0, width=8)
    (parent / "sweep.log").touch()
    return parent


def command(capsys, *arguments):
    assert main(["runs", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_the_table_has_a_row_a_run(sweep):
    runs = read_runs(f"{sweep}/*")
    table = runs.to_pandas()
    assert list(table) == ["run", "step", "rate", "seed", "width", "eval/loss"]
    assert table.fillna(-1).values.tolist() == [
        ["run1", 5, 0.1, 0, 8, 1],
        ["run2", 3, 0.1, 1, 8, 4],
        ["run10", 3, 0.02, 0, 8, -1],
    ]
    assert list(runs.history()) == list(table)
    assert runs.history().groupby("seed")["step"].agg(list).tolist() == [[1, 3, 5, 1, 3], [1, 2, 3]]
    assert [run.folder for run in read_runs([sweep / "run2"], sweep / "run[12]")] == [
        sweep / "run2",
        sweep / "run1",
    ]
    with pytest.raises(FileNotFoundError, match="no folder matches"):
        read_runs(sweep / "absent*")


def test_no_array_is_read_and_no_name_hides_a_column(tmp_path, monkeypatch):
    settings = {"step": 7, "run": "x", "eval/score": 0}
    CheckpointFileWriter(tmp_path / "a[1]", settings=settings)(sample(2))
    monkeypatch.delattr(_orbax, "restore")
    [row] = read_runs(tmp_path / "a[1]").to_pandas().to_dict("records")
    renamed = {f"settings.{name}": value for name, value in settings.items()}
    assert row == {"run": "a[1]", "step": 2, "eval/score": 1, **renamed}


def test_the_plot_has_each_groups_mean_and_spread(sweep):
    runs = read_runs(f"{sweep}/*")
    figure = runs.plot("eval/loss", by="rate")
    assert [text.get_text() for text in figure.legends[0].texts] == ["rate=0.02", "rate=0.1"]
    diverged, mean = figure.axes[0].lines
    np.testing.assert_array_equal(diverged.get_ydata(), [9, math.nan])
    assert mean.get_xydata().tolist() == [[1, 5], [2, 4], [3, 3], [5, 1]]
    [band] = figure.axes[0].collections
    assert {y for x, y in band.get_paths()[0].vertices if x == 1} == {4, 6}
    assert len(runs.plot("eval/loss", by=["rate", "seed"]).axes[0].lines) == 3
    with pytest.raises(ValueError, match="'eval/loss'"):
        runs.plot("loss")
    with pytest.raises(ValueError, match=r"'lr'.*'rate'"):
        runs.plot("eval/loss", by="lr")


def test_damaged_and_foreign_folders_are_named_and_the_rest_are_read(sweep, tmp_path):
    for name in ("good", "ruined", "no-record", "bad-step", "later"):
        shutil.copytree(sweep / "run1", tmp_path / name)
    for file in [*files(tmp_path / "ruined"), *files(tmp_path / "no-record/record")]:
        file.write_bytes(b"\xff[")
    (tmp_path / "bad-step/5/checkpoint.json").write_text("{}")
    page = tmp_path / "later/record/metrics-000001.json"
    page.write_text(page.read_text().replace('"format": 1', '"format": 2'))
    (tmp_path / "photos/2024").mkdir(parents=True)
    (tmp_path / "photos/record").write_text("of something else")

    with pytest.warns(UserWarning, match=str(tmp_path)) as caught:
        runs = read_runs(tmp_path / "*")
    assert [(run.name, run.step) for run in runs] == [
        ("bad-step", 5),
        ("good", 5),
        ("no-record", 5),
    ]
    named = {str(w.message).removeprefix(f"{tmp_path}/").split()[0] for w in caught}
    assert named == {"ruined", "no-record", "bad-step", "later", "photos"}


def test_settings_stay_text(tmp_path, capsys):
    for name in ("a", "\x1b[1m"):
        save(tmp_path / name, {1: 1}, **{MARKUP: MARKUP + name})
    runs = read_runs(tmp_path / "*")
    assert runs.to_pandas()[MARKUP].tolist() == [MARKUP + "\x1b[1m", MARKUP + "a"]
    assert "<b>" not in runs._repr_html_()
    for text in repr(runs), command(capsys, tmp_path / "*"), command(capsys, tmp_path / "a"):
        assert "\x1b" not in text
        assert "</b>\\x1b[2J\\na" in text
    runs.plot("eval/loss", by=MARKUP).savefig(io.BytesIO(), dpi=20)  # As TeX, it would raise.


def test_the_command_lists_and_compares(sweep, capsys):
    lines = [line.split() for line in command(capsys, f"{sweep}/*").splitlines()]
    assert lines[0] == ["run", "step", "rate", "seed", "width", "eval/loss"]
    assert lines[3] == ["run10", "3", "0.02", "0", "8", "nan"]
    header = command(capsys, sweep / "run1", sweep / "run2", "--diff").splitlines()[0]
    assert header.split() == ["run", "step", "seed", "eval/loss"]
    row = {"run": "run10", "step": 3, "rate": 0.02, "seed": 0, "width": 8, "eval/loss": None}
    assert json.loads(command(capsys, *sorted(sweep.iterdir()), "--json"))[1] == row


def test_the_command_shows_one_runs_record(tmp_path, capsys):
    save(tmp_path, {1: 0.75}, rate=0.1, width=8)
    save(tmp_path, {2: 0.25}, rate=0.2, width=8)
    _, first, second, history = command(capsys, tmp_path).split("\n\n")
    assert {"settings.width", "versions.jax", "time"} <= set(first.split())
    assert "settings.rate  0.2" in second
    assert "width" not in second + command(capsys, tmp_path, "--diff")
    assert history.split() == ["step", "eval/loss", "1", "0.75", "2", "0.25"]
    [run] = json.loads(command(capsys, tmp_path, "--json"))
    assert [start["settings"]["rate"] for start in run["starts"]] == [0.1, 0.2]
    assert run["history"] == [{"step": 1, "eval/loss": 0.75}, {"step": 2, "eval/loss": 0.25}]


def test_the_command_draws_and_reports_mistakes_in_a_line(sweep, tmp_path, capsys):
    picture = tmp_path / "loss.svg"
    command(capsys, f"{sweep}/*", "--plot", "eval/loss", "--by", "rate", "--output", picture)
    assert "rate=0.02" in picture.read_text()
    assert main(["runs", f"{sweep}/*", "--plot", "loss"]) == 1
    assert capsys.readouterr().err.startswith("flax-extra: error: unknown metric 'loss'")


@pytest.mark.slow
def test_the_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["many_runs.py", "--runs=2", "--checkpoints=1", "--turns=1"])
    runpy.run_path(str(ROOT / "benchmarks" / "many_runs.py"))["main"]()
    assert "| 100 |" in capsys.readouterr().out
