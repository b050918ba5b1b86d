"""Trains again from a checkpoint to the step that went wrong, beside the loop."""

import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra._runtime.processes import gather_json
from flax_extra.data import Cursor
from flax_extra.diagnosis import Diagnosis, host_copy
from flax_extra.state import Checkpoint
from flax_extra.training._divergence import Diagnose, Fault
from flax_extra.training._examination import Examination, MakeProgram, has_failed
from flax_extra.training._runner import Runner
from flax_extra.training._start import Source, Starter
from flax_extra.training._template import RunArrays, Template
from flax_extra.typing import PyTree

_ARRAY_FIELDS = ("model_params", "model_state", "optimizer_state")
# Kernels that add in any order make two runs on an accelerator differ a little.
_LOSS_TOLERANCE = 1e-3
_REPEATABLE = "data that repeats, such as a list, ArrayData or a loader with a fixed seed"


class _NoReplayError(Exception):
    """Says why there is no diagnosis."""


class _Held(NamedTuple):
    """A tree whose JAX arrays can be let go, and are then there only while others hold them."""

    leaves: list[object]
    structure: PyTree

    def loosened(self) -> "_Held":
        weak = [weakref.ref(x) if isinstance(x, jax.Array) else x for x in self.leaves]
        return _Held(weak, self.structure)

    def get(self) -> PyTree:
        """Raises `LookupError` if an array has been freed or donated."""
        leaves = [x() if isinstance(x, weakref.ref) else x for x in self.leaves]
        if any(x is None or (isinstance(x, jax.Array) and x.is_deleted()) for x in leaves):
            raise LookupError
        return self.structure.unflatten(leaves)


class _Start(NamedTuple):
    """Where a replay begins. `build` turns what is `held` into arrays that a step may consume."""

    position: Checkpoint
    held: _Held
    build: Callable[[PyTree], RunArrays]

    def arrays(self) -> RunArrays:
        step = self.position.step
        try:
            tree = self.held.get()
        except LookupError:
            advice = "pass a stored checkpoint, as in error.diagnose(reader.read())"
            raise _NoReplayError(
                f"The run cannot be replayed, as the arrays of step {step} are gone, which "
                "donate_checkpoints=True or a stage that donates them brings about: "
                f"{advice if step else 'keep the variables that you pass as init'}."
            ) from None
        try:
            return self.build(tree)
        except (OSError, ValueError) as error:
            if tree is not None:  # It is no stored step, but arrays that do not fit the task.
                raise
            raise _NoReplayError(
                f"The run cannot be replayed, as step {step} cannot be read again ({error}): "
                "pass another checkpoint to diagnose()."
            ) from error


class Replays:
    """Remembers where a loop last stood, so that its `DivergenceError` can replay from there.

    It copies nothing. Where the loop `donates`, it keeps no array alive either.
    """

    def __init__(
        self, cursor: Cursor, template: Template, make_program: MakeProgram, *, donates: bool
    ) -> None:
        self._cursor = cursor
        self._template = template
        self._make_program = make_program
        self._donates = donates

    def begin_run(
        self,
        source: Source,
        make_starter: Callable[[Source], Starter],
        changes: Mapping[int, object],
    ) -> None:
        """Notes how to build the run's first arrays again, with the script's `changes` to them."""
        target, checkpoint, stored = source
        init = target if callable(target) else None
        template = self._template
        step = 0 if checkpoint is None else checkpoint.step
        position = Checkpoint(step, data_state=self._cursor.data_state())
        if checkpoint is not None and stored is None:
            start = _start_at(checkpoint, position, template)
        else:
            # Whatever was read from storage needs no variables to be read again.
            held = _Held(*jax.tree.flatten(None if init or stored else target))
            start = _Start(
                position,
                held,
                lambda x: make_starter(Source(init or x, checkpoint, stored)).arrays(),
            )
        build = start.build
        self._keep(
            start._replace(build=lambda x: template.with_optimizer_leaves(build(x), changes))
        )

    def begin_at(self, checkpoint: Checkpoint) -> None:
        """Notes a checkpoint that the loop hands out, or goes on from."""
        position = Checkpoint(checkpoint.step, data_state=checkpoint.data_state)
        self._keep(_start_at(checkpoint, position, self._template))

    def let_go(self) -> None:
        """Makes room for the next checkpoint's copy of the state."""
        self._start: _Start = self._start._replace(held=self._start.held.loosened())

    def of(self, fault: Fault, runner: Runner) -> Diagnose:
        """Returns what diagnoses a fault, with a spare `runner`."""
        return _Replay(fault, self._start, runner, self._cursor, self._template, self._make_program)

    def _keep(self, start: _Start) -> None:
        self._start = start
        if self._donates:
            self.let_go()


def _start_at(checkpoint: Checkpoint, position: Checkpoint, template: Template) -> _Start:
    tree = {name: getattr(checkpoint, name) for name in _ARRAY_FIELDS}
    outline = checkpoint.replace(model_params={}, model_state={}, optimizer_state=None)
    return _Start(
        position,
        _Held(*jax.tree.flatten(tree)),
        lambda tree: template.adopted(outline.replace(**tree), template.placement.put_copy),
    )


class _Failure(NamedTuple):
    """The step that failed in a replay, with the state before it on the host."""

    step: int
    before: RunArrays
    batch: Batch


class _Replay:
    """A `Diagnose` for one fault."""

    def __init__(
        self,
        fault: Fault,
        start: _Start,
        runner: Runner,
        cursor: Cursor,
        template: Template,
        make_program: MakeProgram,
    ) -> None:
        self._fault = fault
        self._start = start
        self._runner = runner
        self._cursor = cursor
        self._template = template
        self._make_program = make_program

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """An error is pickled with `None` in place of this, which holds devices and loaders."""
        return type(None), ()

    def __call__(self, checkpoint: Checkpoint | None) -> Diagnosis:
        start = self._start
        fault = self._fault
        if checkpoint is not None:
            if checkpoint.step >= fault.suspects[-1]:
                raise ValueError(
                    f"diagnose needs a checkpoint from before step {fault.suspects[-1]}, but got "
                    f"that of step {checkpoint.step}: pass an earlier one"
                )
            position = Checkpoint(checkpoint.step, data_state=checkpoint.data_state)
            start = _start_at(checkpoint, position, self._template)
        try:
            with self._cursor.quietly(), self._returning_the_data():
                return self._diagnose(start)
        except _NoReplayError as reason:
            return Diagnosis(fault.step, explanation=str(reason))
        finally:
            self._runner.unload()

    def _diagnose(self, start: _Start) -> Diagnosis:
        losses: dict[int, float] = {}
        checksums: list[int] = []
        self._go_to(start.position)
        failure = self._train(start, losses, checksums)
        # The run's own batches are gone, but data that differs now has differed from them too.
        self._go_to(start.position)
        repeats = all(gather_json(checksums == [_checksum(self._take(step)) for step in losses]))
        difference = self._difference(losses)
        if not repeats:
            raise _NoReplayError(
                "The data does not repeat: it gives other batches each time that it is read, so "
                f"the run cannot be replayed. To diagnose, train on {_REPEATABLE}."
                + (
                    f"\nOn other batches, this went wrong:\n{self._examine(failure, losses)}"
                    if failure
                    else ""
                )
            )
        if failure is None:
            raise _NoReplayError(
                f"The fault did not recur: the replay from step {start.position.step} could not "
                f"reproduce it. {difference or ''}Perhaps the data has changed since it was "
                "trained on, the checkpoint is another than the loop went on from, or the "
                "hardware erred."
            )
        return self._examine(failure, losses, difference)

    def _train(
        self, start: _Start, losses: dict[int, float], checksums: list[int]
    ) -> _Failure | None:
        """Replays as far as the first suspect that fails, and notes each step's loss and batch."""
        runner = self._runner
        fault = self._fault
        runner.load(start.arrays(), start.position.step)
        for step in range(start.position.step + 1, fault.suspects.stop):
            batch = self._take(step)
            before = None
            checksums.append(_checksum(batch))
            if step in fault.suspects:
                if fault.stuck_scale is not None:  # A larger one may overflow for no deeper reason.
                    runner.load(self._with_scale(runner.arrays, fault.stuck_scale), step - 1)
                before, batch = jax.tree.map(_owned, (runner.arrays, batch))
            records = runner.try_step(batch)
            losses[step] = float(records.means[0, 0])
            if before is not None and has_failed(runner, records, fault):
                return _Failure(step, before, batch)
        return None

    def _examine(
        self, failure: _Failure, losses: Mapping[int, float], difference: str | None = None
    ) -> Diagnosis:
        examination = Examination(self._fault, self._runner, self._template, *failure)
        return examination.diagnosis(self._make_program, losses, difference)

    def _difference(self, losses: Mapping[int, float]) -> str | None:
        """Compares the last loss before the fault, which depends on all that came before it."""
        step = self._fault.step - 1
        then = self._fault.loss_before
        if then is None or (now := losses.get(step)) is None:
            return None
        if np.isclose(now, then, rtol=_LOSS_TOLERANCE, atol=0, equal_nan=True):
            return None
        return (
            f"The replay differs from the run: at step {step} its loss is {now:.6g}, and the "
            f"run's was {then:.6g}. "
        )

    def _with_scale(self, arrays: RunArrays, scale: float) -> RunArrays:
        state = arrays.state.optimizer_state
        index = [leaf is state.scale for leaf in jax.tree.leaves(state)].index(True)
        return self._template.with_optimizer_leaves(arrays, {index: scale})

    def _go_to(self, position: Checkpoint) -> None:
        try:
            self._cursor.seek(position, skip=True)
        except ValueError as error:
            cause = str(error).partition(": ")[0] if jax.process_count() == 1 else error
            raise _NoReplayError(
                f"The run cannot be replayed: {cause}. To diagnose, train on {_REPEATABLE}."
            ) from error

    def _take(self, step: int) -> Batch:
        if (fetched := self._cursor.take(step, may_restart=True)) is None:
            raise _NoReplayError(
                f"The run cannot be replayed, as the data now ends before step {step}. "
                f"To diagnose, train on {_REPEATABLE}."
            )
        return fetched.batch

    @contextmanager
    def _returning_the_data(self) -> Iterator[None]:
        here = Checkpoint(0, data_state=self._cursor.data_state())
        try:
            yield
        finally:
            self._cursor.seek(here, skip=True)
            self._cursor.release(workers_too=True)


def _checksum(batch: Batch) -> int:
    """Covers this process's part of a batch that several have joined."""
    total = 0
    for leaf in jax.tree.leaves(batch):
        is_placed = isinstance(leaf, jax.Array)
        for part in [shard.data for shard in leaf.addressable_shards] if is_placed else [leaf]:
            is_key = jnp.issubdtype(part.dtype, jax.dtypes.prng_key)
            values = np.asarray(jax.random.key_data(part) if is_key else part)
            total = zlib.crc32(values.tobytes(), total)
    return total


def _owned(leaf: PyTree) -> PyTree:
    """A loader may use its buffers again."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else host_copy(leaf)
