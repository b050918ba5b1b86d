"""AlexNet."""

import flax.linen as nn
import jax

from flax_extra.model._images import as_images


class AlexNet(nn.Module):
    """AlexNet in one tower, without local response normalisation or dropout.

    It takes NHWC images of at least 67 x 67. At 224 x 224 x 3 it has 49,566,504 weights.

    Attributes:
        n_classes: The number of logits for each image.
    """

    n_classes: int = 1000

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = as_images("AlexNet", x, min_side=67)
        x = _pool(nn.relu(nn.Conv(64, (11, 11), strides=4, padding="VALID")(x)))
        x = _pool(nn.relu(nn.Conv(192, (5, 5))(x)))
        x = nn.relu(nn.Conv(384, (3, 3))(x))
        x = nn.relu(nn.Conv(256, (3, 3))(x))
        x = _pool(nn.relu(nn.Conv(256, (3, 3))(x)))
        x = nn.relu(nn.Dense(4096)(jax.lax.collapse(x, 1)))
        x = nn.relu(nn.Dense(4096)(x))
        return nn.Dense(self.n_classes)(x)


def _pool(x: jax.Array) -> jax.Array:
    return nn.max_pool(x, (3, 3), (2, 2))
