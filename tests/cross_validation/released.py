"""The set-ups whose folds and fitted models earlier releases stored in `stored/`.

Those files are never made again. Each was written by running this file with that release
installed: `python released.py FOLDER`. The version of JAX names the folder of the folds.
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
from flax import nnx

from flax_extra.cross_validation import Learner, cross_validate
from flax_extra.nnx import adapt


class Regularised(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(4)(x))
        return nn.Dense(3)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x)))


def two_layers(activation):
    return nn.Sequential([nn.Dense(8), activation, nn.Dense(1)])


def nnx_layers(rngs):
    return nnx.Sequential(nnx.Dropout(0.1, rngs=rngs), nnx.Linear(3, 3, rngs=rngs))


def huber(outputs, y):
    return optax.huber_loss(outputs, y, delta=2).mean()


def one_logit_loss(outputs, y):
    return optax.sigmoid_binary_cross_entropy(outputs[:, 0], y).mean()


X = np.random.RandomState(0).normal(size=(24, 3))
KINDS = np.arange(24) % 3
FRAME = pd.DataFrame(
    {
        "size": np.where(np.arange(24) == 3, np.nan, X[:, 0]),
        7: np.arange(24),
        "code": pd.Series(np.array(["p", "q", None])[KINDS], dtype=object),
        "band": pd.cut(X[:, 2], [-9, 0, 1, 9]),
        "grade": pd.Categorical(np.array(["low", "high", "low"])[KINDS], ["low", "mid", "high"]),
        "day": pd.Series(KINDS.astype("datetime64[D]").astype("datetime64[s]")),
    }
)
POLARS = pl.DataFrame(X, schema=["a", "b", "c"])
_SHORT = {"n_epochs": 2, "batch_size": 8}
_SCHEDULED = optax.adamw(optax.linear_schedule(1e-2, 1e-3, 50))
SETUPS = {
    "classes": (Learner(Regularised(), _SCHEDULED, **_SHORT), FRAME, np.array(list("cab"))[KINDS]),
    "numbers": (Learner(two_layers(nn.relu), optax.sgd(0.1), loss=huber, **_SHORT), X, X.sum(1)),
    "one_logit": (Learner(nn.Dense(1), loss=one_logit_loss, **_SHORT), X, X[:, 0] > 0),
    "nnx": (Learner(adapt(nnx_layers), **_SHORT), X, KINDS),
    "polars": (Learner(two_layers(nn.relu), precision="bfloat16", **_SHORT), POLARS, X.sum(1)),
}

if __name__ == "__main__":
    for name, (learner, x, y) in SETUPS.items():
        folder = Path(sys.argv[1], f"jax_{jax.__version__}", name)
        cross_validate(learner, x, y, 2, output_dir=folder)
        if hasattr(learner, "fit") and jax.__version__ == "0.10.2":
            fitted, folder = learner.fit(x, y), Path(sys.argv[1], "fitted", name)
            fitted.save(folder)
            predict = fitted.predict if fitted.classes is None else fitted.predict_proba
            np.save(folder / "predicted.npy", predict(x))
