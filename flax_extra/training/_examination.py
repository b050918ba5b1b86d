"""Takes apart the step that failed: which operation began it, and which rows fail on their own."""

import math
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np
from numpy.typing import NDArray

from flax_extra._internal.batch import Batch, row_arrays, unmarked
from flax_extra._internal.jaxpr import Jaxpr
from flax_extra._internal.trees import by_name
from flax_extra.diagnosis import (
    SMALLER_STEPS,
    Blame,
    Diagnosis,
    Evaluation,
    Phase,
    VmappedPlacement,
    account_of,
    naming_nnx_modules,
    place_of,
)
from flax_extra.sharding import Placement
from flax_extra.step import GRADIENTS_NORM
from flax_extra.training._divergence import Fault, has_bad_loss
from flax_extra.training._program import Program
from flax_extra.training._records import Records
from flax_extra.training._runner import Runner
from flax_extra.training._template import RunArrays, Template

MakeProgram = Callable[[Placement], Program]

# Beyond these, a loss has grown or a weight is large as they do not in a healthy run.
_GROWTH = 1e3
_LARGE_WEIGHT = 1e4
_ONLY_COMPILED = (
    "The compiled step fails, but not when its operations run one by one, so the operation is "
    "unknown: a value may lie at the very edge of its type's range."
)


def has_failed(runner: Runner, records: Records, fault: Fault) -> bool:
    """Whether the step that `runner` has just tried went wrong, be it skipped or not."""
    is_bad = has_bad_loss(records) | records.skipped | ~records.params_are_finite
    return runner.unsound_leaf() is not None if fault.is_in_state else bool(is_bad[0])


class Examination:
    """One failing step, given the state `before` it and its batch, both on the host."""

    def __init__(
        self,
        fault: Fault,
        runner: Runner,
        template: Template,
        step: int,
        before: RunArrays,
        batch: Batch,
    ) -> None:
        self._fault = fault
        self._runner = runner
        self._template = template
        self._step = step
        self._before = before
        self._batch = batch
        self._frozen = runner.frozen
        self._records = self._try(batch)
        self._has_bad_loss = bool(has_bad_loss(self._records)[0])
        self._sides = {"inputs": unmarked(batch[0]), "targets": unmarked(batch[1])}

    def diagnosis(
        self, make_program: MakeProgram, losses: Mapping[int, float], difference: str | None
    ) -> Diagnosis:
        """`losses` are those of the replay, and `difference` says how the run's differed."""
        self._runner.unload()
        jaxpr, blame, victim = self._follow(make_program)
        phase = self._phase(blame)
        rows = self._rows() if self._depends_on_rows(phase, blame) else []
        where = None if blame is None else place_of(jaxpr, blame, phase, victim)
        notes = [_ONLY_COMPILED] if blame is None else list(account_of(blame.cause, phase))
        signs = list(self._signs_of_large_steps(losses)) if phase in ("forward", "backward") else []
        notes += signs or self._about_rows(rows, phase)
        if (scale := self._fault.stuck_scale) is not None:
            notes.append(f"The step fails even at a loss scale of {scale:g}.")
        if difference is not None:
            notes.append(f"{difference}So the run's own cause may have been another.")
        return Diagnosis(self._step, phase, rows, where, "\n".join(notes))

    def _try(self, batch: Batch) -> Records:
        """Runs the loop's own compiled step, from the state before the fault."""
        runner = self._runner
        put = self._template.placement.put_copy
        runner.unload()
        state = jax.tree.map(put, self._before.state, self._template.shardings.state)
        runner.load(RunArrays(state, self._frozen), self._step - 1)
        return runner.try_step(batch)

    def _follow(self, make_program: MakeProgram) -> tuple[Jaxpr, Blame | None, str | None]:
        """Returns the step's jaxpr, the cause, and the array of the new state that it spoiled."""
        placement = self._template.placement
        state, frozen = self._before
        program = make_program(VmappedPlacement(placement))
        clock = program.clock(self._step - 1)
        shapes = self._template.shapes
        with naming_nnx_modules():
            jaxpr = program.trace(
                jax.tree.leaves(shapes.state),
                clock,
                jax.tree.leaves(shapes.frozen),
                placement.put_batch(self._batch),
            ).jaxpr
        kept = by_name({"params": state.params}) | by_name(state.model_state)
        arguments = [
            *kept.items(),
            *by_name({"optimizer_state": state.optimizer_state}).items(),
            ("", np.asarray(clock)),
            *[(f"params/{name}", leaf) for name, leaf in sorted(frozen.leaves.items())],
            *by_name(self._sides).items(),
        ]
        with placement.scope():
            evaluation = Evaluation(jaxpr, arguments)
        records = self._records
        if self._has_bad_loss and not self._fault.is_in_state:
            return jaxpr, evaluation.blame(-1, (0, 0)), None
        names = list(kept)[: None if self._fault.is_in_state else len(by_name(state.params))]
        for index, name in enumerate(names):
            blame = evaluation.blame(index, only_nan=not name.startswith("params"))
            if blame is not None:
                return jaxpr, blame, name
        if GRADIENTS_NORM not in records.columns.names or not records.skipped[0]:
            return jaxpr, None, None
        return jaxpr, evaluation.blame(-1, (0, records.columns.names.index(GRADIENTS_NORM))), None

    def _phase(self, blame: Blame | None) -> Phase:
        if blame is not None and blame.cause.argument in by_name(self._sides):
            return "data"
        if self._has_bad_loss or self._fault.is_in_state:
            return "forward"
        has_bad_gradients = not np.isfinite(self._records.column(GRADIENTS_NORM)[0])
        is_backward = has_bad_gradients if blame is None else blame.is_backward
        return "backward" if is_backward else "optimizer"

    def _depends_on_rows(self, phase: Phase, blame: Blame | None) -> bool:
        if blame is None or blame.cause.argument is None:
            return phase != "optimizer"
        array = by_name(self._sides).get(blame.cause.argument)
        return any(array is rows for rows in row_arrays(self._batch))

    def _rows(self) -> list[int]:
        """Halves the batch until single rows are left. Each trial has the batch's own shape."""

        def failing(rows: NDArray[np.intp]) -> Iterator[int]:
            if len(rows) == 1:
                yield int(rows[0])
                return
            for half in np.array_split(rows, 2):
                if self._fails_with_only(half):
                    yield from failing(half)

        return list(failing(np.arange(self._batch.n_rows)))

    def _fails_with_only(self, rows: NDArray[np.intp]) -> bool:
        # The rows keep their places, and so their random draws. Copies of them fill the others.
        filled = rows[(np.arange(self._batch.n_rows) - rows[0]) % len(rows)]
        records = self._try(self._batch.map_rows(lambda array: array[filled]))
        if self._has_bad_loss:  # A loss scale may skip a batch of copies for no fault of theirs.
            return bool(has_bad_loss(records)[0])
        return has_failed(self._runner, records, self._fault)

    def _about_rows(self, rows: list[int], phase: Phase) -> Iterator[str]:
        if len(rows) == self._batch.n_rows > 1:
            yield "Every row of the batch fails on its own, so skipping the batch may not help."
        elif rows:
            yield "Mend or drop those rows, or skip such batches with TrainTask(skip_non_finite=n)."
        elif phase != "optimizer":
            yield "No row of the batch is to blame on its own."

    def _signs_of_large_steps(self, losses: Mapping[int, float]) -> Iterator[str]:
        signs = []
        earlier = {n: x for n, x in losses.items() if n < self._step and math.isfinite(x)}
        first = min(earlier, default=0)
        last = max(earlier, default=0)
        if earlier and earlier[last] > _GROWTH * max(abs(earlier[first]), 1):
            signs.append(
                f"the loss had grown from {earlier[first]:.4g} at step {first} to "
                f"{earlier[last]:.4g} at step {last}"
            )
        named = by_name({"params": self._before.state.params})
        sizes = {name: float(np.abs(leaf).max(initial=0)) for name, leaf in named.items()}
        name = max(sizes, key=sizes.__getitem__)
        if self._step > 1 and _LARGE_WEIGHT < sizes[name] < math.inf:
            signs.append(f"{name} had reached {sizes[name]:.4g}")
        if signs:
            yield (
                f"Before this step {', and '.join(signs)}, which points to optimizer steps that "
                f"are too large: {SMALLER_STEPS}."
            )
