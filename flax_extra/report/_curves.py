"""Learning curves in bounded memory."""

import bisect
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from flax_extra._internal.checks import whole_number
from flax_extra.report._events import (
    DIAGNOSTICS,
    Event,
    fold_of,
    is_last,
    is_preempted,
    metrics_of,
)
from flax_extra.report._training import Training, Trainings, training_of
from flax_extra.state import Checkpoint, Progress

_N_TRAININGS_KEPT = 10_000


class Line(NamedTuple):
    """The points of one curve."""

    name: str
    steps: list[int]
    values: list[float]

    @property
    def has_lone_points(self) -> bool:
        """Whether a point has no finite neighbour, so that a line alone would not show it."""
        is_drawn = [False, *map(math.isfinite, self.values), False]
        neighbours = zip(is_drawn, is_drawn[1:], is_drawn[2:], strict=False)
        return (False, True, False) in neighbours


class _Curve:
    """Every `stride`-th point that it was given, and the latest. None is averaged.

    Attributes:
        run_id: The run that drew it, or "" where that is unknown.
        has_every_step: Whether `on_step` draws it, so that it skips the checkpoints' means.
    """

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.values: list[float] = []
        self.run_id = ""
        self.has_every_step = False
        self._stride = 1
        self._n_since_kept = 0

    def append(self, step: int, value: float) -> None:
        if self._n_since_kept:
            del self.steps[-1], self.values[-1]
        self._n_since_kept = (self._n_since_kept + 1) % self._stride if self.steps else 0
        self.steps.append(step)
        self.values.append(value)

    def put(self, step: int, value: float) -> None:
        """Sets one point, and leaves the later ones."""
        index = bisect.bisect_left(self.steps, step)
        if index == len(self.steps):
            self.append(step, value)
        elif self.steps[index] == step:
            self.values[index] = value
        else:
            self.steps.insert(index, step)
            self.values.insert(index, value)

    def add_earlier(self, earlier: Line, before: float) -> None:
        drawn = zip(earlier.steps, earlier.values, strict=True)
        older = {step: value for step, value in drawn if step < before}
        own = dict(zip(self.steps, self.values, strict=True))
        # A revisit brings no new training metrics, only the means of what may be single steps.
        points = own | older if earlier.name == "train" else older | own
        self.steps = sorted(points)
        self.values = [points[step] for step in self.steps]

    def halve(self) -> None:
        if len(self.steps) % 2 == 0:
            self._n_since_kept = self._n_since_kept or self._stride
        elif self._n_since_kept:
            self._n_since_kept += self._stride
        del self.steps[1:-1:2], self.values[1:-1:2]
        self._stride *= 2

    def rewind(self, step: int) -> None:
        """Forgets the points from `step` on: the run went back, or began again."""
        if not self.steps or self.steps[-1] < step:
            return
        n_kept = bisect.bisect_left(self.steps, step)
        del self.steps[n_kept:], self.values[n_kept:]
        self._n_since_kept = 0
        if not n_kept:
            self._stride = 1


class _Chart:
    """The curves of one metric, which share a budget of points."""

    def __init__(self, max_points: int) -> None:
        self.curves: defaultdict[str, _Curve] = defaultdict(_Curve)
        self._max_points = max_points
        self._n_points_at_most = 0

    def thin(self, n_added: int) -> None:
        """Keeps to the budget, after up to `n_added` new points."""
        self._n_points_at_most += n_added
        # A curve cannot do with less than its two ends.
        budget = max(self._max_points, 2 * len(self.curves))
        while self._n_points_at_most > budget:
            self._n_points_at_most = sum(len(curve.steps) for curve in self.curves.values())
            if self._n_points_at_most > budget:
                max(self.curves.values(), key=lambda curve: len(curve.steps)).halve()


class Curves:
    """One chart a metric, with one line for each group, or each fold and repeat."""

    def __init__(self, metrics: Iterable[str] | None, max_points: int) -> None:
        if isinstance(metrics, str):
            metrics = [metrics]
        self._wanted = None if metrics is None else list(metrics)
        self._max_points = whole_number("max_points", max_points, minimum=2)
        self._charts: dict[str, _Chart] = {}
        self._offered: set[str] = set()
        self._fold_lines: set[str] = set()
        self._run_id = ""
        self._trainings = Trainings(_N_TRAININGS_KEPT)
        self._has_first_fold = False

    def add(self, event: Event) -> None:
        """Adds the event's points. A curve that gets every step skips the checkpoints' means."""
        groups = metrics_of(event)
        fold = fold_of(event)
        training = self._follow_run(event) if fold is None else self._follow_folds(event, fold)
        for group, values in groups.items():
            for metric, value in values.items():
                self._offered.add(metric)
                if self._is_drawn(group, metric):
                    chart = self._chart(metric)
                    self._add_point(chart.curves[fold or group], event, training, float(value))
                    chart.thin(1)
        if self._offered and not self._charts and is_last(event) and not is_preempted(event):
            warnings.warn(f"nothing was drawn: {self.why_empty()}", stacklevel=3)

    def trained_from(self, step_times: Mapping[int, float]) -> float:
        """Returns the step from which these curves supersede those of an earlier process.

        Args:
            step_times: What that process drew of `seconds_per_step`, by step.
        """
        return 1 if self._has_first_fold else self._trainings.first_new_step(step_times)

    def add_earlier(self, metric: str, lines: Iterable[Line], before: float) -> None:
        """Adds what an earlier process drew, except on this run's lines from `before` on."""
        chart = self._charts[metric]
        for line in lines:
            if line.name not in self._fold_lines:  # A fold is trained whole, or not at all.
                is_own = line.name in chart.curves
                chart.curves[line.name].add_earlier(line, before if is_own else math.inf)
                chart.thin(len(line.steps))

    def metrics(self) -> list[str]:
        """The metrics that have had points, the most telling first."""
        if self._wanted is not None:
            return sorted(self._charts, key=self._wanted.index)
        return sorted(self._charts, key=lambda name: (name != "loss", name in DIAGNOSTICS))

    def lines(self, metric: str) -> list[Line]:
        """A copy of the metric's points."""
        return [
            Line(name, curve.steps.copy(), curve.values.copy())
            for name, curve in self._charts[metric].curves.items()
            if curve.steps
        ]

    def why_empty(self) -> str:
        """Explains that there are no points."""
        if self._offered:
            return f"metrics={self._wanted} names none of {sorted(self._offered)}"
        return "no checkpoint or step has been reported yet"

    def _chart(self, metric: str) -> _Chart:
        if metric not in self._charts:
            self._charts[metric] = _Chart(self._max_points)
        return self._charts[metric]

    def _follow_folds(self, event: Event, fold: str) -> Training:
        if isinstance(event, Progress) and event.step <= 1 and not (event.fold or event.repeat):
            for chart in self._charts.values():
                for name in self._fold_lines:
                    chart.curves.pop(name, None)
            self._fold_lines.clear()
            self._has_first_fold = True
        self._fold_lines.add(fold)
        return Training(event.step)

    def _is_drawn(self, group: str, metric: str) -> bool:
        if self._wanted is None:
            return group != "layers"  # Three charts for each module would bury the others.
        return metric in self._wanted

    def _follow_run(self, event: Event) -> Training | None:
        """Drops the points that the event outdates. Returns `None` if it only revisits a step."""
        if event.run_id not in ("", self._run_id) and training_of(event) is not None:
            self._run_id = event.run_id
            self._trainings = Trainings(_N_TRAININGS_KEPT)
        last_step = self._trainings.last_step
        training = self._trainings.add(event)
        # Lines of other groups stay when a run begins, so that runs can be compared.
        if training is not None and 1 < training.first_step <= last_step:
            for chart in self._charts.values():
                for curve in chart.curves.values():
                    if curve.run_id == self._run_id and not _leads_up_to(curve, event):
                        curve.rewind(training.first_step)
        return training

    def _add_point(
        self, curve: _Curve, event: Event, training: Training | None, value: float
    ) -> None:
        if training is None:
            if not curve.has_every_step:
                curve.put(event.step, value)
        elif not _leads_up_to(curve, event):
            is_other_runs = curve.run_id not in ("", self._run_id)
            curve.rewind(0 if is_other_runs else training.first_step)
            curve.run_id = self._run_id
            curve.has_every_step = isinstance(event, Progress)
            curve.append(event.step, value)


def _leads_up_to(curve: _Curve, event: Event) -> bool:
    """Whether the event is a checkpoint whose single steps the curve has already."""
    has_step = curve.steps[-1:] == [event.step]
    return isinstance(event, Checkpoint) and curve.has_every_step and has_step
