"""Chooses where to cut a forward pass, so that its backward pass holds the fewest bytes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flax_extra._internal.jaxpr import holds_product
from flax_extra.step._dependence import Operation, Value

# A backward pass keeps no result of these: it does not need one, or XLA fuses them away.
_UNSAVED = frozenset(
    {"add", "sub", "neg", "select_n", "convert_element_type", "stop_gradient", "name", "copy"}
    | {"broadcast_in_dim", "iota", "reshape", "slice", "squeeze", "transpose"}
    | {"sharding_constraint"}
)
_N_BUDGETS = 32

Bytes = NDArray[np.float64]


def best_cuts(operations: Sequence[Operation]) -> list[int]:
    """Returns the indices at which segments start, but for the first one's.

    The last segment holds the last product alone. The others minimise the bytes that cross a cut,
    plus the activations of the largest segment.
    """
    lifetimes = _Lifetimes(operations)
    alive = lifetimes.alive_before()
    products = [index for index, operation in enumerate(operations) if holds_product(operation.eqn)]
    # Between two products, only the narrowest place is worth a thought.
    places = [0]
    for first, second in itertools.pairwise(products):
        places.append(first + 1 + int(alive[first + 1 : second + 1].argmin()))
    if len(places) == 1:
        return []

    saved = np.cumsum([0, *map(_saved_bytes, operations)])[places]
    budgets = np.geomspace(1 + np.diff(saved).max(), 1 + saved[-1], _N_BUDGETS)
    # For each budget of a segment's activations: the fewest bytes that cross the cuts up to a
    # place, and where the segment that ends there then starts.
    fewest = np.zeros((_N_BUDGETS, len(places)))
    starts = np.zeros((_N_BUDGETS, len(places)), int)
    for end in range(1, len(places)):
        totals = fewest[:, :end] + lifetimes.crossing(places[end])[places[:end]]
        totals[saved[end] - saved[:end] > budgets[:, None]] = np.inf
        fewest[:, end] = totals.min(1)
        starts[:, end] = totals.argmin(1)

    best = (fewest[:, -1] + budgets).argmin()
    cuts = []
    end = len(places) - 1
    while end:
        cuts.append(places[end])
        end = starts[best, end]
    return cuts[::-1]


class _Lifetimes:
    """Where each value that some operation reads is made, and where it is last read."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        made = {}
        last_read = {}
        for index, operation in enumerate(operations):
            made.update(dict.fromkeys(operation.results, index))
            last_read.update({value: index for value in operation.operands if value in made})
        self._n_places = len(operations) + 1
        self._made = np.array([made[value] for value in last_read], int)
        self._last_read = np.array(list(last_read.values()), int)
        self._sizes = np.array(list(map(_n_bytes, last_read)), float)

    def alive_before(self) -> Bytes:
        """For each operation, the bytes that would cross a cut just ahead of it."""
        born = np.bincount(self._made + 1, self._sizes, self._n_places)
        dead = np.bincount(self._last_read + 1, self._sizes, self._n_places)
        return np.cumsum(born - dead, dtype=float)

    def crossing(self, cut: int) -> Bytes:
        """For each start of a segment that ends at `cut`, the bytes that it hands on."""
        crosses = (self._made < cut) & (self._last_read >= cut)
        by_origin = np.bincount(self._made[crosses], self._sizes[crosses], cut)
        return np.cumsum(by_origin[::-1], dtype=float)[::-1]


def _saved_bytes(operation: Operation) -> int:
    return 0 if operation.name in _UNSAVED else sum(map(_n_bytes, operation.results))


def _n_bytes(value: Value) -> int:
    return math.prod(value.shape) * getattr(value.dtype, "itemsize", 0)
