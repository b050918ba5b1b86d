"""AlexNet."""

import functools

import flax.linen as nn
import jax

from flax_extra.model._conv import tuned_conv
from flax_extra.model._dense import tuned_dot
from flax_extra.model._images import as_images
from flax_extra.model._pool import max_pool


class AlexNet(nn.Module):
    """AlexNet in one tower, without local response normalisation or dropout.

    It takes NHWC images of at least 67 x 67. At 224 x 224 x 3 it has 49,566,504 weights.

    Attributes:
        n_classes: The number of logits for each image.
        tuned: Whether to take the quicker gradients on a CPU. `False` gives stock Flax layers
            with the same parameters, which `jax.jvp` needs.
    """

    n_classes: int = 1000
    tuned: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = functools.partial(nn.Conv, conv_general_dilated=tuned_conv if self.tuned else None)
        dense = functools.partial(nn.Dense, dot_general=tuned_dot if self.tuned else None)
        pool = functools.partial(max_pool, window=3, tuned=self.tuned)
        x = as_images("AlexNet", x, min_side=67)
        # ReLU and pooling commute, and this order leaves ReLU a quarter of the pixels.
        x = nn.relu(pool(conv(64, (11, 11), strides=4, padding="VALID")(x)))
        x = nn.relu(pool(conv(192, (5, 5))(x)))
        x = nn.relu(conv(384, (3, 3))(x))
        x = nn.relu(conv(256, (3, 3))(x))
        x = nn.relu(pool(conv(256, (3, 3))(x)))
        x = nn.relu(dense(4096)(jax.lax.collapse(x, 1)))
        x = nn.relu(dense(4096)(x))
        return dense(self.n_classes)(x)
