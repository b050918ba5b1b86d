"""How the reporters, checkpoints and combinators show at a prompt and in a notebook."""

import base64
import math
from functools import partial

import flax.linen as nn
import jax
import lxml.html
import numpy as np

from flax_extra import combinator as cb
from flax_extra import report
from flax_extra.checkpoint import SummaryLogger, SummaryWriter, every
from flax_extra.evaluation import EvalTask
from flax_extra.state import Layout, TrainState
from tests.report.events import checkpoint

NAME = "<script>a & b</script>"


def cells(shown):
    table = lxml.html.fromstring(shown._repr_html_())
    return [[cell.text or "" for cell in row] for row in table.iter("tr")]


def test_reprs_are_one_short_line(tmp_path):
    stages = [
        report.EarlyStopping("loss", mode="min", patience=2),
        report.History(),
        report.LivePlot(),
        report.Profiler("/traces"),
        report.ProgressBar(),
        report.Throughput(),
        report.VisdomPlotter("127.0.0.1:1"),
        SummaryLogger(),
        SummaryWriter("/logs"),
        checkpoint(1, train={"loss": 1 / 3}),
        TrainState({"w": np.ones((100, 100))}, {}, ()),
        Layout(tuple(jax.devices()), "jit", "batch"),
    ]
    for stage in stages:
        text = repr(stage)
        assert type(stage).__name__ in text
        assert len(text) < 120
        assert " at 0x" not in text
    assert repr(stages[-3]) == "Checkpoint(step=1, epoch=0, metrics={'train/loss': 0.3333})"
    assert "10,000 values in 1 array" in repr(stages[-2])


def test_a_combinator_shows_its_parts():
    whole = cb.serial(cb.branch(nn.Dense(2), None), cb.add(), print, report.Throughput())
    assert repr(whole) == (
        "serial(branch(Dense(...), identity(n_in=1)), add(n_in=2), print, Throughput())"
    )
    assert repr(cb.residual(abs, shortcut=cb.select([1]))) == (
        "residual(serial(abs), shortcut=select([1], n_in=2))"
    )


def test_a_task_and_a_nested_stage_name_what_they_hold():
    task = EvalTask(partial(nn.Dense(2).apply, mutable=False), {"largest": max}, [])
    assert repr(task).startswith("EvalTask(apply=partial(Dense.apply, mutable=False), metrics=[")
    rare = cb.serial(every(cb.serial(*[report.Throughput()] * 20), steps=5))
    assert repr(rare) == "serial(every(serial(...), steps=5))"


def test_a_checkpoint_is_a_table():
    point = checkpoint(7, eval={NAME: 0.5})
    assert cells(point) == [["metric", "value"], [f"eval/{NAME}", "0.5"]]
    assert "step 7" in point._repr_html_()


def test_a_long_history_shows_its_two_ends():
    history = report.History()
    assert cells(history) == [["step"]]
    for step in range(1, 101):
        history(checkpoint(step, eval={NAME: step / 2} if step % 3 else {}))
    header, *rows = cells(history)
    assert header == ["step", f"eval/{NAME}"]
    assert [row[0] for row in rows] == list(map(str, [*range(1, 11), "...", *range(91, 101)]))
    assert rows[-2:] == [["99", ""], ["100", "50"]]


def test_a_plot_is_its_figure_and_has_no_point_for_an_abandoned_evaluation():
    plot = report.LivePlot(["accuracy"])
    preempted = checkpoint(1, train={"loss": 1.0}, eval={"accuracy": math.nan})
    plot(preempted.replace(is_preempted=True, is_last=True))
    assert plot._repr_png_() is plot._repr_html_() is None
    plot(checkpoint(1, eval={"accuracy": 0.5}))
    source = lxml.html.fromstring(plot._repr_html_()).get("src")
    assert base64.b64decode(source.partition(",")[2]).startswith(b"\x89PNG")
