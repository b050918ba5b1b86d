"""Runs that the release b304279 stored at step 3, and the kernel that `singd` reached at step 6."""

import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import linen as nn

from flax_extra.checkpoint import CheckpointFileReader
from flax_extra.metrics import mean_squared_error
from flax_extra.optimizer import auto_singd, average_weights, singd
from flax_extra.training import TrainLoop, TrainTask

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
MODEL = nn.Dense(2)
KERNEL = [[1.0999311, 0.0734950], [-0.1560230, 0.5973207], [-0.0172432, 0.0454006]]


def copied(name, tmp_path):
    return shutil.copytree(Path(__file__).parent / "released_runs" / name, tmp_path / name)


def resumed(init, optimizer, apply=MODEL.apply):
    task = TrainTask(apply, optimizer, mean_squared_error, [(X, X[:, :2])])
    run = list(TrainLoop(init, task, 0, n_steps=6, devices=1, stdout=False))
    assert [checkpoint.step for checkpoint in run] == [4, 5, 6]
    return run


@pytest.mark.parametrize("options", [{}, {"normalize_lr_cov": False}])
def test_a_run_ends_where_the_release_did(options, tmp_path):
    reader = CheckpointFileReader(copied("singd", tmp_path), MODEL.init)
    *_, last = resumed(reader, singd(0.05, update_every=2, **options))
    np.testing.assert_allclose(last.model_params["kernel"], KERNEL, atol=1e-5)


def test_auto_singd_goes_on_with_adams_moments_and_new_factors(tmp_path):
    reader = CheckpointFileReader(copied("auto_singd", tmp_path), MODEL.init)
    stored = reader.read()
    first, _, last = resumed(reader, auto_singd(0.05))

    weights = stored.model_params
    errors = (X @ weights["kernel"] + weights["bias"] - X[:, :2]) / len(X)
    grads = {"kernel": X.T @ errors, "bias": errors.sum(0)}
    grad = grads["kernel"] / max(1, optax.tree.norm(grads))
    before, after = stored.optimizer_state[0], first.optimizer_state[0]
    mu = 0.85 * before.mu["kernel"] + 0.15 * grad
    np.testing.assert_allclose(after.mu["kernel"], mu, atol=1e-6)
    assert (after.n_steps, after.singd.count) == (4, 1)
    assert last.loss < first.loss < stored.loss


@pytest.mark.slow
@pytest.mark.parametrize("from_memory", [False, True])
def test_weights_that_the_release_left_to_adamw_are_now_preconditioned(from_memory, tmp_path):
    def apply(variables, x):
        return x @ variables["params"]["w"].T + variables["params"]["b"]

    variables = {"params": {"w": np.ones((2, 3), np.float32), "b": np.zeros(2, np.float32)}}
    reader = CheckpointFileReader(copied("auto_singd_plain", tmp_path), variables)
    optimizer = average_weights(auto_singd(optax.linear_schedule(0.05, 0.01, 6)))
    first, _, last = resumed(reader.read() if from_memory else reader, optimizer, apply)
    assert optax.tree.get(last.optimizer_state, "singd").factors["w"].factors.any()
    assert last.loss < first.loss < reader.read().loss
