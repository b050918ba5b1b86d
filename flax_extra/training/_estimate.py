"""Compiles a loop's step for the shapes of its state, and allocates none of it."""

from typing import Any

from flax_extra.checkpoint import Reader
from flax_extra.state import Checkpoint
from flax_extra.step import StepTask, TrainTask
from flax_extra.training._loop import TrainLoop
from flax_extra.training._memory import MemoryEstimate
from flax_extra.typing import Init, Variables


def estimate_memory(
    init: Init | Variables | Reader | Checkpoint, task: TrainTask | StepTask, **loop_options: Any
) -> MemoryEstimate:
    """Returns what a `TrainLoop` would hold on each device, without allocating any weights.

    It reads one batch and compiles the step, so it can plan a model far larger than the machine.
    The step is the one that the loop would choose under its `memory_limit`, whether or not it fits.

    Args:
        init: As for `TrainLoop`, or the variables' shapes, such as `jax.eval_shape` gives.
        task: What to train.
        **loop_options: Any of `TrainLoop`'s, such as `devices` and `strategy`.

    Examples:
        >>> import numpy as np, optax
        >>> from flax import linen as nn
        >>> from flax_extra.metrics import mean_squared_error
        >>> from flax_extra.training import TrainTask
        >>> model, x = nn.Dense(100_000), np.ones((1, 100_000), "float32")
        >>> task = TrainTask(model.apply, optax.adam(1e-3), mean_squared_error, [(x, x)])
        >>> round(estimate_memory(model.init, task, devices=1).state_bytes / 1e9)
        120
    """
    options = {"rnkey": 0, **loop_options, "stdout": False, "look_ahead": True}
    return _LoopOfShapes(init, task, **options).estimate()


class _LoopOfShapes(TrainLoop):
    def _allocate(self, *_: object) -> None:
        self._cursor.release(workers_too=True)
        self._runner.load(self._template.shapes, 0)

    def estimate(self) -> MemoryEstimate:
        return self._runner.estimate(self._blank_batch())
