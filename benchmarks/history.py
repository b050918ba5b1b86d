"""Does writing a history at every checkpoint slow down as the run grows?

    python -m benchmarks.history

Each run resumes a file, and then adds a row of ten metrics and writes, at every checkpoint. The
peer appends the same lines to a plain file and flushes each to the disk. The exit status is 1 if a
checkpoint costs over 1.5 times as much in the long run as in the short one.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.machine import describe_machine
from flax_extra.report import History
from flax_extra.state import Checkpoint


def make_checkpoint(step):
    metrics = {"train": {f"metric_{index}": index / step for index in range(10)}}
    return Checkpoint(step, n_completed_steps=1, metrics=metrics, run_id="benchmark")


def time_history(method, path, n_checkpoints):
    """Returns the seconds a checkpoint."""
    earlier = History()
    earlier(make_checkpoint(1))
    method(earlier, path)
    checkpoints = [make_checkpoint(step) for step in range(2, n_checkpoints + 2)]
    history = History()
    started = time.perf_counter()
    for checkpoint in checkpoints:
        history(checkpoint)
        method(history, path)
    return (time.perf_counter() - started) / n_checkpoints


def time_plain_appends(lines, path):
    """Returns the seconds a line."""
    started = time.perf_counter()
    for line in lines:
        with path.open("ab") as file:
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
    return (time.perf_counter() - started) / len(lines)


def measure(method, n_checkpoints, parent):
    """Returns the seconds a checkpoint, and their ratio to a plain append's."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        path = Path(folder, "history")
        seconds = time_history(method, path, n_checkpoints)
        lines = path.read_bytes().splitlines(keepends=True)
        if len(lines) <= n_checkpoints:
            raise RuntimeError(f"the file has only {len(lines)} lines")
        return seconds, seconds / time_plain_appends(lines, Path(folder, "plain"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoints", type=int, default=1000, help="of the short run")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--dir", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    print(describe_machine())
    print("| Call | Checkpoints | Time for each | Against plain appends | Against the short run |")
    print("|---|---|---|---|---|")
    passed = True
    for method in (History.to_csv, History.to_jsonl):
        medians = []
        for size in (arguments.checkpoints, 10 * arguments.checkpoints):
            runs = [measure(method, size, arguments.dir) for _ in range(arguments.runs)]
            seconds, to_peer = map(statistics.median, zip(*runs, strict=True))
            medians.append(seconds)
            growth = seconds / medians[0]
            cells = f"{size:,} | {1000 * seconds:.2f} ms | {to_peer:.2f}x | {growth:.2f}x"
            print(f"| `{method.__name__}` | {cells} |", flush=True)
            passed &= growth <= 1.5
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
