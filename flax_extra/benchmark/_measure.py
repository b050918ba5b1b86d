"""Compiles and times a model's forward pass and its training step."""

import itertools
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from flax_extra._internal.batch import Batch
from flax_extra._internal.checks import whole_number
from flax_extra._runtime.memory import bytes_per_device, explaining_exhaustion
from flax_extra.benchmark import _fit
from flax_extra.benchmark._flops import count_flops, flops_of, without_tuned_paths
from flax_extra.benchmark._measurement import Measurement
from flax_extra.benchmark._memory import ADVICE, check_memory
from flax_extra.data import as_batch
from flax_extra.precision import Policy, allowing_fused_attention, as_policy
from flax_extra.sharding import Placement
from flax_extra.step import Forward, Modes, modes
from flax_extra.training import TrainLoop, TrainTask
from flax_extra.typing import Apply, Devices, PyTree, Variables

# The first run loads the program, and the second finds the allocator settled.
_N_WARM_UPS = 2


def measure(
    model: object,
    inputs: PyTree,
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
        devices: A list of devices, how many, or a mesh, to share the batch. By default all. On a
            mesh, annotated parameters are split as `TrainLoop` splits them.

    Raises:
        ValueError: If the inputs do not fit the model, or the work does not fit the memory.

    Examples:
        >>> import numpy as np
        >>> from flax import linen as nn
        >>> result = measure(nn.Dense(10), np.ones((32, 64)), n_runs=3)
        >>> result.n_params, len(result.full_runs)
        (650, 3)
    """
    n_runs = whole_number("n_runs", n_runs)
    functions = modes(model)
    batch = _batch_without_targets(inputs)
    with jax.set_mesh(None):  # A key made under Explicit axes would be refused under Auto ones.
        key = jax.random.key(0)
    forward = Forward(functions.train_apply, as_policy(precision), None, mutable=True)
    placement = Placement(devices, "jit", "batch")
    with allowing_fused_attention(as_policy(precision)):
        placement.first_traced(lambda: _check_fit(functions, forward, key, batch, placement))

    def loop_of(apply: Apply, batch: Batch) -> TrainLoop:
        chosen = optax.sgd(1e-3) if optimizer is None else optimizer
        task = TrainTask(
            apply, chosen, _stand_in_loss, itertools.repeat(batch), precision=precision
        )
        return TrainLoop(
            functions.init,
            task,
            key,
            mutable_collections=True,
            devices=devices,
            stdout=False,
            donate_checkpoints=True,
            memory_limit=sys.maxsize,  # What is measured is the plain step, never one with remat.
        )

    with explaining_exhaustion(f"the full path does not fit in memory: {ADVICE}", ValueError):
        # On the devices once and for all, so that no run pays for a transfer.
        batch = placement.put_batch(jax.tree.map(jnp.asarray, batch))
        plain = without_tuned_paths(functions.train_apply)
        flops = flops_of(loop_of(plain, batch).trace_step().jaxpr)
        loop = loop_of(functions.train_apply, batch)
        compile_seconds, temp_bytes = _compiled_step(loop, placement)
        full_runs = [loop.next_step().elapsed_time for _ in range(_N_WARM_UPS + n_runs - 1)]
        last = loop.next_step()

        @jax.jit
        def forward_pass(variables: Variables, batch: Batch) -> PyTree:
            return forward(variables, batch.inputs, key)

        with placement.scope():
            forward_runs = _timed(lambda: forward_pass(last.variables, batch), n_runs)
            forward_flops = count_flops(forward_pass, last.variables, batch)
    return Measurement(
        forward_runs=forward_runs,
        full_runs=(*full_runs[_N_WARM_UPS:], last.elapsed_time),
        compile_seconds=compile_seconds,
        temp_bytes=temp_bytes,
        forward_flops=forward_flops,
        flops=flops,
        n_params=sum(leaf.size for leaf in jax.tree.leaves(last.model_params)),
        batch_size=batch.n_rows,
        device=placement.devices[0].device_kind,
        n_devices=len(placement.devices),
        state_bytes=bytes_per_device((last.variables, last.optimizer_state)),
        batch_bytes=bytes_per_device(batch),
    )


def _compiled_step(loop: TrainLoop, placement: Placement) -> tuple[float, int]:
    """Returns the seconds to compile and the temporary bytes, or raises if the step cannot fit."""
    started = time.perf_counter()
    with placement.scope():
        usage: PyTree = loop.trace_step().lower().compile().memory_analysis()
    seconds = time.perf_counter() - started
    n_sharing = len(placement.devices) if placement.is_cpu else 1
    needed = (usage.argument_size_in_bytes + usage.temp_size_in_bytes) * n_sharing
    check_memory("the full path", needed, placement.devices[0].platform)
    return seconds, usage.temp_size_in_bytes


def _timed(run: Callable[[], PyTree], n_runs: int) -> tuple[float, ...]:
    seconds = []
    for _ in range(_N_WARM_UPS + n_runs):
        started = time.perf_counter()
        jax.block_until_ready(run())
        seconds.append(time.perf_counter() - started)
    return tuple(seconds[_N_WARM_UPS:])


def _stand_in_loss(*outputs: PyTree) -> jax.Array:
    """Its slope is bounded, so that repeated steps on one batch stay finite."""
    terms = [optax.huber_loss(x.real.astype(jnp.float32), 1.0).mean() for x in _floating(outputs)]
    return jnp.stack(terms).sum()


def _floating(tree: PyTree) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def _batch_without_targets(inputs: PyTree) -> Batch:
    batch = as_batch((inputs, ()), 1)
    if not batch.n_rows:
        raise ValueError("inputs have 0 rows: give at least one example")
    return batch


def _check_fit(
    functions: Modes, forward: Forward, key: jax.Array, batch: Batch, placement: Placement
) -> None:
    """Runs the model on shapes alone, which allocates nothing."""
    with _fit.explaining_misfit(batch):
        variables = jax.eval_shape(functions.init, {"params": key, "dropout": key}, *batch.inputs)
        outputs, _ = jax.eval_shape(forward, variables, batch.inputs, key)
        _fit.check_not_empty("an array", (outputs, variables.get("params")))
    params = jax.tree.leaves(variables.get("params"))
    if not (params and _floating(outputs)):
        raise ValueError("the model has no backward pass: it needs parameters and floating outputs")
    n_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in params)
    if placement.may_split_weights and not placement.is_cpu:  # A CPU's devices share one memory.
        n_bytes //= len(placement.devices)
    check_memory("the model", n_bytes, placement.devices[0].platform)
