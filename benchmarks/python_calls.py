"""Counts the calls that the loop makes for each step of the tiny MLP.

    python -m benchmarks.python_calls

The count is the difference between a long and a short interval, so the checkpoint's drop out.
"""

import collections
import sys

from benchmarks.peers import loops, mlp

SHORT, LONG = 500, 1500


def calls_in(turn):
    counts = collections.Counter()
    turn.run()
    sys.setprofile(lambda _frame, event, _argument: counts.update([event]))
    try:
        turn.run()
    finally:
        sys.setprofile(None)
    return counts


def main():
    print("| Loop | Python functions | Built-in functions |\n|---|---|---|")
    for name, prepare in {
        "TrainLoop": loops.train_loop,
        "Tuned jit loop": loops.tuned_loop,
    }.items():
        short, long = (
            calls_in(prepare(mlp.MODEL, mlp.OPTIMIZER, mlp.BATCHES[:n])) for n in (SHORT, LONG)
        )
        cells = (
            f"{(long[kind] - short[kind]) / (LONG - SHORT):.1f}" for kind in ("call", "c_call")
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
