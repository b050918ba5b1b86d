"""Parses the command line, and turns errors into one line each."""

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from flax_extra import __version__
from flax_extra._internal.checks import whole_number
from flax_extra.cli._bench import add_bench_arguments, run_bench
from flax_extra.cli._demo import add_demo_arguments, run_demo
from flax_extra.cli._runs import add_runs_arguments, run_runs

if TYPE_CHECKING:
    import jax

_COMMANDS = {
    "demo": (
        add_demo_arguments,
        run_demo,
        "train or fine-tune a small model, and resume when run again",
    ),
    "bench": (add_bench_arguments, run_bench, "measure a model's speed and memory"),
    "runs": (add_runs_arguments, run_runs, "list, compare and plot stored runs"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report("warning", message)
            args.devices = _devices(args.devices)
            args.run(args)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, RuntimeError, ImportError, MemoryError) as error:
        _report("error", error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="flax-extra", description="Training for JAX and Flax.")
    parser.add_argument("--version", action="version", version=f"flax-extra {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (add_arguments, run, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        add_arguments(command)
        command.set_defaults(run=run, devices=None)
        if run is not run_runs:
            command.add_argument(
                "--devices",
                type=int,
                metavar="N",
                help="how many devices to use (default: all); on a CPU they are emulated",
            )
    return parser


def _devices(count: int | None) -> "list[jax.Device] | None":
    if count is None:
        return None
    import jax  # Here, so that --help answers at once.

    whole_number("--devices", count)
    with contextlib.suppress(RuntimeError):  # JAX has started already, with the devices it has.
        jax.config.update("jax_num_cpu_devices", count)
    devices = jax.devices()
    if count > len(devices):
        raise ValueError(f"--devices {count}: there are only {len(devices)} {devices[0].platform}s")
    return list(devices[:count])


def _report(level: str, message: object) -> None:
    print(f"flax-extra: {level}: {' '.join(str(message).split())}", file=sys.stderr)
