"""One output a row meets its own target, in whatever shape a loss or a metric expects the two."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import roc_auc_score

from flax_extra.cross_validation import Learner, cross_validate
from flax_extra.metrics import binary_cross_entropy, whole_set
from flax_extra.report import History

X = np.random.RandomState(0).normal(size=(24, 2))
LABELS = X[:, 0] > 0
HOLD_OUT = [(np.arange(12), np.arange(12, 24))]
ZEROS = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)
cross_entropy = optax.sigmoid_binary_cross_entropy


@pytest.mark.parametrize(
    "loss",
    [
        lambda logit, y: cross_entropy(logit, y).mean(),
        lambda logit, y: cross_entropy(logit[:, 0], y).mean(),
        lambda logit, y: cross_entropy(logit, y[:, None]).mean(),
        lambda logit, y: cross_entropy(logit, y.ravel()).mean(),
        jax.jit(lambda logit, y: nn.softplus(jnp.where(y == 1, -logit, logit)).mean()),
        binary_cross_entropy,
    ],
)
def test_a_loss_takes_the_step_of_logistic_regression(loss):
    learner = Learner(ZEROS, optax.sgd(1.0), n_epochs=1, loss=loss, preprocess=False)
    kernel = learner.fit(X, LABELS).variables["params"]["kernel"]
    np.testing.assert_allclose(kernel[:, 0], X.T @ (LABELS - 0.5) / 24, rtol=1e-5)


def test_metrics_of_one_logit():
    def ranked(logit, y):
        is_pair = y[:, None] > y
        return ((logit > logit.T) * is_pair).sum() / is_pair.sum()

    def counts(logit, y):
        return {"right": np.sum((np.asarray(logit) > 0) == y), "rows": len(y)}

    metrics = {
        "hits": lambda logit, y: ((logit > 0) == y).mean(),
        "ranked": ranked,
        "auc": whole_set(lambda logit, y: roc_auc_score(y, logit[:, 0])),
        "counts": whole_set(counts),
    }
    history = History()
    learner = Learner(ZEROS, optax.sgd(1.0), n_epochs=3, metrics=metrics, on_step=history)
    (fold,) = cross_validate(learner, X, LABELS ^ (np.arange(24) % 7 == 0), HOLD_OUT).folds
    assert 0.5 < fold.scores["accuracy"] < 1
    assert fold.scores["hits"] == pytest.approx(fold.scores["accuracy"])
    assert fold.scores["right"] == pytest.approx(12 * fold.scores["accuracy"])
    assert fold.scores["ranked"] == pytest.approx(fold.scores["auc"])
    assert history.rows[-1]["train/hits"] == pytest.approx(history.rows[-1]["train/accuracy"])


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        ((24,), lambda outputs, y: abs(outputs - y[:, None]).mean()),
        ((24, 1), lambda outputs, y: abs(outputs.squeeze() - y).mean()),
    ],
)
def test_regression(shape, error):
    metrics = {"traced": error, "whole": whole_set(error)}
    learner = Learner(ZEROS, optax.sgd(0.3), n_epochs=3, loss=error, metrics=metrics)
    (fold,) = cross_validate(learner, X, X[:, 0].reshape(shape), HOLD_OUT).folds
    for name in "loss", "traced", "whole":
        assert fold.scores[name] == pytest.approx(fold.scores["mae"], rel=1e-5)


def test_a_loss_that_broadcasts_in_every_shape_is_refused_unless_it_says_so():
    def mixed(logit, y):
        return cross_entropy(logit[:, 0], y).mean() + jnp.square(logit - y).mean()

    def all_pairs(logit, y):
        return jnp.square(jnp.tile(logit, (1, len(y))) - jnp.tile(y, (len(y), 1))).mean()

    with pytest.raises(ValueError, match=r"the loss broadcasts outputs of shape \(24, 1\)"):
        Learner(ZEROS, loss=mixed).fit(X, LABELS)
    learner = Learner(ZEROS, optax.sgd(0.5), n_epochs=1, loss=all_pairs, preprocess=False)
    kernel = learner.fit(X, LABELS).variables["params"]["kernel"]
    np.testing.assert_allclose(kernel[:, 0], X.mean(0) * LABELS.mean(), rtol=1e-4)
