"""Does a save slow down with the number of steps that are kept?

    python -m benchmarks.kept_steps

Two folders are filled, one with ten times the steps of the other. A new writer and a best writer
then save to each in turn. The checkpoints hold no arrays, whose cost would hide any growth. The
first save, which lists the folder and lets the best writer judge all its steps, is shown apart.
The exit status is 1 if a later save costs over 1.5 times as much in the larger folder.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.machine import describe_machine
from flax_extra import combinator as cb
from flax_extra.checkpoint import Checkpoint, CheckpointFileWriter, LowestCheckpointFileWriter

RULES = {"keep=None": {"keep": None}, "keep_every=1": {"keep_every": 1}}


def make_checkpoint(step):
    metrics = {"eval": {"loss": 1 / step}}
    return Checkpoint(step, n_completed_steps=1, metrics=metrics, run_id="benchmark")


def fill(folder, n_steps):
    with CheckpointFileWriter(folder, keep=None) as write:
        for step in range(1, n_steps + 1):
            write(make_checkpoint(step))


def time_saves(folders, rule, steps):
    """Returns each folder's seconds for each save. Taking turns evens out the machine's load."""
    seconds = [[] for _ in folders]
    with contextlib.ExitStack() as stack:
        stages = []
        for folder in folders:
            best = LowestCheckpointFileWriter(folder, "loss")
            regular = CheckpointFileWriter(folder, **rule)
            stages.append(stack.enter_context(cb.serial(best, regular)))
        for checkpoint in map(make_checkpoint, steps):
            for save, times in zip(stages, seconds, strict=True):
                started = time.perf_counter()
                save(checkpoint)
                times.append(time.perf_counter() - started)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000, help="kept in the smaller folder")
    parser.add_argument("--saves", type=int, default=50)
    parser.add_argument("--dir", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    sizes = (arguments.steps, 10 * arguments.steps)
    print(describe_machine())
    print("| Writer | Steps kept | First save | Later saves | Against the smaller folder |")
    print("|---|---|---|---|---|")
    passed = True
    with tempfile.TemporaryDirectory(dir=arguments.dir) as parent:
        folders = [Path(parent, str(size)) for size in sizes]
        for folder, size in zip(folders, sizes, strict=True):
            fill(folder, size)
        first_step = max(sizes) + 1
        for name, rule in RULES.items():
            steps = range(first_step, first_step + arguments.saves + 1)
            first_step = steps.stop
            seconds = time_saves(folders, rule, steps)
            medians = [statistics.median(times[1:]) for times in seconds]
            for size, times, median in zip(sizes, seconds, medians, strict=True):
                growth = median / medians[0]
                cells = f"{times[0]:.2f} s | {1000 * median:.1f} ms | {growth:.2f}x"
                print(f"| `{name}` | {size:,} | {cells} |", flush=True)
                passed &= growth <= 1.5
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
