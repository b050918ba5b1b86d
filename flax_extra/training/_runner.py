"""A run's live state on the devices: batches go in, and the state and its metrics come out."""

import copy
import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra._runtime.compiled import shapes_of
from flax_extra._runtime.in_flight import InFlight
from flax_extra.data import Fetched
from flax_extra.optimizer import LossScaleState, raise_if_stuck
from flax_extra.step import TaskStep
from flax_extra.training._divergence import Diagnose, DivergenceError, Fault, Watch
from flax_extra.training._loop_state import LoopState
from flax_extra.training._memory import MemoryEstimate, MemoryLimit
from flax_extra.training._program import CompiledStep, Program
from flax_extra.training._records import Records, Tally
from flax_extra.training._template import RunArrays, Template
from flax_extra.typing import PyTree

# The compiled step of a dispatch, and the epoch of each of its batches.
Dispatch = tuple[CompiledStep, Sequence[int]]
OnStep = Callable[[int, int, float, dict[str, float]], object]

# How often records are read, which is how long a divergence can go unnoticed.
_READ_SECONDS = 0.05


class Runner:
    """Dispatches steps without waiting for them, and reads their records as they finish.

    Attributes:
        step: The number of steps dispatched since the run began.
        epoch: The epoch of the latest batch.
        n_examples: The examples in the steps that `tally` covers.
        frozen: The parameters that do not train.
        tally: The metrics of the current interval.
        watch: Looks out for divergence.
        on_first_trace: Called with the first step that is compiled, and its batch.
    """

    def __init__(
        self,
        step: TaskStep,
        template: Template,
        key: jax.Array,
        capacity: int,
        in_flight: InFlight[Dispatch],
        on_step: OnStep | None,
        replay: Callable[[Fault, "Runner"], Diagnose],
        limit: MemoryLimit,
        *,
        lends_arrays: bool,
    ) -> None:
        self._shapes = template.shapes
        self._replay = replay
        self._limit = limit
        self._program = Program(step, template, key, capacity, may_pack=not lends_arrays)
        self._placement = template.placement
        self._capacity = capacity
        self._max_skips = step.max_skips
        self._steps: dict[Hashable, CompiledStep] = {}  # By keys that are quick to make.
        self._in_flight = in_flight
        self._on_step = on_step
        # Processes must notice a fault at the same step, so they cannot go by their clocks.
        self._read_seconds = _READ_SECONDS if on_step is None and jax.process_count() == 1 else 0.0
        self._next_read = 0.0
        self.on_first_trace: Callable[[jax.stages.Traced, Batch], None] | None = None

    def load(
        self, arrays: RunArrays, step: int, epoch: int = 0, then: LoopState | None = None
    ) -> None:
        """Goes on from these arrays, which the next step consumes."""
        then = then or LoopState()
        self._in_flight.drained()
        self._leaves = self._program.leaves_of(arrays.state)
        self.frozen = arrays.frozen
        self._frozen_leaves = jax.tree.leaves(arrays.frozen)
        self._clock = self._program.clock(step)
        self._unread: list[tuple[jax.Array, Dispatch]] = []
        self._unreported: deque[tuple[int, int, float, dict[str, float]]] = deque()
        self.step = self._last_read = step
        self.epoch = epoch
        is_loss_scaled = isinstance(arrays.state.optimizer_state, LossScaleState)
        self.watch = Watch(
            self._max_skips,
            is_loss_scaled=is_loss_scaled,
            n_skips=then.n_skips,
            n_counted_skips=then.n_counted_skips,
        )
        self.begin_interval()
        self.tally = Tally(then.sums, then.totals)

    def unload(self) -> None:
        """Frees the state. Its shapes stay, which is enough to trace a step."""
        self._leaves = self._program.leaves_of(self._shapes.state)

    def begin_interval(self) -> None:
        self.tally = Tally()
        self.n_examples = 0
        self.interval_start = self.step

    @property
    def arrays(self) -> RunArrays:
        """The live arrays, which the next step consumes."""
        return RunArrays(self._program.state_of(self._leaves), self.frozen)

    def train_one(self, batch: Batch, epoch: int) -> None:
        """Dispatches one step. On a tiny model, each Python call in here shows in its speed."""
        x, y = batch
        if type(x) is type(y) is np.ndarray and self._placement.is_single_device:
            shapes: Hashable = (x.shape, x.dtype, y.shape, y.dtype)
        else:
            batch = self._placement.put_batch(batch)
            shapes = shapes_of(batch)
        if (step := self._steps.get(shapes)) is None:
            step = self._steps[shapes] = self._compiled(batch, batch)
        self._leaves, self._clock, record = step.run(
            self._leaves, self._clock, self._frozen_leaves, batch
        )
        self.step += 1
        if self._in_flight.add(record, (step, (epoch,))):
            self._keep_up()

    def train_several(self, work: list[Fetched]) -> None:
        """Dispatches the steps of alike batches as one call, where a call takes several."""
        if self._capacity == 1:
            for batch, epoch in work:
                self.train_one(batch, epoch)
            return
        is_behind = False
        for shapes, alike in itertools.groupby(work, key=lambda fetched: shapes_of(fetched.batch)):
            batches, epochs = zip(*alike, strict=True)
            stacked = self._stacked(batches)
            kind = (shapes, stacked[1] is None)
            step = self._steps.get(kind)
            if step is None:
                step = self._compiled(batches[0], stacked)
                self._steps[kind] = step
            self._leaves, self._clock, record = step.run(
                self._leaves, self._clock, self._frozen_leaves, stacked
            )
            self.step += len(epochs)
            is_behind = self._in_flight.add(record, (step, epochs))
        if is_behind:
            self._keep_up()

    def try_step(self, batch: Batch) -> Records:
        """Trains one step and returns its record, which nothing else gets to see."""
        work: PyTree = self._work_of(batch)
        step = self._compiled(batch, work)
        self._leaves, self._clock, record = step.run(
            self._leaves, self._clock, self._frozen_leaves, work
        )
        self.step += 1
        return Records.of(self.step, step.columns, np.asarray(record, float)[:1])

    def unsound_leaf(self) -> str | None:
        """Names a parameter that is not finite, or else a part of the model's state that is NaN."""
        return self._program.unsound_leaf(self._leaves)

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """Returns the traced step for batches like this one."""
        args = self._leaves, self._clock, self._frozen_leaves, self._work_of(batch)
        return self._limit.fitting(self._program, batch.n_rows, *args).trace(*args)

    def estimate(self, batch: Batch) -> MemoryEstimate:
        """Returns the memory that the loop needs for batches like this one."""
        args = self._leaves, self._clock, self._frozen_leaves, self._work_of(batch)
        return self._limit.chosen(self._program, batch.n_rows, *args)[1]

    def finish(self) -> None:
        """Waits for every step, and reads and reports them all. Raises if the run has diverged."""
        self._unread += self._in_flight.drained()
        self._read()

    def snapshot(self, *, copy: bool) -> tuple[RunArrays, float]:
        """Returns the arrays, or a copy of them, and the norm of the weights."""
        snapshot = jax.block_until_ready(self._program.snapshot(self._leaves, copy=copy))
        if not snapshot.is_sound:
            name = self.unsound_leaf()
            suspects = range(min(self.interval_start + 1, self.step), self.step + 1)
            description = f"{name} is non-finite at step {self.step}"
            del snapshot  # The error's traceback would keep the copies.
            self._raise(Fault(self.step, description, suspects, is_in_state=True))
        if self._placement.layout.strategy == "pmap":
            _check_devices_agree(snapshot.weights_norm)
        state = snapshot.copy or self._program.state_of(self._leaves)
        return RunArrays(state, self.frozen), float(snapshot.weights_norm)

    def _work_of(self, batch: Batch) -> PyTree:
        return self._placement.put_batch(batch) if self._capacity == 1 else self._stacked((batch,))

    def _compiled(self, batch: Batch, work: PyTree) -> CompiledStep:
        args = self._leaves, self._clock, self._frozen_leaves, work
        program = self._limit.fitting(self._program, batch.n_rows, *args)
        if self.on_first_trace is not None:
            self.on_first_trace(program.trace(*args), batch)
            self.on_first_trace = None
        return program.compiled(batch.n_rows, *args)

    def _stacked(self, batches: tuple[Batch, ...]) -> tuple[Batch, jax.typing.ArrayLike | None]:
        """Returns a stack of batches, filled up with the last, and how many of them count."""

        def stack(*leaves: PyTree) -> PyTree:
            padded = [*leaves, *leaves[-1:] * (self._capacity - len(leaves))]
            if type(leaves[0]) is np.ndarray:
                return np.array(padded)
            with jax.set_mesh(None):  # A mesh in scope refuses the arrays of any other.
                return jnp.stack(padded)

        stacked = self._placement.put_batch(jax.tree.map(stack, *batches), axis=1)
        # An accelerator's host waits at each turn of a loop whose length is not a constant.
        if len(batches) == self._capacity and not self._placement.is_cpu:
            return stacked, None
        return stacked, self._placement.put_scalar(np.int32(len(batches)))

    def _keep_up(self) -> None:
        self._unread += self._in_flight.finished()
        if (now := time.perf_counter()) >= self._next_read:
            self._next_read = now + self._read_seconds
            self._read()

    def _read(self) -> None:
        unread = self._unread
        self._unread = []
        for _, alike in itertools.groupby(unread, key=lambda done: id(done[1][0])):
            self._take_in(list(alike))
        # One at a time, so that a callback that raises neither loses nor repeats a step.
        while self._on_step is not None and self._unreported:
            self._on_step(*self._unreported.popleft())
        self.raise_if_diverged()

    def _take_in(self, done: list[tuple[jax.Array, Dispatch]]) -> None:
        step = done[0][1][0]
        epochs = [epoch for _, (_, some) in done for epoch in some]
        rows = [np.asarray(record) for record, _ in done]
        if self._capacity > 1:  # A short dispatch leaves the rest of its rows empty.
            rows = [part[: len(some)] for part, (_, (_, some)) in zip(rows, done, strict=True)]
        records = Records.of(self._last_read + 1, step.columns, np.concatenate(rows, dtype=float))
        self._last_read = self._last_read + len(epochs)
        self.epoch = epochs[-1]
        self.n_examples += step.n_rows * len(epochs)
        self.tally.add(records)
        self.watch.see(records)
        if self._on_step is not None:
            steps = zip(records.by_step(), epochs, strict=True)
            self._unreported += [(n, epoch, loss, named) for (n, loss, named), epoch in steps]

    def raise_if_diverged(self) -> None:
        """Raises the first fault that the records have shown, again and again."""
        if self.watch.fault is None and self.watch.unexplained_skip is not None:
            self._look_for_stuck_loss_scale()
        if self.watch.fault is not None:
            self._raise(self.watch.fault)

    def _look_for_stuck_loss_scale(self) -> None:
        watch = self.watch
        state = self.arrays.state.optimizer_state
        reason = _why_stuck(state)
        if reason is not None and self._last_read < self.step:
            self.finish()  # The state is ahead of the records that have been read.
            return
        last = watch.unexplained_skip
        watch.unexplained_skip = None
        if reason is None or last is None:
            return
        first = last - max(watch.n_skips, 1) + 1
        steps = f"step {last}" if first == last else f"every step from step {first} to step {last}"
        suspects = range(first, last + 1)
        description = f"{steps} was skipped, and {reason}"
        watch.fault = Fault(first, description, suspects, stuck_scale=float(state.scale))

    def _raise(self, fault: Fault) -> NoReturn:
        description = fault.description or self._describe_bad_parameters(fault.step)
        self.watch.fault = fault = fault._replace(description=description)
        self.unload()  # Nothing can go on from this state, and a diagnosis needs the room.
        raise DivergenceError(
            f"{description}. To find the rows and the line that caused it, catch this "
            "error and print(error.diagnose()). To pass over a few bad batches, use "
            "TrainTask(skip_non_finite=n); if the loss had been growing, lower the learning rate",
            fault.step,
            self._replay(fault, self._spare()),
        )

    def _spare(self) -> Self:
        """Returns a runner with the same compiled steps, which reports to nobody."""
        spare = copy.copy(self)
        spare._in_flight = InFlight()
        spare._on_step = None
        del spare._replay  # It leads to the loop's later checkpoints, which an error must not keep.
        return spare

    def _describe_bad_parameters(self, step: int) -> str:
        # Later steps will have spread it.
        name = self.unsound_leaf() if step == self.step else None
        return (
            f"{name} is non-finite at step {step}"
            if name
            else f"the parameters became non-finite at step {step}"
        )


def _why_stuck(state: LossScaleState) -> str | None:
    """Says what is wrong, if the loss scale has run out of values to try."""
    if state.is_exhausted:
        return (
            "training is stuck: the gradients are not finite at any loss scale, which has fallen "
            f"to {float(state.scale):g}"
        )
    try:
        raise_if_stuck(state)
    except ValueError as error:
        return str(error)
    return None


def _check_devices_agree(weights_norm: jax.Array) -> None:
    """Each device computes the norm from its own copy of the weights, which must be the same."""
    if len({float(shard.data) for shard in weights_norm.addressable_shards}) > 1:
        raise ValueError(
            'the devices hold different parameters after the step: under strategy="pmap" a step '
            "must average its gradients, with jax.lax.pmean(grads, axis_name)"
        )
