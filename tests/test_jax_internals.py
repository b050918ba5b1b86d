"""A JAX that has moved its private names costs only the features that need them."""

import jax
import numpy as np
import optax
import pytest

from flax_extra.metrics import mean_squared_error
from flax_extra.training import TrainLoop, TrainTask


def test_loops_share_no_program_whose_constants_cannot_be_read(monkeypatch):
    class WithoutPrivateNames:
        def __init__(self, lowered):
            self.lowered = lowered

        def __getattr__(self, name):
            if name.startswith("_"):
                refused.append(name)
                raise AttributeError(name)
            return getattr(self.lowered, name)

    refused, lower = [], jax.stages.Traced.lower
    monkeypatch.setattr(
        jax.stages.Traced, "lower", lambda *args, **kw: WithoutPrivateNames(lower(*args, **kw))
    )
    for shift in (1.0, 2.0):
        constant, ones = np.full((4, 1), shift, np.float32), np.ones((4, 1), np.float32)

        def apply(variables, x, constant=constant):
            return x * variables["params"]["w"] + constant

        task = TrainTask(apply, optax.sgd(0.1), mean_squared_error, [(ones, 0 * ones)])
        variables = {"params": {"w": np.zeros(1, np.float32)}}
        [last] = TrainLoop(variables, task, jax.random.key(0), n_steps=1, stdout=False)
        assert last.model_params["w"][0] == pytest.approx(-0.2 * shift)
    assert refused
