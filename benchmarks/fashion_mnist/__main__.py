"""Races SINGD against AdamW on Fashion-MNIST, to the validation accuracy that AdamW ends at.

    python -m benchmarks.fashion_mnist            # the tuned recipes, on three seeds
    python -m benchmarks.fashion_mnist --search   # tunes both first, with as many runs each

The last 10,000 training images are the validation set. The test set is scored once, at the end of
each run of the race. SINGD runs on shorter schedules, and so does AdamW, as a control.
Times leave out evaluation, and compilation, which is shown apart.
"""

import argparse
import math
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.fashion_mnist.experiment import SHORT, Experiment
from benchmarks.fashion_mnist.recipes import TUNED
from benchmarks.fashion_mnist.search import search
from benchmarks.machine import describe_machine

RACE_SEEDS = (10, 11, 12)
SHARES = (SHORT, 0.6, 0.75)
LABELS = {"adamw": "AdamW", "singd": "SINGD"}


class Result(NamedTuple):
    """The ratios are to AdamW on its whole schedule, and infinite where the target was missed."""

    validation: float = math.nan
    test: float = math.nan
    compile_seconds: float = math.nan
    step_ratio: float = math.inf
    time_ratio: float = math.inf


def race(experiment, recipes, seed):
    """Returns a result for each optimizer and length of schedule."""
    n_full = experiment.n_steps["adamw"]
    interval = max(1, n_full // 100)
    baseline = experiment.run("adamw", recipes["adamw"], seed, n_full, interval)
    results = {("adamw", n_full): compare(experiment, baseline, baseline)}
    for n_steps in (round(share * n_full) for share in SHARES):
        for name, options in recipes.items():
            try:
                run = experiment.run(name, options, seed, n_steps, interval)
            except FloatingPointError:
                results[name, n_steps] = Result()
            else:
                results[name, n_steps] = compare(experiment, run, baseline)
    return results


def compare(experiment, run, baseline):
    scores = run.curve[-1].accuracy, experiment.test(run.last_checkpoint), run.compile_seconds
    target = baseline.curve[-1].accuracy
    ours, theirs = run.first_at(target), baseline.first_at(target)
    if ours is None:
        return Result(*scores)
    return Result(*scores, ours.step / theirs.step, ours.seconds / theirs.seconds)


def describe(name, n_steps, results):
    validation, test, compile_seconds, step_ratios, time_ratios = zip(*results, strict=True)
    compiled = [seconds for seconds in compile_seconds if math.isfinite(seconds)]
    cells = [
        LABELS[name],
        str(n_steps),
        percentages(validation),
        percentages(test),
        f"{sum(map(math.isfinite, step_ratios))} of {len(results)}",
        median_ratio(step_ratios),
        median_ratio(time_ratios),
        f"{statistics.median(compiled):.1f} s" if compiled else "",
    ]
    return f"| {' | '.join(cells)} |"


def percentages(scores):
    return ", ".join("diverged" if math.isnan(score) else f"{100 * score:.2f}" for score in scores)


def median_ratio(ratios):
    median = statistics.median(ratios)
    return f"{median:.2f}" if math.isfinite(median) else "missed"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--steps", type=int, default=1000, help="the length of AdamW's schedule")
    parser.add_argument("--search", action="store_true", help="tune before the race")
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f"no folder {args.data}: install dataset-fashion-mnist, or pass --data")

    experiment = Experiment(args.data, args.steps)
    recipes = {name: search(experiment, name) for name in TUNED} if args.search else TUNED
    print(f"{describe_machine()}\n\nRecipes: {recipes}\n", flush=True)
    races = [race(experiment, recipes, seed) for seed in RACE_SEEDS]
    print("| Optimizer | Schedule | Validation, % | Test, % | Met the target ", end="")
    print("| Steps | Time | Compilation |\n" + "|---" * 8 + "|")
    for entrant in races[0]:
        print(describe(*entrant, [results[entrant] for results in races]))


if __name__ == "__main__":
    main()
