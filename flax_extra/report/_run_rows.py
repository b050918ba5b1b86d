"""Which rows a history holds, as a run goes on, goes back, or is evaluated afterwards."""

import bisect
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from flax_extra.report._events import Event, fold_of, metrics_of
from flax_extra.report._table import (
    COUNTERS,
    Row,
    Table,
    is_checkpoint_row,
    is_superseded,
    row_order,
)
from flax_extra.report._training import STEP_TIME_TAG, Trainings
from flax_extra.state import Checkpoint

# Stands for a run id. Each fold is a run of its own, and all of them share a history.
CROSS_VALIDATION = "cross-validation"

FoldKey = tuple[float | None, float | None]


class Restart(NamedTuple):
    """Where a history's own training begins, in a run or in one fold."""

    row: Row
    first_step: float


class RunRows:
    """The rows of the events given so far. Each run has a step once, and its steps in order.

    Attributes:
        table: The rows.
        run_ids: The runs that they come from, in order. An event built by hand has the id "".
    """

    def __init__(self) -> None:
        self.table = Table()
        self.run_ids: list[str] = []
        self._run_start = 0  # The first row of the latest run.
        self._trainings = Trainings()

    def add(self, event: Event) -> int:
        """Adds the event, and returns how many of the first rows are as they were."""
        row = _row_of(event)
        self._follow_run(event)
        last_step = self._trainings.last_step
        training = self._trainings.add(event)
        if training is None:
            return self._amend(row)
        n_unchanged = len(self.table)
        if training.first_step <= last_step and fold_of(event) is None:
            n_unchanged = self._go_back(row, training.first_step)
        self.table.append(row)
        return n_unchanged

    def n_revisits(self, earlier: Table) -> int:
        """Counts the first rows that only add to steps which were trained before."""
        if len(self.run_ids) > 1:
            return 0
        step_times = {row["step"]: row[STEP_TIME_TAG] for row in earlier if STEP_TIME_TAG in row}
        for index, row in enumerate(self.table):
            if not is_checkpoint_row(row):
                return index
            training = self._trainings.by_step.get(int(row["step"]))
            if training is not None and not training.took(step_times.get(row["step"])):
                return index
        return len(self.table)

    def restarts(self, n_revisits: int) -> dict[FoldKey, Restart]:
        """Returns where the training begins in each fold, or under `(None, None)` in the run."""
        restarts: dict[FoldKey, Restart] = {}
        for row in self.table.rows_from(n_revisits):
            if fold_key(row) in restarts:
                continue
            first_step = row["step"]
            if is_checkpoint_row(row) and len(self.run_ids) == 1:
                first_step = self._trainings.by_step[int(row["step"])].first_step
            restarts[fold_key(row)] = Restart(row, first_step)
        return restarts

    def _follow_run(self, event: Event) -> None:
        run_id = event.run_id if fold_of(event) is None else CROSS_VALIDATION
        if self.run_ids and may_be_one_run(self.run_ids[-1], run_id):
            self.run_ids[-1] = self.run_ids[-1] or run_id
            return
        self.run_ids.append(run_id)
        self._run_start = len(self.table)
        self._trainings = Trainings()

    def _amend(self, row: Row) -> int:
        """Adds the values to the row of their step, or gives them one in its place."""
        index = self._index_for(row_order(row))
        later = list(self.table.rows_from(index))
        if later and row_order(later[0]) == row_order(row):
            row = later.pop(0) | row
        self._replace_from(index, [row, *later])
        return index

    def _go_back(self, row: Row, first_step: int) -> int:
        """Drops the rows that training again from `first_step` has outdated."""
        start = self._index_for((first_step, False))
        later = list(self.table.rows_from(start))
        kept = [old for old in later if not is_superseded(old, row, first_step)]
        if len(kept) == len(later):
            return len(self.table)
        self._replace_from(start, kept)
        return start

    def _index_for(self, order: tuple[float, bool]) -> int:
        return bisect.bisect_left(self.table, order, self._run_start, key=row_order)

    def _replace_from(self, index: int, rows: list[Row]) -> None:
        self.table.truncate(index)
        for row in rows:
            self.table.append(row)


def may_be_one_run(one: str, other: str) -> bool:
    """Whether nothing tells the two ids apart."""
    return one == other or ("" in (one, other) and CROSS_VALIDATION not in (one, other))


def fold_key(row: Row) -> FoldKey:
    return row.get("repeat"), row.get("fold")


def amended(earlier: Table, revisits: list[Row]) -> Iterator[Row]:
    """Yields the earlier rows, with the values of the revisits at their steps."""
    if not revisits:
        yield from earlier
        return
    by_order = {row_order(row): row for row in revisits}
    present = set(map(row_order, earlier))
    missing = deque(row for row in revisits if row_order(row) not in present)
    for row in earlier:
        while missing and row_order(missing[0]) < row_order(row):
            yield missing.popleft()
        yield row | by_order.get(row_order(row), {})
    yield from missing


def _row_of(event: Event) -> Row:
    groups = metrics_of(event)
    row: Row = {}
    for name in ["step"] if isinstance(event, Checkpoint) else COUNTERS:
        if getattr(event, name) is not None:
            row[name] = getattr(event, name)
    for group, values in groups.items():
        for name, value in values.items():
            row[f"{group}/{name}"] = value
    return row
