"""A run's numbers as a table."""

import array
import csv
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from flax_extra._checks import optional_import
from flax_extra.report._events import Event, EventT, metrics_of
from flax_extra.report._output import is_main_process
from flax_extra.state import Progress

_COUNTERS = ("repeat", "fold", "epoch", "step")


class History:
    """Keeps one row for each checkpoint or, as `on_step`, for each step.

    The columns are `step` and each metric as `group/name`. A step's row also has `epoch` and,
    in cross-validation, `repeat` and `fold`. A number takes eight bytes.

    Example:
        >>> from flax_extra.state import Checkpoint
        >>> history = History()
        >>> _ = history(Checkpoint(step=1, metrics={"train": {"loss": 0.5}}))
        >>> history.rows
        [{'step': 1, 'train/loss': 0.5}]
    """

    def __init__(self) -> None:
        # Consecutive rows with the same columns share one flat array.
        self._blocks: list[tuple[tuple[str, ...], array.array[float]]] = []

    def __call__(self, event: EventT) -> EventT:
        """Adds a row, and returns its argument."""
        row = _row(event)
        if not self._blocks or self._blocks[-1][0] != tuple(row):
            self._blocks.append((tuple(row), array.array("d")))
        self._blocks[-1][1].fromlist(list(row.values()))
        return event

    @property
    def rows(self) -> list[dict[str, float]]:
        """A copy of the rows, oldest first."""
        return list(self._rows())

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes CSV. A column that a spreadsheet would read as a formula gets a leading `'`."""
        if is_main_process():
            columns = self._columns()
            with _create(path) as file:
                writer = csv.DictWriter(file, columns)
                writer.writerow({column: _as_text(column) for column in columns})
                writer.writerows(self._rows())

    def to_jsonl(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON Lines. JSON has no NaN or infinity, so those become `null`."""
        if is_main_process():
            with _create(path) as file:
                for row in self._rows():
                    finite = {name: v if math.isfinite(v) else None for name, v in row.items()}
                    file.write(json.dumps(finite) + "\n")

    def to_pandas(self) -> Any:
        """Returns a `pandas.DataFrame`, with NaN where a row lacks a column."""
        pandas = optional_import("pandas", needed_for="History.to_pandas")
        return pandas.DataFrame(self.rows, columns=self._columns())

    def _columns(self) -> list[str]:
        names = dict.fromkeys(name for names, _ in self._blocks for name in names)
        return sorted(names, key=lambda name: name not in _COUNTERS) or ["step"]

    def _rows(self) -> Iterator[dict[str, float]]:
        for names, values in self._blocks:
            for start in range(0, len(values), len(names)):
                cells = zip(names, values[start : start + len(names)], strict=True)
                yield {name: int(value) if name in _COUNTERS else value for name, value in cells}


def _row(event: Event) -> dict[str, float]:
    groups = metrics_of(event)
    names = _COUNTERS if isinstance(event, Progress) else ["step"]
    counters = {name: value for name in names if (value := getattr(event, name)) is not None}
    return counters | {f"{g}/{name}": v for g in groups for name, v in groups[g].items()}


def _as_text(cell: str) -> str:
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula else cell


def _create(path: str | os.PathLike[str]) -> TextIO:
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("w", encoding="utf-8", newline="")
