"""`flax-extra demo finetune`: LoRA on a language model. It uses the library as a script would."""

import argparse
import importlib.util
import math
import zlib
from pathlib import Path

import jax
import numpy as np
import optax

from flax_extra import combinator as cb
from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    SummaryLogger,
    SummaryWriter,
)
from flax_extra.cli import _demo_data
from flax_extra.cli._demo_chats import Chats, holds_chats
from flax_extra.cli._demo_data import Examples
from flax_extra.cli._demo_text import Text
from flax_extra.data import ArrayData
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.model import Llama, load_pretrained
from flax_extra.optimizer import auto_singd, average_weights
from flax_extra.precision import cast
from flax_extra.report import LivePlot, Throughput
from flax_extra.state import Checkpoint
from flax_extra.training import TrainLoop, TrainTask
from flax_extra.typing import Stage, Variables
from flax_extra.weights import save_weights

_LORA_RANK = 8
_BATCH_SIZE = 4
_TOKENS_PER_STEP = 512
_N_STEPS = 40
_LLAMA_RATE = 0.4  # Of GPT-2's, since a Llama has seven adapters a layer, and not one.
_N_STEPS_PER_CHECKPOINT = 20


def fine_tune(args: argparse.Namespace, out: Path) -> None:
    if args.data is None:
        raise ValueError("demo finetune needs a text or chats to train on: pass --data FILE")
    text = _demo_data.read_text(args.data)
    is_chats = holds_chats(args.data, text)
    default_name = "HuggingFaceTB/SmolLM2-135M-Instruct" if is_chats else "distilbert/distilgpt2"
    name = args.model or default_name
    precision = args.precision or "bfloat16"
    model, variables = load_pretrained(name, lora_rank=_LORA_RANK)
    # The adapters get float32 master weights in the loop. The frozen base stays as it is given.
    variables = cast(variables, precision)
    n_devices = len(args.devices or jax.devices())
    corpus: Chats | Text
    if is_chats:
        corpus = Chats(args.data, text, name, model)
        n_rows, length = corpus.train.targets.shape
        batch_size = min(n_rows, n_devices * math.ceil(_TOKENS_PER_STEP / length / n_devices))
    else:
        batch_size = n_devices * math.ceil(_BATCH_SIZE / n_devices)
        corpus = Text(args.data, text, name, model, batch_size)

    reader = CheckpointFileReader(out / "checkpoints", target=variables)
    checksum = _checksum(variables, corpus.train)
    last = reader.read() if reader.steps() else None
    if last is not None and last.stage_state.get("demo_checksum") != checksum:
        raise ValueError(
            f"{out} holds a run with another model, text or precision: pass the --model, --data "
            "and --precision that began it, or choose another --out"
        )
    held_out_data = ArrayData(*corpus.held_out, batch_size)
    task = EvalTask(model.apply, {"loss": corpus.loss}, held_out_data, precision=precision)
    evaluate = cb.serial(EvalLoop(task, jax.random.key(0), devices=args.devices), _add_perplexity)

    def show(when: str, checkpoint: Checkpoint) -> None:
        print(f"Held-out perplexity {when} fine-tuning: {checkpoint.metric('perplexity'):.2f}")
        sample = _demo_data.without_control_characters(corpus.sample(checkpoint.eval_variables))
        print(f"{corpus.sample_name} {when} fine-tuning:\n{sample}\n", flush=True)

    n_steps = args.steps or _N_STEPS
    if last is None:
        show("before", evaluate(Checkpoint(0, variables["params"])))
    if last is not None and last.step >= n_steps:
        print(f"Step {last.step} is trained already: raise --steps, or choose another --out.\n")
    else:
        data = ArrayData(*corpus.train, batch_size, shuffle=True, drop_remainder=True)
        optimizer = _optimizer(args.optimizer, _LLAMA_RATE if isinstance(model, Llama) else 1.0)
        loop = TrainLoop(
            reader,
            TrainTask(
                model.apply,
                optimizer,
                corpus.loss,
                data,
                trainable="*lora_*",
                precision=precision,
            ),
            jax.random.key(0),
            n_steps=n_steps,
            n_steps_per_checkpoint=_N_STEPS_PER_CHECKPOINT,
            devices=args.devices,
        )
        last = _train(loop, evaluate, checksum, out)
        if last.is_preempted:
            return
    averaged = last.replace(model_params=last.eval_variables["params"])
    save_weights(out / "adapter.safetensors", averaged.trainable_params)
    model.export_adapter(out / "adapter", last.eval_variables)
    # A run that was preempted at its very last step was stored without an evaluation.
    show("after", last if math.isfinite(last.metric("perplexity")) else evaluate(last))
    print(f"The adapter for PEFT is {out / 'adapter'}, beside checkpoints and TensorBoard events.")


def _train(loop: TrainLoop, evaluate: Stage, checksum: int, out: Path) -> Checkpoint:
    def add_checksum(checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.replace(stage_state={**checkpoint.stage_state, "demo_checksum": checksum})

    plot = LivePlot() if importlib.util.find_spec("matplotlib") else None
    with cb.serial(
        Throughput(),
        evaluate,
        SummaryLogger(),
        SummaryWriter(out / "tensorboard"),
        add_checksum,
        CheckpointFileWriter(out / "checkpoints"),
        plot,
    ) as stages:
        for checkpoint in loop:
            checkpoint = stages(checkpoint)
    if plot is not None:
        plot.save(out / "curves.png")
    return checkpoint


def _optimizer(name: str, scale: float) -> optax.GradientTransformation:
    # The schedule ignores --steps, so that a run can be extended and stay the same run.
    rate = optax.warmup_exponential_decay_schedule(
        1e-3 * scale, 5e-3 * scale, 4, 60, 0.3, end_value=3e-4 * scale
    )
    if name == "singd":
        return average_weights(optax.inject_hyperparams(auto_singd)(rate), decay=0.8)
    adamw = optax.inject_hyperparams(optax.adamw)(rate)
    return average_weights(optax.chain(optax.clip_by_global_norm(1.0), adamw), decay=0.8)


def _add_perplexity(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint.with_metrics("eval", {"perplexity": np.exp(checkpoint.metric("loss"))})


def _checksum(variables: Variables, train: Examples) -> int:
    checksum = 0
    for leaf in jax.tree.leaves((variables, train.inputs)):
        checksum = zlib.crc32(np.asarray(leaf).tobytes(), checksum)
    return checksum
