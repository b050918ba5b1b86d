"""Batches from arrays in memory."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from flax_extra._internal.checks import whole_number
from flax_extra.data._convert import as_arrays, count_rows


class ArrayData:
    """Cuts arrays into `(inputs, targets)` batches. Each iteration is one epoch.

    A loop keeps its own position, from the first epoch or from the last `set_state`, so one
    `ArrayData` can serve several loops. With several processes, give each the whole arrays:
    it yields its own share of every batch.

    Args:
        inputs: An array, a frame, a tuple of them or any pytree, with one row for each example.
        targets: The same, or `()` for none.
        batch_size: The rows in a batch, over all devices and processes.
        shuffle: Whether to draw a new order for each epoch.
        seed: With the epoch's number, fixes that order.
        drop_remainder: Whether to leave out a last batch that is short.

    >>> data = ArrayData(np.arange(5), (), batch_size=2)
    >>> [inputs.tolist() for inputs, _ in data]
    [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        inputs: Any,
        targets: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_remainder: bool = False,
    ) -> None:
        arrays = as_arrays((inputs, () if targets is None else targets))
        self._n_rows = count_rows(*arrays)
        self._leaves, self._structure = jax.tree.flatten(jax.tree.map(np.asarray, arrays))
        self._batch_size = whole_number("batch_size", batch_size)
        self._shuffle, self._seed = shuffle, whole_number("seed", seed, minimum=0)
        self._drop_remainder = drop_remainder
        self._origin = self._position = (0, 0)  # The epoch, and the rows used of it.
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

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        epoch, first_row = self._position if self._goes_on else (self._position[0] + 1, 0)
        self._goes_on = False
        self._position = (epoch, first_row)
        order = self._order(epoch)
        process, n_processes = jax.process_index(), jax.process_count()
        for start in self._starts(first_row):
            rows = order[start : start + self._batch_size]
            self._position = (epoch, start + len(rows))
            if n_processes > 1:
                rows = np.array_split(rows, n_processes)[process]
            yield jax.tree.unflatten(self._structure, [_take(leaf, rows) for leaf in self._leaves])

    def get_state(self) -> dict[str, int]:
        """Returns the position after the last batch yielded."""
        epoch, row = self._position
        return {"epoch": epoch, "row": row, "n_rows": self._n_rows}

    def set_state(self, state: Mapping[str, int]) -> None:
        """Makes the next iteration yield what was left of the epoch at `get_state`."""
        epoch, row = state["epoch"], state["row"]
        if state["n_rows"] != self._n_rows:
            warnings.warn(
                f"the saved position is in data of {state['n_rows']} rows, but this data has "
                f"{self._n_rows}: starting the epoch from its beginning",
                stacklevel=2,
            )
            row = 0
        self._origin = self._position = (epoch, row)
        self._goes_on = True

    def _rewound(self) -> Self:
        """Returns a view of the same arrays, untouched by earlier iterations."""
        view = copy.copy(self)
        view._position, view._goes_on = self._origin, True
        return view

    def _starts(self, first_row: int) -> range:
        fewest_rows = self._batch_size if self._drop_remainder else 1
        return range(first_row, self._n_rows - fewest_rows + 1, self._batch_size)

    def _order(self, epoch: int) -> Any:
        if not self._shuffle:
            return np.arange(self._n_rows)
        # Unlike Generator, RandomState gives the same order in every NumPy release.
        bits = np.random.MT19937([self._seed, epoch])
        return np.random.RandomState(bits).permutation(self._n_rows)


def _take(array: Any, rows: Any) -> Any:
    if not array.ndim:
        return array
    # `take` is the faster, but first copies the whole of a frame's values or of a strided view.
    return array.take(rows, axis=0) if array.flags.c_contiguous else array[rows]


def private_view(data: Any) -> Any:
    """Returns data whose position no other loop can move, where its kind allows that."""
    return data._rewound() if isinstance(data, ArrayData) else data
