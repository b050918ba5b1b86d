"""Keeps a step within the devices' memory, or refuses it before it runs."""

import bisect
import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass

import jax

from flax_extra._runtime.memory import bytes_per_device, readable_size
from flax_extra.sharding import Placement
from flax_extra.step import StepTask, TrainTask
from flax_extra.training._program import Program
from flax_extra.training._template import Template
from flax_extra.typing import PyTree


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that a loop holds on each device.

    Attributes:
        state_bytes: The variables and the optimizer's state.
        frozen_bytes: The part of the state that does not train, which no checkpoint copies.
        batch_bytes: The batch.
        temp_bytes: The step's temporary memory, as the compiler counts it.
        remat: Whether the step rematerialises.
    """

    state_bytes: int
    frozen_bytes: int
    batch_bytes: int = 0
    temp_bytes: int = 0
    remat: bool = False

    @property
    def peak_bytes(self) -> int:
        """All that the loop needs.

        During the steps the last checkpoint holds a copy of what trains. At the next checkpoint
        there are two copies, but no temporaries.
        """
        copy = self.state_bytes - self.frozen_bytes
        return self.state_bytes + copy + max(copy, self.temp_bytes) + self.batch_bytes

    @property
    def peak_bytes_with_donation(self) -> int:
        """All that the loop needs with `donate_checkpoints=True`."""
        return self.state_bytes + self.temp_bytes + self.batch_bytes

    def __str__(self) -> str:
        return (
            f"{readable_size(self.peak_bytes)} a device, or "
            f"{readable_size(self.peak_bytes_with_donation)} with donate_checkpoints=True: the "
            f"state takes {readable_size(self.state_bytes)}, and the step's temporaries "
            f"{readable_size(self.temp_bytes)}{' with remat' if self.remat else ''}"
        )


def limit_of(memory_limit: object, placement: Placement) -> int | None:
    """Returns the bytes that the user allows on each device, or else that the devices report."""
    if memory_limit is None:
        own = [each for each in placement.devices if each.process_index == jax.process_index()]
        reported = [(device.memory_stats() or {}).get("bytes_limit") for device in own]
        return min(filter(None, reported), default=None)
    if isinstance(memory_limit, numbers.Real) and not isinstance(memory_limit, bool):
        n_bytes = float(memory_limit)
        if n_bytes > 0 and n_bytes.is_integer():
            return int(n_bytes)
    raise ValueError(
        "memory_limit must be a positive, whole number of bytes, such as 8 * 2**30, "
        f"but got {memory_limit!r}"
    )


class MemoryLimit:
    """Chooses the program for each shape of batch: the task's own, or that with remat."""

    def __init__(
        self, n_bytes: int | None, task: TrainTask | StepTask, template: Template, *, donates: bool
    ) -> None:
        self._n_bytes = n_bytes
        self._task = task
        self._template = template
        self._donates = donates
        self._with_remat: Program | None = None

    def check_state(self) -> None:
        """Raises if the state leaves no room, which is known before it is allocated."""
        if self._n_bytes is not None and not self._fits(state := self._of_state()):
            raise MemoryError(
                f"the state itself is too large: {self._excess(state)}, before any step. "
                f"{self._advice_on_state(state)}"
            )

    def fitting(self, program: Program, n_rows: int, *args: PyTree) -> Program:
        """Returns the program to run on these arguments, or raises if none fits."""
        if self._n_bytes is None:
            return program
        chosen, estimate = self.chosen(program, n_rows, *args)
        if self._fits(estimate):
            return chosen

        def fits_with(**changes: PyTree) -> bool:
            assert isinstance(self._task, TrainTask)
            task = dataclasses.replace(self._task, **{"remat": estimate.remat, **changes})
            with contextlib.suppress(ValueError):  # Not every loss can be computed in parts.
                return self._fits(self._estimate(program.with_task(task), n_rows, *args))
            return False

        even = ", even with remat" if estimate.remat else ""
        raise MemoryError(
            f"a step on {n_rows} examples does not fit{even}: {self._excess(estimate)}. "
            f"{self._advice(estimate, n_rows, fits_with)}"
        )

    def chosen(
        self, program: Program, n_rows: int, *args: PyTree
    ) -> tuple[Program, MemoryEstimate]:
        """Returns the program that fits, or else the last that may be tried."""
        estimate = self._estimate(program, n_rows, *args)
        task = self._task
        if self._fits(estimate) or not isinstance(task, TrainTask) or task.remat is not None:
            return program, estimate
        if self._with_remat is None:
            self._with_remat = program.with_task(dataclasses.replace(task, remat=True))
        return self._with_remat, self._estimate(self._with_remat, n_rows, *args)

    def _of_state(self) -> MemoryEstimate:
        shapes = self._template.shapes
        return MemoryEstimate(bytes_per_device(shapes), bytes_per_device(shapes.frozen))

    def _estimate(self, program: Program, n_rows: int, *args: PyTree) -> MemoryEstimate:
        run = program.compiled(n_rows, *args).run
        if not isinstance(run, jax.stages.Compiled):  # As under JAX's debugging options.
            run = self._template.placement.traced(program.trace(*args).lower).compile()
        usage = run.memory_analysis()  # Not every back end counts.
        return dataclasses.replace(
            self._of_state(),
            batch_bytes=bytes_per_device(args[-1]),
            temp_bytes=getattr(usage, "temp_size_in_bytes", 0),
            remat=program.rematerialises,
        )

    def _need(self, estimate: MemoryEstimate) -> int:
        return estimate.peak_bytes_with_donation if self._donates else estimate.peak_bytes

    def _fits(self, estimate: MemoryEstimate) -> bool:
        return self._n_bytes is None or self._need(estimate) <= self._n_bytes

    def _excess(self, estimate: MemoryEstimate) -> str:
        need = self._need(estimate)
        return (
            f"the loop needs {readable_size(need)} ({need:,} bytes) on each device, "
            f"and memory_limit is {readable_size(self._n_bytes or 0)}"
        )

    def _advice(self, estimate: MemoryEstimate, n_rows: int, fits_with: Callable[..., bool]) -> str:
        """Names only what has been compiled, and found to fit."""
        fixes = []
        if isinstance(self._task, TrainTask):
            counts = [n for n in self._counts(n_rows) if n > self._task.n_micro_batches]
            first = bisect.bisect_left(counts, True, key=lambda n: fits_with(n_micro_batches=n))
            fixes += [f"TrainTask(n_micro_batches={count})" for count in counts[first : first + 1]]
            if not estimate.remat and fits_with(remat=True):
                fixes.append("TrainTask(remat=True)")
        if estimate.peak_bytes_with_donation <= (self._n_bytes or 0):
            fixes.append("TrainLoop(donate_checkpoints=True)")
        advice = f"It fits with {', or with '.join(fixes)}." if fixes else ""
        if any(fix.startswith("TrainTask") for fix in fixes):
            return advice
        return (
            "Either the state itself is too large, or what must be computed at once: use fewer or "
            f"smaller examples, or make room. {self._advice_on_state(estimate)} {advice}"
        ).rstrip()

    def _advice_on_state(self, estimate: MemoryEstimate) -> str:
        copies = "is on already" if self._donates else "spares the checkpoints' copies of it"
        return (
            f"The state takes {readable_size(estimate.state_bytes)}: donate_checkpoints=True "
            f'{copies}, strategy="fsdp" splits it among the devices, and weights that trainable= '
            "freezes need no optimizer state."
        )

    def _counts(self, n_rows: int) -> list[int]:
        """The least count of micro-batches for each of their sizes that the devices can share."""
        placement = self._template.placement
        sizes = range(placement.n_batch_parts, n_rows)
        counts = sorted({math.ceil(n_rows / size) for size in sizes})
        if placement.layout.strategy != "pmap" or placement.n_batch_parts == 1:
            return counts
        return [count for count in counts if n_rows % (count * placement.n_batch_parts) == 0]
