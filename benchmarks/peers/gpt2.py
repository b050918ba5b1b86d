"""A small GPT-2 through the loop, against the same model and a stock one in loops by hand."""

import numpy as np
import optax

from benchmarks.accelerator import gpt2
from benchmarks.peers import loops
from benchmarks.peers.race import Peer, Race
from flax_extra.model import GPT2

SIZES, RATE = (256, 256, 4, 4, 256), 1e-4  # Vocabulary, width, layers, heads and length.
BATCHES = [(x, x) for x in np.random.default_rng(0).integers(0, 256, (5, 8, 256), np.int32)]
MODEL, OPTIMIZER = GPT2(*SIZES), optax.adamw(RATE)

PYTORCH = Peer("PyTorch", lambda: gpt2.in_torch(BATCHES, RATE, *SIZES, None))
PEERS = [
    Peer("tuned jit loop, same model", lambda: loops.tuned_loop(MODEL, OPTIMIZER, BATCHES)),
    Peer("stock Flax", lambda: loops.tuned_loop(gpt2.StockGPT2(*SIZES), OPTIMIZER, BATCHES)),
    PYTORCH,
]


def ours(**options):
    return lambda: loops.train_loop(MODEL, OPTIMIZER, BATCHES, **options)


RACES = [
    Race("GPT-2, 4 layers, width 256, 8 x 256", ours(), PEERS),
    Race("GPT-2, with remat", ours(remat=True), [PYTORCH]),
    Race("GPT-2, in 4 micro-batches", ours(n_micro_batches=4), [PYTORCH]),
]
