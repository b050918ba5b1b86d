"""What a loop notes in each checkpoint for the loop that resumes from it."""

from typing import NamedTuple, Self

from flax_extra.sharding import Splits
from flax_extra.state import Checkpoint


class LoopState(NamedTuple):
    """The JSON values in `checkpoint.loop_state`. Any of them may be missing.

    Attributes:
        key: The bits of the run's key.
        hyperparameters: The values that the script gave to those in the optimizer's state.
        splits: The mesh axes that each annotated or sharded variable asked to be split along.
        fingerprints: What identifies the model, the loss and the optimizer.
        is_due: Whether an undisturbed run has a checkpoint at this step too.
        previous_step: The step of the previous checkpoint that was due.
        sums: Each metric's weighted sum and weight, in an interval that preemption has cut in two.
        totals: What format 2 has in place of `sums`: each metric's sum and number of steps.
        n_skips: The steps skipped in a row for any reason, a loss scale's overflows included.
        n_counted_skips: Those of them that count toward `skip_non_finite`.
        init_call: The random streams of `init`, and its inputs' shapes and types. Only variables
            with classes of their own have it, so that a reader can build those.
    """

    key: list[int] | None = None
    hyperparameters: dict[str, object] | None = None
    splits: Splits | None = None
    fingerprints: dict[str, object] | None = None
    is_due: bool = False
    previous_step: int | None = None
    sums: dict[str, list[float]] | None = None
    totals: dict[str, list[float]] | None = None
    n_skips: int = 0
    n_counted_skips: int = 0
    init_call: dict[str, object] | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        stored = checkpoint.loop_state
        return cls(**{name: stored[name] for name in cls._fields if name in stored})
