"""What earlier releases stored opens whole."""

import dataclasses
import json
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from flax_extra.cross_validation import Learner, cross_validate
from tests.cross_validation.released import SETUPS, two_layers

STORED = Path(__file__).parent / "stored"
RELEASES = ["ac72fe7", "b304279"]


def copy_of_folds(release, name, tmp_path):
    source = STORED / release / f"jax_{jax.__version__}" / name
    if not source.exists():
        pytest.skip("no release stored folds with this version of JAX")
    return shutil.copytree(source, tmp_path / "folds")


def run_and_watch(name, folder, **changes):
    """Returns the result, and the folds that were trained for it."""
    learner, x, y = SETUPS[name]
    trained = set()
    learner = dataclasses.replace(learner, on_step=lambda step: trained.add(step.fold), **changes)
    return cross_validate(learner, x, y, 2, output_dir=folder), trained


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.parametrize("release", RELEASES)
def test_folds_open_without_training(release, name, tmp_path):
    folder = copy_of_folds(release, name, tmp_path)
    stored = [np.load(path)["outputs"] for path in sorted(folder.glob("*.npz"))]
    result, trained = run_and_watch(name, folder)
    assert trained == set()
    for fold, outputs in zip(result.folds, stored, strict=True):
        if result.classes is None:
            np.testing.assert_array_equal(fold.predictions, outputs)
        else:
            chosen = outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).astype(int)
            np.testing.assert_array_equal(fold.predictions, result.classes[chosen])


@pytest.mark.parametrize("release", RELEASES)
def test_an_unfinished_folder_goes_on_with_the_same_results(release, tmp_path):
    folder = copy_of_folds(release, "numbers", tmp_path)
    lost = np.load(folder / "repeat_0_fold_1.npz")["outputs"]
    (folder / "repeat_0_fold_1.npz").unlink()
    result, trained = run_and_watch("numbers", folder)
    assert trained == {1}
    np.testing.assert_allclose(result.folds[1].predictions, lost, atol=1e-5)
    assert run_and_watch("numbers", folder)[1] == set()


@pytest.mark.parametrize("release", RELEASES)
def test_the_least_change_to_an_optax_optimizer_is_refused(release, tmp_path):
    folder = copy_of_folds(release, "numbers", tmp_path)
    with pytest.raises(ValueError, match="with changed optimizer"):
        run_and_watch("numbers", folder, optimizer=optax.sgd(0.100001))


def test_folds_of_another_loss_are_set_aside(tmp_path):
    def loss(outputs, y):
        return optax.huber_loss(outputs, y, delta=0.1).mean()

    folder = copy_of_folds("b304279", "numbers", tmp_path)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.warns(UserWarning, match="their loss cannot be shown.*earlier_1"):
        result, trained = run_and_watch("numbers", folder, loss=loss)
    assert trained == {0, 1}
    fresh, _ = run_and_watch("numbers", None, loss=loss)
    np.testing.assert_array_equal(result.predictions, fresh.predictions)
    assert {path.name: path.read_bytes() for path in (folder / "earlier_1").iterdir()} == before
    assert run_and_watch("numbers", folder, loss=loss)[1] == set()


def test_a_folder_that_b304279_continued_with_another_loss_is_set_aside(tmp_path):
    folder = copy_of_folds("b304279", "numbers", tmp_path)
    setup = json.loads((folder / "setup.json").read_text())
    setup["verified"]["loss"] = "0" * 64
    (folder / "setup.json").write_text(json.dumps(setup))
    with pytest.warns(UserWarning, match="their loss cannot be shown"):
        assert run_and_watch("numbers", folder)[1] == {0, 1}


@pytest.mark.parametrize("name", SETUPS)
def test_a_fitted_learner_predicts_as_it_did(name):
    learner, x, _ = SETUPS[name]
    folder = STORED / "b304279" / "fitted" / name
    fitted = learner.load(folder)
    predict = fitted.predict if fitted.classes is None else fitted.predict_proba
    # One rounding of a bfloat16 is 0.4% of it, and may go the other way on another processor.
    margin = 1e-5 if learner.precision is None else 2e-2
    np.testing.assert_allclose(predict(x), np.load(folder / "predicted.npy"), atol=margin)


def test_a_fitted_learner_needs_its_activation_but_not_its_precision():
    folder = STORED / "b304279" / "fitted"
    with pytest.raises(ValueError, match="gives other outputs"):
        Learner(two_layers(nn.leaky_relu)).load(folder / "numbers")
    predictions = Learner(two_layers(nn.relu)).load(folder / "polars").predict(SETUPS["polars"][1])
    np.testing.assert_allclose(predictions, np.load(folder / "polars/predicted.npy"), atol=0.05)
