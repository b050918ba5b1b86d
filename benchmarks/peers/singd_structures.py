"""SINGD on the same model, with one structure throughout."""

from benchmarks.peers.race import Peer, Race
from benchmarks.peers.singd_groups import ours, theirs


def race(structure, n_steps=50):
    peer = Peer("singd", lambda: theirs(structure, structure, n_steps))
    return Race(f"SINGD, {structure}", lambda: ours(structure, structure), [peer])


RACES = [
    *map(race, ("diagonal", "block30diagonal", "dense", "hierarchical15_15")),
    race("triltoeplitz", n_steps=8),
]
