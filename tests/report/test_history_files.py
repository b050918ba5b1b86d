"""What a history's file holds after resumes, rollbacks, other runs and kills."""

import csv
import json
import math
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flax_extra.report import History
from tests.mounts import KINDS, killed_at_every_change, mounted
from tests.report.events import progress, trained

RELEASED = Path(__file__).parent / "released"


@pytest.fixture(params=["history.csv", "history.jsonl"])
def path(request, tmp_path):
    return tmp_path / "out" / request.param


def write(history, path, **options):
    (history.to_csv if path.suffix == ".csv" else history.to_jsonl)(path, **options)


def report(path, events, history=None, *, at_each=True, **options):
    history = history or History()
    for event in events:
        history(event)
        if at_each:
            write(history, path, **options)
    write(history, path, **options)
    return history


def rows(path):
    with path.open(newline="") as file:
        if path.suffix == ".jsonl":
            return list(map(json.loads, file))
        return [{name: float(x) for name, x in row.items() if x} for row in csv.DictReader(file)]


def column(path, name="step"):
    return [row.get(name) for row in rows(path)]


def set_aside(path):
    return sorted(path.parent.glob("history.set-aside-*"))


def folds(*numbers, n_steps=2):
    return [progress(step, fold=n, repeat=0) for n in numbers for step in range(1, n_steps + 1)]


@pytest.mark.parametrize("at_each", [False, True])
@pytest.mark.parametrize("same_history", [False, True])
@pytest.mark.parametrize("step", [6, 7, 9, 11])
def test_going_back_drops_the_abandoned_rows(path, step, same_history, at_each):
    first = report(path, [trained(1), trained(4, 1), trained(7, 4), trained(9, 7)])
    again = [trained(step, after=4, attempt=2), trained(step + 1, attempt=2)]
    history = report(path, again, first if same_history else None, at_each=at_each)
    assert column(path) == [1, 4, step, step + 1]
    assert column(path, "train/loss") == [1, 1, 2, 2]
    assert history.rows == rows(path)[0 if same_history else 2 :]
    assert not set_aside(path)


@given(st.lists(st.sampled_from(["on", "on", "back", "restart", "write", "test"]), max_size=25))
def test_the_file_follows_any_course_of_a_run(tmp_path_factory, course):
    path = tmp_path_factory.mktemp("course") / "history.csv"
    history = History()
    kept = []
    tested = set()
    for attempt, action in enumerate(["on", *course, "restart"], start=1):
        if action in ("write", "restart"):
            history.to_csv(path)
            assert rows(path) == [
                {
                    "step": point.step,
                    **point.flat_metrics,
                    **({"test/a": 1} if point in tested else {}),
                }
                for point in kept
            ]
            history = History() if action == "restart" else history
        elif action == "test":
            history.to_csv(path)
            tested.add(kept[len(kept) // 2])
            history(kept[len(kept) // 2].with_metrics("test", {"a": 1}))
        else:
            kept = kept[: len(kept) // 2] if action == "back" else kept
            after = kept[-1].step if kept else 0
            kept.append(history(trained(after + 1 + attempt % 3, after, attempt=attempt)))
    assert not set_aside(path)


@pytest.mark.parametrize("keep_earlier", [None, True])
@pytest.mark.parametrize("steps", [[1], [3, 4], [9]], ids=["new", "resumed", "further"])
def test_another_runs_file_is_set_aside(path, steps, keep_earlier):
    contents = []
    for run in "abc":
        events = [trained(n, run=run) for n in (steps if contents else range(1, 6))]
        report(path, events, keep_earlier=keep_earlier)
        contents.append(path.read_bytes())
    assert column(path) == steps
    assert [file.read_bytes() for file in set_aside(path)] == contents[:2]


def test_a_file_that_is_put_back_is_continued(path):
    report(path, [trained(1), trained(2)])
    report(path, [trained(1, run="b", attempt=2)])
    set_aside(path)[0].replace(path)
    report(path, [trained(3)])
    assert column(path) == [1, 2, 3]


def test_an_empty_history_decides_nothing(path):
    report(path, [trained(1), trained(2)])
    history = report(path, [])
    assert column(path) == [1, 2]
    report(path, [trained(3, run="b")], history)
    assert [column(file) for file in (path, *set_aside(path))] == [[3], [1, 2]]


def test_a_file_that_changes_between_two_calls(path):
    history = report(path, [trained(1)])
    report(path, [trained(1, run="b", attempt=2), trained(2, run="b")])
    report(path, [trained(2)], history)
    assert rows(path) == history.rows
    assert column(set_aside(path)[-1], "train/loss") == [2, 1]
    path.unlink()
    report(path, [trained(3)], history)
    assert rows(path) == history.rows


def test_a_history_that_was_given_two_runs_writes_both(path):
    events = [trained(1), trained(2), trained(1, run="b"), trained(2, run="b")]
    history = report(path, [*events, trained(2, run="b", attempt=2)])
    assert column(path, "train/loss") == [1, 1, 1, 2]
    assert rows(path) == history.rows
    assert not set_aside(path)


def test_keep_earlier_false_replaces_a_history(path):
    report(path, [trained(1), trained(2)])
    report(path, [trained(3), trained(4)], keep_earlier=False)
    assert column(path) == [3, 4]
    assert not set_aside(path)


@pytest.mark.parametrize("keep_earlier", [None, False])
@pytest.mark.parametrize("content", [b"my notes", b"step,minutes\n1,5\n", b"\x89PNG\0"])
def test_a_file_that_is_no_history_is_never_lost(path, content, keep_earlier):
    report(path, [trained(1)])
    path.write_bytes(content)
    report(path, [trained(1, run="b")], keep_earlier=keep_earlier)
    assert [file.read_bytes() for file in set_aside(path)] == [content]
    assert column(path) == [1]


def test_a_resumed_run_goes_on_without_rows_that_it_cannot_read(path):
    path.parent.mkdir()
    path.write_text("step;train/loss\n1;0,5\n")
    with pytest.warns(UserWarning, match=r"line 1.*It is now history\.set-aside-1") as caught:
        report(path, [trained(2), trained(3)])
    assert [warning.filename for warning in caught] == [__file__]
    assert column(path) == [2, 3]


@pytest.mark.parametrize(
    ("first", "steps", "is_copied"),
    [(8, [1, 4, 7, 8], False), (5, [1, 4, 5], True), (1, [1], True)],
)
def test_a_file_of_the_last_release(path, first, steps, is_copied):
    path.parent.mkdir()
    released = RELEASED / path.name
    shutil.copyfile(released, path)
    report(path, [trained(first)])
    assert column(path) == steps
    assert rows(path)[:-1] == rows(released)[: len(steps) - 1]
    assert [file.read_bytes() for file in set_aside(path)] == [released.read_bytes()] * is_copied


def test_single_steps_beside_checkpoints(path):
    def interval(after, step, attempt):
        steps = [progress(n, loss=attempt, run_id="a") for n in range(after + 1, step + 1)]
        return [*steps, trained(step, after, attempt=attempt)]

    history = report(path, [*interval(0, 1, 1), *interval(1, 3, 1), *interval(3, 5, 1)])
    report(path, interval(3, 4, 2), history)
    assert rows(path) == history.rows
    report(path, interval(4, 5, 3))
    assert column(path) == [1, 1, 2, 3, 3, 4, 4, 5, 5]
    assert column(path, "train/loss") == [1, 1, 1, 1, 1, 2, 2, 3, 3]


def test_a_cross_validation_resumes_and_a_new_one_sets_it_aside(path):
    report(path, [*folds(0), *folds(1, n_steps=1)])
    report(path, folds(1, 2))
    assert column(path, "fold") == [0, 0, 1, 1, 2, 2]
    assert not set_aside(path)
    report(path, folds(0, 1))
    report(path, [trained(5)])
    assert [column(file, "fold") for file in set_aside(path)] == [[0, 0, 1, 1, 2, 2], [0, 0, 1, 1]]


def test_events_built_by_hand_continue_a_run(path):
    report(path, [trained(1)])
    report(path, [progress(2)])
    report(path, [trained(3, run="b")])
    assert [column(file) for file in (path, *set_aside(path))] == [[3], [1, 2]]


def test_a_step_with_no_terms(path):
    report(path, [progress(1, loss=math.nan), progress(2)])
    report(path, [progress(3)])
    assert column(path) == [1, 2, 3]


def test_half_a_row_that_a_kill_left_is_never_read(path, monkeypatch):
    history = report(path, [trained(1), trained(2)])
    whole = path.read_bytes()
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        report(path, [trained(3, attempt=1234)], history)
    monkeypatch.undo()
    killed = {file: file.read_bytes() for file in path.parent.iterdir()}
    for size in range(len(whole), len(killed[path].rstrip()) + 1):
        for file, content in killed.items():
            file.write_bytes(content[:size] if file == path else content)
        report(path, [trained(4)], keep_earlier=True)
        assert column(path) == [1, 2, 4]


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(("n_cut", "steps"), [(0, [1, 2, 3]), (7, [1, 3])])
def test_a_last_line_with_no_line_end_counts_if_it_is_whole(path, n_cut, steps):
    report(path, [trained(1), trained(2)])
    content = path.read_bytes().rstrip()
    path.write_bytes(content[: len(content) - n_cut])
    report(path, [trained(3)])
    assert column(path) == steps
    assert len(set_aside(path)) == (n_cut > 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("run", ["a", "b"], ids=["resumed", "another run"])
def test_a_kill_at_any_moment_loses_no_row(tmp_path, kind, run):
    path = tmp_path / "mount" / "history.csv"
    with mounted(path.parent, kind):
        report(path, [trained(1), trained(2)])
    done = []

    def action():
        done.clear()
        history = History()
        for point in trained(3, run=run), trained(4, run=run), trained(5, run=run, eval={"a": 1}):
            report(path, [point], history, at_each=False)
            done.append(point.step)

    for _ in killed_at_every_change(path.parent, kind, action):
        report(path, [trained(3 + len(done), run=run, attempt=2)], keep_earlier=True)
        if run == "a":
            assert column(path) == [1, 2, *done, 3 + len(done)]
            assert not set_aside(path)
        else:
            assert column(path) == [*done, 3 + len(done)]
            assert [1, 2] in map(column, set_aside(path))
    assert done == [3, 4, 5]


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's counters")
@pytest.mark.parametrize("with_steps", [False, True])
def test_a_call_moves_no_more_bytes_as_the_file_grows(path, with_steps):
    def bytes_moved():
        counters = dict(map(str.split, Path("/proc/thread-self/io").read_text().splitlines()))
        return int(counters["rchar:"]) + int(counters["wchar:"])

    def events(steps):
        for step in steps:
            yield from [progress(step, loss=1.0, run_id="a")] * with_steps
            yield trained(step, **({"eval": {"a": 1.0}} if step % 2 else {}))

    def cost(steps):
        before = bytes_moved()
        report(path, events(steps), history)
        return bytes_moved() - before

    report(path, events(range(1, 100)), at_each=False)
    history = report(path, events([100]))
    early = cost(range(101, 121))
    report(path, events(range(121, 3000)), history, at_each=False)
    assert cost(range(3000, 3020)) < 1.1 * early
    assert column(path)[-1] == 3019
