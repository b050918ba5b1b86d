"""Times flax_extra beside its peers, and prints the median ratios as a Markdown table.

    python -m benchmarks.peers                  # every row
    python -m benchmarks.peers rnnlm alexnet    # some rows

The contenders of a row take turns, round after round, so that a drift in the machine's speed hits
them alike. A ratio below 1 means that flax_extra is ahead. Each row has a process of its own.
"""

import argparse
import subprocess
import sys

ROWS = (
    "mlp",
    "dispatch",
    "gpt2",
    "rnnlm",
    "alexnet",
    "singd_groups",
    "singd_structures",
    "auto_singd",
    "micro_batches",
    "nnx_overhead",
    "loader_overlap",
)
HEADER = "| Work | flax_extra | Peer | Peer's figure | Ratio | Range |\n" + "|---" * 6 + "|"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"unknown row {unknown.pop()!r}: choose from {', '.join(ROWS)}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but got {args.rounds}")

    print(HEADER, flush=True)
    command = [sys.executable, "-m", "benchmarks.peers.race", str(args.rounds)]
    failed = [row for row in args.rows or ROWS if subprocess.run([*command, row]).returncode]
    # Only now, or this process would hold the accelerator that the rows need.
    from benchmarks.machine import describe_machine

    machine = describe_machine("torch", "keras", "singd")
    print(f"\nMedians of {args.rounds} rounds, in float32 on one device. {machine}")
    if failed:
        sys.exit(f"These rows failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
