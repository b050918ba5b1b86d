"""Shows whether memory and the time a step stay flat over a long run with the reporting stages on.

    python -m benchmarks.long_run
    python -m benchmarks.long_run --visdom http://127.0.0.1:8097   # with your own server too

A small model makes the loop and the stages the whole cost. Each line covers a tenth of the run, and
its time includes the stages. `History` keeps every step's numbers, which takes a few MB in all.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import jax
import optax
from flax import linen as nn

from benchmarks.machine import describe_machine
from flax_extra import combinator as cb
from flax_extra.checkpoint import SummaryLogger, SummaryWriter
from flax_extra.data import ArrayData, digits
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.report import History, LivePlot, ProgressBar, VisdomPlotter
from flax_extra.training import TrainLoop, TrainTask

MODEL = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(10)])
N_LINES = 10


def loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def resident_megabytes():
    statm = Path("/proc/self/statm")
    if statm.exists():
        return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    import resource  # macOS has only the peak, in bytes.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def train(args, folder, sink):
    """Yields the step of each checkpoint, once the stages have seen it."""
    images, labels = digits()
    data = ArrayData(images.reshape(-1, 64), labels, 32, shuffle=True, drop_remainder=True)
    key = jax.random.key(0)
    evaluate = EvalLoop(EvalTask(MODEL.apply, {"loss": loss}, data), key, n_steps=2)
    watchers = [History(), ProgressBar(file=sink), LivePlot()]
    watchers += [VisdomPlotter(args.visdom)] if args.visdom else []
    loop = TrainLoop(
        MODEL.init,
        TrainTask(MODEL.apply, optax.adamw(1e-3), loss, data),
        key,
        n_steps=args.steps + 1,
        n_steps_per_checkpoint=args.interval,
        on_step=cb.serial(*watchers),
        devices=1,
    )
    with cb.serial(evaluate, SummaryLogger(), SummaryWriter(folder), *watchers) as stages:
        for checkpoint in loop:
            yield stages(checkpoint).step


def watch(steps, stretch, out):
    """Prints a line for each stretch of steps, and returns the first line's and the last's."""
    first_step = next(steps)  # It compiles.
    lines, started = [], time.perf_counter()
    for step in steps:
        if (step - first_step) % stretch == 0:
            microseconds = (time.perf_counter() - started) / stretch * 1e6
            megabytes = resident_megabytes()
            print(f"| {step - first_step:,} | {microseconds:.0f} | {megabytes:.1f} |", file=out)
            lines.append((microseconds, megabytes))
            started = time.perf_counter()
    return lines[0], lines[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--interval", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--visdom", metavar="URL", help="a Visdom server to plot to as well")
    args = parser.parse_args()
    if min(args.steps, args.interval) < 1 or args.steps % (N_LINES * args.interval):
        parser.error(f"--steps must be a positive multiple of {N_LINES} times --interval")

    print(f"{describe_machine()}\n\n| Steps | us a step | Resident MB |\n|---|---|---|")
    out = sys.stdout
    with (
        tempfile.TemporaryDirectory() as folder,
        open(os.devnull, "w") as sink,
        contextlib.redirect_stdout(sink),
    ):
        first, last = watch(train(args, folder, sink), args.steps // N_LINES, out)
    print(f"\nLast over first: {last[0] / first[0]:.2f}x the time, {last[1] - first[1]:+.1f} MB")


if __name__ == "__main__":
    main()
