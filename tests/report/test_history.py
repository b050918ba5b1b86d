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


CLEAN = "step,train/loss,'=a/b\r\n1,0.5,\r\n1000,2.0,nan\r\n2000,0.25,1.0\r\n"


def continued(path, method="to_csv"):
    history = History()
    history(checkpoint(2000, train={"loss": 0.25}, **{"=a": {"b": 1.0}}))
    getattr(history, method)(path, keep_earlier=True)
    return path.read_bytes().decode()


@pytest.mark.parametrize(
    "saved",
    [
        "Step, Train/Loss , =a/b\n\n1.0, 0.5,\n1000.00, 2, NaN",
        '"step","train/loss","=a/b",\r"1","5.00E-01","",\r,,,\r1000,2,nan,\r',
        "\ufeff\ntrain/loss,'=a/b,step\n.5,,1\n2,nan,1000\n9,9,2000\n",
    ],
)
def test_a_file_that_a_spreadsheet_saved_again(saved, tmp_path):
    (tmp_path / "h.csv").write_bytes(saved.encode())
    assert continued(tmp_path / "h.csv") == CLEAN


@pytest.mark.parametrize(
    ("method", "saved", "message"),
    [
        ("to_csv", b"step;train/loss\n1;0,5\n", "line 1, the columns are separated by ';'"),
        ("to_csv", b"step,train/loss\n1,0,5\n", "line 2, the row has 3 cells"),
        ("to_csv", b"step,a/b,a/c\n1,2,3\n\n2,3", "line 4, the row has 2 cells"),
        ("to_csv", b'step,train/loss\n1,"0,5"\n', "line 2, 'train/loss' is '0,5'"),
        ("to_csv", b"step,train/loss\n2.000,1\n", "line 2, step is '2.000'"),
        ("to_csv", b"step,train/loss\n1.23E+05,1\n", "line 2, step is '1.23E"),
        ("to_csv", b"step,train/loss\n,1\n", "line 2, the row has no step"),
        ("to_csv", b'step,train/loss\n1,"1\n2,3\n', "line 3, unexpected end"),
        ("to_csv", b",step,train/loss\n0,1,1\n", "line 2, '0' is in a column that has no name"),
        ("to_csv", b"step,a/b,a/b\n1,2,3\n", "line 1, the column 'a/b' appears twice"),
        ("to_csv", "step,a/é\n".encode("cp1252"), "line 1, the text is not UTF-8"),
        ("to_csv", "step\n1\n".encode("utf-16-le"), "line 1, the text is not UTF-8"),
        ("to_csv", b"one line of notes", "line 1, there is no column 'step'"),
        ("to_csv", b"step,minutes\n3000,5\n", "line 1, the column 'minutes' is not a metric"),
        ("to_csv", b"step," * 2**18, "line 1, there are more than 1,048,576 characters"),
        ("to_jsonl", b'{"step": 1}\n\n{"step": 2', "line 3, the text is not JSON"),
        ("to_jsonl", b'{"step": 1.5}', "line 1, step is 1.5"),
        ("to_jsonl", b'{"step": 1, "a/b": [1]}', "line 1, 'a/b' is nested"),
        ("to_jsonl", b"[" * 100_000, "line 1, the (row is not one flat object|text is not JSON)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_doubtful_file_is_refused_and_left_alone(method, saved, message, tmp_path):
    (tmp_path / "h").write_bytes(saved)
    with pytest.raises(ValueError, match=message):
        continued(tmp_path / "h", method)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"h": saved}


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "h").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(ValueError, match="reads at most 1,073,741,824"):
        continued(tmp_path / "h")


def test_no_neighbour_is_overwritten(tmp_path):
    (tmp_path / ".h.partial").write_text("mine")
    continued(tmp_path / "h")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".h.partial", "h"]
    assert (tmp_path / ".h.partial").read_text() == "mine"


@pytest.mark.parametrize("same_history", [False, True])
def test_a_preempted_step_that_comes_again_has_one_row(same_history, tmp_path):
    history, path = History(), tmp_path / "h.csv"
    history(progress(2))
    history(checkpoint(2, train={"loss": 0.5}, eval={"a": math.nan}).replace(is_preempted=True))
    assert history.rows[-1] == {"step": 2, "train/loss": 0.5}
    history.to_csv(path, keep_earlier=True)
    history = history if same_history else History()
    history(checkpoint(2, train={"loss": 0.5}, eval={"a": 1.0}))
    history.to_csv(path, keep_earlier=True)
    assert path.read_text().split() == ["epoch,step,train/loss,eval/a", "0,2,0.5,", ",2,0.5,1.0"]
