"""A CNN's step on four micro-batches."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from benchmarks.peers import loops
from benchmarks.peers.race import Peer, Race

N_PARTS = 4
OPTIMIZER = optax.adam(1e-3)
BATCHES = loops.random_batches(30, (128, 28, 28, 1))


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        for features in (16, 32):
            x = nn.avg_pool(nn.relu(nn.Conv(features, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


def ours():
    return loops.train_loop(CNN(), OPTIMIZER, BATCHES, n_micro_batches=N_PARTS)


def by_hand(unroll, batches):
    def gradient(params, *batch):
        def add(total, part):
            return jax.tree.map(jnp.add, total, loops.gradient_of(CNN())(params, *part)), None

        parts = [side.reshape(N_PARTS, -1, *side.shape[1:]) for side in batch]
        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
        total, _ = jax.lax.scan(add, zeros, parts, unroll=unroll)
        return jax.tree.map(lambda leaf: leaf / N_PARTS, total)

    return lambda: loops.tuned_loop(CNN(), OPTIMIZER, batches, gradient)


PEERS = [
    Peer("unrolled", by_hand(True, BATCHES)),
    Peer("plain `lax.scan`", by_hand(False, BATCHES[:2])),
]
RACES = [Race(f"CNN, batch 128 in {N_PARTS} micro-batches", ours, PEERS)]
