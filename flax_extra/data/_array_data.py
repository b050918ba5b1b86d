"""Batches from arrays in memory."""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Self

import jax
import numpy as np
from numpy.typing import NDArray

from flax_extra._internal.batch import is_unsplit, row_arrays
from flax_extra._internal.checks import whole_number
from flax_extra.data._convert import as_arrays, count_rows
from flax_extra.data._fingerprints import fingerprint
from flax_extra.typing import Data, PyTree

_NOT_SHUFFLED = -1
# A fingerprint covers rows from all over the arrays, which may be files larger than memory.
_STORED_FINGERPRINT_BYTES = 2**17
_COMPARED_FINGERPRINT_BYTES = 2**23
_FEWEST_FINGERPRINT_ROWS = 8

_noted: ContextVar[list["ArrayData"] | None] = ContextVar("noted_array_data", default=None)


class _Place(NamedTuple):
    """A place in an epoch, and what fixes the order of that epoch.

    Attributes:
        earlier_sizes: The numbers of rows that the data had earlier in this epoch. Added rows
            come after the old ones, in an order of their own.
    """

    epoch: int
    row: int
    seed: int | None
    earlier_sizes: tuple[int, ...] = ()


class ArrayData:
    """Cuts arrays into `(inputs, targets)` batches. Each iteration is one epoch.

    A loop keeps its own position, from the first epoch or from the last `set_state`, so one
    `ArrayData` can serve several loops. With several processes, give each the whole arrays:
    it yields its own share of every batch.

    Args:
        inputs: An array, a frame, a tuple of them or any pytree, with one row for each example.
            What is marked with `unsplit` goes whole into every batch.
        targets: What the loss compares the outputs with, in any of those forms, or `()` for none.
        batch_size: The rows in a batch, over all devices and processes.
        shuffle: Whether to draw a new order for each epoch.
        seed: With the epoch's number, fixes that order.
        drop_remainder: Whether to leave out a last batch that is short.

    Examples:
        >>> data = ArrayData(np.arange(5), (), batch_size=2)
        >>> [inputs.tolist() for inputs, _ in data]
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        inputs: PyTree,
        targets: PyTree,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_remainder: bool = False,
    ) -> None:
        arrays = as_arrays((inputs, () if targets is None else targets), keep_text=True)
        self._n_rows = count_rows(*arrays)
        self._structure: PyTree
        self._leaves, self._structure = jax.tree.flatten(
            jax.tree.map(np.asarray, arrays), is_leaf=is_unsplit
        )
        self._batch_size = whole_number("batch_size", batch_size)
        seed = whole_number("seed", seed, minimum=0)
        self._seed = seed if shuffle else None
        self._drop_remainder = drop_remainder
        self._origin = self._position = _Place(0, 0, self._seed)
        self._fingerprints: dict[tuple[int, int], int] = {}
        self._goes_on = True
        if not self._n_rows:
            raise ValueError("the data is empty: inputs have 0 rows, and ArrayData needs some")
        if not len(self):
            raise ValueError(
                f"the data is empty: drop_remainder leaves no batch of {batch_size} in "
                f"{self._n_rows} rows; lower batch_size, or keep the remainder"
            )

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return len(self._starts(0))

    def __repr__(self) -> str:
        order = "" if self._seed is None else f", shuffle=True, seed={self._seed}"
        drops = ", drop_remainder=True" if self._drop_remainder else ""
        return f"ArrayData({self._n_rows} rows, batch_size={self._batch_size}{order}{drops})"

    def __iter__(self) -> Iterator[tuple[PyTree, PyTree]]:
        noted = _noted.get()
        if noted is not None:
            noted.append(self)
        if not self._goes_on:
            self._position = _Place(self._position.epoch + 1, 0, self._seed)
        self._goes_on = False
        epoch, first_row, seed, earlier_sizes = self._position
        order = self._order(self._position)
        process = jax.process_index()
        n_processes = jax.process_count()
        takers = list(map(_row_taker, self._leaves))
        for start in self._starts(first_row):
            rows = order[start : start + self._batch_size]
            place = epoch, start + len(rows), seed, earlier_sizes
            self._position = tuple.__new__(_Place, place)  # One Python call fewer at each step.
            if n_processes > 1:
                rows = np.array_split(rows, n_processes)[process]
            yield self._structure.unflatten(map(operator.call, takers, itertools.repeat(rows)))

    def get_state(self) -> dict[str, PyTree]:
        """Returns the position after the last batch yielded."""
        epoch, row, seed, earlier_sizes = self._position
        state: dict[str, PyTree] = {
            "epoch": epoch,
            "row": row,
            "n_rows": self._n_rows,
            "seed": _NOT_SHUFFLED if seed is None else seed,
            "fingerprint": self._fingerprint(self._n_rows, _STORED_FINGERPRINT_BYTES),
        }
        if earlier_sizes:
            state["earlier_sizes"] = list(earlier_sizes)
        return state

    def set_state(self, state: Mapping[str, PyTree]) -> None:
        """Makes the next iteration yield what was left of the epoch at `get_state`.

        That epoch keeps its order, so another seed or batch size skips and repeats no row. Rows
        that were added at the end of the arrays come last in it.

        Raises:
            ValueError: If the number of rows has changed in any other way, in mid-epoch.
        """
        if not can_go_on(self, state):
            raise ValueError(
                f"the state is in mid-epoch in data of {state['n_rows']} rows, but this data has "
                f"{self._n_rows}, and does not begin with those: give it the old rows first, or "
                "start from its beginning, without set_state"
            )
        place = _Place(state["epoch"], 0, self._seed)
        has_grown = self._has_grown_from(state)
        if state["row"] and (has_grown or state["n_rows"] == self._n_rows):
            seed = state.get("seed", self._seed)
            sizes = tuple(state.get("earlier_sizes", ()))
            if has_grown:
                sizes += (state["n_rows"],)
            place = _Place(
                place.epoch, state["row"], None if seed == _NOT_SHUFFLED else seed, sizes
            )
        self._origin = self._position = place
        self._goes_on = True

    def _rewound(self) -> Self:
        """Returns a view of the same arrays, untouched by earlier iterations."""
        view = copy.copy(self)
        view._position = self._origin
        view._goes_on = True
        return view

    def _starts(self, first_row: int) -> range:
        fewest_rows = self._batch_size if self._drop_remainder else 1
        return range(first_row, self._n_rows - fewest_rows + 1, self._batch_size)

    def _order(self, place: _Place) -> NDArray[np.intp]:
        if place.seed is None:
            return np.arange(self._n_rows)
        # Unlike Generator, RandomState gives the same order in every NumPy release.
        random = np.random.RandomState(np.random.MT19937([place.seed, place.epoch]))
        spans = itertools.pairwise((0, *place.earlier_sizes, self._n_rows))
        return np.concatenate([start + random.permutation(stop - start) for start, stop in spans])

    def _has_grown_from(self, state: Mapping[str, PyTree]) -> bool:
        if state["n_rows"] >= self._n_rows:
            return False
        old_rows = self._fingerprint(state["n_rows"], _STORED_FINGERPRINT_BYTES)
        return old_rows == state.get("fingerprint")

    def _fingerprint(self, n_rows: int, n_bytes: int) -> int:
        """Covers about `n_bytes`, spread evenly over the first `n_rows`."""
        if (n_rows, n_bytes) not in self._fingerprints:
            arrays = row_arrays(self._leaves)
            row_bytes = max(sum(array[:1].nbytes for array in arrays), 1)
            n_covered = min(max(n_bytes // row_bytes, _FEWEST_FINGERPRINT_ROWS), n_rows)
            rows = np.linspace(0, n_rows - 1, n_covered).round().astype(np.intp)
            self._fingerprints[n_rows, n_bytes] = fingerprint([array[rows] for array in arrays])
        return self._fingerprints[n_rows, n_bytes]


def private_view(data: Data) -> Data:
    """Returns data whose position no other loop can move, where its kind allows that."""
    return data._rewound() if isinstance(data, ArrayData) else data


def settings_of(data: ArrayData) -> dict[str, int | None]:
    """Returns what decides which rows go into which batch."""
    return {"batch_size": data._batch_size, "seed": data._seed}


def description_of(data: ArrayData) -> dict[str, PyTree]:
    """Returns what every process must give it alike, by names that an error can use."""
    return {
        "numbers of rows": data._n_rows,
        "rows": data._fingerprint(data._n_rows, _COMPARED_FINGERPRINT_BYTES),
        "seeds": data._seed,
        "batch sizes": data._batch_size,
        "numbers of batches": len(data),
    }


def can_go_on(data: ArrayData, state: Mapping[str, PyTree]) -> bool:
    """Whether `set_state` can take `state` without losing or repeating a row of its epoch."""
    n_left = state["n_rows"] - state["row"]
    fewest_rows = data._batch_size if data._drop_remainder else 1
    is_between_epochs = not state["row"] or n_left < fewest_rows
    return is_between_epochs or state["n_rows"] == data._n_rows or data._has_grown_from(state)


@contextmanager
def noting_array_data() -> Iterator[list[ArrayData]]:
    """Collects each `ArrayData` that begins a pass, as behind a generator, which hides it."""
    noted: list[ArrayData] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def _row_taker(leaf: PyTree) -> Callable[[NDArray[np.intp]], PyTree]:
    if is_unsplit(leaf) or not leaf.ndim:
        return lambda _: leaf
    # `take` is the faster, but first copies the whole of a frame's values or of a strided view.
    if leaf.flags.c_contiguous:
        return functools.partial(leaf.take, axis=0)
    return functools.partial(operator.getitem, leaf)
