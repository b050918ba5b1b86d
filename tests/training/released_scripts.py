"""The scripts that wrote the runs in `released_runs/`, at b304279. Never regenerate those.

Each takes a folder and the last step, resumes if it can, and returns the checkpoints.
"""

import signal
from functools import partial

import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from flax_extra import combinator as cb
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter, every
from flax_extra.optimizer import average_weights
from flax_extra.report import EarlyStopping
from flax_extra.training import TrainLoop, TrainTask

X = np.linspace(-1, 3, 16, dtype=np.float32).reshape(8, 2)
DATA = [(X, X[:, :1] ** 2)]


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.BatchNorm(not train, momentum=0.5)(nn.Dense(1)(x))


def error(outputs, targets):
    return jnp.mean((outputs - targets) ** 2)


def _run(folder, init, task, n_steps, *stages, **options):
    reader = CheckpointFileReader(folder, init)
    loop = TrainLoop(reader, task, 0, n_steps=n_steps, devices=1, stdout=False, **options)
    with cb.serial(*stages, CheckpointFileWriter(folder, keep=1)) as process:
        for checkpoint in loop:
            yield process(checkpoint)


def bfloat16(folder, n_steps):
    model = nn.Dense(1, param_dtype=jnp.bfloat16)
    task = TrainTask(model.apply, optax.adamw(1e-4), error, DATA)
    return list(_run(folder, model.init, task, n_steps))


def averaged(folder, n_steps):
    model = Normalised()
    optimizer = average_weights(optax.sgd(0.1), decay=1)
    task = TrainTask(partial(model.apply, train=True), optimizer, error, DATA)
    return list(_run(folder, model.init, task, n_steps))


def stopped_early(folder, n_steps, patience=2):
    model = nn.Dense(1)
    task = TrainTask(model.apply, optax.sgd(0.0), error, DATA)
    stopping = EarlyStopping("loss", group="train", mode="min", patience=patience)
    seen = []
    for checkpoint in _run(folder, model.init, task, n_steps, every(stopping, steps=2)):
        seen.append(checkpoint)
        if stopping.should_stop:
            break
    return seen


def preempted(folder, n_steps, signal_at=None):
    """The loss of step i is i."""

    def batches():
        for step in range(1, n_steps + 1):
            if step == signal_at:
                signal.raise_signal(signal.SIGTERM)
            yield np.full(4, step, np.float32), ()

    task = TrainTask(lambda v, x: v["params"]["w"] * x, optax.sgd(0.0), jnp.mean, batches())
    variables = {"params": {"w": np.float32(1)}}
    return list(_run(folder, variables, task, n_steps, n_steps_per_checkpoint=10))
