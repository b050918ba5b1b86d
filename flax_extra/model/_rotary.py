"""Rotary position embeddings, with Llama 3's scaling for long sequences."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

SCALING_NAMES = (
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)


class Rotation(NamedTuple):
    """The cosine and sine of each position's angles, `[batch, positions, 1, head width / 2]`."""

    cos: jax.Array
    sin: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        """Turns `[batch, positions, heads, width]`, in which a pair lies half a width apart."""
        first, second = jnp.split(x, 2, axis=-1)
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate(turned, axis=-1)


def rotation(
    positions: jax.Array, width: int, theta: float, scaling: Mapping[str, float] | None
) -> Rotation:
    frequencies = theta ** -(np.arange(0, width, 2) / width)
    if scaling is not None:
        # Waves that turned few times within the original length are slowed, and quick ones kept.
        factor, few_turns, many_turns, original_length = (scaling[name] for name in SCALING_NAMES)
        n_turns = original_length * frequencies / (2 * np.pi)
        frequencies *= np.interp(n_turns, [few_turns, many_turns], [1 / factor, 1])
    angles = positions[:, :, None, None] * jnp.asarray(frequencies, jnp.float32)
    return Rotation(jnp.cos(angles), jnp.sin(angles))
