"""Kills a run with SIGKILL at random moments, and checks that it ends as if left alone.

    python benchmarks/kill_resume.py --kills 50

The run has dropout, BatchNorm, a schedule and shuffling. It spends most of its time saving, so most
kills land inside a writer. The restarts take turns at the writers' two orders, with and without
`background=True`. The exit status is 1 if a restart meets damage, loses a step that a writer had
returned from, or ends with other weights, optimizer state or best checkpoint.
"""

import argparse
import hashlib
import itertools
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

ENDLESS = 10**6


class Moment(NamedTuple):
    """When to kill. Counting saves makes the run advance however slow the machine is."""

    n_saves: int
    seconds: float


def train(folder: Path, n_steps: int, variant: int) -> None:
    """Runs or resumes in this process, and prints what the driver checks."""
    # Imported here, so that the driver starts at once and holds no accelerator.
    import jax
    import optax
    import orbax.checkpoint  # noqa: F401 (or the early kills would all land in this import)
    from flax import linen as nn

    from flax_extra import checkpoint as ck
    from flax_extra import combinator as cb
    from flax_extra.data import ArrayData, digits
    from flax_extra.training import TrainLoop, TrainTask

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=False)(nn.Dense(32)(x.reshape(len(x), -1)))
            return nn.Dense(10)(nn.Dropout(0.2, deterministic=False)(nn.relu(x)))

    def loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def digest(checkpoint):
        leaves = jax.tree.leaves((checkpoint.variables, checkpoint.optimizer_state))
        return hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest()[:16]

    warnings.filterwarnings("error", message=".* is damaged")
    images, labels = digits()
    data = ArrayData(images[:352], labels[:352], 32, shuffle=True)
    task = TrainTask(Net().apply, optax.adam(optax.cosine_decay_schedule(3e-3, 2000)), loss, data)
    reader = ck.CheckpointFileReader(folder, Net().init)
    loop = TrainLoop(
        reader, task, jax.random.key(0), n_steps=n_steps, n_steps_per_checkpoint=2, stdout=False
    )
    print("resumed", loop.step, flush=True)

    best_first, background = variant % 2 == 1, variant % 4 >= 2
    writers = [
        ck.CheckpointFileWriter(folder, background=background),
        ck.LowestCheckpointFileWriter(folder, "loss", "train", background=background),
    ]
    with cb.serial(*(reversed(writers) if best_first else writers)) as save:
        on_disk = loop.step
        for checkpoint in loop:
            print("saving", checkpoint.step, flush=True)
            save(checkpoint)
            # A background save is known to be done only when the next one has begun.
            print("saved", on_disk if background else checkpoint.step, flush=True)
            on_disk = checkpoint.step
    best = ck.LowestCheckpointFileReader(folder, metric="loss", group="train").read()
    print("result", f"{digest(reader.read())}, best at step {best.step}: {digest(best)}")


def run(folder: Path, n_steps: int, variant: int = 0, kill: Moment | None = None) -> dict:
    """Trains in a new process, and returns the last of each kind of line that it printed."""
    command = [sys.executable, __file__, "--train", str(folder), str(n_steps), str(variant)]
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        lines = []
        if kill:
            lines += itertools.islice(process.stdout, 2 + 2 * kill.n_saves)  # Two lines a save.
            time.sleep(kill.seconds)
            process.kill()
        lines += process.stdout.readlines()
        if process.wait() != (-signal.SIGKILL if kill else 0):
            errors.seek(0)
            sys.exit(f"the run ended with status {process.returncode}:\n{errors.read()}")
    return dict(line.strip().split(" ", 1) for line in lines if " " in line)


def resumed_step(printed: dict, saved: int) -> int:
    step = int(printed["resumed"])
    if step < saved:
        sys.exit(f"step {saved} was saved, but the restart resumed at step {step}")
    return step


def survive(root: Path, n_kills: int, window: float, seed: int) -> None:
    moments = random.Random(seed)
    folder, saved, reached, n_half_written = root / "killed", 0, 1, 0
    for kill in range(n_kills):
        moment = Moment(moments.randrange(5), moments.uniform(0, window))
        printed = run(folder, ENDLESS, kill, moment)
        step = resumed_step(printed, saved)
        saved, reached = int(printed.get("saved", step)), max(reached, int(printed["saving"]))
        n_half_written += any(folder.glob(".partial-*"))
        print(f"kill {kill + 1}: resumed at step {step}, killed at {printed['saving']}", flush=True)

    killed, untouched = run(folder, reached + 4), run(root / "untouched", reached + 4)
    resumed_step(killed, saved)
    print(f"{n_half_written} of {n_kills} kills left a step half written or half deleted")
    print(f"killed:    {killed['result']}\nuntouched: {untouched['result']}")
    if killed["result"] != untouched["result"]:
        sys.exit("the results differ")
    print(f"exact at step {reached + 4} after {n_kills} kills")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--window", type=float, default=0.3, help="seconds into a save, at most")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(Path(args.train[0]), int(args.train[1]), int(args.train[2]))
        return
    with tempfile.TemporaryDirectory() as root:
        survive(Path(root), args.kills, args.window, args.seed)


if __name__ == "__main__":
    main()
