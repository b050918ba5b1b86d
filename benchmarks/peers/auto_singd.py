"""A step of auto_singd on the optimizers' race's models, once its refreshes have settled."""

from functools import partial

import numpy as np

from benchmarks.optimizers import recipes, workloads
from benchmarks.peers import loops
from benchmarks.peers.race import Peer, Race

RATE = 1e-3
N_SETTLING_STEPS, N_BATCHES = 128, 32  # A turn then has one refresh.
IMAGES = loops.random_batches(N_BATCHES, (256, 28, 28, 1))
TOKENS = np.random.default_rng(0).integers(0, 256, (N_BATCHES, 16, workloads.WINDOW), np.int32)
MODELS = {
    "CNN": (workloads.CNN(), IMAGES),
    "GPT2": (workloads.SMALL_GPT2, [(x, np.roll(x, -1, 1)) for x in TOKENS]),
}


def settled(workload, optimizer):
    model, batches = MODELS[workload]
    turn = loops.train_loop(model, recipes.RECIPES[optimizer](RATE, workload), batches)
    for _ in range(N_SETTLING_STEPS // N_BATCHES):
        turn.run()
    return turn


RACES = [
    Race(
        f"`auto_singd` after step {N_SETTLING_STEPS}, the race's {workload}",
        partial(settled, workload, "auto_singd"),
        [Peer(name, partial(settled, workload, name)) for name in ("AdamW", "Muon")],
    )
    for workload in MODELS
]
