"""A run's numbers as a table."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from flax_extra._internal.checks import optional_import
from flax_extra._internal.output import html_table, is_main_process
from flax_extra.report._events import EventT
from flax_extra.report._history_file import HistoryFile
from flax_extra.report._history_formats import Csv, HistoryFormat, JsonLines
from flax_extra.report._run_rows import RunRows

if TYPE_CHECKING:
    import pandas

_MAX_SHOWN_ROWS = 20


class History:
    """Keeps one row for each checkpoint or, as `on_step`, for each step.

    The columns are `step` and each metric as `group/name`. A step's row also has `epoch` and,
    in cross-validation, `repeat` and `fold`. A number takes eight bytes.

    A run has each step once: a rollback drops the rows that it abandons, and a checkpoint that
    comes again, as for a later evaluation, adds its metrics to its row.

    Examples:
        >>> from flax_extra.state import Checkpoint
        >>> history = History()
        >>> _ = history(Checkpoint(step=1, metrics={"train": {"loss": 0.5}}))
        >>> history.rows
        [{'step': 1, 'train/loss': 0.5}]
    """

    def __init__(self) -> None:
        self._rows = RunRows()
        self._files: dict[tuple[Path, type[HistoryFormat], bool], HistoryFile] = {}

    def __call__(self, event: EventT) -> EventT:
        """Adds a row, and returns its argument."""
        n_unchanged = self._rows.add(event)
        for file in self._files.values():
            file.note_change(n_unchanged)
        return event

    @property
    def rows(self) -> list[dict[str, float]]:
        """A copy of the rows, oldest first."""
        return list(self._rows.table)

    def to_csv(self, path: str | os.PathLike[str], *, keep_earlier: bool | None = None) -> None:
        """Writes CSV. A column that a spreadsheet would read as a formula gets a leading `'`.

        The file keeps the rows that this run wrote before a resume. Another run's file, or one
        that is no history, is first moved to `NAME.set-aside-1.csv`. Calling again appends the
        new rows, so it is cheap at every checkpoint.

        Args:
            path: The file.
            keep_earlier: True refuses a file that cannot be read, in place of setting it aside.
                False replaces any history in the file with this one's rows alone.

        Raises:
            ValueError: If `keep_earlier=True` finds a file that it could misread. The error gives
                the line and the cause, and the file is left as it is.
        """
        self._write(path, Csv, keep_earlier)

    def to_jsonl(self, path: str | os.PathLike[str], *, keep_earlier: bool | None = None) -> None:
        """As `to_csv`, in JSON Lines. JSON has no NaN or infinity, so those become `null`."""
        self._write(path, JsonLines, keep_earlier)

    def to_pandas(self) -> "pandas.DataFrame":
        """Returns a `pandas.DataFrame`, with NaN where a row lacks a column."""
        module = optional_import("pandas", needed_for="History.to_pandas")
        return module.DataFrame(self.rows, columns=self._rows.table.columns())

    def __repr__(self) -> str:
        table = self._rows.table
        return f"<History of {len(table):,} row{'s' * (len(table) != 1)}: {table.columns()}>"

    def _repr_html_(self) -> str:
        table = self._rows.table
        columns = table.columns()

        def cells(start: int, stop: int) -> list[list[str]]:
            rows = (table[index] for index in range(start, stop))
            return [[_cell_text(row.get(name)) for name in columns] for row in rows]

        n_rows = len(table)
        if n_rows <= _MAX_SHOWN_ROWS:
            return html_table(columns, cells(0, n_rows))
        half = _MAX_SHOWN_ROWS // 2
        shown = [*cells(0, half), ["..."] * len(columns), *cells(n_rows - half, n_rows)]
        return html_table(columns, shown, f"{n_rows:,} rows")

    def _write(
        self, path: str | os.PathLike[str], form: type[HistoryFormat], keep_earlier: bool | None
    ) -> None:
        if not is_main_process():
            return
        path = Path(path).expanduser().resolve()
        if path.is_dir():
            raise ValueError(f"{path} is a folder: name a file")
        keeps_earlier = keep_earlier is None or bool(keep_earlier)
        key = (path, form, keeps_earlier)
        if key not in self._files:
            self._files[key] = HistoryFile(path, form(), keeps_earlier=keeps_earlier)
        self._files[key].write(self._rows, is_strict=bool(keep_earlier))


def _cell_text(value: float | None) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.6g}"
