import math
import sys
from xml.etree import ElementTree

import matplotlib.image
import pytest

from flax_extra.report import LivePlot
from tests.report.events import checkpoint, progress, trained


@pytest.fixture
def plot():
    plot = LivePlot()
    for step in (1, 2):
        train = {"seconds_per_step": 1.0, "loss": 1 / step}
        plot(checkpoint(step, train=train, eval={"accuracy": step / 4, "loss": 2 / step}))
    return plot


def test_one_panel_a_metric_and_one_line_a_group(plot):
    panels = {
        axes.get_title(): {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
        for axes in plot.figure().axes
    }
    assert list(panels) == ["loss", "accuracy", "seconds_per_step"]
    assert panels["loss"] == {"train": [[1, 1], [2, 0.5]], "eval": [[1, 2], [2, 1]]}


def test_saves_png_and_svg(plot, tmp_path):
    plot.save(tmp_path / "new" / "curves.png")
    plot.save(str(tmp_path / "curves.svg"))
    assert matplotlib.image.imread(tmp_path / "new" / "curves.png").std() > 0
    assert ElementTree.parse(tmp_path / "curves.svg").getroot().tag.endswith("svg")
    with pytest.raises(ValueError, match=r"end it in \.png or \.svg"):
        plot.save(tmp_path / "curves")


def test_names_stay_text(tmp_path):
    plot = LivePlot()
    plot(checkpoint(1, **{"_<b>": {r"$\nonsense$ --> <script>": 1.0}}))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot.save(tmp_path / "curves.svg")
    texts = set(ElementTree.parse(tmp_path / "curves.svg").getroot().itertext())
    assert {"_<b>", r"$\nonsense$ --> <script>"} <= texts


def test_says_why_there_is_nothing_to_plot():
    plot = LivePlot(["los"])
    with pytest.raises(ValueError, match="no checkpoint or step has been reported"):
        plot.figure()
    with pytest.warns(UserWarning, match="nothing was drawn"):
        plot(checkpoint(1, train={"loss": 1.0}).replace(is_last=True))
    with pytest.raises(ValueError, match=r"\['los'\] names none of \['loss'\]"):
        plot.figure()


def test_names_the_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match="LivePlot needs the package matplotlib"):
        LivePlot()


@pytest.mark.slow
def test_in_a_notebook_the_plot_and_the_bar_update_in_place():
    stages = """
from flax_extra.report import LivePlot, ProgressBar
from flax_extra.state import Checkpoint
plot, bar = LivePlot(), ProgressBar()
for step in range(1, 31):
    metrics = {"train": {"<img src=x>": 1 / step}}
    bar(plot(Checkpoint(step, metrics=metrics, n_steps=30, is_last=step == 30)))
"""
    again = "plot.close()\nfresh = plot(Checkpoint(31))"
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, [stages, again])))
    nbclient.execute(notebook)
    updated, final = (
        [
            output.data["image/png"]
            for output in cell.outputs
            if "image/png" in output.get("data", {})
        ]
        for cell in notebook.cells
    )
    assert len(updated) == 1
    assert updated == final
    # The bar is HTML widgets where ipywidgets is installed, and plain text elsewhere.
    widgets = str(notebook.metadata.get("widgets", ""))
    text = "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert "30/30" in (widgets or text)
    assert "<img" not in widgets


def points(plot):
    return {line.get_label(): line.get_xydata().tolist() for line in plot.figure().axes[0].lines}


def test_a_rollback_cuts_the_lines_that_it_does_not_report_too():
    plot = LivePlot("loss")
    for step in (1, 2, 3):
        plot(progress(step, loss=5))
        plot(trained(step, eval={"loss": 1}))
    plot(progress(2, loss=6))
    assert points(plot) == {"train": [[1, 5], [2, 6]], "eval": [[1, 1]]}


def test_a_later_evaluation_leaves_the_single_steps():
    plot = LivePlot("loss")
    for step in (1, 2):
        plot(progress(step, loss=5))
        plot(trained(step))
    plot(trained(1, test={"loss": 3}))
    assert points(plot) == {"train": [[1, 5], [2, 5]], "test": [[1, 3]]}


def test_another_run_replaces_its_own_lines_and_no_others():
    plot = LivePlot("loss")
    for step in (1, 2):
        plot(trained(step, adam={"loss": 1}))
    plot(trained(5, run="b", attempt=2, sgd={"loss": 2}))
    assert points(plot) == {"train": [[5, 2]], "adam": [[1, 1], [2, 1]], "sgd": [[5, 2]]}


def test_a_new_cross_validation_drops_the_old_folds():
    plot = LivePlot()
    for fold in (0, 1, 2, 0):
        plot(progress(1, fold=fold, repeat=0))
    assert list(points(plot)) == ["fold 0, repeat 0"]


def test_points_between_steps_with_no_terms_are_visible(tmp_path):
    plot = LivePlot()
    for step in range(1, 101):
        plot(progress(step, loss=1.0 if step % 2 else math.nan, metrics={"none": math.nan}))
    assert plot.figure().axes[0].lines[0].get_marker() == "."
    plot.save(tmp_path / "curves.png")
