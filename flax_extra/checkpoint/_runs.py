"""Many runs side by side: as a table, as a history, and as a plot."""

import glob
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from flax_extra._internal.checks import one_of, optional_import
from flax_extra._internal.files import local_folder
from flax_extra._internal.json_values import Json
from flax_extra._internal.output import html_table, printable, text_table
from flax_extra.checkpoint._run import Run, RunReader, recorded_settings
from flax_extra.checkpoint._settings import Settings, as_text, canonical_json
from flax_extra.report import DIAGNOSTICS, Line, draw_spread

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

Folder: TypeAlias = str | os.PathLike[str]
Cells: TypeAlias = dict[str, Json]

_MAX_SHOWN_RUNS = 40


class Runs:
    """What `read_runs` returns. It has a length, and iterating gives each `Run`.

    A setting that is named like another column, such as "step", gets the column "settings.step".
    """

    def __init__(self, readers: Iterable[RunReader]) -> None:
        self._found = [(reader.run, reader) for reader in readers if reader.run]
        self._metrics = list(dict.fromkeys(name for run in self for name in run.metrics))
        self._taken = {"run", "step", *self._metrics}

    def __len__(self) -> int:
        return len(self._found)

    def __iter__(self) -> Iterator[Run]:
        return (run for run, _ in self._found)

    def to_pandas(self) -> "pandas.DataFrame":
        """Returns a row a run: "run", "step", each setting, and each metric's last value."""
        return self._frame(last_rows(self), "Runs.to_pandas")

    def history(self) -> "pandas.DataFrame":
        """Returns a row a checkpoint: "run", "step", each setting as it was then, each metric."""
        return self._frame(history_rows(self), "Runs.history")

    def plot(self, metric: str, by: str | Sequence[str] | None = None) -> "Figure":
        """Returns a matplotlib figure of a metric over the steps.

        Args:
            metric: Its name, as "group/name".
            by: A setting, or several. The runs that share them make one line, which is their mean,
                in a band of one standard deviation. By default each run has a line.
        """
        optional_import("matplotlib", needed_for="Runs.plot")
        one_of("metric", metric, self._metrics)
        names = [by] if isinstance(by, str) else list(by or [])
        known = dict.fromkeys(name for run in self for name in run.settings)
        for name in names:
            if name not in known:
                raise ValueError(f"no run has the setting {name!r}: choose by= from {list(known)}")

        groups: dict[tuple[str, ...], list[Line]] = {}
        for run, reader in sorted(self._found, key=lambda found: _order(found[0], names)):
            values = [run.settings.get(name) for name in names]
            shown = [f"{name}={as_text(x)}" for name, x in zip(names, values, strict=True)]
            points = {r.step: r.metrics[metric] for r in reader.rows() if metric in r.metrics}
            if points:
                line = Line(", ".join(shown) or run.name, list(points), list(points.values()))
                groups.setdefault(tuple(map(canonical_json, values or [run.name])), []).append(line)
        return draw_spread(metric, list(groups.values()))

    def __repr__(self) -> str:
        return f"{self._count()}\n{text_table(*self._shown())}"

    def _repr_html_(self) -> str:
        return html_table(*self._shown(), self._count())

    def _count(self) -> str:
        return f"{len(self):,} run{'s' * (len(self) != 1)}"

    def _shown(self) -> tuple[list[str], list[list[str]]]:
        header, rows = header_and_rows(self, last_rows(self))
        return header, abridged(rows, _MAX_SHOWN_RUNS)

    def _cells(self, run: Run, step: int, settings: Settings, metrics: dict[str, float]) -> Cells:
        cells = {"run": run.name, "step": step}
        for name, value in settings.items():
            cells[f"settings.{name}" if name in self._taken else name] = value
        return cells | metrics

    def _columns(self, rows: list[Cells]) -> list[str]:
        names = dict.fromkeys(["run", "step", *(name for row in rows for name in row)])
        metrics = set(self._metrics)
        return sorted(names, key=lambda name: name in metrics)

    def _frame(self, rows: list[Cells], method: str) -> "pandas.DataFrame":
        module = optional_import("pandas", needed_for=method)
        return module.DataFrame(rows, columns=self._columns(rows))


def read_runs(*folders: Folder | Iterable[Folder]) -> Runs:
    """Reads the records of runs, to list, compare and plot them. It reads no arrays.

    A folder that is damaged or holds no run is named in a warning, and the rest are still read.
    One from an earlier release is a run with no settings, whose history is that of its kept steps.

    Args:
        folders: The `output_dir` of each run: folders, globs such as `"runs/*"`, or lists of them.

    Raises:
        FileNotFoundError: If none of them is or matches a folder.

    Examples:
        >>> import tempfile
        >>> from flax_extra.checkpoint import Checkpoint, CheckpointFileWriter
        >>> with tempfile.TemporaryDirectory() as parent:
        ...     for name, rate in [("slow", 0.01), ("fast", 0.1)]:
        ...         with CheckpointFileWriter(f"{parent}/{name}", settings={"rate": rate}) as write:
        ...             _ = write(Checkpoint(5).with_metrics("eval", {"loss": 1 - rate}))
        ...     read_runs(f"{parent}/*")
        2 runs
        run   step  rate  eval/loss
        fast  5     0.1   0.9
        slow  5     0.01  0.99
    """
    found = _folders(folders)
    parent = os.path.commonpath([folder.parent for folder in found])
    readers = []
    for folder in found:
        try:
            reader = RunReader(str(folder.relative_to(parent)), folder)
        except (OSError, ValueError) as error:  # Such as a permission, or a later format.
            warnings.warn(printable(f"{folder} cannot be read: {error}"), stacklevel=2)
            continue
        if reader.run is None and not reader.has_damage:
            message = f"{folder} holds no run: name the output_dir of a checkpoint writer"
            warnings.warn(printable(f"{message}, or several, as in 'runs/*'"), stacklevel=2)
        readers.append(reader)
    return Runs(readers)


def last_rows(runs: Runs) -> list[Cells]:
    """Returns the rows of `Runs.to_pandas`."""
    return [runs._cells(run, run.step, run.settings, run.metrics) for run in runs]


def history_rows(runs: Runs) -> list[Cells]:
    """Returns the rows of `Runs.history`."""
    rows = []
    for run, reader in runs._found:
        settings = {number: recorded_settings(start) for number, start in reader.starts().items()}
        for row in reader.rows():
            then = settings.get(row.start, run.settings)
            rows.append(runs._cells(run, row.step, then, row.metrics))
    return rows


def starts_of(runs: Runs) -> list[list[dict[str, Json]]]:
    """Returns the record of each start of each run."""
    return [list(reader.starts().values()) for _, reader in runs._found]


def header_and_rows(runs: Runs, rows: list[Cells]) -> tuple[list[str], list[list[str]]]:
    """Returns the header and the cells to show, without what the loop measures of itself."""
    metrics = set(runs._metrics)
    hidden = {f"train/{name}" for name in DIAGNOSTICS}
    hidden |= {name for name in metrics if name.startswith("layers/")}
    header = [name for name in runs._columns(rows) if name not in hidden]

    def text(row: Cells, name: str) -> str:
        if name not in row:
            return ""
        return f"{row[name]:.5g}" if name in metrics else as_text(row[name])

    return header, [[text(row, name) for name in header] for row in rows]


def abridged(rows: list[list[str]], n_rows: int) -> list[list[str]]:
    """Leaves out the middle of a table that has more rows than that."""
    if len(rows) <= n_rows:
        return rows
    return [*rows[: n_rows // 2], ["..."] * len(rows[0]), *rows[-n_rows // 2 :]]


def _folders(given: Iterable[Folder | Iterable[Folder]]) -> list[Path]:
    patterns: list[Folder] = []
    for item in given:
        is_list = isinstance(item, Iterable) and not isinstance(item, str)
        patterns += item if is_list else [item]  # type: ignore[arg-type, list-item]
    found: dict[Path, Path] = {}
    unmatched = []
    for pattern in patterns:
        local_folder("folders", pattern)
        path = os.path.expanduser(pattern)
        # A folder's own name may have brackets. Files, such as a sweep's logs, are passed over.
        matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
        for match in sorted(filter(os.path.isdir, matches), key=_natural_order):
            found.setdefault(Path(match).resolve(), Path(os.path.abspath(match)))
        if not matches:
            unmatched.append(path)
    if not found:
        raise FileNotFoundError(
            f"no folder matches {[str(pattern) for pattern in patterns]}: name the output_dir of a "
            "checkpoint writer, or several, as in 'runs/*'"
        )
    for path in unmatched:
        warnings.warn(f"no folder matches {path!r}", stacklevel=3)
    return list(found.values())


def _natural_order(name: str) -> list[str | int]:
    """Puts "seed2" ahead of "seed10"."""
    parts = re.split("([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _order(run: Run, names: list[str]) -> list[tuple[int, float, str]]:
    """Orders runs by some settings: numbers by their size, and then the rest by their text."""
    values = [run.settings.get(name) for name in names]
    return [(0, x, "") if isinstance(x, int | float) else (1, 0, as_text(x)) for x in values]
