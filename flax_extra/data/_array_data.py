"""Batches from arrays in memory."""

import copy
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import jax
import numpy as np
from numpy.typing import NDArray

from flax_extra._internal.batch import is_unsplit
from flax_extra._internal.checks import whole_number
from flax_extra.data._convert import as_arrays, count_rows
from flax_extra.typing import Data, PyTree

_NOT_SHUFFLED = -1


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
        # The epoch, the rows used of it, and the seed of its order.
        self._origin = self._position = (0, 0, self._seed)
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
        if not self._goes_on:
            self._position = (self._position[0] + 1, 0, self._seed)
        self._goes_on = False
        epoch, first_row, seed = self._position
        order = self._order(epoch, seed)
        process, n_processes = jax.process_index(), jax.process_count()
        takers = list(map(_row_taker, self._leaves))
        for start in self._starts(first_row):
            rows = order[start : start + self._batch_size]
            self._position = (epoch, start + len(rows), seed)
            if n_processes > 1:
                rows = np.array_split(rows, n_processes)[process]
            yield self._structure.unflatten(map(operator.call, takers, itertools.repeat(rows)))

    def get_state(self) -> dict[str, int]:
        """Returns the position after the last batch yielded."""
        epoch, row, seed = self._position
        stored_seed = _NOT_SHUFFLED if seed is None else seed
        return {"epoch": epoch, "row": row, "n_rows": self._n_rows, "seed": stored_seed}

    def set_state(self, state: Mapping[str, int]) -> None:
        """Makes the next iteration yield what was left of the epoch at `get_state`.

        That epoch keeps its order, so another seed or batch size skips and repeats no row.
        """
        epoch, row, seed = state["epoch"], state["row"], self._seed
        if state["n_rows"] != self._n_rows:
            warnings.warn(
                f"the saved position is in data of {state['n_rows']} rows, but this data has "
                f"{self._n_rows}: starting the epoch from its beginning",
                stacklevel=2,
            )
            row = 0
        if row and "seed" in state:
            seed = None if state["seed"] == _NOT_SHUFFLED else state["seed"]
        self._origin = self._position = (epoch, row, seed)
        self._goes_on = True

    def _rewound(self) -> Self:
        """Returns a view of the same arrays, untouched by earlier iterations."""
        view = copy.copy(self)
        view._position, view._goes_on = self._origin, True
        return view

    def _starts(self, first_row: int) -> range:
        fewest_rows = self._batch_size if self._drop_remainder else 1
        return range(first_row, self._n_rows - fewest_rows + 1, self._batch_size)

    def _order(self, epoch: int, seed: int | None) -> NDArray[np.intp]:
        if seed is None:
            return np.arange(self._n_rows)
        # Unlike Generator, RandomState gives the same order in every NumPy release.
        bits = np.random.MT19937([seed, epoch])
        return np.random.RandomState(bits).permutation(self._n_rows)


def private_view(data: Data) -> Data:
    """Returns data whose position no other loop can move, where its kind allows that."""
    return data._rewound() if isinstance(data, ArrayData) else data


def settings_of(data: ArrayData) -> dict[str, int | None]:
    """Returns what decides which rows go into which batch."""
    return {"batch_size": data._batch_size, "seed": data._seed}


def _row_taker(leaf: PyTree) -> Callable[[NDArray[np.intp]], PyTree]:
    if is_unsplit(leaf) or not leaf.ndim:
        return lambda _: leaf
    # `take` is the faster, but first copies the whole of a frame's values or of a strided view.
    if leaf.flags.c_contiguous:
        return functools.partial(leaf.take, axis=0)
    return functools.partial(operator.getitem, leaf)
