"""A run's live state on the devices: steps go in, and checkpoints come out."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra._internal.in_flight import InFlight
from flax_extra.data import Fetched
from flax_extra.optimizer import find_loss_scale, raise_if_stuck
from flax_extra.state import Progress
from flax_extra.step import explained
from flax_extra.training._gradients import TrainState
from flax_extra.training._program import Program, Setup, leaf_name
from flax_extra.training._tally import GRADIENTS_NORM, LOSS, METRICS, Tally


class DivergenceError(ValueError, FloatingPointError):
    """The loss or the model stopped being finite. No checkpoint holds that state."""


class Run:
    """Dispatches steps without waiting for them, and sums up each interval."""

    def __init__(
        self, setup: Setup, state: TrainState, step: int, key: jax.Array, in_flight: InFlight[Any]
    ) -> None:
        self._program = Program.of(setup, state, key)
        self._placement, self._capacity = setup.placement, setup.n_steps_per_dispatch
        self._leaves = jax.tree.leaves(state)
        self._clock, self._tally = self._program.clock(step, key), self._program.empty_tally
        self._in_flight: InFlight[tuple[int, list[int]]] = in_flight  # First step, and epochs.
        self._unreported: list[tuple[int, int, list[float]]] = []
        self._last_index = 0
        self.step = self.interval_start = step

    def train(self, work: list[Fetched]) -> None:
        """Dispatches a step for each batch."""
        if self._capacity == 1:
            for batch, epoch in work:
                self._dispatch(self._placement.put_batch(batch), [epoch])
            return
        for _, alike in itertools.groupby(work, key=_shapes):
            batches, epochs = zip(*alike, strict=True)
            stacked = self._placement.put_batch(_stack(batches, self._capacity), axis=1)
            self._dispatch((stacked, np.int32(len(batches))), list(epochs))

    def _dispatch(self, work: Any, epochs: list[int]) -> None:
        try:
            result = self._program.advance(self._leaves, self._clock, self._tally, work)
        except Exception:
            with explained("apply"):  # Not around the call, where it would cost every step.
                raise
        self._leaves, self._clock, self._tally = result
        self._in_flight.add(self._tally, (self.step + 1, epochs))
        self.step += len(epochs)
        self._last_index = len(epochs) - 1

    def catch_up(
        self, on_step: Callable[[Progress], Any] | None, n_steps: int | None, *, fully: bool = False
    ) -> None:
        """Waits until few steps are in flight, or none, and reports those that have finished."""
        for result, (first_step, epochs) in self._in_flight.finished(wait_for_all=fully):
            if on_step is not None:
                tally = Tally(result)
                rows = [(first_step + i, e, tally.of_step(i)) for i, e in enumerate(epochs)]
                self._unreported.extend(rows)
        # One at a time, so that a callback that raises neither loses nor repeats a step.
        while on_step is not None and self._unreported:
            step, epoch, row = self._unreported.pop(0)
            on_step(Progress(step, epoch, row[LOSS], self._named(row), n_steps=n_steps))

    def sum_up(self) -> tuple[TrainState, dict[str, float]]:
        """Returns a copy of the state and the interval's metrics, or raises if it diverged."""
        snapshot = self._program.snapshot(self._leaves)
        state: TrainState = self._program.structure.unflatten(snapshot.leaves)
        tally = Tally(self._tally)
        self._raise_if_diverged(tally, state, np.asarray(snapshot.is_sound))
        metrics = {
            "gradients_l2norm": tally.of_step(self._last_index)[GRADIENTS_NORM],
            "weights_l2norm": float(snapshot.weights_norm),
            "loss": tally.means[LOSS],
            **self._named(tally.means),
        }
        if (loss_scale := find_loss_scale(state.optimizer_state)) is not None:
            self._raise_if_stuck(state)
            metrics |= {"loss_scale": float(loss_scale.scale), "skipped_steps": tally.n_skipped}
        return state, metrics

    def begin_interval(self) -> None:
        self._tally, self.interval_start = self._program.empty_tally, self.step

    def _named(self, row: list[float]) -> dict[str, float]:
        return dict(zip(self._program.metric_names, row[METRICS], strict=True))

    def _raise_if_stuck(self, state: TrainState) -> None:
        try:
            raise_if_stuck(state.optimizer_state)
        except ValueError as error:
            raise DivergenceError(f"step {self.step}: {error}") from None

    def _raise_if_diverged(self, tally: Tally, state: TrainState, is_sound: Any) -> None:
        loss_at, gradients_at = map(tally.first_not_finite, (LOSS, GRADIENTS_NORM))
        if loss_at is None and is_sound.all():
            return  # Bad gradients alone are no harm: `optax.apply_if_finite` drops them.
        if loss_at is not None:
            fault = f"the loss became non-finite at step {self.interval_start + loss_at}"
        else:
            fault = f"{leaf_name(state, int(is_sound.argmin()))} is non-finite at step {self.step}"
        if gradients_at is not None and gradients_at != loss_at:
            fault += f" (the gradients did at step {self.interval_start + gradients_at})"
        raise DivergenceError(
            f"{fault}: check that batch for NaN, lower the learning rate, or clip the gradients"
        )


def _shapes(fetched: Fetched) -> Any:
    leaves, structure = jax.tree.flatten(fetched.batch)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _stack(batches: tuple[Batch, ...], capacity: int) -> Any:
    """Stacks batches, repeating the last so that every stack has the same shape."""

    def stack(*leaves: Any) -> Any:
        padded = [*leaves, *leaves[-1:] * (capacity - len(leaves))]
        return np.array(padded) if type(leaves[0]) is np.ndarray else jnp.stack(padded)

    return jax.tree.map(stack, *batches)
