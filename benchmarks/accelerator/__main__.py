"""Checks an accelerator's results against a CPU's, races three models on it, and measures remat.

    python -m benchmarks.accelerator

It downloads nothing, and ends within 8 minutes: a part that would run past them is reported as
failed. On a CPU the races are small. Each part has a process of its own, so that this one holds
none of the accelerator's memory. A ratio below 1 means that flax_extra is ahead.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.peers.__main__ import HEADER

PARTS = ("check", "gpt2", "alexnet", "rnnlm", "memory")
LIMIT_SECONDS = 470


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parts = parser.parse_args().parts or PARTS
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}: choose among {', '.join(PARTS)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.
    deadline, failed = time.monotonic() + LIMIT_SECONDS, []

    def run(module, *arguments, **variables):
        command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
        seconds = max(deadline - time.monotonic(), 0)
        try:
            subprocess.run(command, env=os.environ | variables, timeout=seconds, check=True)
        except subprocess.SubprocessError as error:
            failed.append(str(error))

    if "check" in parts:
        with tempfile.TemporaryDirectory() as folder:
            run("accelerator.check", "write", f"{folder}/cpu.npz", JAX_PLATFORMS="cpu")
            if not failed:
                run("accelerator.check", "compare", f"{folder}/cpu.npz")
    if races := [part for part in parts if part not in ("check", "memory")]:
        print(f"\n{HEADER}", flush=True)
    for race in races:
        run("accelerator.races", race)
    if "memory" in parts:
        print(flush=True)
        run("step_memory", "--no-plan")
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
