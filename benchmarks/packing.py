"""How fast does `pack` work, and how full are its rows?

    python -m benchmarks.packing

The peer starts a new row whenever the next example does not fit. The exit status is 1 if a case
takes over 10 s, or fills less than 97% of its rows.
"""

import argparse
import sys
import time

import numpy as np

from benchmarks.machine import describe_machine
from flax_extra.data import pack

# The median length of a chat, the spread of its logarithm, and the length of a row.
CASES = [(45, 0.2, 256), (100, 0.6, 512), (100, 0.6, 1024), (300, 1.0, 8192)]


def n_rows_in_order(sizes, length):
    n_rows = room = 0
    for size in sizes:
        if size > room:
            n_rows += 1
            room = length
        room -= size
    return n_rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--n-examples", type=int, default=100_000)
    n_examples = parser.parse_args().n_examples
    print(f"{describe_machine('numpy')}\n")
    print("| Median tokens | Row | Seconds | Filled | Filled in order |\n|---|---|---|---|---|")
    has_passed = True
    for median, spread, length in CASES:
        sizes = np.random.default_rng(0).lognormal(np.log(median), spread, n_examples)
        sizes = sizes.clip(1, length).astype(int).tolist()
        by_size = {size: {"input_ids": [1] * size, "labels": [1] * size} for size in set(sizes)}
        started = time.perf_counter()
        _, labels = pack([by_size[size] for size in sizes], length)
        seconds = time.perf_counter() - started
        filled = sum(sizes) / labels.size
        in_order = sum(sizes) / (n_rows_in_order(sizes, length) * length)
        print(f"| {median} | {length:,} | {seconds:.1f} | {filled:.1%} | {in_order:.1%} |")
        has_passed &= seconds <= 10 and filled >= 0.97
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
