"""Runs as the command line shows them: as text and as JSON, whole or only where they differ."""

import math

from flax_extra._internal.json_values import Json
from flax_extra._internal.output import printable, text_table
from flax_extra.checkpoint._runs import (
    Cells,
    Runs,
    abridged,
    header_and_rows,
    history_rows,
    last_rows,
    starts_of,
)
from flax_extra.checkpoint._settings import as_text, canonical_json, flattened

_MAX_SHOWN_CHECKPOINTS = 20


def runs_as_text(runs: Runs, *, diff: bool) -> str:
    """Returns a table of the runs or, of a single one, its starts and its history."""
    if len(runs) > 1:
        return text_table(*header_and_rows(runs, _differences(runs) if diff else last_rows(runs)))
    [run] = runs
    parts = [printable(f"{run.name}, at step {run.step:,}")]
    starts = [flattened(start) for start in starts_of(runs)[0]]
    differing = _differing(starts)
    shown: Cells = {}
    for number, start in enumerate(starts, 1):
        # A later start repeats only what has changed.
        new = [name for name in _differing([shown, start]) if not diff or name in differing]
        rows = [[f"  {name}", as_text(start[name]) if name in start else "(gone)"] for name in new]
        parts.append(text_table([f"Start {number}", ""], rows))
        shown = start
    if not diff:
        header, rows = header_and_rows(runs, _metric_rows(runs))
        rows = abridged([row[1:] for row in rows], _MAX_SHOWN_CHECKPOINTS)
        parts.append(text_table(header[1:], rows))
    return "\n\n".join(parts)


def runs_as_json(runs: Runs, *, diff: bool) -> Json:
    """Returns an object a run. That of a single run also has its "starts" and its "history"."""
    rows = _differences(runs) if diff else last_rows(runs)
    if len(runs) == 1:
        rows[0] |= {"starts": starts_of(runs)[0], "history": _metric_rows(runs)}
    return _finite(rows)


def _metric_rows(runs: Runs) -> list[Cells]:
    """Returns a single run's history without its name and its settings."""
    [run] = runs
    kept = {"step", *run.metrics}
    return [{name: row[name] for name in row if name in kept} for row in history_rows(runs)]


def _differences(runs: Runs) -> list[Cells]:
    """Returns the runs' rows with what they were last started with, less all that they share."""
    rows = last_rows(runs)
    for row, starts in zip(rows, starts_of(runs), strict=True):
        for start in starts[-1:]:
            row |= flattened({name: start[name] for name in ("git", "devices", "versions")})
    kept = {"run", "step", *_differing(rows), *(name for run in runs for name in run.metrics)}
    return [{name: row[name] for name in row if name in kept} for row in rows]


def _differing(rows: list[Cells]) -> list[str]:
    """Returns the names whose value is not the same in all rows."""
    names = dict.fromkeys(name for row in rows for name in row)

    def values(name: str) -> set[str | None]:
        return {canonical_json(row[name]) if name in row else None for row in rows}

    return [name for name in names if len(values(name)) > 1]


def _finite(value: Json) -> Json:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
