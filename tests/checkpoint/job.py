"""A run with all that makes resuming hard: dropout, BatchNorm, a schedule and shuffling."""

import optax

from flax_extra import checkpoint as ck
from flax_extra import combinator as cb
from flax_extra.data import ArrayData
from flax_extra.training import TrainLoop, TrainTask
from tests.toys import KEY, Net, arrays, mse

MODEL = Net(dropout=0.2, batch_norm=True)
SCHEDULE = optax.linear_schedule(0.05, 0.01, 12)
TASK = TrainTask(MODEL.apply, optax.adamw(SCHEDULE), mse, ArrayData(*arrays(32), 8, shuffle=True))

# Set by step, so that the best is known beforehand: step 4.
SCORES = {1: 3.0, 4: 1.0, 7: 2.0, 10: 1.0}


def loop(init, n_steps=10, task=TASK, **options):
    options = {"devices": 1, "n_steps_per_checkpoint": 3, "stdout": False} | options
    return TrainLoop(init, task, KEY, n_steps=n_steps, **options)


def reader(folder):
    return ck.CheckpointFileReader(folder, MODEL.init)


def score(checkpoint):
    return checkpoint.with_metrics("eval", {"score": SCORES.get(checkpoint.step, 9.0)})


def train(folder, init=None, n_steps=10, **options):
    """Returns the checkpoints, which have passed through every stage that writes."""
    with cb.serial(
        score,
        ck.SummaryWriter(folder / "events"),
        ck.CheckpointFileWriter(folder),
        ck.LowestCheckpointFileWriter(folder, "score"),
    ) as stages:
        return [stages(c) for c in loop(init or reader(folder), n_steps, **options)]
