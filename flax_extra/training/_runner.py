"""A run's live state on the devices: batches go in, and the state and its metrics come out."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra._internal.compiled import shapes_of
from flax_extra._internal.in_flight import InFlight
from flax_extra.data import Fetched
from flax_extra.optimizer import LossScaleState, raise_if_stuck
from flax_extra.state import TrainState
from flax_extra.step import TaskStep
from flax_extra.training._blueprint import Arrays, Blueprint
from flax_extra.training._divergence import DivergenceError, Fault, Watch
from flax_extra.training._program import CompiledStep, Program
from flax_extra.training._records import Records, Tally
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
        tally: The metrics of the current interval.
        watch: Looks out for divergence.
    """

    def __init__(
        self,
        step: TaskStep,
        blueprint: Blueprint,
        key: jax.Array,
        capacity: int,
        in_flight: InFlight[Dispatch],
        on_step: OnStep | None,
    ) -> None:
        self._program = Program(step, blueprint, key, capacity)
        self._placement, self._capacity, self._max_skips = (
            blueprint.placement,
            capacity,
            step.max_skips,
        )
        self._in_flight, self._on_step = in_flight, on_step
        # Processes must notice a fault at the same step, so they cannot go by their clocks.
        self._read_seconds = _READ_SECONDS if on_step is None and jax.process_count() == 1 else 0.0
        self._next_read = 0.0

    def load(
        self,
        arrays: Arrays,
        step: int,
        epoch: int,
        totals: Mapping[str, list[float]] | None = None,
        n_strikes: int = 0,
    ) -> None:
        """Goes on from these arrays, which the next step consumes."""
        self._in_flight.drained()
        self._leaves, self._frozen = jax.tree.leaves(arrays.state), arrays.frozen
        self._frozen_leaves = jax.tree.leaves(arrays.frozen)
        self._clock = self._program.clock(step)
        self._unread: list[tuple[jax.Array, Dispatch]] = []
        self._unreported: deque[tuple[int, int, float, dict[str, float]]] = deque()
        self.step = self._last_read = step
        self.epoch = epoch
        is_loss_scaled = isinstance(arrays.state.optimizer_state, LossScaleState)
        self.watch = Watch(self._max_skips, is_loss_scaled=is_loss_scaled, n_strikes=n_strikes)
        self.begin_interval(totals)

    def begin_interval(self, totals: Mapping[str, list[float]] | None = None) -> None:
        self.tally, self.n_examples, self.interval_start = Tally(totals), 0, self.step

    @property
    def arrays(self) -> Arrays:
        """The live arrays, which the next step consumes."""
        return Arrays(self._program.state_of(self._leaves), self._frozen)

    def train_one(self, batch: Batch, epoch: int) -> None:
        """Dispatches one step. On a tiny model, each Python call in here shows in its speed."""
        x, y = batch
        if type(x) is type(y) is np.ndarray and self._placement.is_single_device:
            shapes: Hashable = (x.shape, x.dtype, y.shape, y.dtype)
        else:
            batch = self._placement.put_batch(batch)
            shapes = shapes_of(batch)
        step = self._program.steps.get(shapes) or self._compile(shapes, batch.n_rows, batch)
        self._leaves, self._clock, record = step.run(
            self._leaves, self._clock, self._frozen_leaves, batch
        )
        self.step += 1
        if self._in_flight.add(record, (step, (epoch,))):
            self._keep_up()

    def train_several(self, work: list[Fetched]) -> None:
        """Dispatches the steps of alike batches as one call."""
        is_behind = False
        for shapes, alike in itertools.groupby(work, key=lambda fetched: shapes_of(fetched.batch)):
            batches, epochs = zip(*alike, strict=True)
            stacked = self._stacked(batches)
            step = self._program.steps.get(shapes) or self._compile(
                shapes, batches[0].n_rows, stacked
            )
            self._leaves, self._clock, record = step.run(
                self._leaves, self._clock, self._frozen_leaves, stacked
            )
            self.step += len(epochs)
            is_behind = self._in_flight.add(record, (step, epochs))
        if is_behind:
            self._keep_up()

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """Returns the traced step for batches like this one."""
        work = self._placement.put_batch(batch) if self._capacity == 1 else self._stacked((batch,))
        return self._program.trace(self._leaves, self._clock, self._frozen_leaves, work)

    def finish(self) -> None:
        """Waits for every step, and reads and reports them all. Raises if the run has diverged."""
        self._unread += self._in_flight.drained()
        self._read()

    def snapshot(self, *, copy: bool) -> tuple[Arrays, float]:
        """Returns the arrays, or a copy of them, and the norm of the weights."""
        snapshot = jax.block_until_ready(self._program.snapshot(self._leaves, copy=copy))
        if not (is_sound := np.asarray(snapshot.is_sound)).all():
            name = self._program.leaf_name(int(is_sound.argmin()))
            self._raise(Fault(self.step, f"{name} is non-finite at step {self.step}"))
        if self._placement.layout.strategy == "pmap":
            _check_devices_agree(snapshot.weights_norm)
        state = self._program.state_of(snapshot.copies if copy else self._leaves)
        return Arrays(state, self._frozen), float(snapshot.weights_norm)

    def _compile(self, shapes: Hashable, n_rows: int, work: PyTree) -> CompiledStep:
        args = self._leaves, self._clock, self._frozen_leaves, work
        return self._program.compile(shapes, n_rows, *args)

    def _stacked(self, batches: tuple[Batch, ...]) -> tuple[Batch, jax.typing.ArrayLike]:
        """Stacks batches, repeating the last so that every stack has the same shape."""

        def stack(*leaves: PyTree) -> PyTree:
            padded = [*leaves, *leaves[-1:] * (self._capacity - len(leaves))]
            return np.array(padded) if type(leaves[0]) is np.ndarray else jnp.stack(padded)

        how_many = self._placement.put_scalar(np.int32(len(batches)))
        return self._placement.put_batch(jax.tree.map(stack, *batches), axis=1), how_many

    def _keep_up(self) -> None:
        self._unread += self._in_flight.finished()
        if (now := time.perf_counter()) >= self._next_read:
            self._next_read = now + self._read_seconds
            self._read()

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        for _, alike in itertools.groupby(unread, key=lambda done: id(done[1][0])):
            self._take_in(list(alike))
        # One at a time, so that a callback that raises neither loses nor repeats a step.
        while self._on_step is not None and self._unreported:
            self._on_step(*self._unreported.popleft())
        self.raise_if_diverged()

    def _take_in(self, done: list[tuple[jax.Array, Dispatch]]) -> None:
        step = done[0][1][0]
        epochs = [epoch for _, (_, some) in done for epoch in some]
        rows = [np.asarray(record)[: len(some)] for record, (_, some) in done]
        records = Records.of(self._last_read + 1, step.columns, np.concatenate(rows, dtype=float))
        self._last_read, self.epoch = self._last_read + len(epochs), epochs[-1]
        self.n_examples += step.n_rows * len(epochs)
        self.tally.add(records)
        self.watch.see(records)
        if self._on_step is not None:
            steps = zip(records.by_step(), epochs, strict=True)
            self._unreported += [(n, epoch, loss, named) for (n, loss, named), epoch in steps]

    def raise_if_diverged(self) -> None:
        """Raises the first fault that the records have shown, again and again."""
        if self.watch.fault is None and self.watch.n_skips:
            self._look_for_stuck_loss_scale(self.arrays.state)
        if self.watch.fault is not None:
            self._raise(self.watch.fault)

    def _look_for_stuck_loss_scale(self, state: TrainState) -> None:
        if isinstance(state.optimizer_state, LossScaleState):
            try:
                raise_if_stuck(state.optimizer_state)
            except ValueError as error:
                first = self._last_read - self.watch.n_skips + 1
                self.watch.fault = Fault(first, f"step {self._last_read}: {error}")

    def _raise(self, fault: Fault) -> NoReturn:
        description = fault.description or self._describe_bad_parameters(fault.step)
        raise DivergenceError(
            f"{description}: check that batch for NaN, lower the learning rate, clip the "
            "gradients, or skip such steps with TrainTask(skip_non_finite=...)",
            fault.step,
        )

    def _describe_bad_parameters(self, step: int) -> str:
        is_sound = np.asarray(self._program.snapshot(self._leaves, copy=False).is_sound)
        if step < self.step or is_sound.all():  # Later steps have spread it.
            return f"the parameters became non-finite at step {step}"
        return f"{self._program.leaf_name(int(is_sound.argmin()))} is non-finite at step {step}"


def _check_devices_agree(weights_norm: jax.Array) -> None:
    """Each device computes the norm from its own copy of the weights, which must be the same."""
    if len({float(shard.data) for shard in weights_norm.addressable_shards}) > 1:
        raise ValueError(
            'the devices hold different parameters after the step: under strategy="pmap" a step '
            "must average its gradients, with jax.lax.pmean(grads, axis_name)"
        )
