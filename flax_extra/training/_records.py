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
    """The names of a step's metrics, with the loss first, and whether the loss gave a weight."""

    names: tuple[str, ...]
    has_weight: bool


def as_record(scores: Scores, params_are_finite: jax.Array) -> jax.Array:
    """Returns a row with the means, their weights, and whether the new parameters are finite."""
    flag = params_are_finite.astype(scores.means.dtype)[None]
    return jnp.concatenate([scores.means, scores.weights, flag])[None]


class Records(NamedTuple):
    """The records of consecutive steps, with a row for each."""

    first_step: int
    columns: Columns
    means: NDArray[np.float64]
    weights: NDArray[np.float64]
    params_are_finite: NDArray[np.bool_]

    @classmethod
    def of(cls, first_step: int, columns: Columns, rows: NDArray[np.float64]) -> Self:
        n = len(columns.names)
        return cls(first_step, columns, rows[:, :n], rows[:, n:-1], rows[:, -1] != 0)

    def column(self, name: str) -> NDArray[np.float64]:
        """Returns a metric's values, or zeros if the step does not report it."""
        names = self.columns.names
        return self.means[:, names.index(name)] if name in names else np.zeros(len(self.means))

    @property
    def skipped(self) -> NDArray[np.bool_]:
        is_skipped: NDArray[np.bool_] = self.column(SKIPPED) != 0
        return is_skipped

    def by_step(self) -> Iterator[tuple[int, float, dict[str, float]]]:
        """Yields each step's number, its loss and the task's metrics."""
        means = np.where(self.weights == 0, np.nan, self.means)  # No terms are no perfect score.
        for step, row in enumerate(means.tolist(), self.first_step):
            named = zip(self.columns.names, row, strict=True)
            yield step, row[0], {name: x for name, x in named if name not in _NOT_TASK_METRICS}


class Tally:
    """The metrics since the previous checkpoint. Each step counts by its examples or terms.

    Args:
        sums: What `sums` gave in a run that was preempted in the middle of this interval.
        step_totals: The same of a run that counted steps, and not their weights.
    """

    def __init__(self, sums: Sums | None = None, step_totals: Sums | None = None) -> None:
        self.sums = {name: list(pair) for name, pair in (sums or {}).items()}
        self.n_terms: float | None = None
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
