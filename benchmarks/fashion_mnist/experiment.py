"""The data, the model, and one run of it."""

from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import linen as nn

from benchmarks.fashion_mnist.recipes import make_optimizer
from flax_extra.data import ArrayData, read_idx
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.training import TrainLoop, TrainTask

BATCH_SIZE, N_VALIDATION = 256, 10_000
SHORT = 0.45  # The schedule that SINGD is tuned on, as a share of AdamW's.


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(16, (5, 5), strides=2, padding="VALID")(x)
        x = nn.relu(x.reshape(-1, 6, 2, 6, 2, 16).max((2, 4)))  # 2 x 2 max pooling.
        x = nn.relu(nn.Conv(32, (3, 3), padding="VALID")(x))
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        return nn.Dense(10)(x)


class Point(NamedTuple):
    step: int
    seconds: float
    accuracy: float


class Run(NamedTuple):
    curve: list[Point]
    compile_seconds: float
    last_checkpoint: object

    def first_at(self, accuracy):
        return next((point for point in self.curve if point.accuracy >= accuracy), None)


class Experiment:
    def __init__(self, folder, n_steps):
        images, labels = read_part(folder, "train")
        self.train = images[:-N_VALIDATION], labels[:-N_VALIDATION]
        self.validate = scorer(images[-N_VALIDATION:], labels[-N_VALIDATION:])
        self.test = scorer(*read_part(folder, "t10k"))
        self.n_steps = {"adamw": n_steps, "singd": round(SHORT * n_steps)}

    def run(self, name, options, seed, n_steps, interval):
        data = ArrayData(*self.train, BATCH_SIZE, shuffle=True, seed=seed, drop_remainder=True)
        task = TrainTask(CNN().apply, make_optimizer(name, n_steps, **options), loss, data)
        settings = {"n_steps": n_steps, "n_steps_per_checkpoint": interval, "stdout": False}
        loop = TrainLoop(CNN().init, task, jax.random.key(seed), devices=1, **settings)
        compile_seconds, seconds, curve = next(loop).elapsed_time, 0.0, []
        for checkpoint in loop:
            seconds += checkpoint.elapsed_time
            curve.append(Point(checkpoint.step, seconds, self.validate(checkpoint)))
        return Run(curve, compile_seconds, checkpoint)


def read_part(folder, part):
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz")[..., None].astype(np.float32)
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz").astype(np.int32)
    return (images / 255 - 0.286) / 0.353, labels


def loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def scorer(images, labels):
    metrics = {"accuracy": lambda logits, labels: (logits.argmax(-1) == labels).mean()}
    task = EvalTask(CNN().apply, metrics, ArrayData(images, labels, 250))
    evaluate = EvalLoop(task, jax.random.key(0))
    return lambda checkpoint: evaluate(checkpoint).metric("accuracy")
