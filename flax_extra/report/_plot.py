"""Learning curves drawn with matplotlib."""

import base64
import functools
import io
import math
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from flax_extra._internal.checks import optional_import
from flax_extra._internal.output import in_notebook, is_main_process, printable
from flax_extra.report._closing import Closing
from flax_extra.report._curves import Curves, Line
from flax_extra.report._events import EventT, is_last
from flax_extra.report._training import STEP_TIME
from flax_extra.state import Checkpoint

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MIN_PAUSE_SECONDS = 1.0
_PAUSE_PER_DRAWING = 10  # Drawing takes at most a tenth of the run.
_MAX_COLUMNS = 3
_MAX_LEGEND_ENTRIES = 10  # Beyond this the colours repeat, and a legend would mislead.
_MAX_GROUPS_IN_LEGEND = 40
_MAX_LABEL_LENGTH = 60
_MAX_MARKED_POINTS = 30
_VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}


class LivePlot(Closing):
    """Draws one panel a metric, with one line for each group, or each fold and repeat.

    Use it as a stage, as `on_step`, or as both. In a notebook the picture updates in place.
    Elsewhere nothing is drawn until `save`. It needs matplotlib.

    Args:
        metrics: The names of the metrics to draw, in order. By default, all.
        max_points: The most points that a panel holds. Longer curves are thinned evenly.
    """

    def __init__(self, metrics: Iterable[str] | None = None, *, max_points: int = 4000) -> None:
        optional_import("matplotlib", needed_for="LivePlot")
        self._curves = Curves(metrics, max_points)
        self._display: Any = None
        self._is_stale = False
        self._next_drawing = -math.inf

    def __call__(self, event: EventT) -> EventT:
        """Adds the event's points, and returns its argument."""
        self._curves.add(event)
        self._is_stale = True
        should_stop = isinstance(event, Checkpoint) and event.should_stop
        if is_last(event) or should_stop or time.monotonic() >= self._next_drawing:
            self._show()
        return event

    def figure(self) -> "Figure":
        """Returns the curves so far as a new matplotlib figure."""
        metrics = self._curves.metrics()
        if not metrics:
            raise ValueError(f"there is nothing to plot: {self._curves.why_empty()}")
        return _draw({metric: self._curves.lines(metric) for metric in metrics})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the curves so far, in the format that the suffix names: `.png`, `.svg`, ..."""
        path = Path(path).expanduser()
        figure = self.figure()
        if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise ValueError(f"path {str(path)!r} names no image format: end it in .png or .svg")
        if is_main_process():
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=150)

    def close(self) -> None:
        """Brings the notebook's picture up to date. Later points go to a new picture."""
        self._show()
        self._display = None
        self._next_drawing = -math.inf

    def __repr__(self) -> str:
        return f"<LivePlot of {self._curves.metrics()}>"

    def _repr_png_(self) -> bytes | None:
        return _png(self.figure()) if self._curves.metrics() else None

    def _repr_html_(self) -> str | None:
        png = self._repr_png_()
        if png is None:
            return None
        source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        return f'<img alt="Learning curves" src="{source}">'

    def _show(self) -> None:
        start = time.monotonic()
        if self._is_stale and in_notebook() and is_main_process() and self._curves.metrics():
            self._update_display()
        self._is_stale = False
        now = time.monotonic()
        self._next_drawing = now + max(_MIN_PAUSE_SECONDS, _PAUSE_PER_DRAWING * (now - start))

    def _update_display(self) -> None:
        from IPython.display import Image, display

        image = Image(self._repr_png_())
        if self._display is None:
            self._display = display(image, display_id=True)
        else:
            self._display.update(image)


def draw_spread(metric: str, groups: list[list[Line]]) -> "Figure":
    """Draws each group's mean in a band of one standard deviation, named as its first line is."""
    from matplotlib import colormaps
    from matplotlib.colors import to_hex
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot()
    palette = [f"C{index}" for index in range(len(groups))]
    if len(groups) > _MAX_LEGEND_ENTRIES:
        palette = [to_hex(color) for color in colormaps["turbo"](np.linspace(0, 1, len(groups)))]

    means = []
    colors: dict[str, str] = {}
    for lines, color in zip(groups, palette, strict=True):
        name = printable(lines[0].name)
        if len(name) > _MAX_LABEL_LENGTH:
            name = f"{name[:_MAX_LABEL_LENGTH]}..."
        while name in colors:  # Groups that read alike, such as 1 and "1", keep their own colours.
            name += " "
        colors[name] = color
        mean, deviation = _mean_and_deviation(name, lines)
        means.append(mean)
        if len(lines) > 1:
            band = mean.values - deviation, mean.values + deviation
            axes.fill_between(mean.steps, *band, color=color, alpha=0.2, linewidth=0)
    _draw_panel(axes, metric, means, colors)
    if len(colors) <= _MAX_GROUPS_IN_LEGEND:
        _draw_legend(figure, colors)
        longest = max(map(len, colors), default=0)
        figure.set_size_inches(6 + 0.09 * longest, max(3.6, 0.23 * len(colors)))
    # A notebook shows a figure by itself only once pyplot has been used.
    vars(figure)["_repr_png_"] = functools.partial(_png, figure)
    return figure


def _mean_and_deviation(name: str, lines: list[Line]) -> tuple[Line, Any]:
    """Takes, at each step, the lines that span it. One with no point there is interpolated."""
    steps = sorted({step for line in lines for step in line.steps})
    values = [np.interp(steps, line.steps, line.values) for line in lines]
    spans = [[line.steps[0] <= step <= line.steps[-1] for step in steps] for line in lines]
    with np.errstate(invalid="ignore", over="ignore"):  # A run that diverged leaves a gap.
        mean = np.mean(values, axis=0, where=spans)
        deviation = np.std(values, axis=0, where=spans)
    return Line(name, steps, mean.tolist()), deviation


def _png(figure: "Figure") -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90)
    return png.getvalue()


def _draw(charts: dict[str, list[Line]]) -> "Figure":
    # Not through pyplot, which would open windows and keep every figure alive.
    from matplotlib.figure import Figure

    n_rows = math.ceil(len(charts) / _MAX_COLUMNS)
    n_columns = math.ceil(len(charts) / n_rows)
    figure = Figure(figsize=(4 * n_columns + 1.2, 3 * n_rows), layout="constrained")
    names = dict.fromkeys(line.name for lines in charts.values() for line in lines)
    colors = {name: f"C{index}" for index, name in enumerate(names)}
    for index, (metric, lines) in enumerate(charts.items(), start=1):
        _draw_panel(figure.add_subplot(n_rows, n_columns, index), metric, lines, colors)
    if len(colors) <= _MAX_LEGEND_ENTRIES:
        _draw_legend(figure, colors)
    return figure


def _draw_panel(axes: "Axes", metric: str, lines: list[Line], colors: dict[str, str]) -> None:
    for line in lines:
        name, steps, values = line
        marker = "." if len(steps) <= _MAX_MARKED_POINTS or line.has_lone_points else ""
        axes.plot(steps, values, color=colors[name], label=name, marker=marker, lw=1.2, alpha=0.85)
    if metric == STEP_TIME and all(v > 0 for line in lines for v in line.values):
        axes.set_yscale("log")  # Or the first step, which compiles, would flatten the rest.
    axes.set_title(printable(metric), **_VERBATIM)
    axes.set_xlabel("step")
    axes.locator_params(axis="x", integer=True, nbins=5, min_n_ticks=1)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_legend(figure: "Figure", colors: dict[str, str]) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], color=color) for color in colors.values()]
    legend = figure.legend(handles, list(colors.values()), loc="outside right upper", frameon=False)
    # Set afterwards, because a legend leaves out labels that begin with an underscore.
    for text, name in zip(legend.get_texts(), colors, strict=True):
        text.set(text=printable(name), **_VERBATIM)
