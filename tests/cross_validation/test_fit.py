"""`Learner.fit`, and what it returns."""

import dataclasses
import json
import tracemalloc

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from scipy.special import softmax

from flax_extra.cross_validation import Learner, cross_validate
from flax_extra.nnx import adapt
from flax_extra.optimizer import average_weights
from tests.cross_validation.models import MLP, blobs
from tests.cross_validation.released import two_layers
from tests.toys import run_python

X, Y = blobs()
LABELS = np.array(["c", "a", "b"])[Y]
FRAME = pd.DataFrame(
    {
        "size": np.where(np.arange(60) == 3, np.nan, X[:, 0]),
        7: X[:, 1],
        "code": np.array(["1", "2", None])[Y],
        "band": pd.cut(X[:, 2], [-9, 0, 4, 20]),
        "day": pd.to_datetime(Y, unit="D"),
    }
)
LEARNER = Learner(MLP(3, 8), optax.sgd(0.2), n_epochs=5, batch_size=16)


@pytest.fixture(scope="module")
def fitted():
    return LEARNER.fit(FRAME[:40], LABELS[:40])


@pytest.fixture
def folder(fitted, tmp_path):
    fitted.save(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_it_is_the_model_that_cross_validation_tests(fitted):
    (fold,) = cross_validate(LEARNER, FRAME, LABELS, [(range(40), range(40, 60))]).folds
    np.testing.assert_array_equal(fitted.predict_proba(FRAME[40:]), fold.probabilities)
    assert fitted.predict(FRAME[40:]).tolist() == LABELS[40:].tolist()
    assert fitted.classes.tolist() == ["a", "b", "c"]
    assert repr(fitted) == "<FittedLearner of MLP(...): 5 columns, 3 classes>"
    assert repr(LEARNER) == "Learner(MLP(...), n_epochs=5, batch_size=16, seed=0)"


def test_columns_are_matched_by_name(fitted):
    other = FRAME.assign(target=np.inf, band=FRAME["band"].astype(object)).iloc[::-1, ::-1]
    np.testing.assert_allclose(fitted.predict_proba(other)[::-1], fitted.predict_proba(FRAME), 1e-5)
    one = FRAME[3:4].assign(size=None)
    np.testing.assert_allclose(fitted.predict_proba(one), fitted.predict_proba(FRAME)[3:4], 1e-5)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (FRAME.drop(columns=["size", 7]), "lacks the columns 'size', 7"),
        (X, "fitted on a DataFrame"),
        (pd.concat([FRAME, FRAME["code"]], axis=1), "several columns are named 'code'"),
        (FRAME.assign(code=Y), "'code' held categories that are text.*int64"),
        (FRAME.assign(day=Y), "'day' held dates"),
        (FRAME.assign(size="large"), "'size' mixes numbers"),
    ],
)
def test_rows_of_another_form_are_refused(fitted, x, message):
    with pytest.raises(ValueError, match=message):
        fitted.predict(x)


@pytest.mark.slow
def test_another_process_loads_it_without_pickle(fitted, folder):
    code = """
        import json, pickle, sys
        from tests.cross_validation.test_fit import FRAME, LEARNER

        pickle.load = pickle.loads = pickle.Unpickler = None
        loaded = LEARNER.load(sys.argv[1])
        labels, probabilities = loaded.predict(FRAME), loaded.predict_proba(FRAME.iloc[:, ::-1])
        print(json.dumps([labels.tolist(), probabilities.tolist()]))
    """
    result = run_python(code, str(folder))
    assert result.returncode == 0, result.stderr
    labels, probabilities = json.loads(result.stdout)
    assert labels == fitted.predict(FRAME).tolist()
    # That process has one device and this one has four, so they round differently.
    np.testing.assert_allclose(probabilities, fitted.predict_proba(FRAME), rtol=1e-5)


class _Tanh(MLP):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.n_outputs)(nn.tanh(nn.Dense(self.width)(x)))


def test_another_model_and_a_damaged_file_are_refused(folder):
    with pytest.raises(ValueError, match=r"kernel has shape \(8, 3\) in the file.*\(9, 3\)"):
        Learner(MLP(3, 9)).load(folder)
    with pytest.raises(ValueError, match="gives other outputs"):
        Learner(_Tanh(3, 8), batch_size=16).load(folder)
    with pytest.raises(FileNotFoundError, match=r"fitted\.npz"):
        LEARNER.load(folder / "other")
    (file,) = folder.iterdir()
    content = bytearray(file.read_bytes())
    content[1000] ^= 1
    file.write_bytes(content)
    with pytest.raises(ValueError, match="cannot be read"):
        LEARNER.load(folder)


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_another_activation_is_refused_and_another_spelling_is_not(precision, tmp_path):
    def learner(activation):
        return Learner(two_layers(activation), n_epochs=1, precision=precision)

    fitted = learner(nn.relu).fit(X, X[:, 0])
    fitted.save(tmp_path)
    for activation in nn.leaky_relu, nn.relu6, nn.gelu:
        with pytest.raises(ValueError, match="gives other outputs"):
            learner(activation).load(tmp_path)
    loaded = learner(lambda x: x * (x > 0)).load(tmp_path)
    np.testing.assert_allclose(loaded.predict(X), fitted.predict(X), rtol=1e-6)


@pytest.mark.slow
def test_regression_on_an_array_keeps_its_units_through_a_file(tmp_path):
    def model(rngs):
        norm = nnx.BatchNorm(3, momentum=0.5, param_dtype=jax.numpy.bfloat16, rngs=rngs)
        return nnx.Sequential(norm, nnx.Linear(3, 1, rngs=rngs))

    y = 5e4 + 1e3 * X[:, 0]
    learner = Learner(adapt(model), optax.sgd(0.1), n_epochs=2)
    fitted = learner.fit(X, y)
    fitted.save(tmp_path)
    loaded = dataclasses.replace(learner, preprocess=False).load(tmp_path)
    outputs = learner.model.eval_apply(fitted.variables, (X - X.mean(0)) / X.std(0))
    np.testing.assert_allclose(fitted.predict(X), outputs[:, 0] * y.std() + y.mean(), rtol=1e-5)
    rows = [[np.nan, 1, 2], [3, 4, 5]]
    np.testing.assert_array_equal(loaded.predict(rows), fitted.predict(rows))
    assert loaded.classes is None
    with pytest.raises(ValueError, match="no probabilities"):
        loaded.predict_proba(X)
    with pytest.raises(ValueError, match=r"fitted on rows of shape \(3,\).*row\[None\]"):
        loaded.predict(X[0])


def test_averaged_weights_are_the_ones_used_and_names_count_without_preprocessing():
    """With a constant gradient the weights move in a straight line, which has a known average."""
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model = nn.Dense(3, kernel_init=nn.initializers.zeros)
    optimizer = average_weights(optax.sgd(1.0), decay=0.5)
    learner = Learner(
        model, optimizer, n_epochs=2, preprocess=False, loss=lambda z, _: z[:, 0].mean()
    )
    fitted = learner.fit(frame, Y)
    np.testing.assert_allclose(fitted.variables["params"]["bias"], [-2.5 / 1.5, 0, 0], 1e-5)
    expected = softmax(np.asarray(model.apply(fitted.variables, X), float), -1)
    np.testing.assert_allclose(fitted.predict_proba(frame[["c", "a", "b"]]), expected, 1e-4)


@pytest.mark.slow
def test_one_hot_columns_are_expanded_a_batch_at_a_time():
    random = np.random.RandomState(0)
    frame = pd.DataFrame(random.randint(1000, size=(8000, 10))).astype("category")
    learner = Learner(nn.Dense(2), n_epochs=1, batch_size=32)
    tracemalloc.start()
    try:
        assert learner.fit(frame, np.arange(8000) % 2).predict(frame).shape == (8000,)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8000 * 10 * 1000 * 4 / 8
