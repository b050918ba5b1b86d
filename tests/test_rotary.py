"""A rotary transformer must attend to the previous token, so each position has to be exact."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flax_extra.metrics import cross_entropy
from flax_extra.precision import Policy
from flax_extra.training import TrainLoop, TrainTask

LENGTH, N_TOKENS, WIDTH, N_STEPS = 512, 8, 32, 160


def rotated(x):
    rates = 100.0 ** -jnp.linspace(0, 1, WIDTH // 2)
    angles = jnp.einsum("i,j->ij", jnp.arange(LENGTH, dtype=float), rates)
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class RotaryTransformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(N_TOKENS, WIDTH)(tokens)
        q, k, v = jnp.split(nn.Dense(3 * WIDTH)(nn.LayerNorm()(x)), 3, axis=-1)
        scores = jnp.einsum("bqd,bkd->bqk", rotated(q), rotated(k)) / WIDTH**0.5
        x += nn.softmax(scores, where=jnp.tri(LENGTH, dtype=bool)) @ v
        return nn.Dense(N_TOKENS)(nn.LayerNorm()(x))


def batch(seed, size):
    tokens = np.random.default_rng(seed).integers(N_TOKENS, size=(size, LENGTH))
    return tokens, np.concatenate([tokens[:, :1], tokens[:, :-1]], axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_the_previous_token_is_learnt_at_every_position(precision):
    model, data = RotaryTransformer(), [batch(seed, 1) for seed in range(N_STEPS)]
    task = TrainTask(model.apply, optax.adam(2e-2), cross_entropy, data, precision=precision)
    loop = TrainLoop(
        model.init, task, jax.random.key(0), n_steps_per_checkpoint=N_STEPS, devices=1, stdout=False
    )
    *_, last = loop
    tokens, previous = batch(N_STEPS, 4)
    logits = jax.jit(Policy(precision).autocast(model.apply))(last.variables, tokens)
    is_right = logits.argmax(-1) == previous
    assert is_right[:, :256].mean() > 0.995
    assert is_right[:, 256:].mean() > 0.995
