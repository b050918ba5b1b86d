"""Kills a run with SIGKILL at random moments, and checks that it ends as if left alone.

    python -m benchmarks.kill_resume --kills 50
    python -m benchmarks.kill_resume --kills 16 --processes 2

The run has dropout, BatchNorm, a frozen layer, a schedule and shuffling. It spends most of its time
saving, so most kills land inside a writer. The restarts take turns at the writers' two orders, with
and without `background=True`, and with renames and locks working or failing as in a mounted bucket.
Of several processes one is killed, and the others a second later. The exit status is 1 if a restart
meets damage, loses a step that a writer had returned from, or ends with other weights, optimizer
state or best checkpoint.
"""

import argparse
import contextlib
import errno
import fcntl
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
    variant: int = 0


def unsupported(*_, **__):
    raise OSError(errno.EOPNOTSUPP, "Operation not supported")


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

    def send(*message):
        if pipe:
            pipe.send(message)

    folder, n_steps, n_processes, variant = job
    best_first, background, bucket = (bool(variant >> bit & 1) for bit in range(3))
    if bucket:
        os.rename = os.replace = os.link = fcntl.lockf = unsupported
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
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, 2000))
    task = TrainTask(Net().apply, optimizer, loss, data, trainable=["BatchNorm_0/*", "Dense_1/*"])
    reader = ck.CheckpointFileReader(folder, Net().init)
    options = {"n_steps_per_checkpoint": 2, "strategy": "fsdp" if n_processes > 1 else "jit"}
    loop = TrainLoop(reader, task, jax.random.key(0), n_steps=n_steps, stdout=False, **options)
    send("resumed", loop.step)

    writers = [
        ck.CheckpointFileWriter(folder, background=background),
        ck.LowestCheckpointFileWriter(folder, "loss", "train", background=background),
    ]
    with cb.serial(*(reversed(writers) if best_first else writers)) as save:
        on_disk = loop.step
        for checkpoint in loop:
            send("saving", checkpoint.step)
            save(checkpoint)
            # A background save is known to be done only when the next one has begun.
            send("saved", on_disk if background else checkpoint.step)
            on_disk = checkpoint.step
    best = ck.LowestCheckpointFileReader(folder, metric="loss", group="train").read()
    send("result", f"{digest(reader.read())}, best at step {best.step}: {digest(best)}")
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
    moments = random.Random(seed)
    folder, saved, reached, n_half_written = root / "killed", 0, 1, 0
    for kill in range(n_kills):
        moment = Moment(
            moments.randrange(5), moments.uniform(0, window), (kill + kill // 8) % n_processes
        )
        sent = run(Job(folder, ENDLESS, n_processes, kill), moment)
        step = resumed_step(sent, saved)
        saved, reached = sent.get("saved", step), max(reached, sent["saving"])
        n_half_written += any(folder.rglob(".partial-*"))
        print(f"kill {kill + 1}: resumed at step {step}, killed at {sent['saving']}", flush=True)

    killed = run(Job(folder, reached + 4, n_processes))
    untouched = run(Job(root / "untouched", reached + 4, n_processes))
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
    parser.add_argument("--processes", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        survive(Path(root), args.kills, args.processes, args.window, args.seed)


if __name__ == "__main__":
    main()
