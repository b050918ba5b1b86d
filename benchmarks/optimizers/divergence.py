"""Counts the runs of auto_singd that go wrong: 4 models, 4 rates and 3 seeds.

    python -m benchmarks.optimizers.divergence --text tiny_shakespeare.txt

A run goes wrong if a loss is not finite, or if its validation loss ends more than 5% above its
lowest, or above where it was after a tenth of the steps. The last seed runs in bfloat16.
"""

import argparse
import sys

from benchmarks.machine import describe_machine
from benchmarks.optimizers import workloads
from benchmarks.optimizers.recipes import make_optimizer

RATES = (2e-3, 6e-3, 2e-2, 6e-2)
PRECISIONS = {20: None, 21: None, 22: "bfloat16"}  # By seed.


def went_wrong(run):
    losses = [point.loss for point in run.curve]
    return not losses[-1] <= min(1.05 * min(losses), losses[0])


def describe(run):
    return f"{run.curve[-1].loss:.3f}" + (" (went wrong)" if went_wrong(run) else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workloads.add_data_arguments(parser)
    parser.add_argument("--only", choices=workloads.BY_NAME, help="train one model")
    parser.add_argument("--steps", type=int, default=400, help="the length of each run")
    args = parser.parse_args()
    if args.steps < 20:
        parser.error(f"--steps must be at least 20, but got {args.steps}")
    makers = [workloads.BY_NAME[args.only]] if args.only else list(workloads.BY_NAME.values())
    chosen, verdicts = workloads.load(parser, args, makers), []

    seeds = (f"Seed {seed}, {precision or 'float32'}" for seed, precision in PRECISIONS.items())
    print(f"Validation loss after {args.steps} steps.\n")
    print(f"| Model | Rate | {' | '.join(seeds)} |\n{'|---' * (2 + len(PRECISIONS))}|")
    for workload in chosen:
        for rate in RATES:
            optimizer = make_optimizer("auto_singd", workload.name, rate, args.steps)
            runs = [
                workload.run(optimizer, seed, args.steps, args.steps // 10, precision)
                for seed, precision in PRECISIONS.items()
            ]
            verdicts += map(went_wrong, runs)
            print(f"| {workload.name} | {rate:g} | {' | '.join(map(describe, runs))} |", flush=True)
    print(f"\n{sum(verdicts)} of {len(verdicts)} runs went wrong. {describe_machine()}")
    sys.exit(any(verdicts))


if __name__ == "__main__":
    main()
