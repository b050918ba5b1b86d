"""Measures what a first step costs, which is nearly all tracing and compilation.

    python -m benchmarks.first_step

Each figure is the CPU time from `init` to the end of the first step, in a process of its own that
has trained another model before. The model is a stack of small dense layers, with Adam.
"""

import argparse
import subprocess
import sys
import time

import jax
import numpy as np
import optax
from flax import linen as nn

from benchmarks.machine import describe_machine
from flax_extra.metrics import mean_squared_error
from flax_extra.training import TrainLoop, TrainTask


class Stack(nn.Module):
    n_arrays: int

    @nn.compact
    def __call__(self, x):
        for index in range(0, self.n_arrays, 2):
            layer = nn.Dense(x.shape[-1], use_bias=index + 1 < self.n_arrays)
            x = x + 0.1 * nn.tanh(layer(x))
        return x


def ours(model, x, optimizer):
    task = TrainTask(model.apply, optimizer, mean_squared_error, [(x, x)])
    next(TrainLoop(model.init, task, 0, devices=1, stdout=False))


def by_hand(model, x, optimizer):
    @jax.jit
    def step(params, state, x):
        grads = jax.grad(lambda params: ((model.apply(params, x) - x) ** 2).mean())(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = model.init(jax.random.key(0), x)
    jax.block_until_ready(step(params, optimizer.init(params), x))


def seconds_here(loop, n_arrays):
    loop(Stack(1), np.ones((2, 3), np.float32), optax.adam(1e-3))
    started = time.process_time()
    loop(Stack(n_arrays), np.ones((8, 16), np.float32), optax.adam(1e-3))
    return time.process_time() - started


def seconds(loop, n_arrays):
    command = [sys.executable, "-m", "benchmarks.first_step", "--one", loop, str(n_arrays)]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compilations_at_another_rate():
    x = np.ones((8, 16), np.float32)
    ours(Stack(5), x, optax.inject_hyperparams(optax.adam)(1e-3))
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    ours(Stack(5), x, optax.inject_hyperparams(optax.adam)(3e-3))
    return sum(name.endswith("backend_compile_duration") for name in events)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arrays", type=int, default=400, help="the large model's arrays")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        name, n_arrays = options.one
        print(seconds_here(ours if name == "TrainLoop" else by_hand, int(n_arrays)))
        return
    print(f"{describe_machine()}\n\n| Loop | 5 arrays | {options.arrays} arrays | Ratio |")
    print("|---|---|---|---|")
    for name in ("TrainLoop", "By hand"):
        few = seconds(name, 5)
        many = seconds(name, options.arrays)
        print(f"| {name} | {few:.2f} s | {many:.2f} s | {many / few:.1f}x |", flush=True)
    print(
        f"\nA second run at another injected rate: {compilations_at_another_rate()} compilations."
    )


if __name__ == "__main__":
    main()
