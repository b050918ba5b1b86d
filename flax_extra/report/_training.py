"""Tells new steps from a step that is trained again, and from one that is only revisited."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from flax_extra.report._events import Event
from flax_extra.state import Checkpoint, Progress

STEP_TIME = "seconds_per_step"
STEP_TIME_TAG = f"train/{STEP_TIME}"

_FLOAT32_PRECISION = 2**-23  # TensorBoard keeps no more.


class Training(NamedTuple):
    """The steps that an event reports as newly trained. They end at the event's own.

    Attributes:
        first_step: Whatever the run reported from this step on is outdated.
        step_time: The seconds that a step took, where they were measured.
    """

    first_step: int
    step_time: float | None = None

    def took(self, step_time: float | None) -> bool:
        """Whether a reporter that holds `step_time` for this step has seen this very training.

        A step that is trained again may give the same loss, but never takes the same time. So
        this tells a rollback from a checkpoint that was kept, and is reported again later.
        """
        if self.step_time is None or step_time is None:
            return False
        return math.isclose(self.step_time, step_time, rel_tol=_FLOAT32_PRECISION)


def training_of(event: Event) -> Training | None:
    """Returns `None` for a checkpoint that only revisits its step, and so outdates nothing."""
    if isinstance(event, Progress):
        return Training(event.step)
    is_evaluation = event.n_completed_steps == 0 and "train" not in event.metrics
    if _is_from_reader(event) or is_evaluation or event.repeat_reason is not None:
        return None
    n_steps = max(event.n_completed_steps, 1)
    step_time = event.elapsed_time / n_steps if event.elapsed_time > 0 else None
    return Training(event.step - n_steps + 1, step_time)


def _is_from_reader(checkpoint: Checkpoint) -> bool:
    if checkpoint.interval is not None:
        return False
    if checkpoint.loop_state:
        return True
    # Format 1 stored no `loop_state`. A reader gives NumPy arrays, and training gives JAX's.
    return any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(checkpoint.model_params))


class ArrivalOrder:
    """Notices a checkpoint that comes after one which its loop made later."""

    def __init__(self) -> None:
        self._latest_end_time = -math.inf

    def is_late(self, event: Event) -> bool:
        """Whether the event is such a one. It must be given every event."""
        interval = event.interval if isinstance(event, Checkpoint) else None
        if interval is None or interval.end_time is None:
            return False
        self._latest_end_time = max(self._latest_end_time, interval.end_time)
        return interval.end_time < self._latest_end_time


class Trainings:
    """What a reporter has seen of one run.

    Args:
        max_checkpoints: How many of the latest to remember.

    Attributes:
        by_step: The training behind each checkpoint that the run has not gone back on.
        last_step: The highest step that still counts.
    """

    def __init__(self, max_checkpoints: float = math.inf) -> None:
        self.by_step: OrderedDict[int, Training] = OrderedDict()
        self.last_step = -1
        self._max_checkpoints = max_checkpoints
        self._order = ArrivalOrder()
        self._first_other_step = math.inf  # Of single steps, and of forgotten checkpoints.

    def add(self, event: Event) -> Training | None:
        """As `training_of`, but a checkpoint that is late, or has been here, is a revisit too."""
        training = training_of(event)
        if self._order.is_late(event) or training is None or self._has_seen(event, training):
            self.last_step = max(self.last_step, event.step)
            return None
        self.last_step = event.step
        while self.by_step and next(reversed(self.by_step)) >= training.first_step:
            self.by_step.popitem()
        if isinstance(event, Progress):
            self._first_other_step = min(self._first_other_step, event.step)
            return training
        self.by_step[event.step] = training
        if len(self.by_step) > self._max_checkpoints:
            _, forgotten = self.by_step.popitem(last=False)
            self._first_other_step = min(self._first_other_step, forgotten.first_step)
        return training

    def first_new_step(self, step_times: Mapping[int, float]) -> float:
        """Returns the first step trained since another reporter recorded these step times."""
        for step, training in self.by_step.items():
            if not training.took(step_times.get(step)):
                return min(training.first_step, self._first_other_step)
        return self._first_other_step

    def _has_seen(self, event: Event, training: Training) -> bool:
        if not isinstance(event, Checkpoint) or self.by_step.get(event.step) != training:
            return False
        return training.step_time is not None or event.step == self.last_step
