"""The loop: when to step, when to hand out a checkpoint, and when to stop."""

import copy
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from flax.core import DenyList

from flax_extra._internal.batch import arguments
from flax_extra._internal.checks import whole_number
from flax_extra._internal.in_flight import InFlight
from flax_extra._internal.processes import gather_bytes
from flax_extra.checkpoint import Reader
from flax_extra.data import Cursor, Fetched, as_side
from flax_extra.sharding import Placement
from flax_extra.state import Checkpoint, Progress
from flax_extra.step import Streams, as_key
from flax_extra.training._collections import mutable_filter
from flax_extra.training._messages import announce, model_summary
from flax_extra.training._program import Setup
from flax_extra.training._run import Run
from flax_extra.training._start import Init, fresh_state, look_up, restored_state
from flax_extra.training._stopping import Stopper
from flax_extra.training._task import TrainTask
from flax_extra.typing import Devices

_ALL_BUT_INTERMEDIATES = DenyList("intermediates")


class TrainLoop:
    """Trains a task, and yields a `Checkpoint` at steps 1, 1+k, 1+2k, ... and at the last.

    After a `break` or Ctrl-C, iterating again goes on where it stopped. On SIGTERM it yields a
    last checkpoint, and then exits the process with status 143.

    Args:
        init: A model's `init`, its variables, or a checkpoint reader to resume from.
        task: What to train.
        rnkey: The run's key. A step's keys depend on it and on the step's number alone.
        input_sample: The inputs for `init`. By default the first batch's, which is trained on too.
        n_steps_per_checkpoint: The interval k.
        n_steps: The last step, counted from the start of the run. Data that can be iterated again
            starts a new epoch when it runs out. `None` is one pass.
        collections: The random streams, as `dict(init=[...], apply=[...])`. Left out, `params`
            and `dropout` are there.
        mutable_collections: The collections that a step may change, as Flax's `mutable`.
        devices: A list of devices, or how many. By default all, across processes.
        stdout: Whether to print the model's size. If not, notices on resuming go to stderr.
        strategy: `"jit"`, `"pmap"` for a model with collectives over `axis_name`, or `"fsdp"`.
        axis_name: The name of the device axis.
        on_step: Called with a `Progress` for every step, in order, a few steps late.
        n_steps_per_dispatch: Runs up to this many steps in one compiled call, for tiny models.
        skip_on_resume: Whether a resume advances data without `get_state` past the batches used.

    >>> import numpy as np, optax
    >>> from flax import linen as nn
    >>> model, batch = nn.Dense(1), (np.ones((4, 2)), np.zeros((4, 1)))
    >>> task = TrainTask(model.apply, optax.sgd(0.1), lambda a, b: ((a - b) ** 2).mean(), [batch])
    >>> loop = TrainLoop(model.init, task, jax.random.key(0), n_steps=10,
    ...                  n_steps_per_checkpoint=5, stdout=False)
    >>> [checkpoint.step for checkpoint in loop]
    [1, 6, 10]
    """

    def __init__(
        self,
        init: Init | Reader,
        task: TrainTask,
        rnkey: jax.Array,
        *,
        input_sample: Any = None,
        n_steps_per_checkpoint: int = 1,
        n_steps: int | None = None,
        collections: Mapping[str, Sequence[str]] | None = None,
        mutable_collections: Any = _ALL_BUT_INTERMEDIATES,
        devices: Devices = None,
        stdout: bool = True,
        strategy: str = "jit",
        axis_name: str = "batch",
        on_step: Callable[[Progress], Any] | None = None,
        n_steps_per_dispatch: int = 1,
        skip_on_resume: bool = True,
    ) -> None:
        started = time.perf_counter()
        if not isinstance(task, TrainTask):
            raise ValueError(f"task must be a TrainTask, but got a {type(task).__name__}")
        if on_step is not None and not callable(on_step):
            raise ValueError(f"on_step must be a function of one argument, but got {on_step!r}")
        self._interval = whole_number("n_steps_per_checkpoint", n_steps_per_checkpoint)
        self.n_steps, self._on_step, self._elapsed = n_steps, on_step, 0.0
        self._setup = Setup(
            task,
            Placement(devices, strategy, axis_name),
            Streams.of(collections),
            mutable_filter(mutable_collections),
            whole_number("n_steps_per_dispatch", n_steps_per_dispatch),
        )
        self._announce = partial(announce, to_stdout=stdout)
        self._stopper = Stopper()
        self._in_flight: InFlight[Any] = InFlight()
        self._cursor = Cursor(
            task.data,
            self._setup.placement,
            wait_for_devices=self._in_flight.wait,
            stop=self._stopper,
            announce=self._announce,
        )
        self._stopped = False
        params = self._start(init, as_key(rnkey), input_sample, skip_on_resume)
        if stdout:
            self._announce(model_summary(params, time.perf_counter() - started))

    @property
    def step(self) -> int:
        """The steps trained so far, those of a restored run included."""
        return self._run.step

    @property
    def n_steps(self) -> int | None:
        """The last step. Raise it to train on after the end."""
        return self._n_steps

    @n_steps.setter
    def n_steps(self, value: int | None) -> None:
        self._n_steps = None if value is None else whole_number("n_steps", value, minimum=0)

    def __iter__(self) -> Iterator[Checkpoint]:
        with self._stopper.catching_termination():
            try:
                while (checkpoint := self._advance(self._next_due())) is not None:
                    yield checkpoint
                    del checkpoint  # Its arrays are as large as the run's.
            except SystemExit:
                raise
            except BaseException as error:  # A `break` arrives here too.
                if self._stopper.requested:
                    self._stopper.exit_soon()
                # Ctrl-C reaches a loader's workers too, and ends them: going on needs new ones.
                self._cursor.release(workers_too=not isinstance(error, GeneratorExit))
                raise

    def __next__(self) -> Checkpoint:
        """Trains to the end of the interval, and returns the checkpoint."""
        return self._advance_once(self._next_due())

    def next_step(self) -> Checkpoint:
        """Trains one step, and returns the checkpoint. Raises `StopIteration` after the last."""
        return self._advance_once(self.step + 1)

    def _start(self, init: Init | Reader, key: jax.Array, input_sample: Any, skip: bool) -> Any:
        """Sets the run up, and returns its parameters."""
        stored, target = look_up(init, self._announce)
        if stored is not None:
            self._cursor.seek(stored, skip=skip)
        step = 0 if stored is None else stored.step
        inputs = self._sample_inputs(step, input_sample)
        if stored is None:
            state = fresh_state(self._setup, target, key, inputs)
            run_id = gather_bytes(uuid.uuid4().hex.encode())[0].decode()
            stored = Checkpoint(step, run_id=run_id)
        else:
            state = restored_state(self._setup, stored, target, key, inputs)
        self._run_id, self._stage_state = stored.run_id, stored.stage_state
        self._run = Run(self._setup, jax.block_until_ready(state), step, key, self._in_flight)
        if self._is_at_n_steps():
            self._cursor.release(workers_too=True)
        else:
            self._cursor.pass_over_used()
        return state.params

    def _sample_inputs(self, step: int, input_sample: Any) -> Any:
        first = self._cursor.sample(step + 1)
        if first is None and step == 0:
            raise ValueError(
                "the data is empty: it gave no batch. A generator that was used up must be made "
                "again, and a loader that drops its remainder needs a smaller batch size"
            )
        if input_sample is not None:
            return self._setup.placement.put(arguments(as_side(input_sample)))
        return None if first is None else self._setup.placement.put_batch(first.batch).inputs

    def _next_due(self) -> int:
        return self._run.interval_start + 1 + -self._run.interval_start % self._interval

    def _is_at_n_steps(self) -> bool:
        return self._n_steps is not None and self._run.step >= self._n_steps

    def _advance_once(self, due: int) -> Checkpoint:
        with self._stopper.catching_termination():
            checkpoint = self._advance(due)
        if checkpoint is None:
            raise StopIteration
        return checkpoint

    def _advance(self, due: int) -> Checkpoint | None:
        """Trains up to step `due`. Returns `None` at the end, or exits after SIGTERM."""
        checkpoint = None
        if not self._stopped:
            with self._stopper.holding_interrupts():
                state, metrics, is_last = self._timed_interval(due)
            if state is not None:
                checkpoint = self._checkpoint(state, metrics, is_last)
        if checkpoint is None and (self._stopped or self._stopper.requested):
            self._stopped = False
            self._stopper.exit()
        return checkpoint

    def _timed_interval(self, due: int) -> tuple[Any, dict[str, float], bool]:
        started = time.perf_counter()
        try:
            self._train(due if self._n_steps is None else min(due, self._n_steps))
            if self._run.step == self._run.interval_start:
                return None, {}, True
            # Fetching comes first, so that it overlaps with the steps still in flight.
            is_last = self._is_at_n_steps() or not self._cursor.has_more(
                self.step + 1, may_restart=self._n_steps is not None
            )
            self._run.catch_up(self._on_step, self._n_steps, fully=True)
            return (*self._run.sum_up(), is_last)
        finally:
            self._elapsed += time.perf_counter() - started

    def _train(self, last: int) -> None:
        run, capacity = self._run, self._setup.n_steps_per_dispatch
        may_restart, has_more = self._n_steps is not None, True
        while has_more and run.step < last:
            # A signal during a stage still costs a step: a step is handed out only once.
            if self._stopper.agreed and run.step > run.interval_start:
                return
            work: list[Fetched] = []
            try:
                for number in range(run.step + 1, min(run.step + capacity, last) + 1):
                    fetched = self._cursor.take(number, may_restart=may_restart)
                    if fetched is None:
                        has_more = False
                        break
                    work.append(fetched)
            finally:
                run.train(work)  # Also if the loader failed: these batches count as used.
            run.catch_up(self._on_step, self._n_steps)
            self._stopper.allow_interrupt()

    def _checkpoint(self, state: Any, metrics: dict[str, float], is_last: bool) -> Checkpoint:
        n_completed = self._run.step - self._run.interval_start
        self._stopped = self._stopper.agreed
        checkpoint = Checkpoint(
            self._run.step,
            state.params,
            state.model_state,
            state.optimizer_state,
            loss=metrics["loss"],
            n_completed_steps=n_completed,
            elapsed_time=self._elapsed,
            is_last=is_last or self._stopped,
            metrics={"train": {"seconds_per_step": self._elapsed / n_completed, **metrics}},
            run_id=self._run_id,
            data_state=self._cursor.data_state(),
            stage_state=copy.deepcopy(self._stage_state),
            n_steps=self._n_steps,
            layout=self._setup.placement.layout,
        )
        self._elapsed = 0.0
        self._run.begin_interval()
        if checkpoint.is_last:
            self._cursor.release(workers_too=True)
        return checkpoint
