"""Measures peak resident memory with a 1 GB Adam state, beside a loop written by hand.

    python -m benchmarks.memory

Each contender has a process of its own, on one CPU device. Its figure is the peak less the
baseline, which is the peak after the same work on a tiny model. The loop by hand saves nothing.
"""

import argparse
import resource
import subprocess
import sys
import tempfile

import jax
import numpy as np
import optax
from flax import linen as nn

from benchmarks.machine import describe_machine
from benchmarks.peers import loops
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.training import TrainLoop, TrainTask

OPTIMIZER, N_LAYERS = optax.adam(1e-4), 8


def by_hand(model, batch, _folder):
    state = jax.jit(lambda x: loops.initial_state(model, OPTIMIZER, x))(batch[0])
    step = jax.jit(loops.step_of(loops.gradient_of(model), OPTIMIZER), donate_argnums=0)
    for _ in range(3):
        state, _ = jax.block_until_ready(step(state, batch))


def ours(*, donate, n_steps=3, background=False, saves=True):
    def train(model, batch, folder):
        task = TrainTask(model.apply, OPTIMIZER, loops.cross_entropy, [batch])
        init = CheckpointFileReader(folder, model.init) if saves else model.init
        options = {"n_steps": n_steps, "n_steps_per_checkpoint": 2, "stdout": False}
        with CheckpointFileWriter(folder, keep=1, background=background) as write:
            for checkpoint in TrainLoop(init, task, 0, donate_checkpoints=donate, **options):
                if saves:
                    write(checkpoint)

    return train


# Each of those that save resumes from the one before.
CONTENDERS = {
    "By hand, donating": by_hand,
    "Donating, foreground saves": ours(donate=True),
    "Donating, resumed, foreground saves": ours(donate=True, n_steps=5),
    "Donating, resumed, background saves": ours(donate=True, n_steps=8, background=True),
    "Copying, no saves": ours(donate=False, n_steps=5, saves=False),
}


def peak_after(name, width, folder):
    model = nn.Sequential([nn.Dense(width) for _ in range(N_LAYERS)])
    CONTENDERS[name](model, loops.random_batches(1, (8, width))[0], f"{folder}/{width}")
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1.0, help="the size of the state")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    width = round(np.sqrt(options.gigabytes * 1e9 / (3 * 4 * N_LAYERS)))
    if options.one:
        name, folder = options.one
        baseline = peak_after(name, 16, folder)
        print(peak_after(name, width, folder) - baseline)
        return
    state, found = 3 * 4 * N_LAYERS * width * (width + 1), []
    print(f"{describe_machine()}\n\n| Loop | Peak | Of the state | Of the loop by hand |")
    print("|---|---|---|---|")
    command = [sys.executable, "-m", "benchmarks.memory", *sys.argv[1:], "--one"]
    with tempfile.TemporaryDirectory() as folder:
        for name in CONTENDERS:
            result = subprocess.run([*command, name, folder], capture_output=True, text=True)
            if result.returncode:
                sys.exit(result.stderr)
            found.append(peak := int(result.stdout))
            figures = f"{peak / 1e9:.2f} GB | {peak / state:.2f} | {peak / found[0]:.2f}"
            print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
