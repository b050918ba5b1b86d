"""What earlier releases stored opens whole."""

import dataclasses
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from flax_extra.cross_validation import cross_validate
from tests.cross_validation.released import SETUPS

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


@pytest.mark.parametrize("name", SETUPS)
def test_a_fitted_learner_predicts_as_it_did(name):
    learner, x, _ = SETUPS[name]
    folder = STORED / "b304279" / "fitted" / name
    fitted = learner.load(folder)
    predict = fitted.predict if fitted.classes is None else fitted.predict_proba
    # One rounding of a bfloat16 is 0.4% of it, and may go the other way on another processor.
    margin = 1e-5 if learner.precision is None else 2e-2
    np.testing.assert_allclose(predict(x), np.load(folder / "predicted.npy"), atol=margin)
