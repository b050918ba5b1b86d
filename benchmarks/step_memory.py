"""Measures what remat and the blockwise output layer save, and how near `estimate_memory` comes.

    python -m benchmarks.step_memory
    python -m benchmarks.step_memory --count-only   # XLA's count alone, which runs no step

The model is a transformer of stock Flax layers, with AdamW, on 8 examples. Its width and their
length are 128 and 256 on a CPU, and 768 and 512 elsewhere. Each contender has a process of its own,
on one device. "Counted" is XLA's temporary memory. "Peak" is how far the steps raise the process's
resident memory on a CPU, and the device's own peak elsewhere. "Time" is the median step.
"""

import argparse
import contextlib
import ctypes
import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from benchmarks.machine import describe_machine
from flax_extra.benchmark import estimate_memory
from flax_extra.metrics import accuracy, cross_entropy
from flax_extra.training import TrainLoop, TrainTask

OPTIMIZER = optax.adamw(1e-3)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        width = x.shape[-1]
        attention = nn.MultiHeadDotProductAttention(max(4, width // 128))
        x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        return x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))


class Transformer(nn.Module):
    n_layers: int
    vocabulary: int
    width: int
    has_remat: bool = False

    @nn.compact
    def __call__(self, tokens):
        positions = nn.Embed(tokens.shape[1], self.width)(jnp.arange(tokens.shape[1]))
        x = nn.Embed(self.vocabulary, self.width)(tokens) + positions
        for _ in range(self.n_layers):
            x = (nn.remat(Block) if self.has_remat else Block)()(x)
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


class Contender(NamedTuple):
    n_layers: int
    vocabulary: int
    is_ours: bool
    remat: bool


CONTENDERS = {
    "deep, by hand": Contender(8, 256, is_ours=False, remat=False),
    "deep, nn.remat": Contender(8, 256, is_ours=False, remat=True),
    "deep, remat=True": Contender(8, 256, is_ours=True, remat=True),
    "wide, by hand": Contender(4, 32_000, is_ours=False, remat=False),
    "wide, by default": Contender(4, 32_000, is_ours=True, remat=False),
    "wide, remat=True": Contender(4, 32_000, is_ours=True, remat=True),
}
ROWS = {
    "8 layers: `remat=True` over `nn.remat` by hand": ("deep, remat=True", "deep, nn.remat"),
    "8 layers: `remat=True` over no remat": ("deep, remat=True", "deep, by hand"),
    "32,000 tokens: the default over a loop by hand": ("wide, by default", "wide, by hand"),
    "32,000 tokens: `remat=True` over a loop by hand": ("wide, remat=True", "wide, by hand"),
}


def batch_of(vocabulary, n_rows, length):
    tokens = np.random.default_rng(0).integers(0, vocabulary, (n_rows, length + 1), "int32")
    return tokens[:, :-1], tokens[:, 1:]


def task_of(model, batch, **options):
    metrics = {"accuracy": accuracy}
    return TrainTask(model.apply, OPTIMIZER, cross_entropy, [batch], metrics=metrics, **options)


def by_hand(model, batch):
    """Returns the compiled step, and a function that trains one step."""

    def step(state, tokens, labels):
        def loss_and_accuracy(params):
            logits = model.apply(params, tokens)
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
            return loss, (logits.argmax(-1) == labels).mean()

        scores, grads = jax.value_and_grad(loss_and_accuracy, has_aux=True)(state[0])
        updates, optimizer_state = OPTIMIZER.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), optimizer_state), scores

    params = jax.jit(model.init)(jax.random.key(0), batch[0])
    state = params, OPTIMIZER.init(params)
    compiled = jax.jit(step, donate_argnums=0).lower(state, *batch).compile()

    def train():
        nonlocal state
        state, _ = jax.block_until_ready(compiled(state, *batch))

    return compiled, train


def ours(model, batch, remat):
    task = task_of(model, batch, remat=remat)
    options = {"n_steps": sys.maxsize, "devices": 1, "donate_checkpoints": True, "stdout": False}
    loop = TrainLoop(model.init, task, 0, **options)
    return loop.trace_step().lower().compile(), loop.next_step


def resident(field):
    """The process's bytes by Linux's count, or else its peak so far."""
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_and_time(train, options):
    clock = time.process_time if options.cpu_time else time.perf_counter
    train()  # It may compile, which takes memory of its own.
    time.sleep(1)  # Another thread frees a step's temporaries.
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # Memory that glibc has kept would be reused unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak so far.
    before = resident("VmRSS")
    seconds = []
    for _ in range(options.steps):
        started = clock()
        train()
        seconds.append(clock() - started)
        time.sleep(0.1)
    stats = jax.devices()[0].memory_stats()
    peak = (
        stats["peak_bytes_in_use"] - stats["bytes_in_use"] if stats else resident("VmHWM") - before
    )
    return {"peak": peak, "seconds": statistics.median(seconds)}


def run_contender(name, options):
    n_layers, vocabulary, is_ours, remat = CONTENDERS[name]
    width, length = options.size or ((128, 256) if jax.default_backend() == "cpu" else (768, 512))
    model = Transformer(n_layers, vocabulary, width, has_remat=remat and not is_ours)
    batch = batch_of(vocabulary, 8, length)
    compiled, train = ours(model, batch, remat) if is_ours else by_hand(model, batch)
    usage = compiled.memory_analysis()
    found = {"counted": usage.temp_size_in_bytes}
    if not options.count_only:
        found |= peak_and_time(train, options)
    if name == "wide, by default":
        estimate = estimate_memory(model.init, task_of(model, batch, remat=remat), devices=1)
        whole = usage.argument_size_in_bytes + usage.temp_size_in_bytes
        found["estimated"] = estimate.peak_bytes_with_donation / whole
    return found


def plan_large_model():
    model = Transformer(n_layers=33, vocabulary=32_000, width=4096)
    task = task_of(model, batch_of(model.vocabulary, 1, 2048), remat=True)
    started = time.perf_counter()
    estimate = estimate_memory(model.init, task, devices=1)
    seconds = time.perf_counter() - started
    n_params = estimate.state_bytes / 12  # The weights and Adam's two moments, in float32.
    return (
        f"It plans a model of {n_params / 1e9:.1f} billion weights in {seconds:.0f} s, in a "
        f"process that peaks at {resident('VmHWM') / 1e9:.2f} GB: {estimate}."
    )


def in_own_process(name):
    command = [sys.executable, "-m", "benchmarks.step_memory", *sys.argv[1:], "--one", name]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compared(ours, theirs, key, unit):
    if key not in ours:
        return ""
    scale = 2**20 if unit == "MiB" else 1e-3
    ratio = ours[key] / theirs[key] if theirs[key] else float("nan")
    return f"{ratio:.2f}x ({ours[key] / scale:,.0f} over {theirs[key] / scale:,.0f} {unit})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, nargs=2, metavar=("WIDTH", "LENGTH"))
    parser.add_argument("--steps", type=int, default=7, help="the steps to time")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--count-only", action="store_true", help="compile, but run no step")
    parser.add_argument("--no-plan", action="store_true", help="leave out the 7B model")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one == "machine":  # This process must hold none of an accelerator's memory.
        print(json.dumps(describe_machine()))
        return
    if options.one:
        is_plan = options.one == "plan"
        print(json.dumps(plan_large_model() if is_plan else run_contender(options.one, options)))
        return
    print(f"{in_own_process('machine')}\n\n| Work | Counted | Peak | Time |\n|---|---|---|---|")
    found = {}
    for title, names in ROWS.items():
        found |= {name: in_own_process(name) for name in names if name not in found}
        pair = [found[name] for name in names]
        columns = ("counted", "MiB"), ("peak", "MiB"), ("seconds", "ms")
        cells = [compared(*pair, key, unit) for key, unit in columns]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)
    ratio = found["wide, by default"]["estimated"]
    print(f"\n`estimate_memory` gives {ratio:.3f}x the compiled step's own figures.", flush=True)
    if not options.no_plan:
        print(in_own_process("plan"))


if __name__ == "__main__":
    main()
