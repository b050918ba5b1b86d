"""The arguments of `flax-extra demo`."""

import argparse
from pathlib import Path

from flax_extra._internal.checks import whole_number


def add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kind",
        nargs="?",
        choices=["digits", "text", "finetune"],
        default="digits",
        help="a CNN on images (the default), a recurrent language model on a file's bytes, "
        "or LoRA on a pretrained language model",
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="PATH",
        help="a folder of MNIST-format IDX files, gzipped or not; for text, any file "
        "(default: the embedded digits; Python's own reference text); for finetune, a UTF-8 text, "
        'or chats: a JSON Lines file with a {"messages": [...]} on each line',
    )
    parser.add_argument(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="the model to fine-tune: a name on the Hugging Face hub, or a folder "
        "(default: distilbert/distilgpt2; for chats, HuggingFaceTB/SmolLM2-135M-Instruct)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where checkpoints, TensorBoard events and curves go (default: runs/KIND)",
    )
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help="the last step (default: 600; text: 500; finetune: 40)",
    )
    parser.add_argument(
        "--optimizer",
        choices=["adamw", "singd"],
        default="adamw",
        help="singd is auto_singd (default: adamw)",
    )
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16", "float16"],
        help="the type to multiply in (default: float32; finetune: bfloat16)",
    )


def run_demo(args: argparse.Namespace) -> None:
    if args.steps is not None:
        whole_number("--steps", args.steps)
    if args.model is not None and args.kind != "finetune":
        raise ValueError(f"demo {args.kind} takes no --model: drop it, or run demo finetune")
    from flax_extra.cli import _demo_finetune, _demo_jobs  # Here, so that --help answers at once.

    out = (args.out or Path("runs", args.kind)).expanduser()
    if args.kind == "finetune":
        _demo_finetune.fine_tune(args, out)
    else:
        _demo_jobs.train_from_scratch(args, out)
