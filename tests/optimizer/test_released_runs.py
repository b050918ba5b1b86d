"""Runs that the release b304279 stored at step 3, and the kernels that it reached at step 6."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from flax import linen as nn

from flax_extra.checkpoint import CheckpointFileReader
from flax_extra.metrics import mean_squared_error
from flax_extra.optimizer import auto_singd, singd
from flax_extra.training import TrainLoop, TrainTask

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
KERNELS = {
    "singd": [[1.0999311, 0.0734950], [-0.1560230, 0.5973207], [-0.0172432, 0.0454006]],
    "auto_singd": [[0.5966428, 0.0336126], [-0.2181590, 0.9886922], [-0.1312367, -0.1069420]],
}


def resumed(name, optimizer, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "released_runs" / name, tmp_path / name)
    model = nn.Dense(2)
    task = TrainTask(model.apply, optimizer, mean_squared_error, [(X, X[:, :2])])
    reader = CheckpointFileReader(folder, model.init)
    run = list(TrainLoop(reader, task, 0, n_steps=6, devices=1, stdout=False))
    assert [checkpoint.step for checkpoint in run] == [4, 5, 6]
    return run[-1].model_params["kernel"]


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("singd", singd(0.05, update_every=2, normalize_lr_cov=False)),
        ("auto_singd", auto_singd(0.05)),
    ],
)
def test_a_run_ends_where_the_release_did(name, optimizer, tmp_path):
    np.testing.assert_allclose(resumed(name, optimizer, tmp_path), KERNELS[name], atol=1e-5)


def test_a_run_resumes_with_the_script_that_wrote_it(tmp_path):
    # One refresh is left, and the bound changes the factors by less than `lr_cov` in it.
    kernel = resumed("singd", singd(0.05, update_every=2), tmp_path)
    np.testing.assert_allclose(kernel, KERNELS["singd"], atol=5e-3)
