"""The training loop."""

from flax_extra.training._loop import TrainLoop
from flax_extra.training._run import DivergenceError
from flax_extra.training._task import TrainTask

__all__ = ["DivergenceError", "TrainLoop", "TrainTask"]
