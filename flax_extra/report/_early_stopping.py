"""Says when a metric has stopped improving."""

import math
from typing import Literal, NamedTuple

from flax_extra._internal.checks import one_number, one_of, whole_number
from flax_extra.stage import StatefulStage
from flax_extra.state import Checkpoint
from flax_extra.typing import PyTree


class _Record(NamedTuple):
    best_metric: float | None = None
    best_step: int | None = None
    n_without_gain: int = 0
    step: int = -1


class EarlyStopping:
    """Sets a checkpoint's `should_stop` once `patience` in a row have brought no gain.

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
        ...     checkpoint = stopping(Checkpoint(step, metrics={"eval": {"loss": loss}}))
        ...     if checkpoint.should_stop:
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
        key = f"early_stopping/{mode}/{group}/{metric}/{float(min_delta)}"
        self._stage = StatefulStage(self._update, key, _Record()._asdict())

    @property
    def should_stop(self) -> bool:
        """Whether the patience has run out. Leaving the loop is up to you."""
        return self._has_run_out(self._record)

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
        return self._stage(checkpoint)

    def __repr__(self) -> str:
        best, step, n_without_gain, _ = self._record
        found = "no value yet" if best is None else f"best {best:.4g} at step {step}"
        return (
            f"<EarlyStopping on the {self._mode} of {f'{self._group}/{self._metric}'!r}: {found}, "
            f"{n_without_gain} of {self._patience} checkpoints without a gain>"
        )

    @property
    def _record(self) -> _Record:
        return _Record(**self._stage.state)

    def _has_run_out(self, record: _Record) -> bool:
        return record.n_without_gain >= max(self._patience, 1)

    def _update(self, checkpoint: Checkpoint, state: PyTree) -> tuple[Checkpoint, PyTree]:
        record = _Record(**state)
        if not checkpoint.is_preempted:
            name = f"{self._group}/{self._metric}"
            value = one_number(name, checkpoint.metric(self._metric, self._group))
            # A run of format 2 has no state from before the step that it resumes at.
            if checkpoint.step > record.step and not self._has_run_out(record):
                record = self._counted(record, value, int(checkpoint.step))
        if self._has_run_out(record):
            checkpoint = checkpoint.replace(should_stop=True)
        return checkpoint, record._asdict()

    def _counted(self, record: _Record, value: float, step: int) -> _Record:
        best = record.best_metric
        if math.isfinite(value) and (best is None or self._sign * (value - best) > self._min_delta):
            return _Record(best_metric=value, best_step=step, step=step)
        return record._replace(n_without_gain=record.n_without_gain + 1, step=step)
