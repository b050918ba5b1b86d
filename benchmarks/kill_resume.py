"""Kills a run with SIGKILL at random moments, and checks that it ends as if left alone.

    python -m benchmarks.kill_resume

The run has dropout, BatchNorm, a frozen layer, an EMA, a schedule and shuffling. A regular writer
with milestones and two best writers save it at every second step, so most kills land in a writer.
The restarts take turns at the writers' two orders, at `background=True`, and at a plain disk and
the tests' doubles of Mountpoint, gcsfuse and NFS, where each process is a new host. Of several
processes one is killed, and the others a second later. The exit status is 1 if a restart meets
damage, loses a step that a writer had returned from, or ends with other steps, or other arrays in
any of them, or another record, than a run that was left alone.
"""

import argparse
import contextlib
import hashlib
import itertools
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from tests.mounts import KINDS, mounted

ENDLESS = 10**6

# Each restart is forked from a process that has imported these, and holds no accelerator.
IMPORTS = ["optax", "orbax.checkpoint", "flax_extra.training"]


class Moment(NamedTuple):
    """When to kill, and whom. Counting saves makes the run advance however slow the machine is."""

    n_saves: int
    seconds: float
    victim: int


class Job(NamedTuple):
    """One start of the run."""

    folder: Path
    n_steps: int
    n_processes: int
    file_system: str = "disk"
    best_first: bool = False
    background: bool = False


def train(job: Job, process: int, address: str, pipe) -> None:
    """Runs or resumes in this process, and sends what the driver checks."""
    with open(job.folder.with_name(f"log {process}"), "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)

    import jax
    import optax
    from flax import linen as nn

    from flax_extra import checkpoint as ck
    from flax_extra import combinator as cb
    from flax_extra.data import ArrayData, digits
    from flax_extra.optimizer import average_weights
    from flax_extra.training import TrainLoop, TrainTask

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=False)(nn.Dense(32)(x.reshape(len(x), -1)))
            return nn.Dense(10)(nn.Dropout(0.2, deterministic=False)(nn.relu(x)))

    def loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def digest(reader):
        """Sums up every step that is kept."""
        hashed = hashlib.sha256()
        for stored in map(reader.read, reader.steps()):
            trees = (stored.variables, stored.eval_variables, stored.optimizer_state)
            for leaf in jax.tree.leaves(trees):
                hashed.update(leaf.tobytes())
        return f"{reader.steps()} {hashed.hexdigest()[:12]}"

    def send(*message):
        if pipe:
            pipe.send(message)

    folder, n_steps, n_processes, file_system, best_first, background = job
    if file_system != "disk":
        mounted(folder, file_system, host=os.getpid()).start()
    if n_processes > 1:
        jax.distributed.initialize(
            address,
            n_processes,
            process,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    else:  # Of several processes only the first would use the cache.
        jax.config.update("jax_compilation_cache_dir", str(folder.with_name("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("error", message=".* is damaged")
    images, labels = digits()
    data = ArrayData(images[:352], labels[:352], 32, shuffle=True)
    optimizer = average_weights(optax.adam(optax.cosine_decay_schedule(3e-3, 2000)), 0.9)
    task = TrainTask(Net().apply, optimizer, loss, data, trainable=["BatchNorm_0/*", "Dense_1/*"])
    reader = ck.CheckpointFileReader(folder, Net().init)
    options = {"n_steps_per_checkpoint": 2, "strategy": "fsdp" if n_processes > 1 else "jit"}
    loop = TrainLoop(reader, task, jax.random.key(0), n_steps=n_steps, stdout=False, **options)
    send("resumed", loop.step)

    writers = [
        ck.CheckpointFileWriter(folder, keep_every=10, background=background),
        ck.LowestCheckpointFileWriter(folder, "loss", "train", keep=2, background=background),
        ck.HighestCheckpointFileWriter(folder, "gradients_l2norm", "train", background=background),
    ]
    with cb.serial(*(reversed(writers) if best_first else writers)) as save:
        on_disk = loop.step
        for checkpoint in loop:
            send("saving", checkpoint.step)
            save(checkpoint)
            # A background save is known to be done only when the next one has begun.
            send("saved", on_disk if background else checkpoint.step)
            on_disk = checkpoint.step
    lowest = ck.LowestCheckpointFileReader(folder, metric="loss", group="train")
    highest = ck.HighestCheckpointFileReader(folder, metric="gradients_l2norm", group="train")
    rows = ck.read_runs(folder).history()[["step", "train/loss"]].to_numpy()
    record = f"{len(rows)} rows {hashlib.sha256(rows.tobytes()).hexdigest()[:12]}"
    kept = f"steps {digest(reader)}, lowest {digest(lowest)}, highest {digest(highest)}"
    send("result", f"{kept}, record {record}")
    if n_processes > 1:
        jax.distributed.shutdown()


def run(job: Job, kill: Moment | None = None) -> dict:
    """Trains in new processes, and returns the last of each kind of message from the first."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTS)
    reading, writing = context.Pipe(duplex=False)
    processes = [
        context.Process(target=train, args=(job, i, address, None if i else writing), daemon=True)
        for i in range(job.n_processes)
    ]
    for process in processes:
        process.start()
    writing.close()

    def messages():
        with contextlib.suppress(EOFError):
            while True:
                yield reading.recv()

    received = []
    if kill:
        received += itertools.islice(messages(), 2 + 2 * kill.n_saves)  # Two messages a save.
        time.sleep(kill.seconds)
        processes[kill.victim].kill()
        time.sleep(1 if job.n_processes > 1 else 0)
        for process in processes:
            process.kill()
    with reading:
        received += messages()
    for i, process in enumerate(processes):
        process.join()
        # A process that loses its peer may end before it is killed.
        if (not kill or i == kill.victim) and process.exitcode != (-signal.SIGKILL if kill else 0):
            log = job.folder.with_name(f"log {i}").read_text()
            sys.exit(f"process {i} ended with status {process.exitcode}:\n{log}")
    return dict(received)


def resumed_step(sent: dict, saved: int) -> int:
    step = sent["resumed"]
    if step < saved:
        sys.exit(f"step {saved} was saved, but the restart resumed at step {step}")
    return step


def survive(root: Path, n_kills: int, n_processes: int, window: float, seed: int) -> None:
    choices = random.Random(seed)
    variants = list(itertools.product(("disk", *KINDS), (False, True)))
    choices.shuffle(variants)
    folder = root / "killed"
    saved = 0
    reached = 1
    n_half_written = 0
    for kill, variant in zip(range(1, n_kills + 1), itertools.cycle(variants)):
        job = Job(folder, ENDLESS, n_processes, *variant, background=kill % 3 != 0)
        victim = choices.randrange(n_processes)
        sent = run(job, Moment(choices.randrange(5), choices.uniform(0, window), victim))
        step = resumed_step(sent, saved)
        saved = sent.get("saved", step)
        reached = max(reached, sent["saving"])
        n_half_written += any(folder.rglob(".partial-*"))
        where = f"{job.file_system}, best_first={job.best_first}, background={job.background}"
        print(f"kill {kill} ({where}): resumed at {step}, killed at {sent['saving']}", flush=True)

    killed = run(Job(folder, reached + 4, n_processes))
    untouched = run(Job(root / "untouched", reached + 4, n_processes))
    resumed_step(killed, saved)
    print(f"{n_half_written} of {n_kills} kills left a step half written or half deleted")
    print(f"killed:    {killed['result']}\nuntouched: {untouched['result']}")
    if killed["result"] != untouched["result"]:
        sys.exit("the results differ")
    print(f"exact at step {reached + 4} after {n_kills} kills, with --processes {n_processes}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=48, help="for each number of processes")
    parser.add_argument("--window", type=float, default=0.3, help="seconds into a save, at most")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()
    for n_processes in args.processes:
        with tempfile.TemporaryDirectory() as root:
            survive(Path(root), args.kills, n_processes, args.window, args.seed + n_processes)


if __name__ == "__main__":
    main()
