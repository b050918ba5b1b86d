"""Compares a LoRA step on SmolLM2 with transformers and PEFT, and what quantizing the base costs.

    python -m benchmarks.llama [--peer-python PYTHON_WITH_TORCH]

All train rank-8 adapters on every projection with AdamW, in float32, on one row of 1,024 tokens.
Each contender runs in a process of its own, whose peak memory includes loading the model. The loss
is that of the first step, on Python's reference text, before the adapters have changed anything.
It needs Linux.
"""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

MIB = 2**20
RANK = 8
RATE = 1e-4


def ours(name, tokens, quantize=None, remat=True):
    """Yields the bytes of the weights, and then each step's loss."""
    import jax
    import numpy as np
    import optax

    from flax_extra.metrics import next_token_loss
    from flax_extra.model import load_pretrained
    from flax_extra.training import TrainLoop, TrainTask

    model, variables = load_pretrained(name, lora_rank=RANK, quantize=quantize, devices=1)
    leaves = jax.tree.leaves_with_path(variables)
    yield sum(leaf.nbytes for path, leaf in leaves if "lora_" not in jax.tree_util.keystr(path))
    row = np.array([tokens], np.int32)
    apply = model.clone(remat=remat).apply
    data = itertools.repeat((row, row))
    task = TrainTask(apply, optax.adamw(RATE), next_token_loss, data, trainable="*lora_*")
    options = {"n_steps": 10**6, "n_steps_per_checkpoint": 1, "devices": 1, "stdout": False}
    for checkpoint in TrainLoop(variables, task, 0, **options):
        yield float(checkpoint.loss)


def with_peft(name, tokens, checkpointing):
    """Yields the bytes of the weights, and then each step's loss."""
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    n_bytes = sum(weight.nbytes for weight in base.parameters())
    if checkpointing:
        base.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE)
    yield n_bytes
    row = torch.tensor([tokens])
    while True:
        loss = model(row, labels=row, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


CONTENDERS = {
    "peft-checkpointing": partial(with_peft, checkpointing=True),
    "peft": partial(with_peft, checkpointing=False),
    "ours": ours,
    "ours-no-remat": partial(ours, remat=False),
    "ours-int8": partial(ours, quantize="int8"),
    "ours-nf4": partial(ours, quantize="nf4"),
}


def measure(contender, name, tokens, n_steps):
    training = CONTENDERS[contender](name, tokens)
    n_bytes = next(training)
    losses = []
    seconds = []
    cpu_seconds = []
    for _ in range(1 + n_steps):
        started = time.perf_counter()
        cpu_started = time.process_time()
        losses.append(next(training))
        seconds.append(time.perf_counter() - started)
        cpu_seconds.append(time.process_time() - cpu_started)
    peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    step = statistics.median(seconds[1:])
    return {
        "Step, s": step,
        "CPU, s": statistics.median(cpu_seconds[1:]),
        "First step's extra, s": seconds[0] - step,
        "Its CPU, s": cpu_seconds[0] - statistics.median(cpu_seconds[1:]),
        "Peak, MiB": peak_kib / 1024,
        "Base, MiB": n_bytes / MIB,
        "Loss": losses[0],
    }


def reference_tokens(name, length):
    from pydoc_data.topics import topics

    from flax_extra.cli._demo_text import Tokenizer

    text = " ".join(" ".join(topics[topic] for topic in ("execmodel", "objects", "types")).split())
    return Tokenizer(name, vocab_size=sys.maxsize).encode(text)[:length].tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("contenders", nargs="*", help=f"by default all: {', '.join(CONTENDERS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=3, help="those that are timed")
    parser.add_argument("--peer-python", default=sys.executable, help="one with torch and peft")
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.alone:
        print(json.dumps(measure(*args.contenders, args.model, json.load(sys.stdin), args.steps)))
        return

    from benchmarks.machine import describe_machine  # It imports JAX, which a peer must not.

    print(describe_machine("torch", "transformers", "peft"), end="\n\n")
    tokens = json.dumps(reference_tokens(args.model, args.length)).encode()
    first = None
    for contender in args.contenders or CONTENDERS:
        python = args.peer_python if contender.startswith("peft") else sys.executable
        options = ["--alone", "--model", args.model, "--steps", str(args.steps)]
        command = [python, "-m", "benchmarks.llama", contender, *options]
        output = subprocess.run(command, input=tokens, stdout=subprocess.PIPE, check=True).stdout
        row = json.loads(output)
        if first is None:
            first = row
            print(f"| | {' | '.join(row)} | Time over the first | Peak over the first |")
            print("|---" * (len(row) + 3) + "|")
        cells = [f"{value:.5g}" for value in row.values()]
        cells += [f"{row[column] / first[column]:.2f}" for column in ("Step, s", "Peak, MiB")]
        print(f"| {contender} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
