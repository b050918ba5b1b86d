"""Keeps a run's record in line with its folder, through resumes, rollbacks and new runs."""

import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import jax

from flax_extra.checkpoint import _folder
from flax_extra.checkpoint._integrity import Damage
from flax_extra.checkpoint._provenance import provenance
from flax_extra.checkpoint._record import Kind, Page, Record, Row, kept_steps, row_of
from flax_extra.checkpoint._retention import Inventory
from flax_extra.checkpoint._settings import Settings, changes
from flax_extra.report import training_of
from flax_extra.state import Checkpoint

T = TypeVar("T")


class Recorder:
    """Records one start of a run, on process 0. It changes nothing before the first `entry` runs.

    Args:
        inventory: The steps in the run's folder.
        settings: The script's. With None, those of the previous start still hold.
        first: The first checkpoint of this start.
    """

    def __init__(self, inventory: Inventory, settings: Settings | None, first: Checkpoint) -> None:
        self.run_id = first.run_id
        self._inventory = inventory
        self._record = Record(inventory.root)
        self._n_pages = max(self._record.numbers("metrics"), default=0)
        n_starts = max(self._record.numbers("start"), default=0)
        page = self._newest("metrics", self._record.page, self._n_pages)
        previous = self._newest("start", self._record.start, n_starts) or {}

        found_run_id = page.run_id if page else previous.get("run_id", self.run_id)
        self._other_run_id = None if found_run_id == self.run_id else found_run_id
        # A kill in a run's first save leaves a row, and no step that it would describe.
        self._has_history = page is not None and (page.number > 1 or len(page.rows) > 1)
        if self._other_run_id is not None:
            page = None
            previous = {}
            n_starts = 0
            self._n_pages = 0
        self._page = page or self._first_page()
        self._missing_rows = self._rows_of_kept_steps(first, n_starts)

        then = previous.get("settings")
        if then is not None and settings is not None:
            _announce(inventory.root, changes(then, settings))
        self._number = n_starts + 1
        self._is_start_written = False
        self._start = {
            "run_id": self.run_id,
            "step": int(first.step),
            "settings": then if settings is None else settings,
            **provenance(first.layout.devices if first.layout else jax.devices()),
        }

    def entry(self, checkpoint: Checkpoint) -> Callable[[], None]:
        """Returns what records the checkpoint. That holds no array, and may run on any thread."""
        training = training_of(checkpoint)
        first_step = None if training is None else training.first_step
        return functools.partial(self._enter, row_of(checkpoint, self._number), first_step)

    def _enter(self, row: Row, first_trained_step: int | None) -> None:
        if first_trained_step is None and self._has(row):  # As when a stopped run is started again.
            return
        if self._other_run_id is not None:
            self._set_aside(self._other_run_id)
            self._other_run_id = None
        if not self._is_start_written:
            self._record.write_start(self._number, self._start)
            self._is_start_written = True
        while self._missing_rows:
            self._add(self._missing_rows[0], None)
            del self._missing_rows[0]
        self._add(row, first_trained_step)

    def _has(self, row: Row) -> bool:
        last = self._page.rows[-1:]
        return any(
            row.step == old.step and row.metrics.items() <= old.metrics.items() for old in last
        )

    def _add(self, row: Row, first_trained_step: int | None) -> None:
        """Makes `row` the last. If nothing was trained, it adds to what its step has already."""
        first_outdated = row.step + 1 if first_trained_step is None else first_trained_step
        page: Page | None = self._page
        while page and page.rows and page.rows[0].step >= first_outdated:
            page = self._newest("metrics", self._record.page, page.number - 1)
        page = page or self._first_page()

        rows = [old for old in page.rows if old.step < first_outdated]
        if rows and rows[-1].step == row.step:
            revisited = rows.pop()
            row = revisited._replace(metrics=revisited.metrics | row.metrics)
        page = page._replace(rows=rows).adding(row)
        # From the end, so that a kill leaves the record of an earlier step.
        for number in range(self._n_pages, page.number, -1):
            self._record.remove("metrics", number)
        self._record.write_page(page)
        self._page = page
        self._n_pages = page.number

    def _first_page(self) -> Page:
        return Page(1, self.run_id, {}, [])

    def _newest(self, kind: Kind, read: Callable[[int], T], highest: int) -> T | None:
        """Returns the last intact file up to a number. Damage here is no reason to end a run."""
        for number in range(highest, 0, -1):
            try:
                return read(number)
            except Damage as damage:
                lost = "rows" if kind == "metrics" else "settings"
                message = f"in {self._inventory.root}, {damage}: the record goes on without its"
                warnings.warn(f"{message} {lost}", stacklevel=2)
        return None

    def _rows_of_kept_steps(self, first: Checkpoint, start: int) -> list[Row]:
        """Finds steps with no row: of an earlier release, or that only a best writer had."""
        since = self._page.rows[-1].step + 1 if self._page.rows else 0
        resumed_at = first.step - max(first.n_completed_steps, 1)
        rows = {}
        for folder in kept_steps(self._inventory, since):
            if _folder.step_of(folder) <= resumed_at:
                stored = self._inventory.summary(folder)
                if stored and stored.run_id == self.run_id:
                    rows[stored.step] = row_of(stored, start)
        return [rows[step] for step in sorted(rows)]

    def _set_aside(self, run_id: str) -> None:
        """Moves another run's record to its steps, which some writer has set aside."""
        aside = self._inventory.aside_of(run_id)
        if aside is None and self._has_history:
            aside = self._inventory.set_aside([])
        if aside is not None:
            self._record.copy_to(Record(aside))
        self._record.clear()


def _announce(root: Path, changed: list[str]) -> None:
    if changed:
        lines = [f"The run in {root} goes on with changed settings:", *changed]
        print(*lines, sep="\n  ", file=sys.stderr, flush=True)
