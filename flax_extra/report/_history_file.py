"""Reads a history back from CSV or JSON Lines, and refuses whatever it could misread."""

import csv
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TextIO

Row = dict[str, float]
Parser = Callable[[Iterable[str]], Iterator[Row]]

COUNTERS = ("repeat", "fold", "epoch", "step")
_MAX_FILE_BYTES = 2**30
_MAX_LINE_CHARACTERS = 2**20


def read_rows(path: Path, parse: Parser) -> Iterator[Row]:
    """Yields the file's rows, or raises a `ValueError` with the line and the cause."""
    if (size := path.stat().st_size) > _MAX_FILE_BYTES:
        raise ValueError(
            f"{path} has {size:,} bytes, but keep_earlier reads at most {_MAX_FILE_BYTES:,}: "
            "choose another path"
        )
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        lines = _Lines(file)
        try:
            yield from parse(lines)
        except (ValueError, OverflowError, csv.Error) as error:
            raise ValueError(
                f"{path} does not hold a history that can be continued: in line {lines.number}, "
                f"{error}. The file is unchanged: correct it, or choose another path"
            ) from None


def csv_header(name: str) -> str:
    """Returns a column's name in a form that a spreadsheet does not take for a formula."""
    is_formula = name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r"))
    return f"'{name}" if is_formula else name


def parse_csv(lines: Iterable[str], *, columns: Collection[str]) -> Iterator[Row]:
    """Yields rows. A header that is one of `columns` but for case and spacing gets its name."""
    records = (r for r in csv.reader(lines, strict=True) if any(cell.strip() for cell in r))
    if (header := next(records, None)) is None:
        return
    if len(header) == 1 and (separator := re.search(r"[;\t|]", header[0])):
        raise ValueError(
            f"the columns are separated by {separator[0]!r}, but must be separated by commas, "
            "with a point as the decimal mark"
        )
    names = _names(header, [*COUNTERS, *columns])
    _check_names([name for name in names if name])
    for cells in records:
        if len(cells) != len(names):
            raise ValueError(
                f"the row has {len(cells)} cells but the header has {len(names)}, as happens "
                "with a comma inside a number or a row that was cut short"
            )
        pairs = zip(names, map(str.strip, cells), strict=True)
        yield _checked({name: _from_cell(name, cell) for name, cell in pairs if cell})


def parse_jsonl(lines: Iterable[str]) -> Iterator[Row]:
    """Yields a row for each line that is not blank."""
    for line in filter(str.strip, lines):
        try:
            # As a tuple of pairs, an object keeps a name that it has twice.
            pairs = json.loads(line, object_pairs_hook=tuple)
        except json.JSONDecodeError as error:
            raise ValueError(f"the text is not JSON ({error.msg}, column {error.colno})") from None
        except RecursionError:
            pairs = None
        if not isinstance(pairs, tuple):
            raise ValueError('the row is not one flat object, such as {"step": 1}')
        _check_names([name for name, _ in pairs])
        yield _checked({name: _from_json(name, value) for name, value in pairs})


class _Lines:
    """A file's lines, each of a bounded length, and the number of the latest."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(_MAX_LINE_CHARACTERS + 1):
            self.number += 1
            if re.search("[\0\udc80-\udcff]", line):
                raise ValueError("the text is not UTF-8 (a spreadsheet calls that 'CSV UTF-8')")
            if len(line) > _MAX_LINE_CHARACTERS:
                raise ValueError(f"there are more than {_MAX_LINE_CHARACTERS:,} characters")
            yield line


def _names(header: list[str], known: list[str]) -> list[str]:
    def loosely(name: str) -> str:
        return re.sub(r"[\s_']", "", name).casefold()

    exact = {csv_header(name): name for name in known}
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


def _from_cell(name: str, cell: str) -> float:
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


def _from_json(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | None):
        found = "nested" if isinstance(value, list | tuple) else _quoted(str(value))
        raise ValueError(f"{_quoted(name)} is {found}, but must be a number or null")
    return math.nan if value is None else float(value)


def _checked(row: Row) -> Row:
    if "step" not in row:
        raise ValueError("the row has no step")
    for name in COUNTERS:
        if name in row and not row[name].is_integer():
            raise ValueError(f"{name} is {row[name]}, but must be a whole number")
    return row


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
