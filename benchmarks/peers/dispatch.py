"""The same small model, with many steps in one compiled call."""

import functools

import jax
import numpy as np

from benchmarks.peers import loops, mlp
from benchmarks.peers.race import Peer, Race, Turn

N_STEPS = 50


def scan_loop():
    step = loops.step_of(loops.gradient_of(mlp.MODEL), mlp.OPTIMIZER)
    steps = jax.jit(functools.partial(jax.lax.scan, step), donate_argnums=0)
    state = loops.initial_state(mlp.MODEL, mlp.OPTIMIZER, mlp.BATCHES[0][0])

    def run():
        nonlocal state
        for start in range(0, len(mlp.BATCHES), N_STEPS):
            sides = zip(*mlp.BATCHES[start : start + N_STEPS], strict=True)
            state, _ = steps(state, tuple(map(np.array, sides)))
        jax.block_until_ready(state)

    return Turn(run, len(mlp.BATCHES))


PEERS = [
    Peer("tuned jit loop", mlp.tuned_loop),
    Peer("hand-written scan", scan_loop),
    Peer(f"Keras, `steps_per_execution={N_STEPS}`", lambda: mlp.keras_fit(N_STEPS)),
]
RACES = [Race(f"MLP, {N_STEPS} steps a dispatch", lambda: mlp.ours(N_STEPS), PEERS)]
