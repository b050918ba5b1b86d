"""The models and their data, and one run of any of them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import linen as nn

from flax_extra.data import ArrayData, read_idx
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.metrics import accuracy, cross_entropy
from flax_extra.model import GPT2, RNNLM
from flax_extra.training import TrainLoop, TrainTask

N_VALIDATION_IMAGES, N_VALIDATION_WINDOWS, WINDOW = 10_000, 512, 64
SMALL_GPT2 = GPT2(vocab_size=256, d_model=64, n_layers=2, n_heads=4, max_length=WINDOW)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(16, (5, 5), strides=2, padding="VALID")(x)
        x = nn.relu(x.reshape(-1, 6, 2, 6, 2, 16).max((2, 4)))  # 2 x 2 max pooling.
        x = nn.relu(nn.Conv(32, (3, 3), padding="VALID")(x))
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        return nn.Dense(10, name="head")(x)


class ViT(nn.Module):
    """Two blocks of width 64 over an image's 16 patches."""

    @nn.compact
    def __call__(self, images):
        patches = images.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 49)
        x = nn.Dense(64)(patches) + self.param("positions", nn.initializers.normal(0.02), (16, 64))
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(64)(nn.gelu(nn.Dense(128)(nn.LayerNorm()(x))))
        return nn.Dense(10, name="head")(nn.LayerNorm()(x).mean(1))


class Point(NamedTuple):
    """The validation metrics after a step. `seconds` leaves out evaluation and compilation."""

    step: int
    seconds: float
    loss: float
    accuracy: float


class Run(NamedTuple):
    """A run that diverged ends with a point whose metrics are NaN."""

    curve: list[Point]


class Workload(NamedTuple):
    name: str
    model: nn.Module
    train: tuple[np.ndarray, np.ndarray]
    batch_size: int
    validate: Callable
    metric: str

    def score(self, point):
        """The metric that the race is on, signed so that more is better."""
        value = point.accuracy if self.metric == "accuracy" else -point.loss
        return value if math.isfinite(value) else -math.inf

    def spell(self, score):
        if not math.isfinite(score):
            return "diverged"
        return f"{score:.2%}" if self.metric == "accuracy" else f"{-score:.3f}"

    def run(self, optimizer, seed, n_steps, interval, precision=None):
        data = ArrayData(*self.train, self.batch_size, shuffle=True, seed=seed, drop_remainder=True)
        task = TrainTask(self.model.apply, optimizer, cross_entropy, data, precision=precision)
        settings = {"n_steps": n_steps, "n_steps_per_checkpoint": interval, "stdout": False}
        loop = TrainLoop(self.model.init, task, jax.random.key(seed), devices=1, **settings)
        next(loop)  # The first step compiles.
        seconds, curve = 0.0, []
        try:
            for checkpoint in loop:
                seconds += checkpoint.elapsed_time
                scored = self.validate(checkpoint)
                metrics = (scored.metric(f"validation_{name}") for name in ("loss", "accuracy"))
                curve.append(Point(checkpoint.step, seconds, *metrics))
        except FloatingPointError:
            curve.append(Point(n_steps, seconds, math.nan, math.nan))
        return Run(curve)


def cnn(args):
    return _on_images("CNN", CNN(), args.fashion_mnist, 256, "accuracy")


def gpt2(args):
    return _on_text("GPT2", SMALL_GPT2, args.text, lambda rows: (rows[:, :-1], rows[:, 1:]))


def rnnlm(args):
    model = RNNLM(vocab_size=256, d_model=64)  # It shifts its inputs by itself.
    return _on_text("RNNLM", model, args.text, lambda windows: (windows[:, 1:],) * 2)


def vit(args):
    return _on_images("ViT", ViT(), args.fashion_mnist, 64, "loss")


# No default may be tuned on the last.
BY_NAME = {"cnn": cnn, "gpt2": gpt2, "rnnlm": rnnlm, "vit": vit}


def _on_images(name, model, folder, batch_size, metric):
    """Trains on Fashion-MNIST's first 50,000 training images, and validates on the others."""
    images = read_idx(folder / "train-images-idx3-ubyte.gz")[..., None]
    images = (images.astype(np.float32) / 255 - 0.286) / 0.353
    labels = read_idx(folder / "train-labels-idx1-ubyte.gz").astype(np.int32)
    cut = -N_VALIDATION_IMAGES
    validate = _validation(model, images[cut:], labels[cut:], 250)
    return Workload(name, model, (images[:cut], labels[:cut]), batch_size, validate, metric)


def _on_text(name, model, path, as_pair):
    """Trains on windows of the first nine tenths of a file's bytes, and validates on the rest."""
    tokens = np.fromfile(path, np.uint8).astype(np.int32)
    train, held_out = (
        np.lib.stride_tricks.sliding_window_view(part, WINDOW + 1)[::WINDOW]
        for part in np.split(tokens, [len(tokens) * 9 // 10])
    )
    spread = held_out[:: max(1, len(held_out) // N_VALIDATION_WINDOWS)][:N_VALIDATION_WINDOWS]
    validate = _validation(model, *as_pair(spread), 32)
    return Workload(name, model, as_pair(train), 16, validate, "loss")


def _validation(model, inputs, targets, batch_size):
    metrics = {"validation_loss": cross_entropy, "validation_accuracy": accuracy}
    task = EvalTask(model.apply, metrics, ArrayData(inputs, targets, batch_size))
    return EvalLoop(task, jax.random.key(0))


def add_data_arguments(parser):
    parser.add_argument(
        "--fashion-mnist",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="the folder of IDX files; by default where Debian's dataset-fashion-mnist puts them",
    )
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare, or another text file")


def load(parser, args, makers):
    """Reads all the data now, so that a wrong path does not cost half of a benchmark."""
    if {cnn, vit} & set(makers) and not args.fashion_mnist.is_dir():
        parser.error(
            f"no folder {args.fashion_mnist}: install dataset-fashion-mnist, "
            "or pass --fashion-mnist"
        )
    smallest = 20 * 16 * WINDOW
    has_text = args.text and args.text.is_file() and args.text.stat().st_size >= smallest
    if {gpt2, rnnlm} & set(makers) and not has_text:
        parser.error(f"--text must be a file of at least {smallest} bytes, but got {args.text}")
    return [make(args) for make in makers]
