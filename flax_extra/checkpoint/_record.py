"""The files of a run's record, as docs/checkpoint-format.md describes them.

The rows lie in pages of a fixed length, and a save replaces only the last page. So it costs the
same at any length, and needs no appending, which a mounted bucket may not have.
"""

import json
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from flax_extra._internal.files import remove_whole, whole_copy, whole_files, write_whole
from flax_extra._internal.json_values import Json, from_json, to_json
from flax_extra.checkpoint import _integrity
from flax_extra.checkpoint._integrity import Damage
from flax_extra.checkpoint._retention import Inventory
from flax_extra.report import metrics_of
from flax_extra.state import Checkpoint

Kind = Literal["metrics", "start"]

_FORMAT = 1
_ROWS_A_PAGE = 32
_FILE = re.compile(rb'\{"format": (\d+), "crc32": "(\w+)", "content": (.*)\}\s*', re.DOTALL)


class Row(NamedTuple):
    """The metrics of one checkpoint.

    Attributes:
        step: The checkpoint's step.
        start: The number of the start that recorded it, or 0 if that is unknown.
        metrics: The values, by "group/name".
    """

    step: int
    start: int
    metrics: dict[str, float]


class Page(NamedTuple):
    """Consecutive rows.

    Attributes:
        number: Its place in the record, from 1.
        run_id: The run that the rows belong to.
        earlier: Each metric's last value in the pages before, so that those need not be read.
        rows: In the order of their steps.
    """

    number: int
    run_id: str
    earlier: dict[str, float]
    rows: list[Row]

    @property
    def last_values(self) -> dict[str, float]:
        values = dict(self.earlier)
        for row in self.rows:
            values |= row.metrics
        return values

    def adding(self, row: Row) -> "Page":
        """Returns this page with one more row, or the next page if this one is full."""
        if len(self.rows) < _ROWS_A_PAGE:
            return self._replace(rows=[*self.rows, row])
        return Page(self.number + 1, self.run_id, self.last_values, [row])


class Record:
    """The record in one run's folder. Reading a file that is not as written raises `Damage`."""

    def __init__(self, root: Path) -> None:
        self.folder = root / "record"

    def numbers(self, kind: Kind) -> list[int]:
        """Returns the numbers of the pages or of the starts, in order."""
        names = (file.name for file in whole_files(self.folder, f"{kind}-*.json"))
        matches = (re.fullmatch(rf"{kind}-([0-9]{{6,}})\.json", name) for name in names)
        return sorted(int(match[1]) for match in matches if match)

    def page(self, number: int) -> Page:
        content = self._read("metrics", number)
        rows = [Row(row["step"], row["start"], _floats(row["metrics"])) for row in content["rows"]]
        return Page(number, content["run_id"], _floats(content["earlier"]), rows)

    def start(self, number: int) -> dict[str, Json]:
        start: dict[str, Json] = from_json(self._read("start", number))
        return start

    def write_page(self, page: Page) -> None:
        rows = [row._replace(metrics=_spelled(row.metrics))._asdict() for row in page.rows]
        content = {"run_id": page.run_id, "earlier": _spelled(page.earlier), "rows": rows}
        self._write("metrics", page.number, content)

    def write_start(self, number: int, start: dict[str, Json]) -> None:
        self._write("start", number, to_json(start, ("start",)))

    def remove(self, kind: Kind, number: int) -> None:
        remove_whole(self._file(kind, number))

    def copy_to(self, other: "Record") -> None:
        """Copies the files, damaged or not."""
        for kind, number in self._contents():
            if source := whole_copy(self._file(kind, number)):
                write_whole(other._file(kind, number), source.read_bytes())

    def clear(self) -> None:
        for kind, number in self._contents():
            self.remove(kind, number)

    def _contents(self) -> Iterator[tuple[Kind, int]]:
        """In an order in which whatever has not come yet is a record of fewer steps."""
        kinds: tuple[Kind, ...] = ("metrics", "start")
        for kind in kinds:
            for number in reversed(self.numbers(kind)):
                yield kind, number

    def _file(self, kind: Kind, number: int) -> Path:
        return self.folder / f"{kind}-{number:06d}.json"

    def _read(self, kind: Kind, number: int) -> Json:
        file = self._file(kind, number)
        name = f"{self.folder.name}/{file.name}"
        with _integrity.missing_is_damage(name):
            match = _FILE.fullmatch((whole_copy(file) or file).read_bytes())
        if match is None or match[2] != b"%08x" % zlib.crc32(match[3]):
            raise Damage(f"{name} fails its checksum")
        if int(match[1]) > _FORMAT:
            raise ValueError(f"{file} is in a format of a later release: upgrade flax_extra")
        return json.loads(match[3])

    def _write(self, kind: Kind, number: int, content: Json) -> None:
        text = json.dumps(content, allow_nan=False).encode()
        header = b'"format": %d, "crc32": "%08x"' % (_FORMAT, zlib.crc32(text))
        write_whole(self._file(kind, number), b'{%b, "content": %b}' % (header, text))


def row_of(checkpoint: Checkpoint, start: int) -> Row:
    """Returns the metrics that are one number each."""
    metrics = {}
    for group, values in metrics_of(checkpoint).items():
        for name, value in values.items():
            metrics[f"{group}/{name}"] = float(value)
    return Row(int(checkpoint.step), start, metrics)


def kept_steps(inventory: Inventory, since: int = 0) -> list[Path]:
    """Returns the steps that can stand in for rows: the regular ones, or else the best ones."""
    if inventory.newest(inventory.root):
        return inventory.steps(inventory.root, since)
    return [step for series in inventory.all_series() for step in inventory.steps(series, since)]


def _spelled(values: dict[str, float]) -> dict[str, Json]:
    """JSON has no NaN and no infinity."""
    return {name: x if math.isfinite(x) else repr(x) for name, x in values.items()}


def _floats(values: dict[str, Json]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}
