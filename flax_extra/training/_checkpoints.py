"""Makes the checkpoints that a loop hands out, with all that a resume needs."""

import copy
import time
from collections.abc import Mapping
from typing import TypeVar

from flax_extra._internal.eval_weights import STATISTICS, has_eval_weights, weights_checksum
from flax_extra._runtime.stopping import Stopper
from flax_extra.data import Cursor
from flax_extra.optimizer import LossScaleState
from flax_extra.state import Checkpoint, Interval, Layout, Repeat
from flax_extra.step import GRADIENTS_NORM
from flax_extra.training._loop_state import LoopState
from flax_extra.training._replay import Replays
from flax_extra.training._runner import Runner
from flax_extra.training._settings import Settings
from flax_extra.training._template import RunArrays

Number = TypeVar("Number", int, float)


class Checkpoints:
    """Turns the runner's state into checkpoints, and a checkpoint back into the runner's state.

    Attributes:
        previous: The checkpoint that the run last stood at, without its arrays.
        elapsed: The seconds of training since then.
        data_wait: The part of those seconds that was spent fetching.
        has_announced_stop: Whether this loop made `previous`, and marked it as preempted.
    """

    def __init__(
        self,
        runner: Runner,
        cursor: Cursor,
        stopper: Stopper,
        replays: Replays,
        settings: Settings,
        layout: Layout,
        *,
        donates: bool,
    ) -> None:
        self._runner = runner
        self._cursor = cursor
        self._stopper = stopper
        self._replays = replays
        self._settings = settings
        self._layout = layout
        self._donates = donates
        self.has_announced_stop = False

    def go_on_from(self, checkpoint: Checkpoint, arrays: RunArrays) -> None:
        """Loads `arrays`, which are those of `checkpoint`, into the runner."""
        then = LoopState.of(checkpoint)
        self._runner.load(arrays, checkpoint.step, checkpoint.epoch, then)
        self.previous = without_arrays(checkpoint)
        if checkpoint.step == 0:
            self.previous = self.previous.replace(n_examples=0, n_terms=0.0)
        self._stage_state = checkpoint.stage_state
        self.elapsed = 0.0
        self.data_wait = 0.0

    def new(self, n_steps: int | None, *, is_last: bool, is_due: bool) -> Checkpoint:
        """Ends the interval, and returns its checkpoint."""
        runner = self._runner
        previous = self.previous
        arrays, weights_norm = self._snapshot()
        interval = Interval(
            previous_step=self._last_due_step(),
            n_examples=runner.n_examples,
            n_terms=runner.tally.n_terms,
            data_wait_time=self.data_wait,
            end_time=time.monotonic(),
        )
        metrics = self._train_metrics(arrays, weights_norm)
        summary = Checkpoint(
            runner.step,
            loss=metrics["loss"],
            n_completed_steps=runner.step - runner.interval_start,
            elapsed_time=self.elapsed,
            is_last=is_last,
            metrics=_groups(metrics, runner.tally.layers),
            run_id=previous.run_id,
            n_steps=n_steps,
            epoch=runner.epoch,
            n_examples=_sum_if_known(previous.n_examples, interval.n_examples),
            n_terms=_sum_if_known(previous.n_terms, interval.n_terms),
            interval=interval,
        )
        checkpoint = self._completed(summary, arrays, is_due=is_due)
        self.elapsed = 0.0
        self.data_wait = 0.0
        runner.begin_interval()
        return checkpoint

    def again(self, reason: Repeat, n_steps: int | None, *, is_last: bool) -> Checkpoint:
        """Returns the previous checkpoint once more, without what the stages added to it."""
        previous = self.previous
        arrays, _ = self._snapshot()
        summary = previous.replace(
            metrics=_groups(previous.metrics.get("train", {}), previous.metrics.get("layers", {})),
            is_last=is_last,
            n_steps=n_steps,
            should_stop=False,
            repeat_reason=reason,
            interval=previous.interval or Interval(LoopState.of(previous).previous_step),
        )
        self._runner.begin_interval()
        return self._completed(summary, arrays, is_due=True)

    def _last_due_step(self) -> int | None:
        then = LoopState.of(self.previous)
        if self.previous.is_preempted and not then.is_due:
            return then.previous_step
        return self.previous.step

    def _train_metrics(self, arrays: RunArrays, weights_norm: float) -> dict[str, float]:
        """Returns the metrics in the order in which a logger shows them."""
        runner = self._runner
        means = runner.tally.metrics()
        metrics = {"seconds_per_step": self.elapsed / (runner.step - runner.interval_start)}
        if GRADIENTS_NORM in means:
            metrics[GRADIENTS_NORM] = means[GRADIENTS_NORM]
        metrics["weights_l2norm"] = weights_norm
        metrics |= means | runner.tally.rates
        if isinstance(state := arrays.state.optimizer_state, LossScaleState):
            metrics.setdefault("loss_scale", float(state.scale))
        return metrics

    def _snapshot(self) -> tuple[RunArrays, float]:
        self._replays.let_go()
        return self._runner.snapshot(copy=not self._donates)

    def _completed(self, summary: Checkpoint, arrays: RunArrays, *, is_due: bool) -> Checkpoint:
        """Adds the arrays, and the positions of the data and of the loop."""
        assert summary.interval is not None
        runner = self._runner
        state = arrays.state
        # A request to stop may arrive while the data is asked for its position.
        data_state = self._cursor.data_state()
        is_preempted = self._stopper.agreed
        loop_state = self._settings.loop_state._replace(
            is_due=is_due,
            sums=None if is_due else runner.tally.sums,
            n_counted_skips=runner.watch.n_counted_skips,
            n_skips=runner.watch.n_skips,
            previous_step=summary.interval.previous_step,
        )
        checkpoint = summary.replace(
            model_params=arrays.frozen.merged(state.params),
            model_state=state.model_state,
            optimizer_state=state.optimizer_state,
            is_last=summary.is_last or is_preempted,
            is_preempted=is_preempted,
            is_saved=False,
            data_state=data_state,
            stage_state=copy.deepcopy(self._stage_state),
            loop_state=loop_state._asdict(),
            frozen_paths=frozenset(arrays.frozen.leaves),
            layout=self._layout,
        )
        if has_eval_weights(state.optimizer_state):
            checkpoint = checkpoint.replace(
                params_checksum=weights_checksum(state.params),
                statistics_checksum=weights_checksum(state.model_state.get(STATISTICS)),
            )
        self.previous = without_arrays(checkpoint)
        self.has_announced_stop = is_preempted
        self._replays.begin_at(checkpoint)
        if checkpoint.is_last:
            self._cursor.release(workers_too=True)
        return checkpoint


def without_arrays(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint.replace(model_params={}, model_state={}, optimizer_state=None)


def _groups(
    train: Mapping[str, float], layers: Mapping[str, float]
) -> dict[str, Mapping[str, float]]:
    return {"train": train, "layers": layers} if layers else {"train": train}


def _sum_if_known(total: Number | None, added: Number | None) -> Number | None:
    if total is None or added is None:
        return None
    return total + added
