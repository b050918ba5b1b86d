"""A run's numbers as a table."""

import array
import csv
import io
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from flax_extra._internal.checks import optional_import
from flax_extra._internal.files import write_whole
from flax_extra._internal.output import is_main_process
from flax_extra.report._events import Event, EventT, metrics_of
from flax_extra.state import Progress

_COUNTERS = ("repeat", "fold", "epoch", "step")
_Row = dict[str, Any]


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

    def to_csv(self, path: str | os.PathLike[str], *, keep_earlier: bool = False) -> None:
        """Writes CSV. A column that a spreadsheet would read as a formula gets a leading `'`.

        Args:
            path: The file to replace.
            keep_earlier: Whether to keep the file's rows from before this history's first step,
                as a resumed run should. Calling again repeats no row.
        """
        if is_main_process():
            path = Path(path).expanduser().resolve()
            earlier = self._earlier(path, csv.DictReader) if keep_earlier else []
            names = (name for row in earlier for name in row)
            headers = {name: _as_text(name) for name in self._columns()}
            columns = dict.fromkeys([*names, *headers.values()])
            text = io.StringIO()
            writer = csv.DictWriter(text, columns)
            writer.writeheader()
            writer.writerows(earlier)
            writer.writerows({headers[n]: v for n, v in row.items()} for row in self._rows())
            write_whole(path, text.getvalue().encode())

    def to_jsonl(self, path: str | os.PathLike[str], *, keep_earlier: bool = False) -> None:
        """As `to_csv`, in JSON Lines. JSON has no NaN or infinity, so those become `null`."""
        if is_main_process():
            path = Path(path).expanduser().resolve()
            earlier = self._earlier(path, lambda f: map(json.loads, f)) if keep_earlier else []
            rows = itertools.chain(earlier, map(_finite, self._rows()))
            write_whole(path, "".join(f"{json.dumps(row)}\n" for row in rows).encode())

    def to_pandas(self) -> Any:
        """Returns a `pandas.DataFrame`, with NaN where a row lacks a column."""
        pandas = optional_import("pandas", needed_for="History.to_pandas")
        return pandas.DataFrame(self.rows, columns=self._columns())

    def _earlier(self, path: Path, parse: Callable[[TextIO], Iterable[_Row]]) -> list[_Row]:
        """The file's rows, less those of the steps that were trained again."""
        if not path.exists():
            return []
        starts: dict[tuple[str, ...], float] = {}
        for row in self._rows():
            starts.setdefault(_fold(row), row["step"])
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:  # A spreadsheet adds a BOM.
                return [r for r in parse(file) if int(r["step"]) < starts.get(_fold(r), math.inf)]
        except (KeyError, TypeError, ValueError, csv.Error) as error:
            raise ValueError(
                f"{path} does not hold a history in this format: choose another path"
            ) from error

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


def _fold(row: _Row) -> tuple[str, ...]:
    """As text, which is how CSV gives it back."""
    return tuple(str(row.get(name, "")) for name in ("repeat", "fold"))


def _finite(row: _Row) -> _Row:
    return {name: value if math.isfinite(value) else None for name, value in row.items()}
