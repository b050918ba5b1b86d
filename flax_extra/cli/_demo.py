"""The arguments of `flax-extra demo`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kind",
        nargs="?",
        choices=["digits", "text"],
        default="digits",
        help="a CNN on images (the default), or a recurrent language model on a file's bytes",
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="PATH",
        help="a folder of MNIST-format IDX files, gzipped or not; for text, any file "
        "(default: the embedded digits; Python's own reference text)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where checkpoints, TensorBoard events and curves go (default: runs/KIND)",
    )
    parser.add_argument(
        "--steps", type=int, metavar="N", help="the last step (default: 600; for text 500)"
    )
    parser.add_argument("--optimizer", choices=["adamw", "singd"], default="adamw")
    parser.add_argument(
        "--precision", choices=["float32", "bfloat16", "float16"], default="float32"
    )


def run(args: argparse.Namespace) -> None:
    from flax_extra.cli import _demo_jobs  # Here, so that --help answers at once.

    _demo_jobs.run(args)
