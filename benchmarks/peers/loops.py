"""The training loops that the rows share. Each turn is one pass over a list of NumPy batches."""

import jax
import numpy as np
import optax

from benchmarks.peers.race import Turn
from flax_extra.training import TrainLoop, TrainTask


def random_batches(n_batches, shape, n_classes=10):
    random = np.random.default_rng(0)
    return [
        (
            random.standard_normal(shape, np.float32),
            random.integers(0, n_classes, shape[0], np.int32),
        )
        for _ in range(n_batches)
    ]


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def train_loop(model, optimizer, batches, *, apply=None, n_micro_batches=1, remat=None, **options):
    """`TrainLoop`, with a checkpoint at the end of each turn."""
    apply = apply or model.apply
    task = TrainTask(
        apply, optimizer, cross_entropy, batches, n_micro_batches=n_micro_batches, remat=remat
    )
    options |= {"n_steps": 10**9, "n_steps_per_checkpoint": len(batches), "stdout": False}
    loop = TrainLoop(model.init, task, jax.random.key(0), devices=1, **options)
    next(loop)  # The first interval is a single step.
    return Turn(lambda: next(loop), len(batches))


def initial_state(model, optimizer, x):
    params = jax.jit(model.init)(jax.random.key(0), x)["params"]
    return params, optimizer.init(params)


def gradient_of(model):
    def loss(params, x, y):
        return cross_entropy(model.apply({"params": params}, x), y)

    return jax.value_and_grad(loss)


def step_of(gradient, optimizer):
    def step(state, batch):
        params, optimizer_state = state
        loss, grads = gradient(params, *batch)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), loss

    return step


def tuned_loop(model, optimizer, batches, gradient=None):
    """What an expert writes: one compiled step, donated buffers, and nothing read back."""
    step = jax.jit(step_of(gradient or gradient_of(model), optimizer), donate_argnums=0)
    state = initial_state(model, optimizer, batches[0][0])
    memory = step.lower(state, batches[0]).compile().memory_analysis()

    def run():
        nonlocal state
        for batch in batches:
            state, _ = step(state, batch)
        jax.block_until_ready(state)

    return Turn(run, len(batches), memory.temp_size_in_bytes)


def torch_loop(model, optimizers, batches):
    """PyTorch's usual eager loop. The model returns logits on its last axis."""
    import torch

    device = torch_device()
    tensors = [(torch.from_numpy(x), torch.from_numpy(y).long()) for x, y in batches]

    def run():
        for x, y in tensors:
            model.zero_grad()
            logits = model(x.to(device)).flatten(0, -2)
            loss = torch.nn.functional.cross_entropy(logits, y.to(device).flatten())
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
        if not loss.isfinite():  # Reading it also waits for the device.
            raise FloatingPointError("the peer diverged, so its time would mean nothing")

    return Turn(run, len(batches))


def torch_device():
    """The kind of device that JAX uses."""
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def channels_first(batches):
    return [(np.ascontiguousarray(x.transpose(0, 3, 1, 2)), y) for x, y in batches]
