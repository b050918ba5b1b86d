"""Runs the races of one row, and prints their lines of the table."""

import importlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

PEER_PACKAGES = ("torch", "keras", "singd")


class Turn(NamedTuple):
    """`run()` trains `n_steps` steps, and returns when the device has finished them."""

    run: Callable[[], object]
    n_steps: int
    temp_bytes: int | None = None


class Peer(NamedTuple):
    """Something to compare with."""

    name: str
    prepare: Callable[[], Turn]


class Race(NamedTuple):
    work: str
    prepare_ours: Callable[[], Turn]
    peers: list[Peer]


def run_race(race, n_rounds):
    ours, turns = race.prepare_ours(), {}
    for peer in race.peers:
        try:
            turns[peer] = peer.prepare()
        except ModuleNotFoundError as error:
            if error.name.partition(".")[0] not in PEER_PACKAGES:
                raise
            print_line(race.work, "", peer.name, f"skipped: no {error.name}", "", "")
    our_times, *their_times = take_turns([ours, *turns.values()], n_rounds)
    for (peer, turn), times in zip(turns.items(), their_times, strict=True):
        ratios = [a / b for a, b in zip(our_times, times, strict=True)]
        figures = duration(our_times), peer.name, duration(times)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        ratio = f"{statistics.median(ratios):.2f}"
        print_line(race.work, *figures, ratio, spread)
        if ours.temp_bytes and turn.temp_bytes:
            figures = megabytes(ours), peer.name, megabytes(turn)
            ratio = f"{ours.temp_bytes / turn.temp_bytes:.2f}"
            print_line(f"{race.work}: temporaries", *figures, ratio, "")


def take_turns(turns, n_rounds):
    """Returns each contender's seconds a step in each round, after one round to warm up."""
    rounds = [[seconds_a_step(turn) for turn in turns] for _ in range(1 + n_rounds)]
    return list(zip(*rounds[1:], strict=True))


def seconds_a_step(turn):
    time.sleep(0.05)  # The threads of the contender before spin for a while after their work.
    started = time.perf_counter()
    turn.run()
    return (time.perf_counter() - started) / turn.n_steps


def duration(times):
    seconds = statistics.median(times)
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.4g} ms"


def megabytes(turn):
    return f"{turn.temp_bytes / 1e6:.0f} MB"


def print_line(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    _, n_rounds, row = sys.argv
    for race in importlib.import_module(f"benchmarks.peers.{row}").RACES:
        run_race(race, int(n_rounds))
