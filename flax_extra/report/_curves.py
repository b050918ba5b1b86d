"""Learning curves in bounded memory."""

import bisect
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from flax_extra._internal.checks import whole_number
from flax_extra.report._events import DIAGNOSTICS, Event, fold_of, is_last, is_preempted, metrics_of
from flax_extra.state import Progress


class Line(NamedTuple):
    """The points of one curve."""

    name: str
    steps: list[int]
    values: list[float]


class _Curve:
    """Every `stride`-th point that it was given, and the latest. None is averaged."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.values: list[float] = []
        self._stride = 1
        self._n_since_kept = 0

    def append(self, step: int, value: float) -> None:
        if self.steps and step <= self.steps[-1]:
            self._rewind(step)
        if self._n_since_kept:
            del self.steps[-1], self.values[-1]
        self._n_since_kept = (self._n_since_kept + 1) % self._stride if self.steps else 0
        self.steps.append(step)
        self.values.append(value)

    def prepend(self, earlier: Line) -> None:
        n_earlier = bisect.bisect_left(earlier.steps, self.steps[0]) if self.steps else None
        self.steps[:0] = earlier.steps[:n_earlier]
        self.values[:0] = earlier.values[:n_earlier]

    def halve(self) -> None:
        if len(self.steps) % 2 == 0:
            self._n_since_kept = self._n_since_kept or self._stride
        elif self._n_since_kept:
            self._n_since_kept += self._stride
        del self.steps[1:-1:2], self.values[1:-1:2]
        self._stride *= 2

    def _rewind(self, step: int) -> None:
        """Forgets the points from `step` on: the run went back, or began again."""
        n_kept = bisect.bisect_left(self.steps, step)
        del self.steps[n_kept:], self.values[n_kept:]
        self._n_since_kept = 0
        if not n_kept:
            self._stride = 1


class _Chart:
    """The curves of one metric, which share a budget of points."""

    def __init__(self, max_points: int) -> None:
        self.curves: dict[str, _Curve] = {}
        self._max_points = max_points
        self._n_points = 0

    def append(self, name: str, step: int, value: float) -> None:
        curve = self._curve(name)
        self._n_points -= len(curve.steps)
        curve.append(step, value)
        self._n_points += len(curve.steps)
        self._thin()

    def prepend(self, earlier: Line) -> None:
        self._curve(earlier.name).prepend(earlier)
        self._count()
        self._thin()

    def _curve(self, name: str) -> _Curve:
        if name not in self.curves:
            self.curves[name] = _Curve()
        return self.curves[name]

    def _count(self) -> None:
        self._n_points = sum(len(curve.steps) for curve in self.curves.values())

    def _thin(self) -> None:
        # A curve cannot do with less than its two ends.
        while self._n_points > max(self._max_points, 2 * len(self.curves)):
            max(self.curves.values(), key=lambda curve: len(curve.steps)).halve()
            self._count()


class Curves:
    """One chart a metric, with one line for each group, or each fold and repeat."""

    def __init__(self, metrics: Iterable[str] | None, max_points: int) -> None:
        if isinstance(metrics, str):
            metrics = [metrics]
        self._wanted = None if metrics is None else list(metrics)
        self._max_points = whole_number("max_points", max_points, minimum=2)
        self._charts: dict[str, _Chart] = {}
        self._offered: set[str] = set()
        self._has_every_step: set[tuple[str, str]] = set()

    def add(self, event: Event) -> None:
        """Adds the event's points. A curve that gets every step skips the checkpoints' means."""
        is_step = isinstance(event, Progress)
        for group, values in metrics_of(event).items():
            line = fold_of(event) or group
            for metric, value in values.items():
                if is_step:
                    self._has_every_step.add((metric, line))
                if is_step or (metric, line) not in self._has_every_step:
                    self._append(metric, line, event.step, float(value))
        if not is_step:
            self._has_every_step.clear()
        if self._offered and not self._charts and is_last(event) and not is_preempted(event):
            warnings.warn(f"nothing was drawn: {self.why_empty()}", stacklevel=3)

    def add_earlier(self, metric: str, lines: Iterable[Line]) -> None:
        """Puts what an earlier process drew ahead of the points held."""
        for line in lines:
            self._charts[metric].prepend(line)

    def metrics(self) -> list[str]:
        """The metrics that have points, the most telling first."""
        if self._wanted is not None:
            return sorted(self._charts, key=self._wanted.index)
        return sorted(self._charts, key=lambda name: (name != "loss", name in DIAGNOSTICS))

    def lines(self, metric: str) -> list[Line]:
        """A copy of the metric's points."""
        curves = self._charts[metric].curves
        return [Line(name, c.steps.copy(), c.values.copy()) for name, c in curves.items()]

    def why_empty(self) -> str:
        """Explains that there are no points."""
        if self._offered:
            return f"metrics={self._wanted} names none of {sorted(self._offered)}"
        return "no checkpoint or step has been reported yet"

    def _append(self, metric: str, line: str, step: int, value: float) -> None:
        self._offered.add(metric)
        if self._wanted is None or metric in self._wanted:
            if metric not in self._charts:
                self._charts[metric] = _Chart(self._max_points)
            self._charts[metric].append(line, step, value)
