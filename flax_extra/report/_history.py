"""A run's numbers as a table."""

import array
import csv
import functools
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from flax_extra._internal.checks import optional_import
from flax_extra._internal.files import replacing
from flax_extra._internal.output import html_table, is_main_process
from flax_extra.report._events import Event, EventT, metrics_of
from flax_extra.report._history_file import (
    COUNTERS,
    Parser,
    Row,
    csv_header,
    parse_csv,
    parse_jsonl,
    read_rows,
)
from flax_extra.state import Checkpoint, Progress

if TYPE_CHECKING:
    import pandas

_MAX_SHOWN_ROWS = 20


class History:
    """Keeps one row for each checkpoint or, as `on_step`, for each step.

    The columns are `step` and each metric as `group/name`. A step's row also has `epoch` and,
    in cross-validation, `repeat` and `fold`. A number takes eight bytes.

    Examples:
        >>> from flax_extra.state import Checkpoint
        >>> history = History()
        >>> _ = history(Checkpoint(step=1, metrics={"train": {"loss": 0.5}}))
        >>> history.rows
        [{'step': 1, 'train/loss': 0.5}]
    """

    def __init__(self) -> None:
        self._table = _Table()
        self._latest: tuple[str, int] | None = None
        self._is_latest_partial = False

    def __call__(self, event: EventT) -> EventT:
        """Adds a row, and returns its argument."""
        row = _row(event)
        place = None
        is_partial = False
        if isinstance(event, Checkpoint):
            place = (event.run_id, event.step)
            is_partial = event.is_preempted
        if place is not None and place == self._latest:
            # A step that comes again keeps one row, the more complete one.
            if is_partial and not self._is_latest_partial:
                return event
            self._table.drop_last()
        self._table.append(row)
        self._latest = place
        self._is_latest_partial = is_partial
        return event

    @property
    def rows(self) -> list[dict[str, float]]:
        """A copy of the rows, oldest first."""
        return list(self._table)

    def to_csv(self, path: str | os.PathLike[str], *, keep_earlier: bool = False) -> None:
        """Writes CSV. A column that a spreadsheet would read as a formula gets a leading `'`.

        Args:
            path: The file to replace.
            keep_earlier: Whether to keep the file's rows from before this history's first step,
                as a resumed run should. Calling again repeats no row.

        Raises:
            ValueError: If `keep_earlier` finds a file that it could misread. The error gives the
                line and the cause, and the file is left as it is.
        """
        if not is_main_process():
            return
        path = Path(path).expanduser().resolve()
        parse = functools.partial(parse_csv, columns=self._table.columns())
        earlier = self._earlier(path, parse) if keep_earlier else _Table()
        columns = _counters_first([*earlier.columns(), *self._table.columns()])
        with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, columns)
            writer.writerow({name: csv_header(name) for name in columns})
            writer.writerows(itertools.chain(earlier, self._table))

    def to_jsonl(self, path: str | os.PathLike[str], *, keep_earlier: bool = False) -> None:
        """As `to_csv`, in JSON Lines. JSON has no NaN or infinity, so those become `null`."""
        if not is_main_process():
            return
        path = Path(path).expanduser().resolve()
        earlier = self._earlier(path, parse_jsonl) if keep_earlier else _Table()
        with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            for row in itertools.chain(earlier, self._table):
                finite = {name: x if math.isfinite(x) else None for name, x in row.items()}
                print(json.dumps(finite), file=file)

    def to_pandas(self) -> "pandas.DataFrame":
        """Returns a `pandas.DataFrame`, with NaN where a row lacks a column."""
        module = optional_import("pandas", needed_for="History.to_pandas")
        return module.DataFrame(self.rows, columns=self._table.columns())

    def __repr__(self) -> str:
        n_rows = len(self._table)
        return f"<History of {n_rows:,} row{'s' * (n_rows != 1)}: {self._table.columns()}>"

    def _repr_html_(self) -> str:
        columns, n_rows, half = self._table.columns(), len(self._table), _MAX_SHOWN_ROWS // 2

        def cells(start: int, stop: int) -> list[list[str]]:
            rows = self._table.between(start, stop)
            return [[_cell(row.get(name)) for name in columns] for row in rows]

        if n_rows <= _MAX_SHOWN_ROWS:
            return html_table(columns, cells(0, n_rows))
        shown = [*cells(0, half), ["..."] * len(columns), *cells(n_rows - half, n_rows)]
        return html_table(columns, shown, f"{n_rows:,} rows")

    def _earlier(self, path: Path, parse: Parser) -> "_Table":
        """Returns the file's rows, less those of the steps that were reported again."""
        starts: dict[tuple[float | None, ...], tuple[float, bool]] = {}
        for row in self._table:
            starts.setdefault(_fold(row), _position(row))
        earlier = _Table()
        for row in read_rows(path, parse) if path.is_file() else ():
            if _position(row) < starts.get(_fold(row), (math.inf, True)):
                earlier.append(row)
        return earlier


class _Table:
    """Rows of numbers. Consecutive rows with the same columns share one flat array."""

    def __init__(self) -> None:
        self._blocks: list[tuple[tuple[str, ...], array.array[float]]] = []

    def __len__(self) -> int:
        return sum(len(values) // len(names) for names, values in self._blocks)

    def __iter__(self) -> Iterator[Row]:
        return self.between(0, len(self))

    def append(self, row: Row) -> None:
        if not self._blocks or self._blocks[-1][0] != tuple(row):
            self._blocks.append((tuple(row), array.array("d")))
        self._blocks[-1][1].fromlist(list(row.values()))

    def drop_last(self) -> None:
        names, values = self._blocks[-1]
        del values[-len(names) :]
        if not values:
            self._blocks.pop()

    def columns(self) -> list[str]:
        return _counters_first(name for names, _ in self._blocks for name in names) or ["step"]

    def between(self, start: int, stop: int) -> Iterator[Row]:
        for names, values in self._blocks:
            width, n_rows = len(names), len(values) // len(names)
            for index in range(max(start, 0), min(stop, n_rows)):
                cells = zip(names, values[index * width : (index + 1) * width], strict=True)
                yield {name: int(value) if name in COUNTERS else value for name, value in cells}
            start, stop = start - n_rows, stop - n_rows


def _row(event: Event) -> Row:
    groups = metrics_of(event)
    names = COUNTERS if isinstance(event, Progress) else ["step"]
    counters = {name: value for name in names if (value := getattr(event, name)) is not None}
    return counters | {f"{g}/{name}": v for g in groups for name, v in groups[g].items()}


def _counters_first(names: Iterable[str]) -> list[str]:
    present = dict.fromkeys(names)
    return [n for n in COUNTERS if n in present] + [n for n in present if n not in COUNTERS]


def _fold(row: Row) -> tuple[float | None, ...]:
    return row.get("repeat"), row.get("fold")


def _position(row: Row) -> tuple[float, bool]:
    """Orders rows as a loop reports them: a step's own row, which has an epoch, comes first."""
    return row["step"], "epoch" not in row


def _cell(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.6g}"
