"""Makes the checkpoints that a loop hands out, with all that a resume needs."""

import copy
import dataclasses

from flax_extra._internal.origin import Loan, Origin, Work, with_origin
from flax_extra._runtime.stopping import Stopper
from flax_extra.data import Cursor
from flax_extra.state import Checkpoint, Layout
from flax_extra.step import GRADIENTS_NORM
from flax_extra.training._blueprint import Arrays
from flax_extra.training._replay import Replays
from flax_extra.training._resume import LoopState
from flax_extra.training._runner import Runner
from flax_extra.training._script import Script


class Checkpoints:
    """Turns the runner's state into checkpoints, and a checkpoint back into the runner's state.

    Attributes:
        previous: The checkpoint that the run last stood at, without its arrays.
        loan: Ends when the loop goes on from that checkpoint.
        elapsed: The seconds of training since then.
        data_wait: The part of those seconds that was spent fetching.
    """

    def __init__(
        self,
        runner: Runner,
        cursor: Cursor,
        stopper: Stopper,
        replays: Replays,
        script: Script,
        layout: Layout,
        *,
        donates: bool,
    ) -> None:
        self._runner, self._cursor, self._stopper, self._replays = runner, cursor, stopper, replays
        self._script, self._layout, self._donates = script, layout, donates
        self.loan = Loan()
        self.is_delivered = False

    def go_on_from(self, checkpoint: Checkpoint, arrays: Arrays) -> None:
        """Loads `arrays`, which are those of `checkpoint`, into the runner."""
        then = LoopState.of(checkpoint)
        self._runner.load(
            arrays, checkpoint.step, checkpoint.epoch, then.totals, then.n_strikes, then.n_skips
        )
        self.previous, self._stage_state = _without_arrays(checkpoint), checkpoint.stage_state
        self.elapsed = self.data_wait = 0.0

    def new(self, n_steps: int | None, *, is_last: bool, is_due: bool) -> Checkpoint:
        """Ends the interval, and returns its checkpoint."""
        runner = self._runner
        arrays, weights_norm = self._snapshot()
        n_completed, metrics = runner.step - runner.interval_start, runner.tally.metrics()
        train = {"seconds_per_step": self.elapsed / n_completed}
        train |= {name: value for name, value in metrics.items() if name == GRADIENTS_NORM}
        train |= {"weights_l2norm": weights_norm, **metrics}
        rates = self._script.hyperparameters.metrics(arrays.state.optimizer_state)
        summary = Checkpoint(
            runner.step,
            loss=metrics["loss"],
            n_completed_steps=n_completed,
            elapsed_time=self.elapsed,
            is_last=is_last,
            metrics={"train": train | {name: x for name, x in rates.items() if name not in train}},
            run_id=self.previous.run_id,
            n_steps=n_steps,
            epoch=runner.epoch,
        )
        previous, then = self.previous, LoopState.of(self.previous)
        was_due = then.is_due or not previous.is_preempted
        work = Work(runner.n_examples, runner.tally.n_terms, self.data_wait)
        origin = Origin(work=work, previous_step=previous.step if was_due else then.previous_step)
        checkpoint = self._completed(summary, arrays, origin, is_due)
        self.elapsed = self.data_wait = 0.0
        runner.begin_interval()
        return checkpoint

    def again(
        self, n_steps: int | None, origin: Origin, *, is_last: bool, is_due: bool
    ) -> Checkpoint:
        """Returns the previous checkpoint once more, as the loop gave it to the stages."""
        arrays, _ = self._snapshot()
        metrics = {"train": self.previous.metrics.get("train", {})}
        summary = self.previous.replace(metrics=metrics, is_last=is_last, n_steps=n_steps)
        previous_step = LoopState.of(self.previous).previous_step if is_due else summary.step
        origin = dataclasses.replace(origin, previous_step=previous_step)
        return self._completed(summary, arrays, origin, is_due)

    def _snapshot(self) -> tuple[Arrays, float]:
        self._replays.let_go()
        return self._runner.snapshot(copy=not self._donates)

    def _completed(
        self, summary: Checkpoint, arrays: Arrays, origin: Origin, is_due: bool
    ) -> Checkpoint:
        runner, whole = self._runner, arrays.as_checkpoint(summary.step)
        data_state = self._cursor.data_state()
        is_preempted = self.is_delivered = self._stopper.agreed
        loop_state = self._script.loop_state._replace(
            is_due=is_due,
            totals=None if is_due else runner.tally.totals,
            n_strikes=runner.watch.n_strikes,
            n_skips=runner.watch.n_skips,
            previous_step=origin.previous_step,
        )
        self.loan = Loan()
        origin = dataclasses.replace(
            origin,
            frozen=frozenset(arrays.frozen.leaves),
            loop_state=loop_state._asdict(),
            loan=self.loan if self._donates else None,
            stop=self._stopper,
        )
        checkpoint = summary.replace(
            model_params=whole.model_params,
            model_state=whole.model_state,
            optimizer_state=whole.optimizer_state,
            is_last=summary.is_last or is_preempted,
            is_preempted=is_preempted,
            data_state=data_state,
            stage_state=copy.deepcopy(self._stage_state),
            layout=self._layout,
        )
        checkpoint = with_origin(checkpoint, origin, trained=True)
        self.previous = _without_arrays(checkpoint)
        self._replays.begin_at(checkpoint)
        if checkpoint.is_last:
            self._cursor.release(workers_too=True)
        return checkpoint


def _without_arrays(checkpoint: Checkpoint) -> Checkpoint:
    origin = Origin(loop_state=LoopState.of(checkpoint)._asdict())
    bare = checkpoint.replace(model_params={}, model_state={}, optimizer_state=None)
    return with_origin(bare, origin, trained=False)
