import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import flax_extra
from flax_extra.cross_validation import Learner, cross_validate
from flax_extra.optimizer import singd
from tests.cross_validation.models import MLP, blobs

VALUES, Y = blobs()
X = pd.DataFrame(VALUES).assign(kind=np.array(["p", "q"])[Y % 2])
LEARNER = Learner(MLP(3), optax.adam(optax.linear_schedule(1e-2, 1e-3, 50)), batch_size=8)

_STOPPED_IN_FOLD_1 = """
import os, signal, sys
from tests.cross_validation.test_resume import run

def stop(progress):
    if (progress.fold, progress.step) == (1, 2):
        os.kill(os.getpid(), signal.SIGTERM)

run(sys.argv[1], on_step=stop)
"""


def run(output_dir, x=X, y=Y, splits=3, **changes):
    learner = dataclasses.replace(LEARNER, **changes)
    return cross_validate(learner, x, y, splits, output_dir=output_dir)


def run_and_watch(output_dir, **changes):
    folds = set()
    return run(output_dir, on_step=lambda progress: folds.add(progress.fold), **changes), folds


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, run(folder)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


@pytest.mark.slow
def test_another_process_goes_on_at_the_unfinished_fold(finished, tmp_path):
    command = [sys.executable, "-c", _STOPPED_IN_FOLD_1, str(tmp_path)]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == 143
    result, trained = run_and_watch(tmp_path)
    assert trained == {1, 2}
    np.testing.assert_array_equal(result.probabilities, finished[1].probabilities)


def test_a_new_metric_is_scored_without_training(folder, finished):
    result, trained = run_and_watch(folder, metrics={"rows": lambda logits, y: len(y)})
    assert trained == set()
    assert result.scores["rows"].tolist() == [[20, 20, 20]]
    np.testing.assert_array_equal(result.scores["loss"], finished[1].scores["loss"])


def test_damaged_and_misplaced_folds_are_trained_again(folder, finished):
    first, second, third = sorted(folder.glob("*.npz"))
    content = bytearray(first.read_bytes())
    content[300] ^= 1
    first.write_bytes(content)
    shutil.copy(second, third)
    with pytest.warns(UserWarning, match="training that fold again"):
        result, trained = run_and_watch(folder)
    assert trained == {0, 2}
    np.testing.assert_array_equal(result.probabilities, finished[1].probabilities)


class _OtherActivation(MLP):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.n_outputs)(nn.tanh(nn.Dense(self.width)(x)))


@pytest.mark.parametrize(
    "change",
    [
        {"x": X.replace({"kind": {"p": "z"}})},
        {"y": Y + 1},
        {"splits": 4},
        {"n_epochs": 11},
        {"seed": 1},
        {"model": _OtherActivation(3)},
        {"optimizer": optax.adam(optax.linear_schedule(1e-2, 1.0001e-3, 50))},
        {"loss": lambda logits, y: logits.mean()},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_setup_is_refused_and_nothing_is_lost(folder, change):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ValueError, match=rf"different set-up, with changed {next(iter(change))}"):
        run(folder, **change)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def _squared_error(outputs, y):
    return jnp.square(outputs - y).mean()


def _weighted_by(weights):
    return lambda outputs, y: _squared_error(outputs * weights[y.astype(int)], y)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (None, _squared_error),
        (lambda z, y: (z * z).mean(), lambda z, y: (z * jax.lax.stop_gradient(z)).mean()),
        (_weighted_by(jnp.ones(5000)), _weighted_by(jnp.ones(5000).at[2].set(2))),
    ],
    ids=["units", "gradient", "constant"],
)
def test_a_loss_that_looks_the_same_but_trains_differently_is_refused(first, second, tmp_path):
    options = {"model": nn.Dense(1), "task": "regression", "n_epochs": 1, "splits": 2}
    run(tmp_path, loss=first, **options)
    with pytest.raises(ValueError, match="with changed loss"):
        run(tmp_path, loss=second, **options)


def test_stored_files_hold_no_path_or_text_of_a_closure(tmp_path):
    settings = {"scale": 2.0, "key": "not-for-the-public", "folder": str(tmp_path)}

    def loss(logits, y):
        return settings["scale"] * jnp.square(logits[:, 0] - y).mean()

    run(tmp_path, loss=loss, n_epochs=1)
    dataclasses.replace(LEARNER, loss=loss, n_epochs=1).fit(X, Y).save(tmp_path)
    contents = [path.read_bytes() for path in tmp_path.iterdir()]
    assert len(contents) == 5
    for private in settings["key"], str(tmp_path), str(Path(__file__).parents[2]), sys.prefix:
        for encoding in "utf-8", "utf-32-le":
            assert not any(private.encode(encoding) in content for content in contents)


def test_folds_of_an_unknown_setup_are_refused(folder):
    (folder / "setup.json").write_text("{")
    with pytest.raises(ValueError, match=r"setup\.json is missing or damaged"):
        run(folder)


@pytest.mark.slow
def test_after_an_upgrade_only_doubtful_folds_are_trained_again(tmp_path, monkeypatch):
    def options(rate):
        return {"model": nn.Dense(3), "optimizer": singd(rate), "n_epochs": 2, "splits": 2}

    whole = run(tmp_path, **options(0.05))
    with pytest.raises(ValueError, match="with changed optimizer"):
        run(tmp_path, **options(0.0500001))
    monkeypatch.setattr(flax_extra, "__version__", "a later one")
    (tmp_path / "repeat_0_fold_1.npz").unlink()
    for missing in {1}, set():
        result, trained = run_and_watch(tmp_path, **options(0.05))
        assert trained == missing
        np.testing.assert_array_equal(result.probabilities, whole.probabilities)
    with pytest.warns(UserWarning, match="their optimizer cannot be shown"):
        assert run_and_watch(tmp_path, **options(0.051))[1] == {0, 1}
    with pytest.raises(ValueError, match="with changed optimizer"):
        run(tmp_path, **options(0.05))
    assert run_and_watch(tmp_path / "earlier_1", **options(0.05))[1] == set()


@pytest.mark.slow
def test_sharpness_aware_minimisation_can_be_stored(tmp_path):
    optimizer = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01))
    run(tmp_path, optimizer=optimizer, n_epochs=1)
    assert run_and_watch(tmp_path, optimizer=optimizer, n_epochs=1)[1] == set()


@pytest.mark.slow
def test_a_line_search_can_be_stored(tmp_path):
    x = np.random.default_rng(0).normal(size=(32, 2)).astype(np.float32)
    learner = Learner(nn.Dense(1), optax.lbfgs(), n_epochs=5)
    result = cross_validate(learner, x, x @ [1.0, -2.0], splits=2, output_dir=tmp_path)
    np.testing.assert_allclose(result.predictions[0], x @ [1.0, -2.0], atol=0.01)
