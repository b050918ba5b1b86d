"""Ten small, unlike problems. Defaults may be tuned on the first five, and never on the rest."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from flax_extra.data import digits
from flax_extra.metrics import cross_entropy, mean_squared_error
from flax_extra.model import GPT2

N_ROWS, N_VALIDATION_ROWS = 8000, 400


class Problem(NamedTuple):
    """The last `N_VALIDATION_ROWS` rows are never trained on."""

    model: nn.Module
    loss: Callable
    inputs: np.ndarray
    targets: np.ndarray
    batch_size: int = 32


class MLP(nn.Module):
    widths: tuple[int, ...]
    activation: Callable = nn.relu

    @nn.compact
    def __call__(self, x):
        for width in self.widths[:-1]:
            x = self.activation(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1], name="head")(x)


class ResidualNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        def normalised_convolution(x, strides=1):
            x = nn.Conv(12, (3, 3), strides, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False)(x)

        x = nn.relu(normalised_convolution(x, strides=2))
        x = nn.relu(x + normalised_convolution(nn.relu(normalised_convolution(x))))
        return nn.Dense(10, name="head")(x.mean((1, 2)))


class ViT(nn.Module):
    @nn.compact
    def __call__(self, images):
        patches = images.reshape(-1, 2, 4, 2, 4).swapaxes(2, 3).reshape(-1, 4, 16)
        x = nn.Dense(32)(patches) + self.param("positions", nn.initializers.normal(0.02), (4, 32))
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        x += nn.Dense(32)(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x))))
        return nn.Dense(10, name="head")(nn.LayerNorm()(x).mean(1))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="head")(nn.RNN(nn.GRUCell(16))(x))


class Adapted(nn.Module):
    """A fixed random network, with a low-rank adapter on each layer."""

    @nn.compact
    def __call__(self, x):
        rng = np.random.default_rng(0)
        for width in (48, 48, 10):
            base = rng.normal(0, x.shape[-1] ** -0.5, (x.shape[-1], width)).astype(np.float32)
            up = nn.Dense(width, use_bias=False, kernel_init=nn.initializers.zeros)
            outputs = x @ base + up(nn.Dense(4, use_bias=False)(x))
            x = nn.gelu(outputs)
        return outputs


def _noisy_digits():
    """Copies of the digits with fresh noise, so that a short run does not learn them by heart."""
    images, labels = digits()
    rng = np.random.default_rng(0)
    order = rng.permutation(len(images))
    validation, train = np.split(order, [N_VALIDATION_ROWS])
    rows = np.concatenate([rng.choice(train, N_ROWS), validation])
    noise = rng.normal(0, 0.2, (len(rows), 8, 8, 1)).astype(np.float32)
    return images[rows].reshape(noise.shape) + noise, labels[rows]


def _regression(model, inputs, targets):
    return Problem(model, mean_squared_error, np.float32(inputs), np.float32(targets))


def classifier(text):
    images, labels = _noisy_digits()
    return Problem(MLP((64, 64, 10)), cross_entropy, images.reshape(-1, 64), labels)


def regression(text):
    """Friedman's first function, whose mean is about 14, of inputs between 0 and 1."""
    x = np.random.default_rng(0).random((N_ROWS, 10))
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2
    y += 10 * x[:, 3] + 5 * x[:, 4]
    return _regression(MLP((64, 64, 1)), x, y[:, None])


def offset_regression(text):
    """Several targets that lie far from zero, for a network whose activations are bounded."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(N_ROWS, 12))
    y = np.tanh(x @ rng.normal(0, 0.4, (12, 16))) @ rng.normal(0, 0.3, (16, 4))
    return _regression(MLP((32, 32, 4), jnp.tanh), x + 1, y + 3)


def autoencoder(text):
    pixels = np.random.default_rng(0).permutation(digits()[0]).reshape(-1, 64)
    return _regression(MLP((32, 8, 32, 64), jnp.tanh), pixels, pixels)


def language_model(text):
    alphabet, tokens = np.unique(np.fromfile(text, np.uint8), return_inverse=True)
    rows = tokens[: len(tokens) // 17 * 17].reshape(-1, 17).astype(np.int32)
    rows = np.random.default_rng(0).permutation(rows)
    model = GPT2(vocab_size=len(alphabet), d_model=32, n_layers=1, n_heads=2, max_length=16)
    return Problem(model, cross_entropy, rows[:, :-1], rows[:, 1:], batch_size=16)


def residual_net(text):
    return Problem(ResidualNet(), cross_entropy, *_noisy_digits())


def vit(text):
    return Problem(ViT(), cross_entropy, *_noisy_digits())


def recurrent_net(text):
    """The response of a nonlinear system with a memory of two steps."""
    u = np.random.default_rng(0).random((N_ROWS, 12, 1))
    y = np.zeros_like(u)
    for t in range(2, 12):
        y[:, t] = 0.5 * y[:, t - 1] + 2 * u[:, t] * u[:, t - 2] + np.sin(3 * u[:, t - 1])
    return _regression(Recurrent(), u, y)


def lora(text):
    images, labels = _noisy_digits()
    return Problem(Adapted(), cross_entropy, images.reshape(-1, 64), labels)


def surface(text):
    """A wavy surface above the plane, from its two coordinates."""
    x = np.random.default_rng(0).uniform(0, 3, (N_ROWS, 2))
    y = 5 + np.sin(2 * x[:, :1]) * np.cos(2 * x[:, 1:]) + x[:, :1]
    return _regression(MLP((32, 32, 32, 1), nn.gelu), x, y)


TUNING = (classifier, regression, offset_regression, autoencoder, language_model)
HELD_OUT = (residual_net, vit, recurrent_net, lora, surface)
