"""Runs a stage less often than the loop yields checkpoints."""

import math
import numbers
import time
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from types import TracebackType
from typing import Self

from flax_extra import combinator as cb
from flax_extra._internal.checks import whole_number
from flax_extra._internal.json_values import Json
from flax_extra._internal.output import short_name
from flax_extra._runtime.processes import on_first
from flax_extra.checkpoint._retention import span_of
from flax_extra.state import Checkpoint
from flax_extra.typing import Stage


@dataclass(frozen=True)
class _Phase:
    """What a resumed run needs in order to keep the rhythm. It is stored in `stage_state`.

    Attributes:
        step: The step at which the stage last ran, or None before it has.
        seconds_then: The clock at that step.
        seconds: The clock, which counts from the first checkpoint while the run is alive.
    """

    step: int | None = None
    seconds_then: float = 0.0
    seconds: float = 0.0


class Every(AbstractContextManager["Every"]):
    """The stage that `every` returns. Entering or closing it enters or closes the stage inside."""

    def __init__(self, stage: Stage, steps: int | None, seconds: float | None) -> None:
        self._stage = stage
        self._steps = steps
        self._seconds = seconds
        self._run = cb.serial(stage)
        spans = {"steps": steps, "seconds": seconds}
        self._spans = ", ".join(f"{unit}={n}" for unit, n in spans.items() if n is not None)
        self._key = f"every({self._spans})"
        self._phase = _Phase()
        self._seen: tuple[str, int] | None = None
        self._seen_at = 0.0
        self._inner_state: dict[str, Json] = {}

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Runs the stage if it is due, and returns what it returns, or else `checkpoint`."""
        self._follow(checkpoint)
        is_due = self._is_due(checkpoint.step)
        if is_due and not checkpoint.is_preempted:
            self._phase = replace(
                self._phase, step=checkpoint.step, seconds_then=self._phase.seconds
            )
        # Added first, because the stage is often the writer that has to store it.
        state = {**checkpoint.stage_state, **self._inner_state, self._key: asdict(self._phase)}
        # Behind the writer the phase is not stored, and `_phase_of` makes up for that.
        is_saved = checkpoint.is_saved
        checkpoint = checkpoint.replace(stage_state=state, is_saved=False)
        checkpoint = checkpoint.replace(is_saved=is_saved)
        is_final = checkpoint.is_last or checkpoint.is_preempted or checkpoint.should_stop
        # The stage that stopped the run may be this one.
        if not (is_due or is_final or checkpoint.repeat_reason == "stopped"):
            return checkpoint
        result: Checkpoint = self._run(checkpoint)
        # A writer further on must find the stage's own state at the steps that it skips too.
        added = result.stage_state.items()
        self._inner_state |= {key: x for key, x in added if key not in state or x is not state[key]}
        return result

    def __enter__(self) -> Self:
        self._run.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        return self._run.__exit__(kind, error, traceback)

    def close(self) -> None:
        """Closes the stage, if it can be closed."""
        self._run.close()

    def __repr__(self) -> str:
        return f"every({short_name(self._stage)}, {self._spans})"

    def _follow(self, checkpoint: Checkpoint) -> None:
        """Advances the clock, or takes the phase from a run that is new, resumed or rolled back."""
        now = time.monotonic()
        seen = self._seen
        passed = checkpoint.elapsed_time
        if seen and seen[0] == checkpoint.run_id and seen[1] <= checkpoint.step:
            passed = max(passed, now - self._seen_at)
        else:
            self._phase = self._phase_of(checkpoint)
            self._inner_state = {}
        self._seen = (checkpoint.run_id, checkpoint.step)
        self._seen_at = now
        if self._seconds and self._phase.step not in (None, checkpoint.step):
            clock = on_first(lambda: self._phase.seconds + passed)
            self._phase = replace(self._phase, seconds=clock)

    def _phase_of(self, checkpoint: Checkpoint) -> _Phase:
        if (stored := checkpoint.stage_state.get(self._key)) is not None:
            return _Phase(**stored)
        # Behind the writer nothing is stored, but the previous checkpoint's span has had its turn.
        previous = checkpoint.interval.previous_step if checkpoint.interval else None
        if previous is None:
            previous = checkpoint.step - checkpoint.n_completed_steps
        return _Phase(previous if self._steps and 0 < previous < checkpoint.step else None)

    def _is_due(self, step: int) -> bool:
        phase = self._phase
        # The same step comes again after a preemption, or from another `every` with these spans.
        if phase.step is None or phase.step >= step:
            return True
        if self._steps and span_of(step, self._steps) > span_of(phase.step, self._steps):
            return True
        span = self._seconds
        return span is not None and phase.seconds // span > phase.seconds_then // span


def every(stage: Stage, *, steps: int | None = None, seconds: float | None = None) -> Every:
    """Runs a stage at the first checkpoint, once in each span of steps or seconds, and at the last.

    A checkpoint with `should_stop` counts as a last one. A preempted one always reaches the stage,
    and does not use up its span's turn. The rhythm holds across a resume, and all processes decide
    alike.

    Args:
        stage: The stage, or a combinator of several.
        steps: The span in steps. Span i is steps `i * steps + 1` to `(i + 1) * steps`.
        seconds: The span in seconds of wall-clock time. With both, either makes the stage due.

    Returns:
        A stage, which enters and closes `stage` when it is entered or closed itself.

    Examples:
        >>> seen = []
        >>> note = every(lambda checkpoint: seen.append(checkpoint.step), steps=10)
        >>> for step in (1, 6, 11, 16, 18):
        ...     _ = note(Checkpoint(step, is_last=step == 18))
        >>> seen
        [1, 11, 18]
    """
    if not callable(stage):
        raise ValueError(
            f"stage must be a function of a checkpoint, but got {stage!r}: "
            "join several with cb.serial"
        )
    if steps is None and seconds is None:
        raise ValueError("every needs a span: pass steps=1000 or seconds=600, for example")
    if seconds is not None:
        is_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
        if not (is_number and 0 < seconds < math.inf):
            raise ValueError(f"seconds must be a positive number, but got {seconds!r}")
        seconds = float(seconds)
    return Every(stage, None if steps is None else whole_number("steps", steps), seconds)
