"""How long does it take to list many runs, and does a long record slow anything down?

    python -m benchmarks.many_runs

One run is written, and copied to make the others. The command is timed as a whole, with Python's
start and the imports. Then a run with a hundred times the checkpoints is saved to, resumed and
listed in turn with the short one. The checkpoints hold no arrays, whose cost would hide any growth.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.machine import describe_machine
from flax_extra.checkpoint import Checkpoint, CheckpointFileWriter, read_runs

SETTINGS = {f"setting{index}": index / 7 for index in range(20)}


def make_checkpoint(step):
    values = {f"metric{index}": index / step for index in range(4)}
    metrics = {"train": values, "eval": values}
    return Checkpoint(step, n_completed_steps=1, metrics=metrics, run_id="benchmark")


def fill(folder, steps):
    with CheckpointFileWriter(folder, settings=SETTINGS) as write:
        for step in steps:
            write(make_checkpoint(step))


def seconds(action, *arguments, **options):
    started = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - started


def time_listing(parent, source, n_runs):
    for index in range(n_runs):
        shutil.copytree(source, parent / str(index))
    command = [sys.executable, "-m", "flax_extra", "runs", f"{parent}/*"]
    whole = seconds(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    print(f"flax-extra runs, {n_runs:,} runs: {whole:.2f} s")
    print(f"read_runs: {seconds(read_runs, parent / '*'):.2f} s")
    runs = read_runs(parent / "*")
    assert len(runs) == n_runs
    print(f"history: {seconds(runs.history):.2f} s")


def time_lengths(lengths, n_turns):
    """Takes turns between the folders, which evens out the machine's load."""
    times = {folder: [] for folder in lengths}
    for turn in range(n_turns):
        for folder, length in lengths.items():
            step = length + 2 * turn
            with CheckpointFileWriter(folder, settings=SETTINGS) as write:
                resume = seconds(write, make_checkpoint(step + 1))
                save = seconds(write, make_checkpoint(step + 2))
            times[folder].append((resume, save, seconds(read_runs, folder)))
    print("| Checkpoints | First save of a resume | Later save | Listing |\n|---|---|---|---|")
    for folder, length in lengths.items():
        medians = map(statistics.median, zip(*times[folder], strict=True))
        print(f"| {length:,} |", *(f"{1000 * median:.1f} ms |" for median in medians))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--checkpoints", type=int, default=100, help="in each of the runs")
    parser.add_argument("--turns", type=int, default=32)
    parser.add_argument("--dir", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory(dir=arguments.dir) as parent:
        short = Path(parent, "short")
        lengths = {short: arguments.checkpoints, Path(parent, "long"): 100 * arguments.checkpoints}
        for folder, length in lengths.items():
            fill(folder, range(1, length + 1))
        time_listing(Path(parent, "many"), short, arguments.runs)
        time_lengths(lengths, arguments.turns)


if __name__ == "__main__":
    main()
