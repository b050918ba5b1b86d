"""`flax-extra bench`: its options. The work is in `_bench_job`, so that --help needs no JAX."""

import argparse
import re

OPTIMIZERS = ("sgd", "momentum", "adam", "adamw", "singd", "singd-diagonal")


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="alexnet, rnnlm, or module:factory, where factory() returns a Linen module "
        "or factory(rngs) an NNX module",
    )
    parser.add_argument(
        "--input-shape",
        type=_shape,
        metavar="SHAPE",
        help="the shape of one example, such as 28,28,1 (default: 224,224,3 for alexnet, "
        "256 for rnnlm)",
    )
    parser.add_argument(
        "--input-dtype",
        choices=("float32", "int32", "uint8"),
        help="integers are drawn from 0 and 1 (default: float32; bytes for rnnlm)",
    )
    parser.add_argument(
        "--batch-size", type=int, metavar="N", help="default: 128 for alexnet, otherwise 32"
    )
    parser.add_argument(
        "--precision", choices=("float32", "bfloat16", "float16"), help="default: the model's own"
    )
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="sgd", help="default: sgd")
    parser.add_argument(
        "--runs", type=int, default=10, metavar="N", help="timed runs of each path (default: 10)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, not a table")


def run_bench(args: argparse.Namespace) -> None:
    from flax_extra.cli import _bench_job

    _bench_job.print_measurement(args)


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x]\s*|\s+", text.strip("()[], "))
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"expected sizes such as 28,28,1, but got {text!r}")
    return tuple(map(int, sizes))
