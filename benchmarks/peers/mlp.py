"""A model so small that the loop is the cost."""

import os

import jax
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

from benchmarks.peers import loops
from benchmarks.peers.race import Peer, Race, Turn

MODEL = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(10)])
OPTIMIZER = optax.adam(1e-3)
BATCHES = loops.random_batches(2000, (32, 64))


def ours(n_steps_per_dispatch=1):
    return loops.train_loop(MODEL, OPTIMIZER, BATCHES, n_steps_per_dispatch=n_steps_per_dispatch)


def tuned_loop():
    return loops.tuned_loop(MODEL, OPTIMIZER, BATCHES)


def tutorial_loop():
    """A `TrainState`, no donation, and the loss read back at every step."""
    params, _ = loops.initial_state(MODEL, OPTIMIZER, BATCHES[0][0])
    state = TrainState.create(apply_fn=MODEL.apply, params=params, tx=OPTIMIZER)

    @jax.jit
    def step(state, x, y):
        loss, grads = loops.gradient_of(MODEL)(state.params, x, y)
        return state.apply_gradients(grads=grads), loss

    def run():
        nonlocal state
        for x, y in BATCHES:
            state, loss = step(state, x, y)
            float(loss)

    return Turn(run, len(BATCHES))


def keras_fit(steps_per_execution=1):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(64, "relu")]
    model = keras.Sequential([keras.Input((64,)), *layers, keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-3), loss, steps_per_execution=steps_per_execution)
    x, y = map(np.concatenate, zip(*BATCHES, strict=True))
    return Turn(lambda: model.fit(x, y, batch_size=32, shuffle=False, verbose=0), len(BATCHES))


PEERS = [
    Peer("tuned jit loop", tuned_loop),
    Peer("tutorial loop", tutorial_loop),
    Peer("Keras `fit`", keras_fit),
]
RACES = [Race("MLP 64-64-64-10, batch 32, Adam", ours, PEERS)]
