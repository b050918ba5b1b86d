"""What a replay of a diverged run has found."""

from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["data", "forward", "backward", "optimizer"]

_MOST_ROWS_SHOWN = 12
_PLACES = {
    "data": "in its data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's update",
}


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Why a run diverged. Print it for the whole account.

    Attributes:
        step: The step that was examined.
        phase: `"data"`, `"forward"`, `"backward"` or `"optimizer"`. It is `None` if the run could
            not be replayed or the fault did not recur, and `explanation` then says which.
        rows: The positions in that step's batch of the examples that fail on their own.
        where: The path of the batch's array, or the module, the operation and the line of your
            source that first gave a non-finite value. For the backward pass it is the line of the
            forward operation.
        explanation: What happened there, and what may help.
    """

    step: int | None
    phase: Phase | None = None
    rows: list[int] = field(default_factory=list)
    where: str | None = None
    explanation: str = ""

    def __repr__(self) -> str:
        return f"Diagnosis(step={self.step}, phase={self.phase!r}, rows={self._listed_rows()})"

    def __str__(self) -> str:
        if self.phase is None:
            return f"No diagnosis of step {self.step}. {self.explanation}"
        lines = [f"Step {self.step} became non-finite {_PLACES[self.phase]}."]
        lines += [f"  where: {self.where}"] if self.where else []
        lines += [f"  rows:  {self._listed_rows()}"] if self.rows else []
        return "\n".join([*lines, self.explanation])

    def _listed_rows(self) -> str:
        shown = self.rows[:_MOST_ROWS_SHOWN]
        n_more = len(self.rows) - _MOST_ROWS_SHOWN
        return f"{str(shown)[:-1]}, and {n_more} more]" if n_more > 0 else str(shown)
