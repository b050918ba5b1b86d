"""Compares LoRA through the loop with a hand-written step that differentiates only the adapters.

    python -m benchmarks.finetune

Both train rank-8 adapters over a bfloat16 base with AdamW, on 2 x 64 tokens. FLOPs and temporaries
are XLA's own counts for the compiled step. Peak memory is that of a process which loads the model
and trains three steps. Times are medians over rounds in which the two take turns. It needs Linux.
"""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.extend.backend import get_backend

from benchmarks.machine import describe_machine
from flax_extra.checkpoint import CheckpointFileWriter
from flax_extra.metrics import cross_entropy
from flax_extra.model import load_pretrained
from flax_extra.precision import Policy
from flax_extra.training import TrainLoop, TrainTask

MIB = 2**20
OPTIMIZER = optax.adamw(1e-3)


def model_and_batch(folder):
    model, variables = load_pretrained(folder, lora_rank=8)
    shape = (2, min(64, model.max_length) + 1)
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=shape, dtype=np.int32)
    return model, variables, (tokens[:, :-1], tokens[:, 1:])


def make_loop(folder, n_steps_per_turn):
    model, variables, batch = model_and_batch(folder)
    data = itertools.repeat(batch)
    task = TrainTask(
        model.apply, OPTIMIZER, cross_entropy, data, trainable="*lora_*", precision="bfloat16"
    )
    options = {"n_steps_per_checkpoint": n_steps_per_turn, "devices": 1, "stdout": False}
    return TrainLoop(variables, task, jax.random.key(0), n_steps=10**6, **options)


def through_the_loop(folder, n_steps_per_turn):
    """Yields the loss of step 1, and then after each turn."""
    for checkpoint in make_loop(folder, n_steps_per_turn):
        yield checkpoint.loss


def by_hand(folder, n_steps_per_turn):
    """Yields the loss of step 1, and then after each turn."""
    model, variables, batch = model_and_batch(folder)
    base = jax.device_put(flatten_dict(nn.unbox(variables.pop("params")), sep="/"))
    adapters = {path: base.pop(path) for path in list(base) if "lora_" in path}
    apply = Policy("bfloat16").autocast(model.apply)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(adapters, state, base, inputs, targets):
        def loss(adapters):
            logits = apply({"params": unflatten_dict(base | adapters, sep="/")}, inputs)
            return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

        value, grads = jax.value_and_grad(loss)(adapters)
        updates, state = OPTIMIZER.update(grads, state, adapters)
        return optax.apply_updates(adapters, updates), state, value

    state = jax.jit(OPTIMIZER.init)(adapters)
    for number in itertools.count():
        adapters, state, loss = step(adapters, state, base, *batch)
        if number % n_steps_per_turn == 0:
            yield float(loss)


CONTENDERS = {"loop": through_the_loop, "hand": by_hand}


def count(contender, folder):
    """Runs in a process of its own, in which the step is the program with the most FLOPs."""
    training = CONTENDERS[contender](folder, 1)
    *_, loss = itertools.islice(training, 3)
    programs = get_backend().live_executables()
    step = max(programs, key=lambda program: program.cost_analysis().get("flops", 0))
    return {
        "Loss of step 3": loss,
        "GFLOP a step": step.cost_analysis()["flops"] / 1e9,
        "Temporaries, MiB": step.get_compiled_memory_stats().temp_size_in_bytes / MIB,
        "Peak memory, MiB": from_proc("status", "VmHWM") / 1024,
    }


def from_proc(file, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def count_apart(contender, folder):
    command = [sys.executable, "-m", "benchmarks.finetune", "--model", folder, "--only", contender]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def print_times(folder, n_rounds, n_steps_per_turn):
    contenders = [contender(folder, n_steps_per_turn) for contender in CONTENDERS.values()]

    def milliseconds(training):
        started = time.perf_counter()
        next(training)
        return (time.perf_counter() - started) * 1e3 / n_steps_per_turn

    rounds = [list(map(milliseconds, contenders)) for _ in range(2 + n_rounds)][2:]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(a / b for a, b in rounds)
    print(f"| Milliseconds a step | {ours:.5g} | {theirs:.5g} | {ratio:.3f} |")


def print_storage(folder):
    sizes = [0]
    with (
        tempfile.TemporaryDirectory() as out,
        CheckpointFileWriter(out, keep=3, background=False) as write,
    ):
        for checkpoint in itertools.islice(make_loop(folder, 1), 3):
            write(checkpoint)
            files = [path.stat() for path in Path(out).rglob("*") if path.is_file()]
            sizes.append(sum({file.st_ino: file.st_size for file in files}.values()))
    print(f"\nThe first checkpoints add {', '.join(f'{x:.2f}' for x in np.diff(sizes) / MIB)} MiB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", metavar="NAME_OR_FOLDER")
    parser.add_argument("--rounds", type=int, default=9, help="0 leaves the times out")
    parser.add_argument("--steps", type=int, default=4, help="the steps in a turn")
    parser.add_argument("--only", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        print(json.dumps(count(args.only, args.model)))
        return

    print(describe_machine(), end="\n\n")
    print("| | The loop | By hand | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        # From a bfloat16 file, so that loading float32 weights does not set the peak.
        model, variables = load_pretrained(args.model)
        model.export(folder, variables, dtype="bfloat16")
        ours, theirs = (count_apart(contender, folder) for contender in CONTENDERS)
        for name, value in ours.items():
            print(f"| {name} | {value:.5g} | {theirs[name]:.5g} | {value / theirs[name]:.3f} |")
        if args.rounds:
            print_times(folder, args.rounds, args.steps)
        print_storage(folder)


if __name__ == "__main__":
    main()
