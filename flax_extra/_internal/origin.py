"""What the loop, or a stored file, tells the built-in stages about a checkpoint."""

import dataclasses
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import jax

from flax_extra._runtime.interruption import StopRequest
from flax_extra.typing import Params, PyTree

if TYPE_CHECKING:
    from flax_extra.state import Checkpoint

# A stage that has ended the run puts True in `stage_state`, under a key that starts with this.
STOPPED = "stopped/"


@dataclass
class Loan:
    """Marks arrays that the loop lent to a checkpoint, and will donate to its next step."""

    has_ended: bool = False


class Preemption(StopRequest, Protocol):
    """A loop's request to stop.

    Attributes:
        has_cut_short: Whether it has made a stage abandon its work on the latest checkpoint.
        is_delivered: Whether a checkpoint marked `is_preempted` has reached all the stages, or has
            been saved. The loop may then exit.
    """

    has_cut_short: bool
    is_delivered: bool


class Work(NamedTuple):
    """What was trained on since the previous checkpoint.

    Attributes:
        n_examples: The examples, over all processes.
        n_terms: The sum of the loss's weights, if it gives any.
        data_wait: The seconds in which training waited for the data.
    """

    n_examples: int
    n_terms: float | None
    data_wait: float


@dataclass(frozen=True, eq=False)
class Origin:
    """The private part of a checkpoint. It survives `replace`.

    Attributes:
        frozen: The "/"-joined paths in `model_params` that do not train. It is stored.
        trained_leaves: The leaves of `model_params` that the optimizer's state belongs with.
            Whether the checkpoint still has them is stored.
        loop_state: JSON values that a resumed loop reads back. They are stored.
        loan: Set under `donate_checkpoints=True`.
        stop: The live loop's request to stop, which lets a long stage end early.
        work: What the live loop trained on since its previous checkpoint.
        previous_step: The step of the previous checkpoint that preemption did not cause.
        is_repeat: Whether this step has been through all the stages before. A writer that has it
            already does not save it again.
    """

    frozen: frozenset[str] = frozenset()
    trained_leaves: tuple[object, ...] = ()
    loop_state: Mapping[str, PyTree] = field(default_factory=dict)
    loan: Loan | None = None
    stop: Preemption | None = None
    work: Work | None = None
    previous_step: int | None = None
    is_repeat: bool = False

    def has_trained(self, params: Params) -> bool:
        """Whether `params` holds the very arrays that the optimizer produced."""
        leaves, trained = jax.tree.leaves(params), self.trained_leaves
        return 0 < len(trained) == len(leaves) and all(map(operator.is_, leaves, trained))


def origin_of(checkpoint: "Checkpoint") -> Origin:
    """Returns a checkpoint's private part."""
    return checkpoint._origin


def with_origin(checkpoint: "Checkpoint", origin: Origin, *, trained: bool) -> "Checkpoint":
    """Attaches `origin`. `trained` says whether the optimizer's state belongs with the weights."""
    leaves = tuple(jax.tree.leaves(checkpoint.model_params)) if trained else ()
    return checkpoint.replace(_origin=dataclasses.replace(origin, trained_leaves=leaves))
