"""The script that every process of a distributed test runs, and that one process runs alone."""

import json
import os
import signal
from pathlib import Path

import jax
import numpy as np
import optax

from flax_extra import combinator as cb
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter, SummaryLogger
from flax_extra.data import ArrayData
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.optimizer import singd
from tests.parallel.pair import join
from tests.toys import KEY, Net, arrays, batches, make_loop, mse

# Batches of 8, 8 and 1 or 3: the last shares are uneven, and in training one is empty.
TRAIN, HELD_OUT = arrays(17), arrays(19, seed=1)


def plain_shares():
    """Shares as a user's own loader gives them. The second process runs out first."""
    data = batches(8, 6, 1)
    share = lambda rows: np.array_split(rows, jax.process_count())[jax.process_index()]  # noqa: E731
    return [(share(x), share(y)) for x, y in data if len(share(x))]


def setting(name):
    shuffled = ArrayData(*TRAIN, 8, shuffle=True)
    noisy, sgd = Net(dropout=0.2, batch_norm=True), optax.sgd(0.1, momentum=0.9)
    return {
        "sgd": (noisy, shuffled, {"optimizer": sgd}),
        "fsdp": (noisy, shuffled, {"optimizer": sgd, "strategy": "fsdp"}),
        "singd": (
            Net(),
            plain_shares(),
            {"optimizer": singd(0.05, update_every=2), "strategy": "pmap"},
        ),
    }[name]


def train(name, folder, n_steps, on_step=None, interval=4):
    model, data, options = setting(name)
    init = CheckpointFileReader(folder, target=model.init)
    options |= {"n_steps": n_steps, "n_steps_per_checkpoint": interval, "on_step": on_step}

    def apply(variables, x):
        return model.apply(variables, x, train=False)

    evaluate = EvalLoop(EvalTask(apply, {"mse": mse}, ArrayData(*HELD_OUT, 8)), KEY)
    with cb.serial(evaluate, SummaryLogger(), CheckpointFileWriter(folder)) as stages:
        for checkpoint in make_loop(model, data, init=init, devices=None, stdout=True, **options):
            stages(checkpoint)
            (folder.parent / f"step-{jax.process_index()}").write_text(str(checkpoint.step))


def main():
    root, jobs = join(heartbeat_timeout_seconds=10, shutdown_timeout_seconds=10)
    for name, n_steps, signal_name, at in json.loads(jobs):

        def on_step(progress, signal_name=signal_name, at=at):
            if jax.process_index() == 1 and progress.step == at:
                os.kill(os.getpid(), signal.Signals[signal_name])

        train(
            name,
            Path(root, name),
            n_steps,
            on_step,
            interval=4 if signal_name != "SIGTERM" else 999,
        )
