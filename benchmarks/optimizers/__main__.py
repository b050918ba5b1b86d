"""Races AdamW, Muon and auto_singd to the validation score that tuned AdamW ends at.

    python -m benchmarks.optimizers --text tiny_shakespeare.txt --plot race.png

Each optimizer tunes its rate in the same way, and then races on three seeds that the tuning did
not use. Muon and auto_singd run on shorter schedules, and so does AdamW, as a control.
Times leave out evaluation and compilation.
"""

import argparse
import itertools
import math
import statistics
import sys
from pathlib import Path

from benchmarks.machine import describe_machine
from benchmarks.optimizers import workloads
from benchmarks.optimizers.plot import plot_races
from benchmarks.optimizers.recipes import RECIPES, make_optimizer

# Each optimizer tries its lowest rate and four doublings of it, and goes on past an end that wins.
LOWEST_RATES, N_RATES = {"AdamW": 2.5e-3, "Muon": 5e-3, "auto_singd": 5e-3}, 5
MOST_RATES = 8
RACE_SEEDS = (13, 14, 15)
# The schedules' lengths, as shares of AdamW's. Each optimizer is tuned on its first.
SHORTER = (0.5, 0.33, 0.4, 0.6, 0.75)
SHARES = {"AdamW": (1.0, 0.6), "Muon": SHORTER, "auto_singd": SHORTER}
N_EVALUATIONS = 50
COLUMNS = (
    *("Optimizer", "Rate", "Schedule", "Final score", "Loss", "Met the target", "Steps", "Time"),
    "A step",
)


def tune(workload, name, n_steps):
    """Returns the rate with the best mean validation score at the end of the schedule."""

    def score(rate, seed):
        optimizer = make_optimizer(name, workload.name, rate, n_steps)
        found = workload.score(workload.run(optimizer, seed, n_steps, n_steps).curve[-1])
        report = f"{workload.name}, {name} at {rate:g}, seed {seed}: {workload.spell(found)}"
        print(report, file=sys.stderr, flush=True)
        return found

    rates = [LOWEST_RATES[name] * 2**doublings for doublings in range(N_RATES)]
    scores = {rate: score(rate, seed=0) for rate in rates}
    while len(scores) < MOST_RATES:
        best = max(scores, key=scores.get)
        if min(scores) < best < max(scores):
            break
        beyond = best / 2 if best == min(scores) else best * 2
        scores[beyond] = score(beyond, seed=0)
    finalists = sorted(scores, key=scores.get)[-2:]
    return max(finalists, key=lambda rate: scores[rate] + score(rate, seed=1))


def race(workload, rates, n_full):
    """Returns each seed's run, by optimizer and length of schedule. The baseline comes first."""
    runs, interval = {}, max(2, n_full // N_EVALUATIONS)
    for seed in RACE_SEEDS:  # Outermost, so that a drift in the machine's speed hits all alike.
        for name, rate in rates.items():
            for n_steps in (round(share * n_full) for share in SHARES[name]):
                optimizer = make_optimizer(name, workload.name, rate, n_steps)
                run = workload.run(optimizer, seed, n_steps, interval)
                runs.setdefault((name, n_steps), []).append(run)
    return runs


def ratios_to_target(workload, run, baseline):
    """The steps and the time to the baseline's final score, over the baseline's own."""
    target = workload.score(baseline.curve[-1])
    ours, theirs = (
        next((point for point in each.curve if workload.score(point) >= target), None)
        for each in (run, baseline)
    )
    if ours is None:
        return math.inf, math.inf
    return ours.step / theirs.step, ours.seconds / theirs.seconds


def seconds_a_step(run):
    return run.curve[-1].seconds / (run.curve[-1].step - 1)


def final_loss(runs):
    return statistics.fmean(run.curve[-1].loss for run in runs)


def steps_to_muons_loss(runs):
    """How long a schedule auto_singd needs to end where Muon does on the one it was tuned on."""
    n_muon = next(n_steps for name, n_steps in runs if name == "Muon")
    target = final_loss(runs["Muon", n_muon])
    ours = sorted(
        (n / n_muon, final_loss(runs[name, n])) for name, n in runs if name == "auto_singd"
    )
    if ours[0][1] <= target:
        return f"at most {ours[0][0]:.2f}"
    for (short, above), (long, below) in itertools.pairwise(ours):
        if below <= target:
            return f"{short + (long - short) * (above - target) / (above - below):.2f}"
    return f"more than {ours[-1][0]:.2f}"


def describe(workload, runs, baselines):
    pairs = list(zip(runs, baselines, strict=True))
    steps, times = zip(*(ratios_to_target(workload, *pair) for pair in pairs), strict=True)
    costs = [seconds_a_step(run) / seconds_a_step(baseline) for run, baseline in pairs]
    medians = map(statistics.median, (steps, times, costs))
    return [
        ", ".join(workload.spell(workload.score(run.curve[-1])) for run in runs),
        f"{final_loss(runs):.3f}",
        f"{sum(map(math.isfinite, steps))} of {len(runs)}",
        *(f"{median:.2f}" if math.isfinite(median) else "missed" for median in medians),
    ]


def print_table(workload, rates, runs):
    baselines = next(iter(runs.values()))
    milliseconds = 1e3 * statistics.median(map(seconds_a_step, baselines))
    print(f"\n{workload.name}, by validation {workload.metric}.", end=" ")
    print(f"Ratios are medians, to AdamW on its whole schedule ({milliseconds:.1f} ms a step).\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name, n_steps in sorted(runs, key=lambda entrant: (entrant[0], -entrant[1])):
        cells = describe(workload, runs[name, n_steps], baselines)
        print(f"| {name} | {rates[name]:g} | {n_steps} | {' | '.join(cells)} |")
    print(f"\nauto_singd needs {steps_to_muons_loss(runs)} times Muon's steps.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workloads.add_data_arguments(parser)
    parser.add_argument("--only", choices=workloads.BY_NAME, help="race on one model")
    parser.add_argument("--steps", type=int, default=1000, help="the length of AdamW's schedule")
    parser.add_argument("--rates", type=float, nargs=3, help="skip the tuning, and use these")
    parser.add_argument("--plot", type=Path, default=Path("race.png"), help="the picture to write")
    args = parser.parse_args()
    if args.steps < 10:
        parser.error(f"--steps must be at least 10, but got {args.steps}")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot is in {args.plot.parent}, which is not a folder: create it")
    makers = [workloads.BY_NAME[args.only]] if args.only else list(workloads.BY_NAME.values())

    races = []
    for workload in workloads.load(parser, args, makers):
        tuned = (tune(workload, name, round(SHARES[name][0] * args.steps)) for name in RECIPES)
        rates = dict(zip(RECIPES, args.rates or tuned, strict=True))
        races.append((workload, race(workload, rates, args.steps)))
        print_table(workload, rates, races[-1][1])
    print(f"\n{describe_machine()}")
    plot_races(races, args.plot)


if __name__ == "__main__":
    main()
