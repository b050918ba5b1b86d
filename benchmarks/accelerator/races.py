"""Races `TrainLoop` with this library's model against a model and a loop written by hand."""

import sys

import jax
import numpy as np
import optax
from flax import linen as nn

from benchmarks.accelerator import gpt2
from benchmarks.peers import alexnet, loops, rnnlm
from benchmarks.peers.race import Peer, Race, Turn, run_race
from flax_extra.model import GPT2, RNNLM, AlexNet
from flax_extra.training import TrainLoop, TrainTask

IS_SMALL = jax.default_backend() == "cpu"
N_STEPS, N_ROUNDS = (2, 2) if IS_SMALL else (20, 5)


def ours(model, optimizer, batches, precision=None):
    """On one device and with one state, like the peers. Each turn ends in a checkpoint."""
    task = TrainTask(model.apply, optimizer, loops.cross_entropy, batches, precision=precision)
    options = {"n_steps": 10**9, "n_steps_per_checkpoint": len(batches), "stdout": False}
    loop = TrainLoop(model.init, task, 0, devices=1, donate_checkpoints=True, **options)
    next(loop)  # The first interval is a single step.
    return Turn(lambda: next(loop), len(batches))


def peers(in_jax, in_torch):
    def on_the_same_device():
        import torch

        if not (IS_SMALL or (jax.default_backend() == "gpu" and torch.cuda.is_available())):
            raise ModuleNotFoundError(name="torch.cuda")
        torch.set_float32_matmul_precision("highest" if IS_SMALL else "high")  # As JAX's default.
        torch.backends.cudnn.benchmark = True
        return in_torch()

    return [Peer("JAX by hand", in_jax), Peer("PyTorch", on_the_same_device)]


def text(n_rows, length, vocab_size):
    tokens = np.random.default_rng(0).integers(1, vocab_size, (N_STEPS, n_rows, length), np.int32)
    return [(x, x) for x in tokens]


def gpt2_race():
    sizes = (1001, 64, 2, 2, 64) if IS_SMALL else (50257, 768, 12, 12, 512)
    dtype, rate = None if IS_SMALL else "bfloat16", 1e-4
    batches, optimizer = text(8, sizes[-1], sizes[0]), optax.adamw(rate)
    return Race(
        f"GPT-2, {sizes[2]} layers, 8 x {sizes[-1]}, {dtype or 'float32'}",
        lambda: ours(GPT2(*sizes), optimizer, batches, dtype),
        peers(
            lambda: loops.tuned_loop(gpt2.StockGPT2(*sizes, dtype), optimizer, batches),
            lambda: gpt2.in_torch(batches, rate, *sizes, dtype),
        ),
    )


def alexnet_race():
    n_rows, optimizer = 2 if IS_SMALL else 128, optax.sgd(1e-3)
    batches = loops.random_batches(2, (n_rows, 224, 224, 3), n_classes=1000) * (N_STEPS // 2)
    return Race(
        f"AlexNet, batch {n_rows}",
        lambda: ours(AlexNet(), optimizer, batches),
        peers(
            lambda: loops.tuned_loop(alexnet.StockAlexNet(), optimizer, batches),
            lambda: alexnet.in_torch(images=batches),
        ),
    )


def rnnlm_race():
    n_rows, length = (4, 32) if IS_SMALL else (32, 256)
    batches = text(n_rows, length, rnnlm.VOCAB_SIZE)
    model = RNNLM(rnnlm.VOCAB_SIZE, rnnlm.D_MODEL, deterministic=False)
    return Race(
        f"RNNLM, {n_rows} x {length}",
        lambda: ours(model, optax.sgd(0.1, momentum=0.9), batches),
        peers(
            rnnlm.in_flax(rnnlm.StockRNNLM(nn.OptimizedLSTMCell), batches),
            lambda: rnnlm.in_torch(batches),
        ),
    )


if __name__ == "__main__":
    races = {"gpt2": gpt2_race, "alexnet": alexnet_race, "rnnlm": rnnlm_race}
    run_race(races[sys.argv[1]](), N_ROUNDS)
