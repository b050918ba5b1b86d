"""How much slower is training with a VisdomPlotter whose server is up, absent, frozen or killed?

    python -m benchmarks.visdom_outage

It starts its own Visdom server on loopback. Each case is timed from the first step to the end of
`plotter.close()`, in turn with the same run without a plotter. The exit status is 1 if an outage
costs more than 10%, or gives other than one warning.
"""

import argparse
import statistics
import sys
import tempfile
import time
import warnings

import jax
import optax

from flax_extra.data import ArrayData, digits
from flax_extra.model import DigitsCNN
from flax_extra.report import VisdomPlotter
from flax_extra.training import TrainLoop, TrainTask
from tests.report.visdom_server import VisdomServer

CASES = ("up", "frozen", "killed", "absent")
MODEL = DigitsCNN()


def make_task():
    return TrainTask(
        lambda *arguments, **keywords: MODEL.apply(*arguments, train=True, **keywords),
        optax.adam(1e-3),
        lambda logits, y: optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(),
        ArrayData(*digits(), batch_size=32, shuffle=True, drop_remainder=True),
        metrics={"accuracy": lambda logits, y: (logits.argmax(-1) == y).mean()},
    )


def train(task, n_steps, plotter=None, halfway=lambda: None):
    """Returns the seconds taken, with the plotter as both `on_step` and a stage."""
    options = {"n_steps": n_steps, "n_steps_per_checkpoint": n_steps // 2, "stdout": False}
    loop = TrainLoop(MODEL.init, task, jax.random.key(0), on_step=plotter, **options)
    start = time.perf_counter()
    for checkpoint in loop:
        if plotter is not None:
            plotter(checkpoint)
        if checkpoint.step == 1 + n_steps // 2:
            halfway()
    if plotter is not None:
        plotter.close()
    return time.perf_counter() - start


def measure(case, server, task, n_steps):
    """Returns the time against that of a run with no plotter, and the number of warnings."""
    if case != "absent":
        server.start()
    try:
        baseline = train(task, n_steps)
        if case == "frozen":
            server.freeze()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            halfway = server.kill if case == "killed" else lambda: None
            seconds = train(task, n_steps, VisdomPlotter(server.url), halfway)
    finally:
        server.kill()
    return seconds / baseline, len(caught)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    task = make_task()
    train(task, 4)  # Compiles.
    passed = True
    print("| Server | Time against no plotter: median (range) | Warnings a run |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for case in CASES:
            server = VisdomServer(folder)
            runs = [measure(case, server, task, arguments.steps) for _ in range(arguments.runs)]
            ratios, counts = zip(*runs, strict=True)
            median, spread = statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
            warned = " or ".join(map(str, sorted(set(counts))))
            print(f"| {case} | {median:.2f}x ({spread}) | {warned} |", flush=True)
            passed &= case == "up" or (median <= 1.1 and warned == "1")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
