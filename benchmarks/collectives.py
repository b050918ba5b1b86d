"""Counts the bytes that one "fsdp" step's collectives carry, beside a step written by hand.

    python -m benchmarks.collectives

The counts come from the compiled programs, so nothing runs and nothing is timed. The model is a
small transformer whose vocabulary the devices do not divide.
"""

import argparse
import math
import re

import jax
import numpy as np
import optax
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.machine import describe_machine
from flax_extra.model import GPT2
from flax_extra.training import TrainLoop, TrainTask

OPTIMIZER = optax.adamw(1e-3)
N_DEVICES = 4
_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)
_ARRAY = re.compile(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


def collective_bytes(compiled):
    """Adds up the results of all collectives, as one device gets them."""
    results = " ".join(_COLLECTIVE.findall(compiled.as_text()))
    return sum(
        int(bits or 8) // 8 * math.prod(int(length) for length in shape.split(",") if length)
        for bits, shape in _ARRAY.findall(results)
    )


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def shapes_of(model, tokens):
    return nn.unbox(jax.eval_shape(model.init, jax.random.key(0), tokens))


def ours(model, tokens):
    variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes_of(model, tokens))
    task = TrainTask(model.apply, OPTIMIZER, cross_entropy, [(tokens, tokens)])
    loop = TrainLoop(variables, task, 0, devices=N_DEVICES, strategy="fsdp", stdout=False)
    return collective_bytes(loop.trace_step().lower().compile())


def by_hand(model, tokens):
    """Splits each array along its longest axis that divides, and gathers weights for the loss."""
    mesh = Mesh(jax.devices()[:N_DEVICES], ("batch",))

    def sharding(*spec):
        return NamedSharding(mesh, PartitionSpec(*spec))

    def split(array):
        axes = [axis for axis, length in enumerate(array.shape) if length % N_DEVICES == 0]
        longest = max(axes, key=array.shape.__getitem__, default=None)
        return sharding(*["batch" if axis == longest else None for axis in range(array.ndim)])

    def loss_of(params, tokens):
        whole = jax.lax.with_sharding_constraint(params, sharding())
        return cross_entropy(model.apply({"params": whole}, tokens), tokens)

    def step(state, tokens):
        loss, grads = jax.value_and_grad(loss_of)(state[0], tokens)
        updates, moments = OPTIMIZER.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), loss

    params = shapes_of(model, tokens)["params"]
    state = params, jax.eval_shape(OPTIMIZER.init, params)
    shardings = jax.tree.map(split, state)
    jitted = jax.jit(
        step, in_shardings=(shardings, sharding("batch")), out_shardings=(shardings, sharding())
    )
    return collective_bytes(jitted.lower(state, tokens).compile())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 30, 128])
    sizes = parser.parse_args().batch_sizes
    jax.config.update("jax_num_cpu_devices", N_DEVICES)
    model = GPT2(vocab_size=1001, d_model=128, n_layers=2, n_heads=4, max_length=64)
    weights = jax.tree.leaves(shapes_of(model, np.zeros((1, 64), np.int32)))
    print(f"{describe_machine()}\nWeights: {sum(4 * x.size for x in weights) / 2**20:.2f} MiB\n")
    print("| Batch | flax_extra | By hand | Ratio |\n|---|---|---|---|")
    for size in sizes:
        found = ours(model, np.zeros((size, 64), np.int32))
        # The step by hand takes only a batch that the devices divide, so it is padded.
        wanted = by_hand(model, np.zeros((size + -size % N_DEVICES, 64), np.int32))
        figures = f"{found / 2**20:.2f} MiB | {wanted / 2**20:.2f} MiB | {found / wanted:.3f}"
        print(f"| {size} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
