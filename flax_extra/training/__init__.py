"""The training loop, and the tasks that it runs."""

from flax_extra.diagnosis import Diagnosis
from flax_extra.state import TrainState
from flax_extra.step import StepTask, TrainTask, objective
from flax_extra.training._divergence import DivergenceError
from flax_extra.training._estimate import estimate_memory as estimate_memory
from flax_extra.training._loop import TrainLoop
from flax_extra.training._memory import MemoryEstimate as MemoryEstimate

__all__ = [
    "Diagnosis",
    "DivergenceError",
    "StepTask",
    "TrainLoop",
    "TrainState",
    "TrainTask",
    "objective",
]
