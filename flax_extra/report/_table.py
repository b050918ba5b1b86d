"""A history's rows, at eight bytes a number."""

import array
import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Row = dict[str, float]

COUNTERS = ("repeat", "fold", "epoch", "step")


class _Block(NamedTuple):
    """Consecutive rows with the same columns, in one flat array."""

    first_row: int
    names: tuple[str, ...]
    values: "array.array[float]"


class Table:
    """A sequence of rows. Adding one, or asking for the columns, takes no longer as it grows."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._blocks: list[_Block] = []
        self._n_rows = 0
        self._first_row_with: dict[str, int] = {}
        for row in rows:
            self.append(row)

    def __len__(self) -> int:
        return self._n_rows

    def __iter__(self) -> Iterator[Row]:
        return self.rows_from(0)

    def __getitem__(self, index: int) -> Row:
        n_blocks = bisect.bisect_right(self._blocks, index, key=lambda block: block.first_row)
        first_row, names, values = self._blocks[n_blocks - 1]
        start = (index - first_row) * len(names)
        cells = zip(names, values[start : start + len(names)], strict=True)
        return {name: int(value) if name in COUNTERS else value for name, value in cells}

    def rows_from(self, start: int) -> Iterator[Row]:
        return (self[index] for index in range(start, self._n_rows))

    def columns(self) -> list[str]:
        return counters_first(self._first_row_with) or ["step"]

    def append(self, row: Row) -> None:
        values = array.array("d", row.values())
        names = tuple(row)
        if self._blocks and self._blocks[-1].names == names:
            self._blocks[-1].values.extend(values)
        else:
            self._blocks.append(_Block(self._n_rows, names, values))
            for name in names:
                self._first_row_with.setdefault(name, self._n_rows)
        self._n_rows += 1

    def truncate(self, n_rows: int) -> None:
        """Keeps the first `n_rows`."""
        while self._blocks and self._blocks[-1].first_row >= n_rows:
            self._blocks.pop()
        if self._blocks:
            first_row, names, values = self._blocks[-1]
            del values[(n_rows - first_row) * len(names) :]
        self._first_row_with = {
            name: index for name, index in self._first_row_with.items() if index < n_rows
        }
        self._n_rows = n_rows


def counters_first(names: Iterable[str]) -> list[str]:
    """Returns each name once, in the order of a file's columns."""
    present = dict.fromkeys(names)
    counters = [name for name in COUNTERS if name in present]
    return counters + [name for name in present if name not in COUNTERS]


def is_checkpoint_row(row: Row) -> bool:
    """Whether a checkpoint made the row. Only a single step's row has an epoch."""
    return "epoch" not in row


def row_order(row: Row) -> tuple[float, bool]:
    """Orders rows as a loop reports them: a step's own row comes before its checkpoint's."""
    return row["step"], is_checkpoint_row(row)


def is_superseded(old: Row, new: Row, first_step: float) -> bool:
    """Whether `old` belongs to a course that the run left when it trained from `first_step`."""
    if is_checkpoint_row(new) and not is_checkpoint_row(old):
        return old["step"] > new["step"]  # The steps that led up to a checkpoint come before it.
    return old["step"] >= first_step
