"""Small models and data for the tests of cross-validation."""

import flax.linen as nn
import numpy as np


class MLP(nn.Module):
    n_outputs: int
    width: int = 64

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.n_outputs)(nn.relu(nn.Dense(self.width)(x)))


def blobs(n_rows=60):
    """Three classes that lie far apart."""
    y = np.arange(n_rows) % 3
    return 8 * np.eye(3)[y] + np.random.RandomState(0).normal(size=(n_rows, 3)), y
