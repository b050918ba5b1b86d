"""The small image classifiers of the examples."""

import flax.linen as nn
import jax

from flax_extra.model._images import as_images
from flax_extra.model._pool import max_pool


class SmallCNN(nn.Module):
    """A classifier for 28 x 28 x 1 images: one convolution, three dense layers and BatchNorm.

    It returns 10 logits for each image. With `train=True`, `batch_stats` must be mutable.
    """

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = as_images("SmallCNN", x, min_side=5)
        x = nn.relu(nn.Conv(3, (5, 5), strides=2, padding="VALID")(x))
        x = _batch_norm(nn.Dense(200)(_flatten(x)), train)
        x = nn.relu(nn.Dense(50)(x))
        return nn.Dense(10)(x)


class LeakyCNN(nn.Module):
    """An MNIST classifier: BatchNorm, two convolutions, two dense layers and leaky ReLUs.

    It takes rows of 784 pixels or 28 x 28 x 1 images, on any scale and also as `uint8`, and
    returns 10 logits for each. With `train=True`, `batch_stats` must be mutable, and it needs a
    `dropout` key.

    Attributes:
        tuned: Whether to take the quicker gradient of pooling on a CPU. `jax.jvp` needs `False`.
    """

    tuned: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        if x.shape[1:] not in ((784,), (28, 28), (28, 28, 1)):
            raise ValueError(
                "LeakyCNN takes shape [batch, 784] or [batch, 28, 28, 1], "
                f"but got shape {tuple(x.shape)}"
            )
        x = as_images("LeakyCNN", x.reshape(len(x), 28, 28, 1), min_side=28)
        x = _batch_norm(x, train)
        for features in (32, 64):
            x = nn.Conv(features, (5, 5), padding="VALID")(x)
            x = nn.leaky_relu(max_pool(x, 2, tuned=self.tuned), 0.01)
        x = nn.leaky_relu(nn.Dense(256)(_flatten(x)), 0.01)
        x = nn.Dropout(0.2, deterministic=not train)(x)
        return nn.Dense(10)(x)


class DigitsCNN(nn.Module):
    """The demo's classifier, for images from 8 x 8 to 28 x 28 or so.

    With `train=True`, `batch_stats` must be mutable, and it needs a `dropout` key.

    Attributes:
        n_classes: The number of logits for each image.
        tuned: Whether to take the quicker gradient of pooling on a CPU. `jax.jvp` needs `False`.
    """

    n_classes: int = 10
    tuned: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = as_images("DigitsCNN", x, min_side=2)
        for features in (16, 32):
            x = nn.Conv(features, (3, 3), use_bias=False)(x)
            x = nn.relu(_batch_norm(x, train))
            # The smallest images have no detail to spare until the last convolution has seen them.
            if features == 32 or min(x.shape[1:3]) >= 16:
                x = max_pool(x, 2, tuned=self.tuned)
        x = nn.relu(nn.Dense(128)(_flatten(x)))
        x = nn.Dropout(0.25, deterministic=not train)(x)
        return nn.Dense(self.n_classes)(x)


def _batch_norm(x: jax.Array, train: bool) -> jax.Array:
    # Flax's default momentum of 0.99 leaves the statistics stale through a short run.
    normalised: jax.Array = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
    return normalised


def _flatten(x: jax.Array) -> jax.Array:
    return jax.lax.collapse(x, 1)
