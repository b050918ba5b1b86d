"""A JAX that has moved its private names costs only the features that need them."""

import subprocess
import sys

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


WITHOUT_JAXPR_NAMES = """
import importlib, pkgutil
import flax.linen as nn, flax.nnx, jax, numpy as np, optax, orbax.checkpoint
import jax.extend.core, jax.extend.source_info_util, jax.interpreters.partial_eval

del jax.extend.core.Var, jax.extend.core.Literal, jax.extend.core.JaxprEqn
del jax.extend.source_info_util.new_name_stack, jax.interpreters.partial_eval.dce_jaxpr

import flax_extra
for module in pkgutil.iter_modules(flax_extra.__path__):
    if module.name != "__main__":
        importlib.import_module(f"flax_extra.{module.name}")

from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.metrics import cross_entropy
from flax_extra.training import TrainLoop, TrainTask

model, data = nn.Dense(2), [(np.ones((4, 3), np.float32), np.zeros(4, np.int32))]

def train(**options):
    task = TrainTask(model.apply, optax.sgd(0.1), cross_entropy, data, **options)
    return list(TrainLoop(model.init, task, 0, n_steps=2, stdout=False))

first, last = train()
evaluated = EvalLoop(EvalTask(model.apply, {"loss": cross_entropy}, data), 0)(last)
assert evaluated.metric("loss") < last.loss < first.loss
try:
    train(precision="bfloat16")
except ImportError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_plain_loop_runs_without_the_names_for_reading_jaxprs():
    command = [sys.executable, "-c", WITHOUT_JAXPR_NAMES]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert f"which JAX {jax.__version__} does not have" in result.stdout
