"""What a loop notes in each checkpoint for a later one, and what that one makes of it."""

from typing import NamedTuple, Self

from flax_extra._internal.origin import STOPPED, origin_of
from flax_extra.sharding import Splits
from flax_extra.state import Checkpoint


class LoopState(NamedTuple):
    """JSON values, stored with the checkpoint. Format 1 has none of them.

    Attributes:
        key: The bits of the run's key.
        hyperparameters: The values that the script gave to those in the optimizer's state.
        is_due: Whether an undisturbed run has a checkpoint at this step too.
        totals: The metric totals of an interval that preemption has cut in two.
        n_strikes: The steps skipped in a row that count toward `skip_non_finite`.
        splits: The mesh axes that each annotated or sharded variable asked to be split along.
        n_skips: The steps skipped in a row for any reason, a loss scale's overflows included.
        previous_step: The step of the previous checkpoint that was due.
    """

    key: list[int] | None = None
    hyperparameters: dict[str, object] | None = None
    is_due: bool = False
    totals: dict[str, list[float]] | None = None
    n_strikes: int = 0
    splits: Splits | None = None
    n_skips: int = 0
    previous_step: int | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        stored = origin_of(checkpoint).loop_state
        return cls(**{name: stored[name] for name in cls._fields if name in stored})


def has_stopped_early(checkpoint: Checkpoint) -> bool:
    """Whether a stage had ended the run at this checkpoint."""
    entries = checkpoint.stage_state.items()
    return any(str(name).startswith(STOPPED) and value is True for name, value in entries)
