import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import lxml.html
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from sklearn import metrics
from sklearn.model_selection import TimeSeriesSplit

from flax_extra.cross_validation import Learner, cross_validate
from flax_extra.data import digits
from flax_extra.metrics import cross_entropy, whole_set
from flax_extra.nnx import adapt
from flax_extra.optimizer import singd
from flax_extra.report import History
from tests.cross_validation.models import MLP, blobs

X, Y = blobs()
LINEAR = Learner(nn.Dense(3), optax.sgd(0.5), n_epochs=5, batch_size=16)
HOLD_OUT = [(np.arange(40), np.arange(40, 60))]


@pytest.mark.slow
@pytest.mark.parametrize(("shuffled", "low", "high"), [(False, 0.97, 1), (True, 0.07, 0.13)])
def test_digits_are_learned_and_shuffled_labels_are_not(shuffled, low, high):
    images, labels = digits()
    if shuffled:
        labels = np.random.RandomState(0).permutation(labels)
    learner = Learner(MLP(10, width=256), optax.adam(1e-2), n_epochs=20, batch_size=256)
    result = cross_validate(learner, images.reshape(-1, 64), labels)
    assert result.scores["accuracy"].shape == (1, 5)
    assert low <= result.scores["accuracy"].mean() <= high


class TestOneRun:
    """Two repeats of three unequal folds, with string labels and a metric of the user's."""

    names = np.array(["c", "a", "b"])[Y[:59]]

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls):
        history = History()
        own = {"top": lambda logits, y: (logits.max(), 1)}
        learner = dataclasses.replace(LINEAR, n_epochs=2, metrics=own, on_step=history)
        return cross_validate(learner, X[:59], cls.names.tolist(), 3, n_repeats=2), history

    def test_scores_agree_with_scikit_learn(self, run):
        result, _ = run
        assert result.classes.tolist() == ["a", "b", "c"]
        assert result.predictions.shape == (2, 59)
        for fold in result.folds:
            where, truth = (fold.repeat, fold.rows), self.names[fold.rows]
            scores = {name: table[fold.repeat, fold.fold] for name, table in result.scores.items()}
            assert scores["accuracy"] == metrics.accuracy_score(truth, result.predictions[where])
            log_loss = metrics.log_loss(truth, result.probabilities[where])
            assert scores["loss"] == pytest.approx(log_loss, rel=1e-4)

    def test_prints_a_table(self, run):
        result, _ = run
        header, *folds, mean, deviation = (line.split() for line in str(result).splitlines())
        assert header == ["repeat", "fold", "accuracy", "top", "loss"]
        assert [row[:2] for row in folds] == [[r, f] for r in "01" for f in "012"]
        assert (mean[0], mean[-1]) == ("mean", f"{result.scores['loss'].mean():.4f}")
        assert (deviation[0], deviation[-1]) == ("std", f"{result.scores['loss'].std():.4f}")

    def test_shows_the_same_table_in_a_notebook(self, run):
        result, _ = run
        rows = lxml.html.fromstring(result._repr_html_()).iter("tr")
        cells = [[cell.text for cell in row if cell.text] for row in rows]
        assert cells == [line.split() for line in str(result).splitlines()]

    def test_on_step_hears_of_every_step(self, run):
        _, history = run
        assert [(r["repeat"], r["fold"], r["epoch"], r["step"]) for r in history.rows] == [
            (repeat, fold, step // 3, step + 1)
            for repeat in range(2)
            for fold in range(3)
            for step in range(6)
        ]
        assert {"train/accuracy", "train/top"} <= history.rows[0].keys()


def test_a_fold_depends_on_its_seed_and_its_training_rows_alone():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "kind": np.array(["p", "q", "r"])[Y]})
    altered, other_labels = frame.copy(), Y.copy()
    altered.loc[41:, ["a", "b", "kind"]] = [1e3, np.nan, "seen only in the test"]
    other_labels[41:] = 0

    def row_40(x, y, first_fold, seed=0):
        learner = dataclasses.replace(LINEAR, seed=seed)
        return cross_validate(learner, x, y, [first_fold, *HOLD_OUT]).probabilities[0, 40].tolist()

    expected = row_40(frame, Y, (range(20), [25]))
    assert row_40(altered, other_labels, (range(10, 30), [0])) == expected
    assert row_40(frame, Y, (range(20), [25]), seed=1) != expected


@pytest.mark.slow
def test_more_folds_compile_nothing_more(caplog):
    def n_compilations(splits, width):
        caplog.clear()
        with jax.log_compiles():
            cross_validate(Learner(MLP(3, width), n_epochs=1, batch_size=16), X, Y, splits)
        return sum("Finished XLA compilation" in message for message in caplog.messages)

    # The test folds have one size, as scoring compiles a few small operations for each.
    seven = [(np.arange(k, 30 + 2 * k), np.arange(50, 60)) for k in range(7)]
    assert n_compilations(seven[:1], width=11) > 0
    assert n_compilations(seven, width=11) == 0


def test_a_class_missing_from_training_and_rows_never_tested():
    order = np.argsort(Y, kind="stable")
    result = cross_validate(LINEAR, X[order], Y[order], TimeSeriesSplit(2))
    assert result.scores["accuracy"].tolist() == [[0, 0]]
    assert result.predictions.mask.tolist() == [[True] * 20 + [False] * 40]


class _Noisy(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.BatchNorm(use_running_average=not training, momentum=0.5)(x)
        return nn.Dense(3)(nn.Dropout(0.2, deterministic=not training)(x))


class _NoisyByField(nn.Module):
    deterministic: bool = False

    @nn.compact
    def __call__(self, x):
        return _Noisy()(x, not self.deterministic)


def _noisy_nnx(rngs):
    norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
    return nnx.Sequential(norm, nnx.Dropout(0.2, rngs=rngs), nnx.Linear(3, 3, rngs=rngs))


@pytest.mark.slow
@pytest.mark.parametrize("model", [_Noisy(), _NoisyByField(), adapt(_noisy_nnx)])
def test_predicts_in_evaluation_mode(model):
    x, y = np.concatenate([X, np.tile(X[0], (20, 1))]), np.concatenate([Y, [0] * 20])
    learner = dataclasses.replace(LINEAR, model=model)
    (fold,) = cross_validate(learner, x, y, [(range(60), range(60, 80))]).folds
    # Dropout would tell the copies apart, and their own batch statistics would erase them.
    assert np.ptp(fold.probabilities, axis=0).max() < 1e-6
    assert fold.probabilities[0, 0] > 0.8


def test_a_batch_norm_that_stays_in_training_mode_is_refused():
    model = nn.Sequential([nn.BatchNorm(use_running_average=False), nn.Dense(3)])
    with pytest.raises(ValueError, match=r"'batch_stats'.*`train` argument"):
        cross_validate(Learner(model, n_epochs=1), X, Y, HOLD_OUT)


def test_a_masked_input_is_a_missing_one():
    def loss(x):
        return cross_validate(LINEAR, x, Y, HOLD_OUT).scores["loss"]

    assert loss(np.ma.masked_greater(X, 9)) == loss(np.where(X > 9, np.nan, X)) != loss(X)


@pytest.mark.parametrize(
    "options", [{"optimizer": singd(0.05, update_every=1)}, {"precision": "bfloat16"}]
)
def test_singd_and_half_precision(options, tmp_path):
    learner = dataclasses.replace(LINEAR, **options)
    assert cross_validate(learner, X, Y, HOLD_OUT, output_dir=tmp_path).scores["accuracy"] == 1


def test_whole_set_metrics_dicts_and_a_ready_loss():
    def f1(logits, y):
        return {"f1": metrics.f1_score(y, logits.argmax(-1), average="macro"), "rows": len(y)}

    learner = dataclasses.replace(LINEAR, loss=cross_entropy, metrics={"_": whole_set(f1)})
    y = np.where(np.arange(60) % 7, Y, 0)
    (fold,) = cross_validate(learner, X, y, HOLD_OUT).folds
    assert fold.scores == {
        "accuracy": metrics.accuracy_score(y[40:], fold.predictions),
        "f1": metrics.f1_score(y[40:], fold.predictions, average="macro"),
        "rows": 20,
        "loss": pytest.approx(metrics.log_loss(y[40:], fold.probabilities), rel=1e-4),
    }


def test_one_logit_serves_two_classes():
    result = cross_validate(dataclasses.replace(LINEAR, model=nn.Dense(1)), X, Y == 0, 2)
    assert result.predictions.tolist() == [(Y == 0).tolist()]


@pytest.mark.parametrize("shape", [(), (2,)])
def test_regression_is_reported_in_the_units_of_the_targets(shape):
    y = 5e4 + 1e3 * X @ np.random.RandomState(0).normal(size=(3, *shape))
    history = History()
    model = nn.Dense(int(np.prod(shape)))
    learner = Learner(model, optax.sgd(0.2), n_epochs=40, on_step=history)
    result = cross_validate(learner, X, y, HOLD_OUT)
    truth, found = y[40:], result.predictions[0, 40:]
    assert result.probabilities is None
    assert result.scores["r2"] > 0.95
    assert result.scores["r2"] == pytest.approx(metrics.r2_score(truth, found))
    assert result.scores["mae"] == pytest.approx(metrics.mean_absolute_error(truth, found))
    assert result.scores["rmse"] ** 2 == pytest.approx(metrics.mean_squared_error(truth, found))
    assert history.rows[0]["train/mae"] > 1e3


def test_a_loss_of_the_users_gets_the_targets_as_they_are():
    history = History()
    learner = Learner(
        nn.Dense(1),
        n_epochs=1,
        task="regression",
        loss=lambda outputs, y: jnp.mean(0 * outputs + y),
        on_step=history,
    )
    result = cross_validate(learner, X, np.arange(60), HOLD_OUT)
    assert (history.rows[0]["train/loss"], result.scores["loss"]) == pytest.approx((19.5, 49.5))


def test_divergence_is_an_error_and_not_a_score():
    with pytest.raises(FloatingPointError, match="diverged in fold 0 of repeat 0"):
        cross_validate(Learner(nn.Dense(1), optax.sgd(1e20)), X, X[:, 0], HOLD_OUT)


class _Squares(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x * x)


def test_outputs_that_are_not_finite_are_not_scored():
    x = np.concatenate([X[:59], np.full((1, 3), 3e38)]).astype(np.float32)
    with pytest.raises(FloatingPointError, match="outputs on the test rows are not finite"):
        cross_validate(Learner(_Squares(), n_epochs=1, preprocess=False), x, Y, HOLD_OUT)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learner": nn.Dense(3)}, r"pass Learner\(model\)"),
        ({"learner": Learner(nn.Dense(2))}, "there are 3 classes"),
        ({"y": Y.astype(float)}, "pass task='classification'"),
        ({"y": Y[:-1]}, "x has 60 rows but y has 59"),
        ({"y": np.eye(3, dtype=int)[Y]}, "one label a row"),
        ({"y": 0 * Y}, "at least two classes"),
        ({"y": ["a", None] * 30}, "missing or infinite in row 1"),
        ({"y": pd.Series([1, pd.NA] * 30, dtype="Int64")}, "missing or infinite in row 1"),
        ({"y": ["a", np.nan] * 30}, "missing or infinite in row 1"),
        ({"y": np.ma.masked_equal(Y, 1)}, "missing or infinite in row 1"),
        ({"y": np.ma.masked_equal(["a", "?"] * 30, "?")}, "missing or infinite in row 1"),
        ({"y": Y.astype(jnp.bfloat16)}, "pass task='classification'"),
        ({"y": [0.0, np.inf] * 30}, "missing or infinite in row 1"),
        ({"learner": Learner(nn.Dense(1), task="regression"), "y": ["a"] * 60}, "needs numbers"),
        ({"n_repeats": 0}, "n_repeats must be"),
    ],
)
def test_bad_data(arguments, message):
    with pytest.raises(ValueError, match=message):
        cross_validate(**{"learner": LINEAR, "x": X, "y": Y, **arguments})


@pytest.mark.parametrize(
    "bad",
    [
        {"model": nn.Dense},
        {"optimizer": optax.adam},
        {"n_epochs": 0},
        {"batch_size": 0.5},
        {"task": "ranking"},
        {"loss": "mse"},
        {"metrics": {"loss": abs}},
        {"precision": "int8"},
        {"on_step": 1},
        {"seed": -1},
    ],
)
def test_bad_learner(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        dataclasses.replace(LINEAR, **bad)
