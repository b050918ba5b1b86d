"""Checkpoints and steps for the reporters' tests: made up, or from a small real loop."""

import flax.linen as nn
import jax
import numpy as np
import optax

from flax_extra.data import ArrayData
from flax_extra.state import Checkpoint, Progress
from flax_extra.training import TrainLoop, TrainTask

MODEL = nn.Dense(1)
_X = np.random.RandomState(0).normal(size=(32, 3)).astype(np.float32)
_TASK = TrainTask(
    MODEL.apply,
    optax.sgd(0.01),
    lambda outputs, y: ((outputs - y) ** 2).mean(),
    ArrayData(_X, _X.sum(axis=1, keepdims=True), 8),
    metrics={"error": lambda outputs, y: abs(outputs - y).mean()},
)


def small_loop(n_steps, init=MODEL.init, **options):
    options = {"stdout": False, "devices": jax.devices()[:1], **options}
    return TrainLoop(init, _TASK, jax.random.key(0), n_steps=n_steps, **options)


def checkpoint(step, **groups):
    return Checkpoint(step, n_completed_steps=1, metrics=groups)


def trained(step, after=None, run="a", attempt=1, **groups):
    """A checkpoint as a loop makes it. Each `attempt` at a step takes another time."""
    n_steps = 1 if after is None else step - after
    seconds = attempt + step / 1024
    train = {"seconds_per_step": seconds, "loss": float(attempt)}
    return Checkpoint(
        step,
        n_completed_steps=n_steps,
        elapsed_time=seconds * n_steps,
        metrics={"train": train, **groups},
        run_id=run,
    )


def progress(step, loss=None, **fields):
    return Progress(step, epoch=0, loss=1 / step if loss is None else loss, **fields)
