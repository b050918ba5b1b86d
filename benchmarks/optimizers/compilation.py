"""Times how long a step takes to trace and compile under each optimizer, by the model's depth.

python -m benchmarks.optimizers.compilation
"""

import statistics
import time

import jax
import numpy as np

from benchmarks.machine import describe_machine
from benchmarks.optimizers import recipes, workloads
from flax_extra.metrics import cross_entropy
from flax_extra.training import TrainLoop, TrainTask

IMAGES = np.zeros((256, 28, 28, 1), np.float32), np.zeros(256, np.int32)
TOKENS = (np.zeros((16, workloads.WINDOW), np.int32),) * 2
MODELS = {
    "The race's CNN": (workloads.CNN(), IMAGES),
    "The race's GPT2": (workloads.SMALL_GPT2, TOKENS),
    "That GPT2 with 12 layers": (workloads.SMALL_GPT2.clone(n_layers=12), TOKENS),
}
N_ROUNDS = 3


def seconds_to_compile(model, batch, name):
    optimizer = recipes.make_optimizer(name, "suite", 0.01, 1000)
    task = TrainTask(model.apply, optimizer, cross_entropy, [batch])
    loop = TrainLoop(model.init, task, 0, devices=1, stdout=False)
    jax.clear_caches()
    started = time.perf_counter()
    loop.trace_step().lower().compile()
    return time.perf_counter() - started


def main():
    print("| Model | AdamW | Muon over AdamW | `auto_singd` over AdamW |\n|---|---|---|---|")
    for title, (model, batch) in MODELS.items():
        rounds = [
            [seconds_to_compile(model, batch, name) for name in recipes.RECIPES]
            for _ in range(N_ROUNDS)
        ]
        adamw, muon, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {title} | {adamw:.1f} s | {muon / adamw:.1f} | {ours / adamw:.1f} |", flush=True)
    print(f"\n{describe_machine()}")


if __name__ == "__main__":
    main()
