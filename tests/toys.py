"""Small models, data and a hand-written loop, shared by the tests of the loops."""

import dataclasses
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from flax_extra.training import TrainLoop, TrainTask
from tests.environment import with_cpu_devices

ROOT = Path(__file__).parent.parent
KEY = np.zeros(
    2, np.uint32
)  # Key 0, made without starting JAX, which a distributed worker must not.
LINEAR = nn.Dense(2)


class Net(nn.Module):
    dropout: float = 0.0
    batch_norm: bool = False
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x, train=True):
        x = nn.Dense(8, use_bias=not self.batch_norm)(x)
        if self.batch_norm:
            x = nn.BatchNorm(not train, momentum=0.9, axis_name=self.axis_name)(x)
        x = nn.Dropout(self.dropout, deterministic=not train)(nn.tanh(x))
        return nn.Dense(2)(x)


def mse(outputs, targets):
    return jnp.mean((outputs - targets) ** 2)


def arrays(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, 3)).astype(np.float32)
    return x, np.tanh(x[:, :2] * x[:, 1:])


def batches(*sizes):
    return [arrays(size, seed) for seed, size in enumerate(sizes)]


def variables_of(model):
    return jax.jit(model.init)(KEY, arrays(2)[0])


_LINEAR_TASK = TrainTask(LINEAR.apply, optax.sgd(0.1, momentum=0.9), mse, [])


def linear_loop(data, init=LINEAR.init, **options):
    """A loop that compiles nothing after its first use, for tests of its control flow."""
    options = {"devices": 1, "stdout": False} | options
    return TrainLoop(init, dataclasses.replace(_LINEAR_TASK, data=data), KEY, **options)


def make_loop(model, data, *, init=None, optimizer=None, loss=mse, task=None, **options):
    train_task = TrainTask(model.apply, optimizer or optax.sgd(0.1), loss, data, **(task or {}))
    options = {"devices": 1, "stdout": False, "n_steps_per_checkpoint": 100} | options
    return TrainLoop(init or model.init, train_task, KEY, **options)


def last(loop):
    *_, checkpoint = loop
    return checkpoint


def by_hand(model, variables, optimizer, data, loss=mse):
    """The plain optax loop. Returns the variables, and each step's loss and gradients."""

    @jax.jit
    def step(params, state, opt_state, x, y):
        @partial(jax.value_and_grad, has_aux=True)
        def objective(params):
            outputs, new = model.apply({"params": params, **state}, x, mutable=list(state))
            return loss(outputs, y), new

        (value, state), grads = objective(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), state, opt_state, value, grads

    state = dict(variables)
    params, history = state.pop("params"), []
    opt_state = optimizer.init(params)
    for x, y in data:
        params, state, opt_state, value, grads = step(params, state, opt_state, x, y)
        history.append((float(value), grads))
    return {"params": params, **state}, history


def assert_close(found, expected, tolerance=1e-5):
    compare = partial(np.testing.assert_allclose, rtol=0, atol=tolerance, equal_nan=False)
    assert jax.tree.leaves(expected)
    jax.tree.map(compare, found, expected)


def assert_same(found, expected):
    assert_close(found, expected, tolerance=0)


def start_python(code, *arguments, n_devices=1, **options):
    """Starts a real process that can import the tests' modules."""
    environment = with_cpu_devices(n_devices) | {"PYTHONPATH": str(ROOT)}
    if n_devices > 1:  # Only a CPU's devices can be emulated.
        environment["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment, **pipes | options)


def run_python(code, *arguments, **options):
    with start_python(code, *arguments, **options) as process:
        stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
