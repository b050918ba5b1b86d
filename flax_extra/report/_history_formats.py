"""A history as CSV or JSON Lines. Reading refuses whatever it could misread."""

import csv
import io
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Protocol, TextIO

from flax_extra.report._table import COUNTERS, Row

_MAX_FILE_BYTES = 2**30
_MAX_LINE_CHARACTERS = 2**20


class HistoryFormat(Protocol):
    """Turns rows into lines of text, and back."""

    def header(self, columns: list[str]) -> str: ...

    def lines(self, rows: Iterable[Row], columns: list[str]) -> Iterator[str]: ...

    def parse(self, lines: Iterable[str], columns: Collection[str]) -> Iterator[Row]: ...


class Csv:
    """A header, and a line a row with an empty cell for each value that it lacks."""

    def header(self, columns: list[str]) -> str:
        text = io.StringIO()
        csv.writer(text).writerow(map(_inert_header, columns))
        return text.getvalue()

    def lines(self, rows: Iterable[Row], columns: list[str]) -> Iterator[str]:
        for row in rows:
            yield ",".join(str(row.get(name, "")) for name in columns) + "\r\n"

    def parse(self, lines: Iterable[str], columns: Collection[str]) -> Iterator[Row]:
        """Yields rows. A header that is one of `columns` but for case and spacing gets its name."""
        records = (cells for cells in csv.reader(lines, strict=True) if "".join(cells).strip())
        header = next(records, None)
        if header is None:
            return
        separator = re.search(r"[;\t|]", header[0])
        if len(header) == 1 and separator:
            raise ValueError(
                f"the columns are separated by {separator[0]!r}, but must be separated by commas, "
                "with a point as the decimal mark"
            )
        names = _column_names(header, [*COUNTERS, *columns])
        _check_names([name for name in names if name])
        for cells in records:
            if len(cells) != len(names):
                raise ValueError(
                    f"the row has {len(cells)} cells but the header has {len(names)}, as happens "
                    "with a comma inside a number or a row that was cut short"
                )
            pairs = zip(names, map(str.strip, cells), strict=True)
            row = {name: _csv_number(name, cell) for name, cell in pairs if cell}
            _check_counters(row)
            yield row


class JsonLines:
    """An object a row. JSON has no NaN or infinity, so those become `null`."""

    def header(self, columns: list[str]) -> str:
        return ""

    def lines(self, rows: Iterable[Row], columns: list[str]) -> Iterator[str]:
        for row in rows:
            finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
            yield json.dumps(finite) + "\n"

    def parse(self, lines: Iterable[str], columns: Collection[str]) -> Iterator[Row]:
        for line in filter(str.strip, lines):
            try:
                # As a tuple of pairs, an object keeps a name that it has twice.
                pairs = json.loads(line, object_pairs_hook=tuple)
            except json.JSONDecodeError as error:
                cause = f"{error.msg}, column {error.colno}"
                raise ValueError(f"the text is not JSON ({cause})") from None
            except RecursionError:
                pairs = None
            if not isinstance(pairs, tuple):
                raise ValueError('the row is not one flat object, such as {"step": 1}')
            _check_names([name for name, _ in pairs])
            row = {name: _json_number(name, value) for name, value in pairs}
            _check_counters(row)
            yield row


def read_rows(
    path: Path, form: HistoryFormat, columns: Collection[str], *, whole_lines_only: bool = False
) -> Iterator[Row]:
    """Yields the file's rows, or raises a `ValueError` with the line and the cause."""
    size = path.stat().st_size
    if size > _MAX_FILE_BYTES:
        raise ValueError(
            f"{path} has {size:,} bytes, but a history reads at most {_MAX_FILE_BYTES:,}"
        )
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        lines = _NumberedLines(file, whole_only=whole_lines_only)
        try:
            yield from form.parse(lines, columns)
        except (ValueError, OverflowError, csv.Error) as error:
            raise ValueError(
                f"{path} does not hold a history that can be continued: in line {lines.number}, "
                f"{error}"
            ) from None


def _inert_header(name: str) -> str:
    """Returns a column's name in a form that a spreadsheet does not take for a formula."""
    is_formula = name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r"))
    return f"'{name}" if is_formula else name


class _NumberedLines:
    """A file's lines, each of a bounded length, and the number of the latest."""

    def __init__(self, file: TextIO, *, whole_only: bool) -> None:
        self._file = file
        self._whole_only = whole_only
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(_MAX_LINE_CHARACTERS + 1):
            self.number += 1
            if re.search("[\0\udc80-\udcff]", line):
                raise ValueError("the text is not UTF-8 (a spreadsheet calls that 'CSV UTF-8')")
            if len(line) > _MAX_LINE_CHARACTERS:
                raise ValueError(f"there are more than {_MAX_LINE_CHARACTERS:,} characters")
            if line.endswith(("\n", "\r")) or not self._whole_only:
                yield line


def _column_names(header: list[str], known: list[str]) -> list[str]:
    def loosely(name: str) -> str:
        return re.sub(r"[\s_']", "", name).casefold()

    exact = {_inert_header(name): name for name in known}
    absent = {loosely(name): name for text, name in exact.items() if text not in header}
    return [exact.get(cell) or absent.get(loosely(cell)) or cell.strip() for cell in header]


def _check_names(names: list[str]) -> None:
    if "step" not in names:
        raise ValueError(f"there is no column 'step' among {_quoted(', '.join(names))}")
    seen = set()
    for name in names:
        if name not in COUNTERS and "/" not in name:
            raise ValueError(f"the column {_quoted(name)} is not a metric named as group/name")
        if name in seen:
            raise ValueError(f"the column {_quoted(name)} appears twice")
        seen.add(name)


def _csv_number(name: str, cell: str) -> float:
    if not name:
        raise ValueError(f"{_quoted(cell)} is in a column that has no name")
    # As a step, 2.000 may mean two thousand, and 1.23E+05 has lost digits.
    if name in COUNTERS and not re.fullmatch(r"\d+(\.(?!000$)0*)?", cell):
        raise ValueError(f"{name} is {_quoted(cell)}, but must be a whole number in plain digits")
    try:
        return float(cell)
    except ValueError:
        raise ValueError(
            f"{_quoted(name)} is {_quoted(cell)}, but must be empty or a number such as 1234.5"
        ) from None


def _json_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | None):
        found = "nested" if isinstance(value, list | tuple) else _quoted(str(value))
        raise ValueError(f"{_quoted(name)} is {found}, but must be a number or null")
    return math.nan if value is None else float(value)


def _check_counters(row: Row) -> None:
    if "step" not in row:
        raise ValueError("the row has no step")
    for name in COUNTERS:
        if name in row and not row[name].is_integer():
            raise ValueError(f"{name} is {row[name]}, but must be a whole number")


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
