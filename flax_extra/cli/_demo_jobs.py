"""What `flax-extra demo` trains. It uses the library as any script would."""

import argparse
import importlib.util
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from flax_extra import combinator as cb
from flax_extra import random
from flax_extra._internal.checks import whole_number
from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    LowestCheckpointFileWriter,
    SummaryLogger,
    SummaryWriter,
)
from flax_extra.cli import _demo_data
from flax_extra.cli._demo_data import Examples
from flax_extra.data import ArrayData
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.model import RNNLM, DigitsCNN
from flax_extra.optimizer import label_by_layer, singd
from flax_extra.report import LivePlot
from flax_extra.step import modes
from flax_extra.training import TrainLoop, TrainTask

_CONTEXT = 64


class _Job(NamedTuple):
    model: Any
    train: Examples
    held_out: Examples
    batch_size: int
    n_steps: int
    adamw_rate: float
    singd_rate: float
    loss_average: str


def run(args: argparse.Namespace) -> None:
    if args.steps is not None:
        whole_number("--steps", args.steps)
    out = (args.out or Path("runs", args.kind)).expanduser()
    job = _text_job(args.data) if args.kind == "text" else _image_job(args.data)
    _train(job, args, out)
    if args.kind == "text":
        print(f"A sample:\n{_sample(job, CheckpointFileReader(out / 'checkpoints').variables())}\n")
    print(f"Checkpoints and TensorBoard events are under {out}.")


def _image_job(folder: Path | None) -> _Job:
    train, held_out = _demo_data.images(folder)
    model = DigitsCNN(n_classes=int(max(train.targets.max(), held_out.targets.max())) + 1)
    return _Job(model, train, held_out, 64, 600, 3e-3, 1e-2, "batch")


def _text_job(file: Path | None) -> _Job:
    model = RNNLM(vocab_size=256, d_model=192, n_layers=1)
    return _Job(model, *_demo_data.text(file, _CONTEXT), 32, 500, 1e-2, 1e-1, "batch+sequence")


def _train(job: _Job, args: argparse.Namespace, out: Path) -> None:
    init, train_apply, eval_apply = modes(job.model)
    keys = random.sequence(seed=0)
    batch_size = min(job.batch_size, len(job.train.targets))
    data = ArrayData(*job.train, batch_size, shuffle=True, drop_remainder=True)
    optimizer = _optimizer(job, args.optimizer)
    loop = TrainLoop(
        CheckpointFileReader(out / "checkpoints", target=init),
        TrainTask(train_apply, optimizer, _cross_entropy, data, precision=args.precision),
        next(keys),
        n_steps=args.steps or job.n_steps,
        n_steps_per_checkpoint=100,
        devices=args.devices,
    )
    metrics = {"loss": _cross_entropy, "accuracy": _accuracy}
    held_out = ArrayData(*job.held_out, batch_size=512)
    evaluate = EvalLoop(EvalTask(eval_apply, metrics, held_out), next(keys))
    if loop.step >= (args.steps or job.n_steps):
        print(f"Step {loop.step} is trained already: raise --steps, or choose another --out.\n")
        return
    stages = cb.serial(
        evaluate,
        SummaryLogger(),
        SummaryWriter(out / "tensorboard"),
        LowestCheckpointFileWriter(out / "checkpoints", metric="loss"),
        CheckpointFileWriter(out / "checkpoints"),
    )
    plot = LivePlot() if importlib.util.find_spec("matplotlib") else None
    with cb.serial(stages, plot) as process:
        for checkpoint in loop:
            process(checkpoint)
    if plot is not None:
        plot.save(out / "curves.png")


def _optimizer(job: _Job, name: str) -> optax.GradientTransformation:
    # The schedule ignores --steps, so that a run can be extended and stay the same run.
    def decaying(rate: float) -> optax.Schedule:
        return optax.exponential_decay(rate, job.n_steps // 2, 0.3, end_value=rate / 20)

    optimizer = adamw = optax.adamw(decaying(job.adamw_rate))
    if name == "singd":
        second_order = singd(
            decaying(job.singd_rate),
            damping=1e-2,
            lr_cov=5e-2,
            update_every=5,
            normalize_lr_cov=True,
            loss_average=job.loss_average,
        )
        groups = {"conv": second_order, "dense": second_order, "embed": adamw, "other": adamw}
        optimizer = optax.partition(groups, label_by_layer)
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels.astype(jnp.int32)).mean()


def _accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.mean(logits.argmax(-1) == labels)


def _sample(job: _Job, variables: Any, n_bytes: int = 300) -> str:
    """Continues a piece of the held-out text, one byte at a time."""
    predict = jax.jit(partial(job.model.apply, variables))
    tokens, keys = list(job.held_out.inputs[0]), random.sequence(seed=0)
    length = len(tokens)
    for _ in range(n_bytes):
        # The last position is a placeholder: the model predicts it from those before.
        logits = predict(np.array([[*tokens[1 - length :], 0]], np.int32))[0, -1]
        tokens.append(int(jax.random.categorical(next(keys), logits / 0.7)))
    decoded = bytes(tokens[length:]).decode(errors="ignore")
    return "".join(char for char in decoded if char.isprintable() or char in "\n\t")
