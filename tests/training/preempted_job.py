"""A job for a scheduler to preempt. It prints a line when it has come to the chosen moment."""

import sys
import time

import numpy as np

from flax_extra import combinator as cb
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.evaluation import EvalLoop, EvalTask
from tests.toys import KEY, LINEAR, arrays, linear_loop, mse

X, Y = arrays(40)


class Rows:
    """In a worker, reading takes long enough that the loop is mostly waiting for it."""

    def __init__(self, seconds=0.0):
        self.seconds = seconds

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return X[index], Y[index]


def make_data(kind, *, workers):
    rows = Rows(0.002 * workers)
    if kind == "grain":
        import grain

        data = grain.MapDataset.source(rows).shuffle(seed=0).repeat().batch(4)
        data = data.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        return data.mp_prefetch(grain.multiprocessing.MultiprocessingOptions(int(workers)))
    from torch.utils.data import DataLoader, DistributedSampler

    if kind == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader as DataLoader
    return DataLoader(rows, 4, sampler=DistributedSampler(rows, 1, 0), num_workers=2 * workers)


class MinuteLongPass:
    def __init__(self, is_announced):
        self.is_announced, self.n_passes = is_announced, 0

    def __iter__(self):
        self.n_passes += 1
        yield X, Y
        if self.n_passes > 1:  # The first checkpoint's pass is short, to let the job get going.
            if self.is_announced:
                print("now", flush=True)
            time.sleep(60)
            print("evaluated", flush=True)


def main():
    folder, kind, moment = sys.argv[1:]

    def on_step(progress):
        if moment == "training" and progress.step == 13:
            print("now", flush=True)

    def read_the_score(checkpoint):
        print(
            "score", checkpoint.step, np.isnan(checkpoint.metrics["eval"]["mse"]), file=sys.stderr
        )
        return checkpoint

    interval = 10**6 if moment == "training" else 12
    options = {"n_steps": 10**6, "n_steps_per_checkpoint": interval, "on_step": on_step}
    init = CheckpointFileReader(folder, LINEAR.init)
    loop = linear_loop(make_data(kind, workers=True), init, **options)
    held_out = MinuteLongPass(is_announced=moment == "evaluation")
    evaluate = EvalLoop(EvalTask(LINEAR.apply, {"mse": mse}, held_out), KEY)
    write = CheckpointFileWriter(folder, background=True)
    with cb.serial(evaluate, read_the_score, write) as stages:
        for checkpoint in loop:
            checkpoint = stages(checkpoint)
    print("went on")
