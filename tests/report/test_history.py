import csv
import json
import math

import pytest

from flax_extra.report import History
from tests.report.events import checkpoint, progress, small_loop


@pytest.fixture
def history():
    history = History()
    history(checkpoint(1, train={"loss": 0.1 + 0.2}))
    history(checkpoint(5, train={"loss": math.nan}, eval={"accuracy": 0.5}))
    return history


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_keeps_what_the_loop_reports():
    history = History()
    points = [history(point) for point in small_loop(5, n_steps_per_checkpoint=2)]
    assert [row["step"] for row in history.rows] == [1, 3, 5]
    assert [row["train/loss"] for row in history.rows] == [point.loss for point in points]


def test_as_on_step():
    history = History()
    history(progress(2, metrics={"accuracy": 1.0}, fold=3, repeat=0))
    assert history.rows == [
        {"repeat": 0, "fold": 3, "epoch": 0, "step": 2, "train/loss": 0.5, "train/accuracy": 1.0}
    ]


def test_csv(history, tmp_path):
    history.to_csv(tmp_path / "new" / "run.csv")
    assert read_csv(tmp_path / "new" / "run.csv") == [
        ["step", "train/loss", "eval/accuracy"],
        ["1", "0.30000000000000004", ""],
        ["5", "nan", "0.5"],
    ]


def test_names_stay_text_in_csv(tmp_path):
    history = History()
    history(checkpoint(1, **{"=1+1": {"a": -1.0}, "@x": {'b,"\né': 2.0}}))
    history.to_csv(tmp_path / "run.csv")
    rows = read_csv(tmp_path / "run.csv")
    assert rows == [["step", "'=1+1/a", "'@x/b,\"\né"], ["1", "-1.0", "2.0"]]


def test_json_lines_are_strict_json(history, tmp_path):
    history.to_jsonl(tmp_path / "run.jsonl")
    assert list(map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())) == [
        {"step": 1, "train/loss": 0.1 + 0.2},
        {"step": 5, "train/loss": None, "eval/accuracy": 0.5},
    ]


@pytest.mark.parametrize("method", ["to_csv", "to_jsonl"])
@pytest.mark.parametrize(
    ("before", "after", "n_kept"),
    [
        # Step 3 was lost and is trained again, now with one more column.
        ([checkpoint(n, **{"=a": {"b": n}}) for n in (1, 2, 3)], [checkpoint(3, c={"d": 0})], 2),
        ([progress(1, fold=n, repeat=0) for n in (0, 1)], [progress(1, fold=1, repeat=0)], 1),
        ([checkpoint(1, train={"loss": math.nan})], [], 1),
    ],
)
def test_a_resumed_run_keeps_the_earlier_rows(method, before, after, n_kept, tmp_path):
    def write(events, name, **options):
        history = History()
        for event in events:
            history(event)
        getattr(history, method)(tmp_path / name, **options)
        return (tmp_path / name).read_text()

    whole = write(before[:n_kept] + after, "whole")
    write(before, "resumed", keep_earlier=True)
    assert write(after, "resumed", keep_earlier=True) == whole
    assert write(after, "resumed", keep_earlier=True) == whole

    (tmp_path / "from windows").write_text(write(before, "plain"), "utf-8-sig", newline="\r\n")
    assert write(after, "from windows", keep_earlier=True) == whole


@pytest.mark.parametrize("method", ["to_csv", "to_jsonl"])
def test_a_file_that_is_no_history_is_not_continued(history, method, tmp_path):
    (tmp_path / "notes").write_text("a\nb\n")
    with pytest.raises(ValueError, match="does not hold a history"):
        getattr(history, method)(tmp_path / "notes", keep_earlier=True)
    assert (tmp_path / "notes").read_text() == "a\nb\n"


def test_pandas(history):
    frame = history.to_pandas()
    assert frame["step"].tolist() == [1, 5]
    assert frame["eval/accuracy"].isna().tolist() == [True, False]
    assert History().to_pandas().columns.tolist() == ["step"]


def test_refuses_what_is_no_event():
    with pytest.raises(TypeError, match="expected a Checkpoint or a Progress, but got float"):
        History()(0.5)
