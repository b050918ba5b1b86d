"""The loop: when to step, when to hand out a checkpoint, and when to stop."""

import functools
import math
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np
from flax.core import DenyList
from flax.core.scope import Filter

from flax_extra._internal.batch import Batch, arguments
from flax_extra._internal.checks import whole_number
from flax_extra._runtime.in_flight import InFlight
from flax_extra._runtime.memory import explaining_exhaustion
from flax_extra._runtime.processes import gather_bytes, meet
from flax_extra._runtime.stopping import Stopper
from flax_extra.checkpoint import Reader
from flax_extra.data import Cursor, Fetched, as_side, inputs_of, split_by
from flax_extra.sharding import Placement
from flax_extra.state import Checkpoint, Progress
from flax_extra.step import (
    DefaultStep,
    OwnStep,
    StepTask,
    StreamNames,
    Streams,
    TaskStep,
    TrainTask,
    as_key,
    mutable_filter,
)
from flax_extra.training._checkpoints import Checkpoints
from flax_extra.training._loop_state import LoopState
from flax_extra.training._memory import MemoryLimit, limit_of
from flax_extra.training._messages import announce, model_summary, no_room
from flax_extra.training._program import Program
from flax_extra.training._replay import Replays
from flax_extra.training._runner import Dispatch, OnStep, Runner
from flax_extra.training._settings import Settings
from flax_extra.training._start import Source, Starter, find_source
from flax_extra.training._template import RunArrays
from flax_extra.typing import Devices, Init, PyTree, Strategy, Variables

_LONG_FETCH_SECONDS = 0.2


class TrainLoop:
    """Trains a task, and yields a `Checkpoint` at steps 1, 1+k, 1+2k, ... and at the last.

    After a `break` or Ctrl-C, iterating again goes on where it stopped. On SIGTERM it yields a
    last checkpoint, and then exits the process with status 143.

    Args:
        init: A model's `init`, its variables, a checkpoint reader to resume from, or a checkpoint.
        task: What to train.
        rnkey: The run's key. A step's keys depend on it and on the step's number alone.
        input_sample: The inputs for `init`. By default the first batch's, which is trained on too.
        n_steps_per_checkpoint: The interval k.
        n_steps: The last step, counted from the start of the run. Data that can be iterated again
            starts a new epoch when it runs out. `None` is one pass.
        rng_streams: The names of the random streams, as `dict(init=[...], apply=[...])`. By
            default the model gets `params` and `dropout`.
        collections: Another name for `rng_streams`.
        mutable_collections: The collections that a step may change, as Flax's `mutable`.
        devices: A list of devices, how many, or a `jax.sharding.Mesh`. By default it is the mesh
            that `jax.set_mesh` has set, or else all devices, across processes.
        stdout: Whether to print the model's size. If not, notices on resuming go to stderr.
        strategy: `"jit"`, `"pmap"` for a model with collectives over `axis_name`, or `"fsdp"`.
        axis_name: The axis that splits the batch, or several of a mesh.
        on_step: Called with a `Progress` for every step, in order, a few steps late.
        n_steps_per_dispatch: Runs up to this many steps in one compiled call, for tiny models.
        skip_on_resume: Whether a resume advances data that has no state past the batches used.
            If false, such data starts from its beginning, as does data that has changed so that
            no position in it is right.
        look_ahead: Whether to fetch the next batch ahead of a checkpoint, to learn if it is the
            last. Turn it off for data that depends on the newest weights.
        donate_checkpoints: Whether a checkpoint holds the loop's own arrays in place of a copy.
            The devices then hold the state once, and the arrays are gone when the loop goes on.
        memory_limit: The bytes that the loop may use on each device. By default it is what the
            device reports, and a CPU has none. A step that needs more gets the task's `remat`, or
            else raises `MemoryError` before it runs.

    Examples:
        >>> import numpy as np, optax
        >>> from flax import linen as nn
        >>> from flax_extra.metrics import mean_squared_error
        >>> model, batch = nn.Dense(1), (np.ones((4, 2)), np.zeros((4, 1)))
        >>> task = TrainTask(model.apply, optax.sgd(0.1), mean_squared_error, [batch])
        >>> loop = TrainLoop(model.init, task, jax.random.key(0), n_steps=10,
        ...                  n_steps_per_checkpoint=5, stdout=False)
        >>> [checkpoint.step for checkpoint in loop]
        [1, 6, 10]
    """

    def __init__(
        self,
        init: Init | Variables | Reader | Checkpoint,
        task: TrainTask | StepTask,
        rnkey: jax.Array | int,
        *,
        input_sample: PyTree = None,
        n_steps_per_checkpoint: int = 1,
        n_steps: int | None = None,
        rng_streams: StreamNames | None = None,
        collections: StreamNames | None = None,
        mutable_collections: Filter = DenyList("intermediates"),
        devices: Devices = None,
        stdout: bool = True,
        strategy: Strategy = "jit",
        axis_name: str | tuple[str, ...] = "batch",
        on_step: Callable[[Progress], object] | None = None,
        n_steps_per_dispatch: int = 1,
        skip_on_resume: bool = True,
        look_ahead: bool = True,
        donate_checkpoints: bool = False,
        memory_limit: float | None = None,
    ) -> None:
        started = time.perf_counter()
        if not isinstance(task, TrainTask | StepTask):
            kind = type(task).__name__
            raise ValueError(f"task must be a TrainTask or a StepTask, but got a {kind}")
        if on_step is not None and not callable(on_step):
            raise ValueError(f"on_step must be a function of one argument, but got {on_step!r}")
        self.n_steps = n_steps
        self._interval = whole_number("n_steps_per_checkpoint", n_steps_per_checkpoint)
        self._capacity = whole_number("n_steps_per_dispatch", n_steps_per_dispatch)
        self._look_ahead = look_ahead
        self._donates = donate_checkpoints
        self._has_trained = False
        self._placement = placement = Placement(devices, strategy, axis_name)
        n_bytes = limit_of(memory_limit, placement)
        self._announce = functools.partial(announce, to_stdout=stdout)
        self._stopper = Stopper()
        # Waiting less often speeds a tiny model up, but `on_step` should not lag far behind.
        in_flight: InFlight[Dispatch] = InFlight(16) if on_step is None else InFlight()
        targets = task.targets if isinstance(task, TrainTask) else None
        if targets is not None and isinstance(input_sample, Mapping):
            input_sample = inputs_of(input_sample, targets)
        self._cursor = Cursor(
            task.data,
            placement,
            split=split_by(targets),
            wait_for_devices=in_flight.wait,
            # A divergence goes unseen for as long as its step is in flight.
            on_window=lambda n_steps: in_flight.allow(n_steps // 3),
            stop=self._stopper,
            may_start_over=not skip_on_resume,
            announce=self._announce,
        )
        key = as_key(rnkey)
        streams = Streams.of(rng_streams, collections)
        mutable = mutable_filter(mutable_collections)
        with self._stopper.catching_termination():
            source = find_source(init, self._announce)
            step: TaskStep
            if isinstance(task, TrainTask):
                step = DefaultStep(
                    task,
                    placement,
                    streams,
                    mutable,
                    in_loop=self._capacity > 1,
                    is_old_run=source.is_old_run,
                )
            else:
                step = OwnStep(task, placement)
            inputs = self._open_data(source, input_sample, skip=skip_on_resume)
            make_starter = functools.partial(
                Starter, step=step, placement=placement, streams=streams, key=key, inputs=inputs
            )
            starter = make_starter(source)
            self._template = template = starter.template
            self._replays = replays = Replays(
                self._cursor,
                template,
                lambda placement: Program(step.on(placement), template, key, 1),
                donates=donate_checkpoints,
            )
            report = None if on_step is None else _reporter(on_step, weakref.proxy(self))
            self._limit = MemoryLimit(n_bytes, task, template, donates=donate_checkpoints)
            self._runner = Runner(
                step,
                template,
                key,
                self._capacity,
                in_flight,
                report,
                replays.of,
                self._limit,
                lends_arrays=donate_checkpoints,
            )
            self._allocate(source, starter, make_starter, key)
            if self._stopper.agreed:  # Nothing has been trained, so there is nothing to save.
                self._stopper.exit()
        if stdout:
            params = self._template.shapes.state.params
            self._announce(model_summary(params, time.perf_counter() - started))

    def __repr__(self) -> str:
        devices = len(self._placement.devices)
        strategy = self._placement.layout.strategy
        return f"TrainLoop(step={self.step}, n_steps={self.n_steps}, {devices=}, {strategy=})"

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name == "n_steps" or name.startswith("_")
        if not is_own and (type(self) is TrainLoop or name == "task"):
            raise AttributeError(
                f"the loop would ignore {name}, as only n_steps can be set: to change the state, "
                "call loop.continue_from(checkpoint.replace(...)), and for another task or other "
                "options build a new TrainLoop with init=checkpoint"
            )
        super().__setattr__(name, value)

    @property
    def step(self) -> int:
        """The steps trained so far, those of a restored run included."""
        return self._runner.step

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

    def continue_from(self, checkpoint: Checkpoint) -> None:
        """Makes the loop go on from a checkpoint's step, arrays and data position.

        It may be an earlier checkpoint, a stored one, or one edited with `replace`, such as with
        a lower learning rate or pruned weights. Nothing is compiled again.

        Raises:
            ValueError: If the arrays do not fit the task, or the data cannot go back. The loop is
                then as it was.
        """
        if not isinstance(checkpoint, Checkpoint):
            raise ValueError(
                f"continue_from takes a Checkpoint, but got a {type(checkpoint).__name__}: "
                "use checkpoint.replace(model_params=...), or a reader's read()"
            )
        lent = self._runner.arrays.state if self._donates else None
        unused = set(map(id, jax.tree.leaves(lent)))

        def put(leaf: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
            if id(leaf) not in unused or leaf.sharding != sharding:
                return self._placement.put_copy(leaf, sharding)
            unused.remove(id(leaf))  # It is the loop's own, lent by `donate_checkpoints`.
            return leaf

        arrays = self._template.adopted(checkpoint, put)
        self._cursor.seek(checkpoint, skip=True)
        self._cursor.pass_over_used()
        run_id = checkpoint.run_id or self._checkpoints.previous.run_id
        self._checkpoints.go_on_from(checkpoint.replace(run_id=run_id), arrays)
        self._replays.begin_at(checkpoint)
        self._is_resuming = False

    def trace_step(self) -> jax.stages.Traced:
        """Returns the step as JAX traces it for the first batch, to inspect or to lower.

        `loop.trace_step().lower().compile()` gives its memory and cost analyses.
        """
        return self._runner.trace(self._blank_batch())

    def _blank_batch(self) -> Batch:
        if self._sample is None:
            raise ValueError("the loop has read no batch at its start, so it has no step to trace")
        zeros: Batch = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self._sample)
        return zeros

    def _open_data(
        self, source: Source, input_sample: PyTree, *, skip: bool
    ) -> tuple[PyTree, ...] | None:
        """Goes to the data's position, and returns the inputs for `init`."""
        step = 0
        if source.checkpoint is not None:
            step = source.checkpoint.step
            self._cursor.seek(source.checkpoint, skip=skip)
        first: Fetched | None = None
        if self._look_ahead or (callable(source.target) and input_sample is None):
            first = self._cursor.sample(step + 1)
            if first is None and self._stopper.agreed:  # Nothing has been trained, or is lost.
                self._stopper.exit()
            if first is None and step == 0:
                raise ValueError(
                    "the data is empty: it gave no batch. A generator that was used up must be "
                    "made again, and a loader that drops its remainder needs a smaller batch size"
                )
        self._sample: Batch | None = first and jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), first.batch
        )
        if input_sample is not None:
            return self._placement.put(arguments(as_side(input_sample)))
        return None if first is None else self._placement.put_batch(first.batch).inputs

    def _allocate(
        self,
        source: Source,
        starter: Starter,
        make_starter: Callable[[Source], Starter],
        key: jax.Array,
    ) -> None:
        """Builds or restores the arrays. Up to here the loop has worked with their shapes."""
        self._limit.check_state()
        settings = Settings(starter, source, key, self._announce)
        self._runner.on_first_trace = settings.compare_step
        arrays = starter.arrays()
        self._checkpoints = Checkpoints(
            self._runner,
            self._cursor,
            self._stopper,
            self._replays,
            settings,
            self._placement.layout,
            donates=self._donates,
        )
        changes = settings.changes(source, arrays)
        self._start(source.checkpoint, self._template.with_optimizer_leaves(arrays, changes))
        self._replays.begin_run(source.sharing(arrays), make_starter, changes)

    def _start(self, resumed: Checkpoint | None, arrays: RunArrays) -> None:
        checkpoint = resumed or Checkpoint(0)
        self._is_resuming = resumed is not None
        run_id = checkpoint.run_id or gather_bytes(uuid.uuid4().hex.encode())[0].decode()
        self._checkpoints.go_on_from(
            checkpoint.replace(run_id=run_id), jax.block_until_ready(arrays)
        )
        if not self._is_at_n_steps():
            self._cursor.pass_over_used()
            return
        self._cursor.release(workers_too=True)
        if self._is_resuming and not checkpoint.is_preempted:
            self._announce(
                f"The run is at step {self.step} already, and n_steps={self._n_steps}: there is "
                "nothing left to train. Raise n_steps to go on, or start a run in another folder."
            )

    def _next_due(self) -> int:
        start = self._runner.interval_start
        return start + 1 + -start % self._interval

    def _is_at_n_steps(self) -> bool:
        return self._n_steps is not None and self._runner.step >= self._n_steps

    def _is_finished(self) -> bool:
        if self._is_at_n_steps() or not self._look_ahead:
            return self._is_at_n_steps()
        started = time.perf_counter()
        has_more = self._cursor.has_more(self.step + 1, may_restart=self._n_steps is not None)
        self._checkpoints.data_wait += time.perf_counter() - started
        return not has_more

    def _advance_once(self, due: int) -> Checkpoint:
        with self._stopper.catching_termination():
            checkpoint = self._advance(due)
        if checkpoint is None:
            raise StopIteration
        return checkpoint

    def _advance(self, due: int) -> Checkpoint | None:
        """Trains up to step `due`. Returns `None` at the end, or exits if asked to stop."""
        stopper = self._stopper
        meet()  # A stage that only some processes call is found here, before the devices wait.
        if stopper.agreed and self._checkpoints.has_announced_stop:
            stopper.exit()
        with stopper.holding_interrupts(), explaining_exhaustion(no_room(self._donates)):
            checkpoint = self._repeated_checkpoint() or self._next_checkpoint(due)
        if checkpoint is None and stopper.requested:
            stopper.exit()
        return checkpoint

    def _repeated_checkpoint(self) -> Checkpoint | None:
        """Hands out the previous checkpoint again, if its stages are not done with it."""
        checkpoints = self._checkpoints
        previous = checkpoints.previous
        is_resuming = self._is_resuming
        self._is_resuming = False
        if self._stopper.has_told_a_stage:  # The stages ahead of that one saw no preemption.
            return checkpoints.again("unfinished", self._n_steps, is_last=True)
        if not (is_resuming and (previous.is_preempted or previous.should_stop)):
            return None
        is_last = self._is_finished()
        if previous.is_preempted and (is_last or LoopState.of(previous).is_due):
            return checkpoints.again("unfinished", self._n_steps, is_last=is_last)
        if previous.should_stop and not is_last:
            return checkpoints.again("stopped", self._n_steps, is_last=False)
        return None

    def _next_checkpoint(self, due: int) -> Checkpoint | None:
        runner = self._runner
        checkpoints = self._checkpoints
        started = time.perf_counter()
        try:
            runner.raise_if_diverged()
            has_run_out = self._train(due if self._n_steps is None else min(due, self._n_steps))
            has_trained = runner.step > runner.interval_start
            # Fetching comes first, so that it overlaps with the steps still in flight.
            is_last = has_trained and (has_run_out or self._is_finished())
            runner.finish()
        finally:
            checkpoints.elapsed += time.perf_counter() - started
        if has_trained:
            self._has_trained = True
            is_due = is_last or runner.step == due
            return checkpoints.new(self._n_steps, is_last=is_last, is_due=is_due)
        if not self._has_trained or checkpoints.previous.is_last:
            return None
        # The data has ended unforeseen, and `every` may have left the last step unsaved.
        if self._stopper.agreed or (has_run_out and not self._look_ahead):
            return checkpoints.again("ended", self._n_steps, is_last=True)
        return None

    def _train(self, last: int) -> bool:
        """Trains up to step `last`, or to a stop. Tells whether the data has run out."""
        # On a tiny model even looking these up at each step shows in its speed.
        runner = self._runner
        stopper = self._stopper
        take = self._cursor.take
        train_one = runner.train_one
        now = time.perf_counter
        capacity = self._capacity
        may_restart = self._n_steps is not None
        is_shared = jax.process_count() > 1
        # A batch that is sent before the previous step's dispatch travels while that step runs.
        prefetches = not (is_shared or self._placement.is_cpu)
        waited = 0.0
        # Behind a slow loader a dispatch does not wait to be full, or a fault would be seen late.
        patience = math.inf if is_shared else _LONG_FETCH_SECONDS
        dispatch_after = patience
        work: list[Fetched] = []
        self._cursor.allow_reading_to(last)
        try:
            for number in range(runner.step + 1, last + 1):
                # A signal during a stage still costs a step, so that it has a checkpoint to mark.
                if (
                    (is_shared or stopper.requested)
                    and stopper.agreed
                    and number > runner.interval_start + 1
                ):
                    break
                started = now()
                fetched = take(number, may_restart=may_restart)
                waited += now() - started
                if fetched is None:
                    return not stopper.agreed
                if capacity == 1 and not prefetches:
                    train_one(fetched[0], fetched[1])
                elif capacity == 1:
                    earlier = work
                    work = [fetched._replace(batch=self._placement.sent_ahead(fetched.batch))]
                    runner.train_several(earlier)
                else:
                    work.append(fetched)
                    if len(work) < capacity and waited < dispatch_after:
                        continue
                    full = work
                    work = []
                    dispatch_after = waited + patience
                    runner.train_several(full)
                if stopper.held_interrupt:
                    stopper.allow_interrupt()
        finally:
            self._checkpoints.data_wait += waited
            if runner.watch.fault is None:  # Also if the loader failed: these count as used.
                runner.train_several(work)
        return False


def _reporter(on_step: Callable[[Progress], object], loop: TrainLoop) -> OnStep:
    """`loop` is a weak proxy, so that a dropped loop frees its arrays without a collection."""

    def report(step: int, epoch: int, loss: float, metrics: dict[str, float]) -> None:
        run_id = loop._checkpoints.previous.run_id
        on_step(Progress(step, epoch, loss, metrics, n_steps=loop.n_steps, run_id=run_id))

    return report
