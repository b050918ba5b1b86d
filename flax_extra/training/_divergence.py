"""Finds the first step at which a run went wrong."""

from typing import NamedTuple

import numpy as np

from flax_extra.step import GRADIENTS_NORM, LOSS
from flax_extra.training._records import Records


class DivergenceError(ValueError, FloatingPointError):
    """The loss or the model stopped being finite. No checkpoint holds that state.

    Attributes:
        step: The first unskipped step whose loss, gradients or new parameters were not finite.
    """

    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step


class Fault(NamedTuple):
    """What went wrong first. Without a `description` it was the parameters alone."""

    step: int
    description: str | None


class Watch:
    """Follows the steps' records.

    Args:
        max_skips: How many steps in a row may be skipped, or 0 for no limit.
        is_loss_scaled: Whether a loss scale skips steps too. Its overflows do not count.
        n_strikes: The skips in a row that count toward the limit so far.

    Attributes:
        fault: The first one. Once it is set it stays.
        n_skips: The steps skipped in a row, for any reason.
    """

    def __init__(self, max_skips: int, *, is_loss_scaled: bool, n_strikes: int = 0) -> None:
        self._max_skips, self._is_loss_scaled = max_skips, is_loss_scaled
        self.fault: Fault | None = None
        self.n_skips, self.n_strikes = 0, n_strikes

    def see(self, records: Records) -> None:
        bad_loss = ~np.isfinite(records.column(LOSS)) & (records.weights[:, 0] != 0)
        skipped = records.skipped
        if not (bad_loss | skipped | ~records.params_are_finite).any():
            self.n_skips = self.n_strikes = 0
            return
        bad_gradients = ~np.isfinite(records.column(GRADIENTS_NORM))
        rows = zip(bad_loss, bad_gradients, records.params_are_finite, skipped, strict=True)
        for step, row in enumerate(rows, records.first_step):
            self.fault = self.fault or self._judge(step, *row)

    def _judge(
        self, step: int, bad_loss: bool, bad_gradients: bool, params_are_finite: bool, skipped: bool
    ) -> Fault | None:
        self.n_skips = self.n_skips + 1 if skipped else 0
        is_strike = skipped and (bad_loss or not self._is_loss_scaled)
        self.n_strikes = self.n_strikes + int(is_strike) if skipped else 0
        what = "the loss" if bad_loss else "the gradients"
        if 0 < self._max_skips < self.n_strikes:
            limit = f"skip_non_finite={self._max_skips} steps in a row had been skipped"
            return Fault(step, f"{what} became non-finite at step {step}, after {limit}")
        # Bad gradients alone are no harm: an optimizer such as `optax.zero_nans` drops them.
        if params_are_finite and (skipped or not bad_loss):
            return None
        is_named = bad_loss or bad_gradients
        return Fault(step, f"{what} became non-finite at step {step}" if is_named else None)
