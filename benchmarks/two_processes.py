"""Times a short step on two processes, through the loop and by hand.

    python -m benchmarks.two_processes

It starts the two processes itself, on loopback, with one CPU device each. The hand-written loop
never meets its peer on the host: it trusts that both have a batch of one shape, and cannot stop
in step. The contenders take turns, and each ratio is the median over the rounds.
"""

import argparse
import collections
import itertools
import os
import socket
import statistics
import subprocess
import sys
import time

import jax
import numpy as np
import optax
from flax import linen as nn

from benchmarks.machine import describe_machine
from flax_extra.data import ArrayData
from flax_extra.training import TrainLoop, TrainTask

N_BATCHES, N_FEATURES = 50, 128
OPTIMIZER = optax.sgd(1e-3, momentum=0.9)


def squared_error(outputs, targets):
    return ((outputs - targets) ** 2).mean()


def by_hand(model, shares, n_steps):
    """Returns a function that trains `n_steps` more steps, and returns the parameters."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "batch")
    by_rows, replicated = (jax.NamedSharding(mesh, spec) for spec in (jax.P("batch"), jax.P()))

    def init():
        params = model.init(jax.random.key(0), np.zeros((1, N_FEATURES), np.float32))
        return params, OPTIMIZER.init(params)

    def step(state, x, y):
        params, optimizer_state = state
        loss, grads = jax.value_and_grad(lambda p: squared_error(model.apply(p, x), y))(params)
        updates, optimizer_state = OPTIMIZER.update(grads, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), loss

    state = jax.jit(init, out_shardings=replicated)()
    step, batches = jax.jit(step, donate_argnums=0), itertools.cycle(shares)

    def train():
        nonlocal state
        losses = collections.deque()
        for share in itertools.islice(batches, n_steps):
            state, loss = step(state, *jax.make_array_from_process_local_data(by_rows, share))
            losses.append(loss)
            if len(losses) > 4:  # Emulated devices deadlock if the host runs far ahead.
                losses.popleft().block_until_ready()
        return jax.block_until_ready(state[0])

    return train


def through_the_loop(model, data, n_steps):
    task = TrainTask(model.apply, OPTIMIZER, squared_error, data)
    options = {"n_steps": 10**9, "n_steps_per_checkpoint": n_steps, "stdout": False}
    loop = TrainLoop(model.init, task, jax.random.key(0), **options)
    next(loop)
    return lambda: next(loop).variables


def seconds_a_step(train, n_steps):
    started = time.perf_counter()
    train()
    return (time.perf_counter() - started) / n_steps


def race(args):
    address = f"127.0.0.1:{args.port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=args.process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    x = np.random.default_rng(0).normal(size=(N_BATCHES * args.batch_size, N_FEATURES))
    x = x.astype(np.float32)
    data = ArrayData(x, x[:, :1] * x[:, 1:2], args.batch_size)
    shares = list(ArrayData(x, x[:, :1] * x[:, 1:2], args.batch_size))
    # Between CPUs each array's all-reduce takes about a millisecond, so a short step has few.
    hidden = [part for _ in range(args.layers) for part in (nn.Dense(64, use_bias=False), nn.relu)]
    model = nn.Sequential([*hidden, nn.Dense(1, use_bias=False)])
    contenders = {
        "by hand": by_hand(model, shares, args.steps),
        "the loop, ArrayData": through_the_loop(model, data, args.steps),
        "the loop, a generator": through_the_loop(model, itertools.cycle(shares), args.steps),
    }
    rounds = [
        [seconds_a_step(train, args.steps) for train in contenders.values()]
        for _ in range(1 + args.rounds)
    ][1:]
    if args.process == 0:
        print(describe_machine())
        for index, name in enumerate(contenders):
            step = statistics.median(times[index] for times in rounds)
            ratios = [times[index] / times[0] for times in rounds]
            print(
                f"{name:22} {step * 1e3:6.2f} ms a step, ratio {statistics.median(ratios):.2f} "
                f"({min(ratios):.2f} to {max(ratios):.2f})"
            )


def start_pair():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "benchmarks.two_processes", *sys.argv[1:], f"--port={port}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    pair = [subprocess.Popen([*command, f"--process={n}"], env=environment) for n in (0, 1)]
    try:
        sys.exit(max(abs(process.wait()) for process in pair))
    finally:
        for process in pair:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=1, help="sets the length of a step")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=200, help="in each contender's turn")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--process", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    start_pair() if args.process is None else race(args)


if __name__ == "__main__":
    main()
