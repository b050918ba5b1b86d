"""What a stage of your own needs beyond the checkpoint. The built-in ones use the same."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from flax_extra._runtime import stopping
from flax_extra.state import Checkpoint
from flax_extra.typing import PyTree

__all__ = ["StatefulStage", "preemption_requested"]

State = TypeVar("State")

# A rollback over more checkpoints than this takes the state that its checkpoint carries.
_N_STATES_KEPT = 1000


def preemption_requested() -> bool:
    """Whether the loop is about to exit on SIGTERM, so that a slow stage should give up.

    A stage that gives up returns its checkpoint with `is_preempted=True`. The loop then yields
    that step once more before it exits, and again when it resumes, so no work is missed.

    With several processes, all must call it at the same point, and all get the same answer.
    """
    return stopping.ask()


class _Before(NamedTuple):
    """The state that a step began with."""

    step: int
    state: PyTree


class StatefulStage(Generic[State]):
    """A stage that remembers something from one checkpoint to the next.

    The state follows the run. A resume restores it, a rollback takes it back, and a new run starts
    from `initial`. A step that is yielded again gets the state that it got the first time, so
    nothing counts twice. The stage must come ahead of the checkpoint writer, which stores it.

    Args:
        update: `(checkpoint, state) -> (checkpoint, state)`.
        key: Where the state goes in `stage_state`.
        initial: The state of a new run. A state is made of JSON values.

    Attributes:
        state: The state after the latest checkpoint.

    Examples:
        >>> def add_time(checkpoint, seconds):
        ...     return checkpoint, seconds + checkpoint.elapsed_time
        >>> total = StatefulStage(add_time, "total_time", 0.0)
        >>> for step in (1, 2, 2):
        ...     checkpoint = total(Checkpoint(step, elapsed_time=1.5))
        >>> total.state, checkpoint.stage_state["total_time"]
        (3.0, 3.0)
    """

    def __init__(
        self,
        update: Callable[[Checkpoint, State], tuple[Checkpoint, State]],
        key: str,
        initial: State,
    ) -> None:
        if not callable(update):
            raise ValueError(f"update must be a function of two arguments, but got {update!r}")
        if not isinstance(key, str):
            raise ValueError(f"key must be a string, but got {key!r}")
        self._update = update
        self._key = key
        self._before_key = f"{key}/before"
        self._initial = initial
        self.state = initial
        self._run_id: str | None = None
        self._carried_step: int | None = None
        self._history: deque[_Before] = deque(maxlen=_N_STATES_KEPT)

    def __repr__(self) -> str:
        return f"<StatefulStage {self._key!r}: {self.state!r:.200}>"

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns what `update` returns, with the new state in its `stage_state`."""
        self._follow(checkpoint)
        before = _Before(checkpoint.step, self.state)
        # The function gets a copy, which it may change in place.
        result = self._update(checkpoint, copy.deepcopy(self.state))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError(
                f"the update of the stage {self._key!r} must return (checkpoint, state), "
                f"but returned a {type(result).__name__}"
            )
        updated, state = result
        entries = {self._key: state, self._before_key: before._asdict()}
        updated = updated.replace(stage_state={**updated.stage_state, **entries})
        self.state = state
        self._history.append(before)
        return updated

    def _follow(self, checkpoint: Checkpoint) -> None:
        """Sets `state` to what it was before the steps that `checkpoint` covers."""
        if checkpoint.run_id != self._run_id:
            self._run_id = checkpoint.run_id
            self._history.clear()
        self._undo(checkpoint)

        # A loop hands on the `stage_state` that it started from, until it goes on from another.
        carried = checkpoint.stage_state.get(self._before_key)
        carried_step = None if carried is None else carried["step"]
        has_moved = carried_step not in (None, self._carried_step, checkpoint.step)
        self._carried_step = carried_step
        if self._history and not has_moved:
            return
        self.state = checkpoint.stage_state.get(self._key, self._initial)
        if carried is not None:
            while self._history and self._history[-1].step >= carried["step"]:
                self._history.pop()
            self._history.append(_Before(**carried))
            self._undo(checkpoint)

    def _undo(self, checkpoint: Checkpoint) -> None:
        """Forgets the steps that the run is taking again."""
        last_kept = checkpoint.step - max(checkpoint.n_completed_steps, 1)
        while self._history and self._history[-1].step > last_kept:
            self.state = self._history.pop().state
