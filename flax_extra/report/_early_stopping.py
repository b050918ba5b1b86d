"""Says when a metric has stopped improving."""

import math
from typing import Literal, NamedTuple

from flax_extra._internal.checks import one_of, whole_number
from flax_extra._internal.origin import STOPPED
from flax_extra.state import Checkpoint


class _Record(NamedTuple):
    best_metric: float | None = None
    best_step: int | None = None
    n_without_gain: int = 0
    step: int = -1


class EarlyStopping:
    """Sets `should_stop` once `patience` checkpoints in a row have brought no gain.

    Put it after the stage that computes the metric and ahead of the checkpoint writer: its
    count is then saved with the run, and goes on after a resume. A preempted checkpoint is not
    counted. A run that has stopped stays stopped, unless it is resumed with more `patience`.

    Args:
        metric: The metric's name. A value that is not finite is never a gain.
        mode: `"min"` if lower is better, `"max"` if higher is.
        patience: How many checkpoints without a gain end the run.
        group: The metric's group.
        min_delta: A gain must beat the best value by more than this.

    Examples:
        >>> stopping = EarlyStopping("loss", mode="min", patience=2)
        >>> for step, loss in enumerate([0.9, 0.5, 0.6, 0.7, 0.1], start=1):
        ...     _ = stopping(Checkpoint(step, metrics={"eval": {"loss": loss}}))
        ...     if stopping.should_stop:
        ...         break
        >>> step, stopping.best_step
        (4, 2)
    """

    def __init__(
        self,
        metric: str,
        *,
        mode: Literal["min", "max"],
        patience: int,
        group: str = "eval",
        min_delta: float = 0.0,
    ) -> None:
        one_of("mode", mode, ("min", "max"))
        if not 0 <= min_delta < math.inf:
            raise ValueError(f"min_delta must be finite and at least 0, but got {min_delta!r}")
        self._metric = metric
        self._group = group
        self._mode = mode
        self._sign = 1 if mode == "max" else -1
        self._patience = whole_number("patience", patience, minimum=0)
        self._min_delta = min_delta
        self._key = f"early_stopping/{mode}/{group}/{metric}/{float(min_delta)}"
        self._run_id: str | None = None
        self._record = _Record()

    @property
    def should_stop(self) -> bool:
        """Whether the patience has run out. Leaving the loop is up to you."""
        return self._record.n_without_gain >= max(self._patience, 1)

    @property
    def best_metric(self) -> float | None:
        """The value at the latest gain, or `None` before the first."""
        return self._record.best_metric

    @property
    def best_step(self) -> int | None:
        """The step of the latest gain, or `None` before the first."""
        return self._record.best_step

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Counts the checkpoint, and returns it with the count in its `stage_state`."""
        if checkpoint.run_id != self._run_id or checkpoint.step < self._record.step:
            self._run_id = checkpoint.run_id
            self._record = _Record(**checkpoint.stage_state.get(self._key, {}))
        if not checkpoint.is_preempted:
            value = float(checkpoint.metric(self._metric, self._group))
            if checkpoint.step > self._record.step and not self.should_stop:
                self._record = self._counted(value, int(checkpoint.step))
        saved = {**checkpoint.stage_state, self._key: self._record._asdict()}
        if self.should_stop:
            saved[STOPPED + self._key] = True
        else:
            saved.pop(STOPPED + self._key, None)
        return checkpoint.replace(stage_state=saved)

    def __repr__(self) -> str:
        best, step, n_without_gain, _ = self._record
        found = "no value yet" if best is None else f"best {best:.4g} at step {step}"
        return (
            f"<EarlyStopping on the {self._mode} of {f'{self._group}/{self._metric}'!r}: {found}, "
            f"{n_without_gain} of {self._patience} checkpoints without a gain>"
        )

    def _counted(self, value: float, step: int) -> _Record:
        best = self._record.best_metric
        if math.isfinite(value) and (best is None or self._sign * (value - best) > self._min_delta):
            return _Record(best_metric=value, best_step=step, step=step)
        return self._record._replace(n_without_gain=self._record.n_without_gain + 1, step=step)
