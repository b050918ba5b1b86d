"""Keeps the books of an interval on the device, so that nothing is read back before its end.

A tally is one array, since each array costs a dispatch some time. Its columns are the loss, the
task's metrics, the norm of the gradients, and whether the step was skipped.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra.training._step import StepReport

LOSS, METRICS, GRADIENTS_NORM, SKIPPED = 0, slice(1, -2), -2, -1

# The rows. From `_STEPS` on there is one for each step of the latest dispatch.
_SUM, _LOST_BITS, _COUNT, _FINITE_STEPS, _STEPS = range(5)


def empty_tally(n_metrics: int, n_steps_per_dispatch: int) -> Any:
    shape = (_STEPS + n_steps_per_dispatch, n_metrics + 3)
    return np.zeros(shape, jax.dtypes.canonicalize_dtype(float))


def record(tally: jax.Array, report: StepReport, index: Any = 0) -> jax.Array:
    """Adds the step that is at `index` in its dispatch."""
    extras = jnp.array([report.gradients_norm, report.skipped], tally.dtype)
    values = jnp.concatenate([report.scores.means.astype(tally.dtype), extras])
    has_terms = jnp.concatenate([report.scores.weights != 0, jnp.ones(2, bool)])
    finite = jnp.isfinite(values)
    counts = has_terms & (finite | ~report.skipped)
    # Kahan's summation: a plain float32 sum drifts over a long interval.
    term = jnp.where(counts, values, 0) - tally[_LOST_BITS]
    total = tally[_SUM] + term
    lost_bits = jnp.where(jnp.isfinite(total), (total - tally[_SUM]) - term, 0)
    unbroken = (tally[_FINITE_STEPS] == tally[_COUNT, SKIPPED]) & (finite | ~counts)
    books = jnp.stack([total, lost_bits, tally[_COUNT] + counts, tally[_FINITE_STEPS] + unbroken])
    is_this_step = jnp.arange(len(tally) - _STEPS)[:, None] == index
    return jnp.concatenate([books, jnp.where(is_this_step, values, tally[_STEPS:])])


class Tally:
    """A tally, read back."""

    def __init__(self, tally: jax.Array) -> None:
        self._rows: list[list[float]] = np.asarray(tally).tolist()

    def of_step(self, index: int) -> list[float]:
        return self._rows[_STEPS + index]

    @property
    def means(self) -> list[float]:
        pairs = zip(self._rows[_SUM], self._rows[_COUNT], strict=True)
        return [total / count if count else math.nan for total, count in pairs]

    @property
    def n_skipped(self) -> float:
        return self._rows[_SUM][SKIPPED]

    def first_not_finite(self, column: int) -> int | None:
        """The step of the interval, from 1, at which a column was first not finite."""
        n_finite = self._rows[_FINITE_STEPS][column]
        return int(n_finite) + 1 if n_finite < self._rows[_COUNT][SKIPPED] else None
