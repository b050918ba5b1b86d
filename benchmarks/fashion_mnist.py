"""Races SINGD against AdamW on Fashion-MNIST, to the validation accuracy that AdamW ends at.

    python -m benchmarks.fashion_mnist            # the tuned recipes, on three seeds
    python -m benchmarks.fashion_mnist --search   # tunes both first, with as many trials each

The last 10,000 training images are the validation set. The test set is scored once, at the end of
each run of the race. SINGD has a shorter schedule, so AdamW runs on that one too, as a control.
Times leave out evaluation, and compilation, which is shown apart.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import linen as nn

from benchmarks.machine import describe_machine
from flax_extra.data import ArrayData, read_idx
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.optimizer import scale_by_singd
from flax_extra.training import TrainLoop, TrainTask

BATCH_SIZE, N_VALIDATION = 256, 10_000
SEARCH_SEED, RACE_SEEDS = 0, (7, 8, 9)
SHORT = 0.5  # SINGD's schedule, as a share of AdamW's.
RATES = (3e-3, 6e-3, 12e-3, 24e-3)
CLIPPED = {"weight_decay": 0.03, "momentum": 0.7, "clip": 1.0}
SELDOM = {"update_every": 10, "lr_cov": 0.4}
SETTLING = {"update_every": 10, "lr_cov": optax.linear_schedule(0.4, 0.08, 200)}
# For each optimizer, a grid of eight, and thirteen more that were chosen from what came before.
TRIALS = {
    "adamw": [
        *({"rate": rate, "weight_decay": decay} for rate in RATES for decay in (0.01, 0.1)),
        {"rate": 12e-3, "weight_decay": 0.3},
        {"rate": 12e-3, "weight_decay": 0.1, "b2": 0.99},
        {"rate": 16e-3, "weight_decay": 0.1, "b1": 0.8},
        {"rate": 16e-3, "weight_decay": 0.15, "b1": 0.95},
        {"rate": 12e-3, "weight_decay": 0.1, "clip": 1.0},
        {"rate": 16e-3, "weight_decay": 0.1, "clip": 1.0},
        {"rate": 12e-3, "weight_decay": 0.1, "b2": 0.99, "clip": 0.5},
        {"rate": 8e-3, "weight_decay": 0.2, "clip": 1.0},
        {"rate": 9e-3, "weight_decay": 0.1},
        {"rate": 12e-3, "weight_decay": 0.05},
        {"rate": 12e-3, "weight_decay": 0.15, "eps": 1e-5},
        {"rate": 12e-3, "weight_decay": 0.1, "b1": 0.85},
        {"rate": 14e-3, "weight_decay": 0.1, "b1": 0.85},
    ],
    "singd": [
        *({"rate": rate, "damping": damping} for rate in RATES for damping in (1e-3, 1e-2)),
        {"rate": 6e-3, "damping": 1e-2, "weight_decay": 0.03},
        {"rate": 15e-3, "damping": 3e-3, "weight_decay": 0.03, "momentum": 0.7},
        {"rate": 15e-3, "damping": 1e-3, "weight_decay": 0.15, "momentum": 0.7},
        {"rate": 15e-3, "damping": 3e-3, "weight_decay": 0.12, "momentum": 0.7},
        {"rate": 15e-3, "damping": 3e-3, **CLIPPED},
        {"rate": 15e-3, "damping": 3e-3, **CLIPPED, **SELDOM},
        {"rate": 25e-3, "damping": 5e-3, **CLIPPED, **SELDOM, "clip": 0.5},
        {"rate": 15e-3, "damping": 1.5e-3, **CLIPPED, **SELDOM},
        {"rate": 15e-3, "damping": 1.5e-3, **CLIPPED, **SELDOM, "clip": None, "bound": 20},
        {"rate": 25e-3, "damping": 1e-3, **CLIPPED, **SELDOM, "clip": None, "bound": 10},
        {"rate": 15e-3, "damping": 3e-4, **CLIPPED, **SELDOM, "clip": None, "bound": 20},
        {"rate": 15e-3, "damping": 2e-3, **CLIPPED, **SELDOM, "bound": 100},
        {"rate": 15e-3, "damping": 2e-3, **CLIPPED, **SETTLING},
    ],
}
TUNED = {
    "adamw": {"rate": 14e-3, "weight_decay": 0.1, "b1": 0.85},
    # Trials that keep lr_cov at 0.4 score higher, but diverge on about one seed in three.
    "singd": {"rate": 15e-3, "damping": 2e-3, **CLIPPED, **SETTLING},
}


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(16, (5, 5), strides=2, padding="VALID")(x)
        x = nn.relu(x.reshape(-1, 6, 2, 6, 2, 16).max((2, 4)))  # 2 x 2 max pooling.
        x = nn.relu(nn.Conv(32, (3, 3), padding="VALID")(x))
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        return nn.Dense(10)(x)


def make_optimizer(name, n_steps, rate, clip=None, **options):
    schedule = optax.warmup_cosine_decay_schedule(0, rate, n_steps // 20, n_steps)
    make = optax.adamw if name == "adamw" else bounded_singd
    return optax.chain(clipping(clip), make(schedule, **options))


def bounded_singd(schedule, *, bound=None, momentum=0.9, weight_decay=0.0, **options):
    """`singd`, with a bound on the norm of the preconditioned gradient."""
    defaults = {"update_every": 5, "lr_cov": 0.2, "normalize_lr_cov": True}
    return optax.chain(
        scale_by_singd(**defaults | options),
        clipping(bound),
        optax.add_decayed_weights(weight_decay),
        optax.sgd(schedule, momentum),
    )


def clipping(norm):
    return optax.identity() if norm is None else optax.clip_by_global_norm(norm)


class Point(NamedTuple):
    step: int
    seconds: float
    accuracy: float


class Run(NamedTuple):
    curve: list[Point]
    compile_seconds: float
    last_checkpoint: object

    def first_at(self, accuracy):
        return next((point for point in self.curve if point.accuracy >= accuracy), None)


class Experiment:
    def __init__(self, folder, n_steps):
        images, labels = read_part(folder, "train")
        self.train = images[:-N_VALIDATION], labels[:-N_VALIDATION]
        self.validate = scorer(images[-N_VALIDATION:], labels[-N_VALIDATION:])
        self.test = scorer(*read_part(folder, "t10k"))
        self.n_steps = {"adamw": n_steps, "singd": round(SHORT * n_steps)}

    def run(self, name, options, seed, n_steps, interval):
        data = ArrayData(*self.train, BATCH_SIZE, shuffle=True, seed=seed, drop_remainder=True)
        task = TrainTask(CNN().apply, make_optimizer(name, n_steps, **options), loss, data)
        settings = {"n_steps": n_steps, "n_steps_per_checkpoint": interval, "stdout": False}
        loop = TrainLoop(CNN().init, task, jax.random.key(seed), devices=1, **settings)
        compile_seconds, seconds, curve = next(loop).elapsed_time, 0.0, []
        for checkpoint in loop:
            seconds += checkpoint.elapsed_time
            curve.append(Point(checkpoint.step, seconds, self.validate(checkpoint)))
        return Run(curve, compile_seconds, checkpoint)


def read_part(folder, part):
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz")[..., None].astype(np.float32)
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz").astype(np.int32)
    return (images / 255 - 0.286) / 0.353, labels


def loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def scorer(images, labels):
    metrics = {"accuracy": lambda logits, labels: (logits.argmax(-1) == labels).mean()}
    task = EvalTask(CNN().apply, metrics, ArrayData(images, labels, 250))
    evaluate = EvalLoop(task, jax.random.key(0))
    return lambda checkpoint: evaluate(checkpoint).metric("accuracy")


def search(experiment, name):
    """Returns the options with the best validation accuracy at the end of the schedule."""
    n_steps = experiment.n_steps[name]

    def score(options):
        try:
            run = experiment.run(name, options, SEARCH_SEED, n_steps, n_steps)
        except FloatingPointError:
            print(f"{name} {options}: diverged", flush=True)
            return 0.0
        print(f"{name} {options}: {run.curve[-1].accuracy:.2%}", flush=True)
        return run.curve[-1].accuracy

    return max(TRIALS[name], key=score)


def race(experiment, recipes, seed):
    """Prints a line for each run, and returns SINGD's steps and time as shares of AdamW's."""
    long, short = experiment.n_steps["adamw"], experiment.n_steps["singd"]
    interval = max(1, long // 50)
    entrants = {
        "AdamW": ("adamw", long),
        "AdamW, short": ("adamw", short),
        "SINGD": ("singd", short),
    }
    try:
        runs = {
            label: experiment.run(name, recipes[name], seed, n_steps, interval)
            for label, (name, n_steps) in entrants.items()
        }
    except FloatingPointError as error:
        print(f"| {seed} | A run diverged, which counts against SINGD: {error} |", flush=True)
        return np.inf, np.inf
    target = runs["AdamW"].curve[-1].accuracy
    for name, run in runs.items():
        point, last = run.first_at(target), run.curve[-1]
        reached = "never | never" if point is None else f"{point.step} | {point.seconds:.1f}"
        scores = f"{last.accuracy:.2%} | {experiment.test(run.last_checkpoint):.2%}"
        times = f"{reached} | {run.compile_seconds:.1f}"
        print(f"| {seed} | {name} | {last.step} | {scores} | {times} |", flush=True)
    ours, theirs = runs["SINGD"].first_at(target), runs["AdamW"].first_at(target)
    if ours is None:
        return np.inf, np.inf
    return ours.step / theirs.step, ours.seconds / theirs.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--steps", type=int, default=1000, help="the length of AdamW's schedule")
    parser.add_argument("--search", action="store_true", help="tune before the race")
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f"no folder {args.data}: install dataset-fashion-mnist, or pass --data")

    experiment = Experiment(args.data, args.steps)
    recipes = {name: search(experiment, name) for name in TRIALS} if args.search else TUNED
    print(f"{describe_machine()}\n\nRecipes: {recipes}\n")
    print("| Seed | Optimizer | Steps | Validation | Test ", end="")
    print("| Steps to target | Seconds to target | Seconds to compile |\n" + "|---" * 8 + "|")
    ratios = [race(experiment, recipes, seed) for seed in RACE_SEEDS]
    steps, seconds = map(statistics.median, zip(*ratios, strict=True))
    n_reached = sum(np.isfinite(ratio) for ratio, _ in ratios)
    print(f"\nSINGD reached the target on {n_reached} of {len(ratios)} seeds.")
    if np.isfinite(steps):
        print(f"SINGD over AdamW, median: {steps:.2f}x the steps, {seconds:.2f}x the time")


if __name__ == "__main__":
    main()
