"""Finds the first step at which a run went wrong."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flax_extra.diagnosis import Diagnosis
from flax_extra.state import Checkpoint
from flax_extra.step import GRADIENTS_NORM, LOSS
from flax_extra.training._records import Records

Diagnose = Callable[[Checkpoint | None], Diagnosis]


class DivergenceError(ValueError, FloatingPointError):
    """The loss or the model stopped being finite. No checkpoint holds that state.

    Attributes:
        step: The first unskipped step whose loss, gradients or new parameters were not finite.
            Where a loss scale is stuck, it is the first of the steps that were skipped in a row.
    """

    step: int | None

    def __init__(
        self, message: str, step: int | None = None, diagnose: Diagnose | None = None
    ) -> None:
        super().__init__(message)
        self.step = step
        self._diagnose = diagnose

    def diagnose(self, checkpoint: Checkpoint | None = None) -> Diagnosis:
        """Replays the run up to the fault, and finds its phase, its rows and its source line.

        It reads the data again, and leaves the loop as it was. With several processes, all must
        call it.

        Args:
            checkpoint: An earlier checkpoint of this run to replay from. By default it is the last
                that the loop handed out. Under `donate_checkpoints=True`, pass a stored one.
        """
        if not (checkpoint is None or isinstance(checkpoint, Checkpoint)):
            raise ValueError(
                f"diagnose takes a Checkpoint, but got a {type(checkpoint).__name__}: "
                "pass what a reader's read() returns, or nothing for the loop's last checkpoint"
            )
        if self._diagnose is None:
            return Diagnosis(
                self.step,
                explanation="The run cannot be replayed, as this error has been parted from its "
                "loop, which pickling does: call diagnose() in the process that trained.",
            )
        return self._diagnose(checkpoint)


class Fault(NamedTuple):
    """What went wrong first.

    Attributes:
        step: The step to report.
        description: What happened, or `None` if it was the parameters alone.
        suspects: The steps of which the first that fails is to be diagnosed.
        loss_before: The loss of the step before, by which to tell whether a replay is true.
        stuck_scale: The loss scale, if it has run out of values to try.
        is_in_state: Whether only a checkpoint's check of the state has found it.
    """

    step: int
    description: str | None
    suspects: range
    loss_before: float | None = None
    stuck_scale: float | None = None
    is_in_state: bool = False


def has_bad_loss(records: Records) -> NDArray[np.bool_]:
    """Returns which steps had a non-finite loss. The mean of no terms does not count."""
    is_bad: NDArray[np.bool_] = ~np.isfinite(records.column(LOSS)) & (records.weights[:, 0] != 0)
    return is_bad


class Watch:
    """Follows the steps' records.

    Args:
        max_skips: How many steps in a row may be skipped, or 0 for no limit.
        is_loss_scaled: Whether a loss scale skips steps too. Its overflows do not count.
        n_skips: The steps skipped in a row so far, for any reason.
        n_counted_skips: Those of them that count toward the limit.

    Attributes:
        fault: The first one. Once it is set it stays.
        unexplained_skip: The latest skipped step, until the runner has looked at the loss scale.
    """

    def __init__(
        self, max_skips: int, *, is_loss_scaled: bool, n_skips: int, n_counted_skips: int
    ) -> None:
        self._max_skips = max_skips
        self._is_loss_scaled = is_loss_scaled
        self.unexplained_skip: int | None = None
        self.fault: Fault | None = None
        self.n_skips = n_skips
        self.n_counted_skips = n_counted_skips
        self._last_loss: float | None = None

    def see(self, records: Records) -> None:
        # This is `has_bad_loss`, less the call: with `on_step` it runs at nearly every step.
        losses = records.column(LOSS)
        skipped = records.skipped
        bad_loss = ~np.isfinite(losses) & (records.weights[:, 0] != 0)
        if not (bad_loss | skipped | ~records.params_are_finite).any():
            self.n_skips = 0
            self.n_counted_skips = 0
            self._last_loss = losses[-1]
            return
        bad_gradients = ~np.isfinite(records.column(GRADIENTS_NORM))
        rows = zip(losses, bad_loss, bad_gradients, records.params_are_finite, skipped, strict=True)
        for step, (loss, *row) in enumerate(rows, records.first_step):
            self.fault = self.fault or self._judge(step, *row)
            self._last_loss = loss

    def _judge(
        self, step: int, bad_loss: bool, bad_gradients: bool, params_are_finite: bool, skipped: bool
    ) -> Fault | None:
        if skipped:
            self.n_skips += 1
            if bad_loss or not self._is_loss_scaled:
                self.n_counted_skips += 1
            if self._is_loss_scaled:
                self.unexplained_skip = step
        else:
            self.n_skips = 0
            self.n_counted_skips = 0
        what = f"{'the loss' if bad_loss else 'the gradients'} became non-finite at step {step}"
        fault = Fault(step, what, range(step, step + 1), self._last_loss)
        if 0 < self._max_skips < self.n_counted_skips:
            limit = f"skip_non_finite={self._max_skips} steps in a row had been skipped"
            return fault._replace(description=f"{what}, after {limit}")
        # Bad gradients alone are no harm: an optimizer such as `optax.zero_nans` drops them.
        if params_are_finite and (skipped or not bad_loss):
            return None
        return fault if bad_loss or bad_gradients else fault._replace(description=None)
