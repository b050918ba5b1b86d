import io
import re

from flax_extra.report import ProgressBar
from tests.report.events import checkpoint, progress, small_loop


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        """What is left on the screen."""
        return [line.rpartition("\r")[2] for line in self.getvalue().split("\n")[:-1]]


def test_shows_the_step_rate_time_left_and_metrics():
    terminal = Terminal()
    bar = ProgressBar(file=terminal)
    for point in small_loop(9, n_steps_per_checkpoint=4):
        bar(point.with_metrics("eval", {"accuracy": 0.75}))
    (line,) = terminal.lines()
    assert re.search(r"100%.* 9/9 \[\d\d:\d\d<00:00, +[\d.]+(step/s|s/step), loss=", line)
    assert f"loss={point.loss:.4g}" in line
    assert "eval/accuracy=0.75" in line


def test_as_stage_and_on_step_it_draws_one_bar():
    terminal = Terminal()
    with ProgressBar(file=terminal) as bar:
        for point in small_loop(30, n_steps_per_checkpoint=7, on_step=bar):
            bar(point)
    (line,) = terminal.lines()
    assert "30/30" in line


def test_each_fold_has_a_bar():
    terminal = Terminal()
    bar = ProgressBar(file=terminal)
    for fold in range(2):
        bar(progress(1, fold=fold, repeat=0, n_steps=1))
    assert [line[:22] for line in terminal.lines()] == [
        "fold 0, repeat 0: 100%",
        "fold 1, repeat 0: 100%",
    ]


def test_is_quiet_when_piped(capfd):
    with ProgressBar() as bar:
        point = checkpoint(1, train={"loss": 1.0})
        assert bar(point) is point
    assert capfd.readouterr() == ("", "")


def test_a_name_cannot_control_the_terminal():
    terminal = Terminal()
    with ProgressBar(file=terminal) as bar:
        bar(checkpoint(1, train={"\x1b[2J": 1.0}))
    assert r"\x1b[2J=1" in terminal.lines()[0]


def test_a_step_with_no_terms():
    terminal = Terminal()
    with ProgressBar(file=terminal) as bar:
        bar(progress(1, loss=float("nan"), n_steps=1))
    assert "loss=nan" in terminal.lines()[0]
