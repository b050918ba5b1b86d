"""`flax-extra demo finetune`: LoRA on a pretrained GPT-2. It uses the library as a script would."""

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
from flax_extra.cli._demo_data import Examples
from flax_extra.cli._demo_tokenizer import Tokenizer
from flax_extra.data import ArrayData
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.metrics import cross_entropy
from flax_extra.model import GPT2, Llama, load_gpt2
from flax_extra.optimizer import auto_singd, average_weights
from flax_extra.precision import cast
from flax_extra.report import LivePlot, Throughput
from flax_extra.state import Checkpoint
from flax_extra.training import TrainLoop, TrainTask
from flax_extra.typing import Stage, Variables
from flax_extra.weights import save_weights

_LORA_RANK = 8
_CONTEXT = 128
_BATCH_SIZE = 4
_N_STEPS = 40
_N_STEPS_PER_CHECKPOINT = 20
_PROMPT_LENGTH = 16
_SAMPLE_LENGTH = 64


def fine_tune(args: argparse.Namespace, out: Path) -> None:
    if args.data is None:
        raise ValueError("demo finetune needs a text to train on: pass --data FILE")
    text = _demo_data.read_text(args.data)
    name = args.model or "distilbert/distilgpt2"
    precision = args.precision or "bfloat16"
    model, variables = load_gpt2(name, lora_rank=_LORA_RANK)
    # The adapters get float32 master weights in the loop. The frozen base stays as it is given.
    variables = cast(variables, precision)
    tokenizer = Tokenizer(name, model.vocab_size)
    n_devices = len(args.devices or jax.devices())
    batch_size = n_devices * math.ceil(_BATCH_SIZE / n_devices)
    train, held_out = _demo_data.next_token_rows(
        args.data, tokenizer.encode(text), min(_CONTEXT, model.max_length), batch_size
    )

    reader = CheckpointFileReader(out / "checkpoints", target=variables)
    checksum = _checksum(variables, train)
    last = reader.read() if reader.steps() else None
    if last is not None and last.stage_state.get("demo_checksum") != checksum:
        raise ValueError(
            f"{out} holds a run with another model, text or precision: pass the --model, --data "
            "and --precision that began it, or choose another --out"
        )
    held_out_data = ArrayData(*held_out, batch_size)
    task = EvalTask(model.apply, {"loss": cross_entropy}, held_out_data, precision=precision)
    evaluate = cb.serial(EvalLoop(task, jax.random.key(0), devices=args.devices), _add_perplexity)

    def show(when: str, checkpoint: Checkpoint) -> None:
        print(f"Held-out perplexity {when} fine-tuning: {checkpoint.metric('perplexity'):.2f}")
        sample = _sample(model, checkpoint.eval_variables, tokenizer, held_out)
        print(f"A sample {when} fine-tuning:\n{sample}\n", flush=True)

    n_steps = args.steps or _N_STEPS
    if last is None:
        show("before", evaluate(Checkpoint(0, variables["params"])))
    if last is not None and last.step >= n_steps:
        print(f"Step {last.step} is trained already: raise --steps, or choose another --out.\n")
    else:
        data = ArrayData(*train, batch_size, shuffle=True, drop_remainder=True)
        optimizer = _optimizer(args.optimizer)
        loop = TrainLoop(
            reader,
            TrainTask(
                model.apply,
                optimizer,
                cross_entropy,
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
    # A run that was preempted at its very last step was stored without an evaluation.
    show("after", last if math.isfinite(last.metric("perplexity")) else evaluate(last))
    print(f"adapter.safetensors, checkpoints and TensorBoard events are under {out}.")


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


def _optimizer(name: str) -> optax.GradientTransformation:
    # The schedule ignores --steps, so that a run can be extended and stay the same run.
    rate = optax.warmup_exponential_decay_schedule(1e-3, 5e-3, 4, 60, 0.3, end_value=3e-4)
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


def _sample(
    model: Llama | GPT2, variables: Variables, tokenizer: Tokenizer, held_out: Examples
) -> str:
    """Continues the start of the held-out text."""
    prompt = held_out.inputs[:1, : min(_PROMPT_LENGTH, model.max_length // 2)]
    n_tokens = min(_SAMPLE_LENGTH, model.max_length - prompt.size)
    key = jax.random.key(0)
    sampled = model.generate(variables, prompt, key, n_tokens, temperature=0.8, top_k=40)
    return _demo_data.without_control_characters(tokenizer.decode(np.append(prompt, sampled)))
