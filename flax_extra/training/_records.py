"""What each step reports, and the metrics of an interval that come of it.

A step returns one small array, since each array costs a dispatch some time. The host reads them
many at a time, once they have long been finished.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from flax_extra.step import GRADIENTS_NORM, LOSS, SKIPPED, Scores

Sums = Mapping[str, list[float]]

_NOT_TASK_METRICS = (LOSS, GRADIENTS_NORM, SKIPPED)


class Columns(NamedTuple):
    """What a step's record holds.

    Attributes:
        names: The metrics that are averaged over steps, with the loss first.
        has_weight: Whether the loss gave a weight.
        rates: The names of the learning rates.
        layers: The names of the layers' metrics.
    """

    names: tuple[str, ...]
    has_weight: bool
    rates: tuple[str, ...] = ()
    layers: tuple[str, ...] = ()


def as_record(
    scores: Scores, rates: Mapping[str, jax.Array], params_are_finite: jax.Array
) -> tuple[Columns, jax.Array]:
    """Returns a step's row, and what it holds. A task's own metric hides a rate of its name."""
    rates = {name: rate for name, rate in rates.items() if name not in scores.names}
    layers = dict(sorted(scores.layers.items()))
    columns = Columns(scores.names, LOSS in scores.weighted, tuple(rates), tuple(layers))
    single = [*rates.values(), *layers.values(), params_are_finite]
    parts = [value.astype(scores.means.dtype)[None] for value in single]
    return columns, jnp.concatenate([scores.means, scores.weights, *parts])[None]


class Records(NamedTuple):
    """The records of consecutive steps, with a row for each."""

    first_step: int
    columns: Columns
    means: NDArray[np.float64]
    weights: NDArray[np.float64]
    rates: NDArray[np.float64]
    layers: NDArray[np.float64]
    params_are_finite: NDArray[np.bool_]

    @classmethod
    def of(cls, first_step: int, columns: Columns, rows: NDArray[np.float64]) -> Self:
        n = len(columns.names)
        end = 2 * n + len(columns.rates)
        parts = rows[:, :n], rows[:, n : 2 * n], rows[:, 2 * n : end], rows[:, end:-1]
        return cls(first_step, columns, *parts, rows[:, -1] != 0)

    def column(self, name: str) -> NDArray[np.float64]:
        """Returns a metric's values, or zeros if the step does not report it."""
        names = self.columns.names
        return self.means[:, names.index(name)] if name in names else np.zeros(len(self.means))

    @property
    def skipped(self) -> NDArray[np.bool_]:
        is_skipped: NDArray[np.bool_] = self.column(SKIPPED) != 0
        return is_skipped

    def by_step(self) -> Iterator[tuple[int, float, dict[str, float]]]:
        """Yields each step's number, its loss, and the task's metrics with the learning rates."""
        means = np.where(self.weights == 0, np.nan, self.means)  # No terms are no perfect score.
        names = self.columns.names + self.columns.rates
        for step, row in enumerate(np.hstack([means, self.rates]).tolist(), self.first_step):
            named = zip(names, row, strict=True)
            yield step, row[0], {name: x for name, x in named if name not in _NOT_TASK_METRICS}


class Tally:
    """The metrics since the previous checkpoint. Each step counts by its examples or terms.

    Args:
        sums: What `sums` gave in a run that was preempted in the middle of this interval.
        step_totals: The same of a run that counted steps, and not their weights.

    Attributes:
        rates: The learning rates of the latest step.
        layers: The layers' metrics at the latest step.
    """

    def __init__(self, sums: Sums | None = None, step_totals: Sums | None = None) -> None:
        self.sums = {name: list(pair) for name, pair in (sums or {}).items()}
        self.n_terms: float | None = None
        self.rates: dict[str, float] = {}
        self.layers: dict[str, float] = {}
        self._step_totals = dict(step_totals or {})
        self._gradients_norm: float | None = None

    def add(self, records: Records) -> None:
        """Leaves out a metric that had no terms, and the non-finite values of a skipped step."""
        names = records.columns.names
        counts = (records.weights != 0) & (np.isfinite(records.means) | ~records.skipped[:, None])
        weights = np.where(counts, records.weights, 0)
        if SKIPPED in names:  # That is a number of steps.
            weights[:, names.index(SKIPPED)] = 1
        with np.errstate(invalid="ignore", over="ignore"):
            totals = (np.where(counts, records.means, 0) * weights).sum(0)
        for name, total, column in zip(names, totals.tolist(), weights.T, strict=True):
            self._add(name, total, float(column.sum()))
            if name in self._step_totals:  # Those steps are taken to weigh as much as these.
                total, n_steps = self._step_totals.pop(name)
                self._add(name, total * float(column.mean()), n_steps * float(column.mean()))
        if GRADIENTS_NORM in names:
            self._gradients_norm = float(records.column(GRADIENTS_NORM)[-1])
        self.rates = dict(zip(records.columns.rates, records.rates[-1].tolist(), strict=True))
        self.layers = dict(zip(records.columns.layers, records.layers[-1].tolist(), strict=True))
        if records.columns.has_weight:
            self.n_terms = (self.n_terms or 0.0) + float(records.weights[:, 0].sum())

    def metrics(self) -> dict[str, float]:
        """Returns the means, the last step's gradient norm, and how many steps were skipped."""
        found = {name: total / n if n else np.nan for name, (total, n) in self.sums.items()}
        if self._gradients_norm is not None:
            found[GRADIENTS_NORM] = self._gradients_norm
        if SKIPPED in found:
            found[SKIPPED] = self.sums[SKIPPED][0]
        return found

    def _add(self, name: str, total: float, weight: float) -> None:
        old_total, old_weight = self.sums.get(name, (0.0, 0.0))
        self.sums[name] = [old_total + total, old_weight + weight]
