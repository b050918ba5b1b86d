"""Compiles and times a model's forward pass and its training step."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from flax_extra._internal.batch import Batch
from flax_extra._internal.checks import whole_number
from flax_extra._internal.jaxpr.flops import count_flops, without_tuned_paths
from flax_extra.benchmark import _fit
from flax_extra.benchmark._measurement import Measurement
from flax_extra.data import as_batch
from flax_extra.precision import Policy
from flax_extra.sharding import Placement
from flax_extra.step import Streams, explained, modes
from flax_extra.training._collections import mutable_filter
from flax_extra.training._gradients import TrainState
from flax_extra.training._program import Program, Setup
from flax_extra.training._start import fresh_state
from flax_extra.training._step import TrainStep
from flax_extra.training._task import TrainTask
from flax_extra.typing import Devices

# The first run loads the program, and the second finds the allocator settled.
_N_WARM_UPS = 2


def measure(
    model: Any,
    inputs: Any,
    *,
    n_runs: int = 10,
    optimizer: optax.GradientTransformation | None = None,
    precision: Policy | str | None = None,
    devices: Devices = None,
) -> Measurement:
    """Times a model's forward pass and its full path: forward, backward and update.

    Both run in training mode, after a warm-up, and each run waits for the device. The full path is
    `TrainLoop`'s step, on a loss that depends on every floating output. The step returns the norm
    of its gradients, so the compiler cannot drop the backward pass, whatever the optimizer.

    Args:
        model: A Linen module, or an NNX model from `flax_extra.nnx.adapt`.
        inputs: One batch: an array, a tuple of arguments, or any pytree.
        n_runs: How many times to run each of the two.
        optimizer: Any optax transformation, SINGD included. By default plain SGD.
        precision: A `Policy` or a dtype's name, as for `TrainTask`.
        devices: A list of devices, or how many, to share the batch. By default all.

    Raises:
        ValueError: If the inputs do not fit the model, or the work does not fit the memory.

    >>> import numpy as np
    >>> from flax import linen as nn
    >>> result = measure(nn.Dense(10), np.ones((32, 64)), n_runs=3)
    >>> result.n_params, len(result.full_runs)
    (650, 3)
    """
    n_runs = whole_number("n_runs", n_runs)
    init, apply, _ = modes(model)
    optimizer = optax.sgd(1e-3) if optimizer is None else optimizer
    task = TrainTask(apply, optimizer, _stand_in_loss, (), precision=precision)
    setup = Setup(task, Placement(devices, "jit", "batch"), Streams(), mutable_filter(True), 1)
    batch, key = _as_batch(inputs), jax.random.key(0)
    _check_fit(setup, init, key, batch)
    with _fit.explaining_exhaustion(), explained("apply"):
        # On the devices once and for all, so that no run pays for a transfer.
        batch = setup.placement.put_batch(jax.tree.map(jnp.asarray, batch))
        state = fresh_state(setup, init, key, batch.inputs)
        return _measured(setup, state, key, batch, n_runs)


def _measured(
    setup: Setup, state: TrainState, key: jax.Array, batch: Batch, n_runs: int
) -> Measurement:
    devices = setup.placement.layout.devices
    program = Program.of(setup, state, key)
    carry = jax.tree.leaves(state), program.clock(0, key), program.empty_tally
    started = time.perf_counter()
    step = program.advance.lower(*carry, batch).compile()
    compile_seconds = time.perf_counter() - started
    memory: Any = step.memory_analysis()
    n_sharing = len(devices) if setup.placement.is_cpu else 1
    needed = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) * n_sharing
    _fit.check_memory("the full path", needed, devices[0])

    @jax.jit
    def forward(state: TrainState, key: jax.Array, batch: Batch) -> Any:
        return setup.forward({"params": state.params, **state.model_state}, batch.inputs, key)

    return Measurement(
        compile_seconds=compile_seconds,
        temp_bytes=memory.temp_size_in_bytes,
        forward_flops=count_flops(forward, state, key, batch),
        flops=count_flops(_plain_step(setup), state, key, batch),
        n_params=sum(leaf.size for leaf in jax.tree.leaves(state.params)),
        batch_size=batch.n_rows,
        device=devices[0].device_kind,
        n_devices=len(devices),
        forward_runs=_timed(lambda _: forward(state, key, batch), None, n_runs),
        # Last, since the step consumes the state.
        full_runs=_timed(lambda carry: step(*carry, batch), carry, n_runs),
    )


def _timed(run: Callable[[Any], Any], carry: Any, n_runs: int) -> tuple[float, ...]:
    """Feeds each run the result of the one before, and returns the seconds of each."""
    seconds = []
    for _ in range(_N_WARM_UPS + n_runs):
        started = time.perf_counter()
        carry = jax.block_until_ready(run(carry))
        seconds.append(time.perf_counter() - started)
    return tuple(seconds[_N_WARM_UPS:])


def _stand_in_loss(*outputs: Any) -> jax.Array:
    """Its slope is bounded, so that repeated steps on one batch stay finite."""
    terms = [optax.huber_loss(x.real.astype(jnp.float32), 1.0).mean() for x in _floating(outputs)]
    return jnp.stack(terms).sum()


def _floating(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def _as_batch(inputs: Any) -> Batch:
    batch = as_batch((inputs, ()), 1)
    if not batch.n_rows:
        raise ValueError("inputs have 0 rows: give at least one example")
    return batch


def _check_fit(setup: Setup, init: Callable[..., Any], key: jax.Array, batch: Batch) -> None:
    """Runs the model on shapes alone, which allocates nothing."""
    with _fit.explaining_misfit(batch):
        variables = jax.eval_shape(init, {"params": key, "dropout": key}, *batch.inputs)
        outputs, _ = jax.eval_shape(setup.forward, variables, batch.inputs, key)
        _fit.check_not_empty("an array", (outputs, variables.get("params")))
    params = jax.tree.leaves(variables.get("params"))
    if not (params and _floating(outputs)):
        raise ValueError("the model has no backward pass: it needs parameters and floating outputs")
    n_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in params)
    _fit.check_memory("the model", n_bytes, setup.placement.layout.devices[0])


def _plain_step(setup: Setup) -> TrainStep:
    task = dataclasses.replace(setup.task, apply=without_tuned_paths(setup.task.apply))
    return TrainStep(task, dataclasses.replace(setup, task=task).forward, setup.placement)
