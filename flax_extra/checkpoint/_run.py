"""One run, as its record and its kept steps describe it. No array is read."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from flax_extra._internal.json_values import Json
from flax_extra._internal.output import printable
from flax_extra.checkpoint import _folder, _integrity
from flax_extra.checkpoint._format import StoredStep
from flax_extra.checkpoint._integrity import Damage, DamagedCheckpointError
from flax_extra.checkpoint._record import Page, Record, Row, kept_steps, row_of
from flax_extra.checkpoint._retention import Inventory
from flax_extra.checkpoint._settings import Settings, flattened
from flax_extra.state import Checkpoint

T = TypeVar("T")

# A live writer replaces files, and one that was gone for a moment is not damaged.
_N_ATTEMPTS = 3


@dataclass(frozen=True)
class Run:
    """Where a run stands.

    Attributes:
        name: Its folder, from the one that holds all the runs that were read with it.
        folder: Its folder, which the checkpoint readers take.
        step: The step of its last checkpoint.
        settings: Those of its latest start. A nested one is named by its path, with dots.
        metrics: Each metric's last value, by "group/name".
    """

    name: str
    folder: Path
    step: int
    settings: Settings
    metrics: dict[str, float]


class RunReader:
    """Reads one folder, and warns of what is damaged in it.

    Attributes:
        run: The run, or None if the folder holds none that can be read.
        has_damage: Whether there has been a warning.
    """

    def __init__(self, name: str, folder: Path) -> None:
        self.has_damage = False
        self._folder = folder
        self._record = Record(folder)
        self._is_own_record = True
        self._last_page = self._attempt(self._read_last_page)
        self._unrecorded = self._rows_of_kept_steps()

        page = self._last_page or Page(0, "", {}, [])
        page = page._replace(rows=page.rows + self._unrecorded)
        self.run: Run | None = None
        if page.rows:
            starts = self._starts(self._start_numbers()[-1:])
            settings = next(map(recorded_settings, starts.values()), {})
            self.run = Run(name, folder, page.rows[-1].step, settings, page.last_values)

    def starts(self) -> dict[int, dict[str, Json]]:
        """Returns the record of each start, by its number."""
        return self._starts(self._start_numbers())

    def rows(self) -> list[Row]:
        """Returns a row for each checkpoint, up to the run's step."""
        last = self._last_page
        if last is None:
            return self._unrecorded
        pages = [self._attempt(self._record.page, number) for number in range(1, last.number)]
        rows = [row for page in [*pages, last] if page for row in page.rows]
        return rows + self._unrecorded

    def _start_numbers(self) -> list[int]:
        return self._record.numbers("start") if self._is_own_record else []

    def _starts(self, numbers: list[int]) -> dict[int, dict[str, Json]]:
        starts = {number: self._attempt(self._record.start, number) for number in numbers}
        return {number: start for number, start in starts.items() if start}

    def _read_last_page(self) -> Page | None:
        numbers = self._record.numbers("metrics")
        return self._record.page(numbers[-1]) if numbers else None

    def _rows_of_kept_steps(self) -> list[Row]:
        """Returns what the record lacks, such as all that an earlier release has written."""
        inventory = Inventory(self._folder)
        recorded = -1
        if self._last_page:
            recorded = self._last_page.rows[-1].step
            if self._attempt(self._newest_step) in (None, recorded):
                return []
            newest = inventory.newest(self._folder)
            if newest and newest.run_id != self._last_page.run_id:
                # A new run has taken the folder, and has recorded nothing.
                self._is_own_record = False
                self._last_page = None
                recorded = -1
        stored = [self._attempt(_summary, step) for step in kept_steps(inventory, recorded + 1)]
        rows = {summary.step: row_of(summary, 0) for summary in stored if summary}
        return [rows[step] for step in sorted(rows)]

    def _newest_step(self) -> int | None:
        """Checks the newest step's checkpoint.json, which would take far longer to parse."""
        newest = next(filter(_folder.has_own_files, reversed(_folder.steps(self._folder))), None)
        if newest is None:
            return None
        try:
            checksum = _integrity.read_checksums(newest).get(_folder.DOCUMENT, "")
            _integrity.verify(newest, {_folder.DOCUMENT: checksum})
        except Damage as damage:
            raise Damage(f"in step {newest.name}, {damage}") from None
        return _folder.step_of(newest)

    def _attempt(self, read: Callable[..., T], *arguments: object) -> T | None:
        for _ in range(_N_ATTEMPTS):
            try:
                return read(*arguments)
            except (Damage, DamagedCheckpointError) as damage:
                message = f"{self._folder} is damaged: {damage}"
        self.has_damage = True
        warnings.warn(printable(message), stacklevel=2)
        return None


def recorded_settings(start: dict[str, Json]) -> Settings:
    return flattened(start["settings"] or {})


def _summary(folder: Path) -> Checkpoint | None:
    """Returns None for a step that a live writer has pruned since it was listed."""
    return StoredStep.open(folder).summary if _folder.has_own_files(folder) else None
