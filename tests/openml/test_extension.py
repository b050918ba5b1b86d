import dataclasses
import functools
import importlib
import os
import re
import sys
import types
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

from flax_extra import combinator as cb
from flax_extra.cross_validation import Learner
from flax_extra.data import digits
from flax_extra.model import LeakyCNN
from flax_extra.nnx import adapt
from flax_extra.optimizer import singd
from flax_extra.report import History
from tests.cross_validation.models import MLP, blobs
from tests.openml import whole_task
from tests.openml.stand_in import make_task, read_task, serving
from tests.openml.whole_task import (
    predicts_each_row_once,
    run_and_publish,
    schema_errors,
    uploaded_predictions,
)

REAL_DATA = os.environ.get("FLAX_EXTRA_TEST_DATA")
needs_real_data = pytest.mark.skipif(not REAL_DATA, reason="FLAX_EXTRA_TEST_DATA is not set")

# The client never closes the file of splits that it reads.
pytestmark = pytest.mark.filterwarnings("ignore:unclosed file .*datasplits.arff:ResourceWarning")

X, Y = blobs()
LABELS = ["z", "never", "a", "m"]
LEARNER = Learner(nn.Dense(4), optax.sgd(0.5), batch_size=16)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("openml")) as server:
        importlib.import_module("flax_extra.openml")
        yield server


@pytest.fixture(scope="module")
def openml(server):
    return sys.modules["openml"]


@pytest.fixture(scope="module")
def table_task(server):
    """Numbers, categories and missing values, and labels that are not in sorted order."""
    columns = {"a": None, "b": None, "c": None, "kind": ["p", "q"], "label": LABELS}
    rows = [[*X[i], "pq??"[i % 4], "zam"[Y[i]]] for i in range(60)]
    rows[0][1] = "?"
    return server.add_task(make_task(101, columns, rows, n_repeats=2))


def accuracy(predictions):
    return (predictions["prediction"] == predictions["correct"]).mean()


@pytest.mark.slow
def test_classification_is_uploaded_only_on_publish(server, openml, table_task, tmp_path):
    history, posts_before = History(), list(server.posts)
    learner = dataclasses.replace(LEARNER, on_step=history)
    run = openml.runs.run_model_on_task(learner, table_task, avoid_duplicate_runs=False, seed=7)
    assert server.posts == posts_before
    assert {(row["repeat"], row["fold"]) for row in history.rows} == {
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    }

    run.to_filesystem(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(openml.config, "apikey", "a-key-for-the-stand-in")
        assert openml.runs.OpenMLRun.from_filesystem(tmp_path).publish().run_id == len(server.runs)
    predictions = uploaded_predictions(server)
    confidences = predictions[[f"confidence.{label}" for label in LABELS]].to_numpy()
    assert len(predictions) == 120
    assert predicts_each_row_once(predictions, 60)
    assert accuracy(predictions) == 1
    assert np.array(LABELS)[confidences.argmax(axis=1)].tolist() == list(predictions["prediction"])
    np.testing.assert_allclose(confidences.sum(axis=1), 1)
    assert re.search(r"seed</oml:name>\s*<oml:value>7<", server.runs[-1]["description"])


def test_regression(server):
    rows = np.column_stack([X, 1000 + 50 * X[:, 0]])
    task_id = server.add_task(make_task(102, dict.fromkeys("abcy"), rows))
    run = run_and_publish(Learner(nn.Dense(1), optax.sgd(0.3), n_epochs=100), task_id)
    predictions = uploaded_predictions(server)
    assert predicts_each_row_once(predictions, 60)
    assert run.fold_evaluations["mean_absolute_error"][0][0] < 10
    np.testing.assert_allclose(predictions["prediction"], predictions["truth"], rtol=0.02)


def test_labels_that_the_client_reads_as_booleans(server):
    columns = {"a": None, "label": ["False", "True"]}
    task_id = server.add_task(make_task(103, columns, list(zip(X[:, 0], Y == 0, strict=True))))
    run_and_publish(dataclasses.replace(LEARNER, model=nn.Dense(2)), task_id)
    assert accuracy(uploaded_predictions(server)) == 1


@pytest.mark.slow
def test_a_bare_cnn_on_784_uint8_columns(server, openml):
    images, labels = (array[:128] for array in digits())
    enlarged = np.pad(np.kron(images[..., 0], np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)])
    rows = np.column_stack([255 * enlarged.reshape(-1, 784), labels]).astype(int)
    columns = {**dict.fromkeys(f"pixel{i}" for i in range(784)), "digit": list("0123456789")}
    task = openml.tasks.get_task(server.add_task(make_task(104, columns, rows)))
    assert set(task.get_X_and_y("dataframe")[0].dtypes) == {np.dtype(np.uint8)}
    run_and_publish(LeakyCNN(), task)
    assert accuracy(uploaded_predictions(server)) > 0.6


@pytest.mark.slow
@needs_real_data
def test_one_repeat_of_a_real_task(server):
    files = read_task(Path(REAL_DATA, "openml_task_1882"))
    files["datasplits.arff"] = re.sub(r"(?m)^T\w+,\d+,[1-9],\d+\s*", "", files["datasplits.arff"])
    learner = dataclasses.replace(whole_task.LEARNER, n_epochs=10)
    run_and_publish(learner, server.add_task(files))
    predictions = uploaded_predictions(server)
    assert len(predictions) == 898
    assert predicts_each_row_once(predictions, 898)
    assert accuracy(predictions) >= 0.95
    assert schema_errors(server, Path(REAL_DATA, "openml_schemas")) == []


class TestAwkwardModel:
    """A local class, with names and values that the schemas do not allow as they are."""

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, server, table_task):
        class Größe(nn.Module):
            größe: tuple = tuple(range(1000))
            label: str = "<é>\0"

            @nn.compact
            def __call__(self, x):
                return nn.Dense(4)(x)

        return run_and_publish(Learner(Größe(), n_epochs=1), table_task)

    @needs_real_data
    def test_uploads_are_valid(self, server, run):
        assert schema_errors(server, Path(REAL_DATA, "openml_schemas")) == []

    def test_names_and_values_are_short_ascii_and_declared(self, run):
        values = {setting["oml:name"]: setting["oml:value"] for setting in run.parameter_settings}
        assert values.keys() == run.flow.parameters.keys()
        assert all(re.fullmatch(r"[A-Za-z0-9_.()]+", name) for name in [run.flow.name, *values])
        assert all(re.fullmatch(r"[ -~]{1,2048}", value) for value in values.values())


@pytest.mark.parametrize(
    "optimizer", [optax.adam, singd, lambda rate: optax.sgd(optax.cosine_decay_schedule(rate, 9))]
)
def test_hyperparameters_tell_runs_of_one_flow_apart(openml, optimizer):
    def flow(rate, width=8):
        learner = Learner(MLP(3, width), optimizer(rate))
        return openml.extensions.get_extension_by_model(learner).model_to_flow(learner)

    first, other = flow(0.125), flow(0.25, width=9)
    assert first.parameters == flow(0.125).parameters
    assert "0.125" in first.parameters["optimizer"]
    assert (first.name, first.external_version) == (other.name, other.external_version)
    changed = {name for name, value in first.parameters.items() if other.parameters[name] != value}
    assert changed == {"optimizer", "model", "model.width"}


def parameters(openml, model):
    learner = Learner(model)
    return openml.extensions.get_extension_by_model(learner).model_to_flow(learner).parameters


def test_a_model_with_many_fields_has_few_parameters_and_is_still_told_apart(openml):
    fields = {f"field_{index}": "a long value " * 9 for index in range(100)}
    wide = type("Wide", (MLP,), {"__annotations__": dict.fromkeys(fields, str), **fields})
    first, other = parameters(openml, wide(3)), parameters(openml, wide(3, field_99="other"))
    assert len(first) == 30
    assert {"optimizer", "seed", "model.width"} <= first.keys() == other.keys()
    assert first != other


@pytest.mark.parametrize(
    "model",
    [
        lambda width: adapt(lambda rngs: nnx.Linear(3, width, rngs=rngs)),
        lambda width: nn.Sequential([cb.serial(nn.Dense(width))]),
    ],
)
def test_what_a_short_repr_leaves_out_tells_set_ups_apart(openml, model):
    assert parameters(openml, model(4)) == parameters(openml, model(4))
    assert parameters(openml, model(4)) != parameters(openml, model(5))


@dataclasses.dataclass
class _Settings:
    token: object


class _Printable:
    def __init__(self, text):
        self.__name__ = text

    def __repr__(self):
        return f"Client({self.__name__})"


class _Labelled(MLP):
    label: object = None


def _loss(outputs, y, note=None):
    return outputs.mean()


_HOLDERS = {
    "closure": lambda held: {"loss": lambda outputs, y: _loss(outputs, y, held)},
    "default": lambda held: {"loss": lambda outputs, y, note=held: outputs.mean()},
    "jit": lambda held: {"loss": jax.jit(lambda outputs, y: _loss(outputs, y, held))},
    "partial": lambda held: {"loss": functools.partial(_loss, note=held)},
    "schedule": lambda held: {"optimizer": optax.sgd(lambda step: 0.1 * bool(held))},
    "field": lambda held: {"model": _Labelled(3, label=held)},
    "nnx": lambda held: {"model": adapt(lambda rngs: nnx.Linear(3, len(held), rngs=rngs))},
}
_CONTAINERS = [
    str,
    str.encode,
    Path,
    _Settings,
    _Printable,
    np.str_,
    lambda text: {"key": [text]},
    lambda text: {text: 1},
    lambda text: {text},
    lambda text: np.array([text]),
    lambda text: np.array([text], object),
    lambda text: np.array([(text, 1)], [("key", "U40"), ("n", int)]),
    lambda text: types.SimpleNamespace(key=text),
    lambda text: text.join,
]


@pytest.mark.parametrize("holder", _HOLDERS.values(), ids=_HOLDERS)
def test_a_flow_shows_no_string_or_path_but_tells_them_apart(openml, holder):
    def published(held):
        metrics = {"watch": lambda outputs, y: _loss(outputs, y, held)}
        learner = dataclasses.replace(LEARNER, metrics=metrics, **holder(held))
        return openml.extensions.get_extension_by_model(learner).model_to_flow(learner)._to_xml()

    for contain in _CONTAINERS:
        text = published(contain("/srv/private/one"))
        assert "private" not in text
        assert str(Path(__file__).parent) not in text
        assert text == published(contain("/srv/private/one"))
        assert text != published(contain("/srv/private/two"))


def test_two_losses_on_one_line_are_told_apart(openml):
    losses = [lambda z, y: (z - y).mean(), lambda z, y: (z - y).sum()]
    learners = [Learner(MLP(3), loss=loss) for loss in losses]
    first, second = map(openml.extensions.get_extension_by_model(LEARNER).model_to_flow, learners)
    assert first.parameters["loss"] != second.parameters["loss"]


def test_a_learner_for_the_other_kind_of_task_is_refused(table_task):
    with pytest.raises(ValueError, match=r"Supervised Classification.*task='regression'"):
        run_and_publish(dataclasses.replace(LEARNER, task="regression"), table_task)


def test_a_reload_registers_nothing_twice(openml):
    importlib.reload(sys.modules["flax_extra.openml"])
    assert openml.extensions.get_extension_by_model(LEARNER).is_estimator(LEARNER)
