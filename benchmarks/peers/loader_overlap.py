"""A loader that waits as long for a batch as a step takes, beside batches that are at hand."""

import time

import optax
from flax import linen as nn

from benchmarks.peers import loops
from benchmarks.peers.race import Peer, Race, seconds_a_step

MODEL = nn.Sequential([nn.Dense(1024), nn.relu, nn.Dense(1024), nn.relu, nn.Dense(10)])
BATCHES = loops.random_batches(60, (512, 1024))


class SlowLoader:
    """It sleeps, as a loader does that waits for a disk or for its workers."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return len(BATCHES)

    def __iter__(self):
        for batch in BATCHES:
            time.sleep(self.seconds)
            yield batch


def steps_alone():
    return loops.train_loop(MODEL, optax.adam(1e-3), BATCHES)


def ours():
    return loops.train_loop(MODEL, optax.adam(1e-3), SlowLoader(seconds_a_step(steps_alone())))


RACES = [Race("A loader as slow as the step", ours, [Peer("steps alone", steps_alone)])]
