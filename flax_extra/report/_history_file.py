"""Keeps a file up to date with a history, and loses nothing that the file held."""

import itertools
import json
import math
import os
import shutil
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from flax_extra._internal.files import replacing, whole_copy, write_whole
from flax_extra.report._history_formats import HistoryFormat, read_rows
from flax_extra.report._run_rows import (
    CROSS_VALIDATION,
    FoldKey,
    Restart,
    RunRows,
    amended,
    fold_key,
    may_be_one_run,
)
from flax_extra.report._table import Row, Table, counters_first, is_superseded

_ENDING_BYTES = 1024


class _Written(NamedTuple):
    """What the file holds of the history, and how to tell that nobody has replaced it since."""

    n_rows: int
    run_ids: list[str]
    columns: list[str]
    folds: frozenset[FoldKey]
    ending: tuple[int, bytes] | None


class HistoryFile:
    """One file of one history. New rows are appended, and any other change replaces the file.

    A hidden file beside it names the run, so that the table itself holds only numbers.
    """

    def __init__(self, path: Path, form: HistoryFormat, *, keeps_earlier: bool) -> None:
        self._path = path
        self._run_file = path.with_name(f".{path.name}.run")
        self._append_marker = path.with_name(f".{path.name}.appending")
        self._format = form
        self._keeps_earlier = keeps_earlier
        self._earlier = Table()
        self._earlier_run_id = ""
        self._written: _Written | None = None
        self._has_outdated_rows = False

    def note_change(self, n_unchanged: int) -> None:
        """Learns that the history has changed after its first `n_unchanged` rows."""
        if self._written is not None and n_unchanged < self._written.n_rows:
            self._has_outdated_rows = True

    def write(self, own: RunRows, *, is_strict: bool) -> None:
        """Brings the file up to date. If `is_strict`, one that cannot be read is an error."""
        written = self._written
        if written is None or written.ending != _ending_of(self._path):
            self._load(own, is_strict=is_strict)
        elif self._only_adds_rows(own, written) and self._append(own, written):
            return
        self._rewrite(own)

    def _load(self, own: RunRows, *, is_strict: bool) -> None:
        self._earlier = Table()
        self._earlier_run_id = ""
        source = whole_copy(self._path)
        if source is None:
            return
        try:
            found = self._read(source, own.table.columns())
        except ValueError as error:
            if is_strict:
                raise ValueError(
                    f"{error}. The file is unchanged: correct it, or leave keep_earlier out to "
                    "have it set aside"
                ) from None
            aside = self._move_aside()
            if self._keeps_earlier and not _starts_afresh(own.restarts(own.n_revisits(Table()))):
                message = f"{error}. It is now {aside.name}, and the new file lacks its rows"
                warnings.warn(message, stacklevel=5)
            return
        if self._keeps_earlier and found:
            self._earlier = found
            self._earlier_run_id = self._run_id_of(found[0])

    def _read(self, source: Path, columns: list[str]) -> Table:
        """Returns the rows, without the half of one that a kill may have left at the end."""
        if self._append_marker.exists():
            return Table(read_rows(source, self._format, columns, whole_lines_only=True))
        try:
            return Table(read_rows(source, self._format, columns))
        except ValueError:
            # A copy that was made during an append may have half a row, and no marker.
            rows = Table(read_rows(source, self._format, columns, whole_lines_only=True))
            if not rows or not self._run_id_of(rows[0]):
                raise
        self._copy_aside()
        return rows

    def _run_id_of(self, first_row: Row) -> str:
        """Returns the run that wrote the file, or "" if the record is absent or another file's."""
        record = whole_copy(self._run_file)
        if record is None:
            return ""
        checksum, _, run_id = record.read_text("utf-8", "replace").strip().partition(" ")
        return run_id if checksum == _row_checksum(first_row) else ""

    def _only_adds_rows(self, own: RunRows, written: _Written) -> bool:
        if self._has_outdated_rows or own.run_ids != written.run_ids:
            return False
        if not set(own.table.columns()) <= set(written.columns):
            return False
        # The first new row of a run or of a fold may supersede earlier ones.
        new_rows = own.table.rows_from(written.n_rows)
        return not self._earlier or all(fold_key(row) in written.folds for row in new_rows)

    def _append(self, own: RunRows, written: _Written) -> bool:
        """Adds the new rows, and tells whether the file system allowed it."""
        if len(own.table) == written.n_rows:
            return True
        lines = self._format.lines(own.table.rows_from(written.n_rows), written.columns)
        try:
            with self._path.open("ab") as file:
                self._append_marker.touch()
                file.writelines(line.encode() for line in lines)
                file.flush()
                os.fsync(file.fileno())
            self._append_marker.unlink()
        except OSError:  # Some mounted buckets cannot append. Any other fault will come again.
            return False
        self._written = written._replace(n_rows=len(own.table), ending=_ending_of(self._path))
        return True

    def _rewrite(self, own: RunRows) -> None:
        n_revisits = own.n_revisits(self._earlier)
        restarts = own.restarts(n_revisits)
        self._make_way(own, restarts)

        def rows() -> Iterator[Row]:
            yield from amended(self._earlier, list(itertools.islice(own.table, n_revisits)))
            yield from own.table.rows_from(n_revisits)

        columns = counters_first([*self._earlier.columns(), *own.table.columns()])
        self._record_run(own, next(rows(), None))
        self._replace_content(rows(), columns)
        self._append_marker.unlink(missing_ok=True)
        self._has_outdated_rows = False
        self._written = _Written(
            n_rows=len(own.table),
            run_ids=own.run_ids.copy(),
            columns=columns,
            folds=frozenset(restarts),
            ending=_ending_of(self._path),
        )

    def _make_way(self, own: RunRows, restarts: dict[FoldKey, Restart]) -> None:
        """Sets another run's file aside, or drops the earlier rows that this run supersedes."""
        if not self._earlier or not own.table:
            return
        if self._is_another_runs(own.run_ids[0], restarts):
            self._move_aside()
            self._earlier = Table()
            self._earlier_run_id = ""
            return
        kept = Table()
        for row in self._earlier:
            restart = restarts.get(fold_key(row))
            if restart is None or not is_superseded(row, restart.row, restart.first_step):
                kept.append(row)
        if len(kept) < len(self._earlier) and not self._earlier_run_id:
            self._copy_aside()  # Nothing shows that the dropped rows are this run's.
        self._earlier = kept

    def _is_another_runs(self, run_id: str, restarts: dict[FoldKey, Restart]) -> bool:
        if self._earlier_run_id and not may_be_one_run(self._earlier_run_id, run_id):
            return True
        is_same_run = self._earlier_run_id == run_id and run_id not in ("", CROSS_VALIDATION)
        return not is_same_run and _starts_afresh(restarts)

    def _record_run(self, own: RunRows, first_row: Row | None) -> None:
        run_id = next(filter(None, own.run_ids), self._earlier_run_id)
        if first_row is None or len(own.run_ids) > 1 or not run_id:
            self._run_file.unlink(missing_ok=True)
        elif self._run_id_of(first_row) != run_id:
            write_whole(self._run_file, f"{_row_checksum(first_row)} {run_id}\n".encode())

    def _replace_content(self, rows: Iterable[Row], columns: list[str]) -> None:
        with replacing(self._path) as new, new.open("w", encoding="utf-8", newline="") as file:
            file.write(self._format.header(columns))
            file.writelines(self._format.lines(rows, columns))

    def _copy_aside(self) -> Path:
        path = self._path
        for number in itertools.count(1):
            aside = path.with_name(f"{path.stem}.set-aside-{number}{path.suffix}")
            if not os.path.lexists(aside):
                break
        with replacing(aside) as new:
            shutil.copyfile(whole_copy(path) or path, new)
        return aside

    def _move_aside(self) -> Path:
        aside = self._copy_aside()  # Not every mount can rename.
        write_whole(self._path, b"")  # Or a kill could leave the old rows under the new run's id.
        return aside


def _starts_afresh(restarts: dict[FoldKey, Restart]) -> bool:
    """Whether the history begins with the first step of a run, or of a cross-validation."""
    if not restarts:
        return False
    first = next(iter(restarts.values()))
    return first.first_step <= 1 and not any(fold_key(first.row))


def _row_checksum(row: Row) -> str:
    # JSON Lines cannot tell NaN from infinity.
    finite = {name: float(value) for name, value in row.items() if math.isfinite(value)}
    return f"{zlib.crc32(json.dumps(finite, sort_keys=True).encode()):08x}"


def _ending_of(path: Path) -> tuple[int, bytes] | None:
    """Returns the file's size and last bytes. A mount may change its times by itself."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _ENDING_BYTES, 0))
        return size, file.read()
