"""Reads a checkpoint and a step's progress alike, so that a reporter takes either."""

import math
from collections.abc import Mapping
from typing import TypeVar

from flax_extra._internal.checks import is_array
from flax_extra.state import Checkpoint, Progress

Event = Checkpoint | Progress
EventT = TypeVar("EventT", Checkpoint, Progress)

# What the loop measures of itself: worth a look, but after the task's own metrics.
DIAGNOSTICS = frozenset(
    {"seconds_per_step", "gradients_l2norm", "weights_l2norm", "loss_scale", "skipped_steps"}
)


def metrics_of(event: Event) -> Mapping[str, Mapping[str, float]]:
    """Returns the event's numbers as `[group][name]`. Arrays are left out."""
    if isinstance(event, Checkpoint):

        def is_shown(value: float) -> bool:
            # NaN stands in for what the evaluation had no time to compute.
            return not (is_array(value) or (event.is_preempted and math.isnan(value)))

        return {
            group: {name: value for name, value in values.items() if is_shown(value)}
            for group, values in event.metrics.items()
        }
    if isinstance(event, Progress):
        return {"train": {"loss": event.loss, **event.metrics}}
    raise TypeError(f"expected a Checkpoint or a Progress, but got {type(event).__name__}")


def fold_of(event: Event) -> str | None:
    """Names the event's fold and repeat, or returns `None` outside cross-validation."""
    if isinstance(event, Checkpoint) or event.fold is None:
        return None
    return f"fold {event.fold}, repeat {event.repeat or 0}"


def is_last(event: Event) -> bool:
    """Whether the loop ends with this event."""
    return event.is_last if isinstance(event, Checkpoint) else event.step == event.n_steps


def is_preempted(event: Event) -> bool:
    """Whether the loop ends here because of preemption, before its work is done."""
    return isinstance(event, Checkpoint) and event.is_preempted
