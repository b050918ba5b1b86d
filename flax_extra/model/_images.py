"""The check that every image model makes on its input."""

import jax
import jax.numpy as jnp


def as_images(model: str, x: jax.Array, *, min_side: int) -> jax.Array:
    """Returns `x` as floating NHWC images, or raises if the model cannot take their shape."""
    if x.ndim != 4 or min(x.shape[1:3]) < min_side:
        raise ValueError(
            f"{model} takes images of shape [batch, height, width, channels], at least "
            f"{min_side} x {min_side}, but got shape {tuple(x.shape)}"
        )
    return jnp.asarray(x, None if jnp.issubdtype(x.dtype, jnp.floating) else jnp.float32)
