"""`flax-extra demo digits` and `demo text`. They use the library as a script would."""

import argparse
import importlib.util
from functools import partial
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

from flax_extra import combinator as cb
from flax_extra import random
from flax_extra._internal.trees import by_name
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
from flax_extra.metrics import accuracy, cross_entropy
from flax_extra.model import RNNLM, DigitsCNN
from flax_extra.optimizer import auto_singd, label_by_layer, singd
from flax_extra.report import LivePlot
from flax_extra.step import modes
from flax_extra.training import TrainLoop, TrainTask
from flax_extra.typing import Metric, Variables

_CONTEXT = 64


class _Job(NamedTuple):
    model: nn.Module
    train: Examples
    held_out: Examples
    batch_size: int
    n_steps: int
    rate: float


def train_from_scratch(args: argparse.Namespace, out: Path) -> None:
    job = _text_job(args.data) if args.kind == "text" else _image_job(args.data)
    _train(job, args, out)
    if args.kind == "text":
        print(f"A sample:\n{_sample(job, CheckpointFileReader(out / 'checkpoints').variables())}\n")
    print(f"Checkpoints and TensorBoard events are under {out}.")


def _image_job(folder: Path | None) -> _Job:
    train, held_out = _demo_data.images(folder)
    model = DigitsCNN(n_classes=int(max(train.targets.max(), held_out.targets.max())) + 1)
    return _Job(model, train, held_out, 64, 600, 3e-3)


def _text_job(file: Path | None) -> _Job:
    model = RNNLM(vocab_size=256, d_model=192, n_layers=1)
    return _Job(model, *_demo_data.text(file, _CONTEXT), 32, 500, 1e-2)


def _train(job: _Job, args: argparse.Namespace, out: Path) -> None:
    init, train_apply, eval_apply = modes(job.model)
    keys = random.sequence(seed=0)
    batch_size = min(job.batch_size, len(job.train.targets))
    data = ArrayData(*job.train, batch_size, shuffle=True, drop_remainder=True)
    reader = CheckpointFileReader(out / "checkpoints", target=init)
    optimizer = _optimizer(job, args.optimizer, reader)
    loop = TrainLoop(
        reader,
        TrainTask(
            train_apply, optimizer, cross_entropy, data, precision=args.precision or "float32"
        ),
        next(keys),
        n_steps=args.steps or job.n_steps,
        n_steps_per_checkpoint=100,
        devices=args.devices,
    )
    metrics: dict[str, Metric] = {"loss": cross_entropy, "accuracy": accuracy}
    held_out = ArrayData(*job.held_out, batch_size=512)
    evaluate = EvalLoop(EvalTask(eval_apply, metrics, held_out), next(keys))
    if loop.step >= (args.steps or job.n_steps):
        print(f"Step {loop.step} is trained already: raise --steps, or choose another --out.\n")
        return
    plot = LivePlot() if importlib.util.find_spec("matplotlib") else None
    with cb.serial(
        evaluate,
        SummaryLogger(),
        SummaryWriter(out / "tensorboard"),
        LowestCheckpointFileWriter(out / "checkpoints", metric="loss"),
        CheckpointFileWriter(out / "checkpoints"),
        plot,
    ) as stages:
        for checkpoint in loop:
            checkpoint = stages(checkpoint)
    if plot is not None:
        plot.save(out / "curves.png")


def _optimizer(job: _Job, name: str, reader: CheckpointFileReader) -> optax.GradientTransformation:
    if name == "adamw":
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(_decaying(job, job.rate)))
    stored = by_name(reader.read().optimizer_state) if reader.steps() else {}
    if any("/inner_states/" in path for path in stored):
        return _grouped_singd(job)
    return auto_singd(_decaying(job, job.rate))


def _grouped_singd(job: _Job) -> optax.GradientTransformation:
    """What earlier versions meant by `--optimizer singd`. Their folders resume with it."""
    is_text = isinstance(job.model, RNNLM)
    adamw = optax.adamw(_decaying(job, job.rate))
    second_order = singd(
        _decaying(job, 1e-1 if is_text else 1e-2),
        damping=1e-2,
        lr_cov=5e-2,
        update_every=5,
        normalize_lr_cov=True,
        loss_average="batch+sequence" if is_text else "batch",
    )
    groups = {"conv": second_order, "dense": second_order, "embed": adamw, "other": adamw}
    return optax.chain(optax.clip_by_global_norm(1.0), optax.partition(groups, label_by_layer))


def _decaying(job: _Job, rate: float) -> optax.Schedule:
    # The schedule ignores --steps, so that a run can be extended and stay the same run.
    return optax.exponential_decay(rate, job.n_steps // 2, 0.3, end_value=rate / 20)


def _sample(job: _Job, variables: Variables, n_bytes: int = 300) -> str:
    """Continues a piece of the held-out text, one byte at a time."""
    predict = jax.jit(partial(job.model.apply, variables))
    tokens = list(job.held_out.inputs[0])
    keys = random.sequence(seed=0)
    length = len(tokens)
    for _ in range(n_bytes):
        # The last position is a placeholder: the model predicts it from those before.
        logits = predict(np.array([[*tokens[1 - length :], 0]], np.int32))[0, -1]
        tokens.append(int(jax.random.categorical(next(keys), logits / 0.7)))
    return _demo_data.without_control_characters(bytes(tokens[length:]).decode(errors="ignore"))
