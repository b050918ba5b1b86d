"""Checks, before the first step, that the processes feed different rows and between them all."""

from collections.abc import Callable, Mapping, Sequence

import jax

from flax_extra._internal.batch import Batch, row_arrays
from flax_extra._runtime.processes import gather_json, on_every
from flax_extra.data._array_data import description_of
from flax_extra.data._convert import as_batch, is_global
from flax_extra.data._fingerprints import fingerprint, sum_of_examples
from flax_extra.data._loader import Loader
from flax_extra.typing import PyTree

# Sharded data may begin with equal batches by chance, as when they hold one short row each.
_N_BATCHES_COMPARED = 8
_MOST_LIST_BYTES = 2**24
_MOST_LIST_ROWS = 2**17
_NO_MORE = "no more"

Peek = Callable[[int], Batch | Exception | None]
"""Returns this process's share so many batches ahead, or `None` past the end of the data."""


def check_shares(loader: Loader, peek: Peek) -> bool:
    """Raises if rows would be lost or count twice. All processes call it together.

    Returns:
        Whether every process yields whole batches that are only scored, and so can be shared out.
    """
    first = on_every(lambda: _first_report(loader, peek))
    if all(report["array_data"] for report in first):
        _check_array_data([report["array_data"] for report in first])
        return False
    if all(report["split"] for report in first):
        _check_samplers([report["split"] for report in first])
        return False
    twins = _yielding_the_same([report["share"] for report in first], peek)
    if loader.is_scored and len(twins) == jax.process_count():
        return True
    if twins:
        raise ValueError(
            f"{_names(twins)} yield the same rows, which would count more than once in each batch: "
            "give each process its own shard, as with batches[jax.process_index()::"
            "jax.process_count()], a DistributedSampler or ArrayData. If the copies are meant, as "
            "in a synthetic benchmark, yield them as one global array, from "
            "jax.make_array_from_process_local_data"
        )
    if _equal([report["length"] for report in first]):
        _check_reordered(on_every(lambda: _rows_in_any_order(loader)))
    return False


def _first_report(loader: Loader, peek: Peek) -> dict[str, PyTree]:
    share = _mark_of(peek(0))  # Drawing it shows whether there is an `ArrayData` behind the data.
    length = None
    if isinstance(loader.data, list | tuple):
        length = len(loader.data)
    elif loader.torch and loader.is_torch and share is not None:
        length = loader.torch.n_rows_shuffled_whole()
    return {
        "share": None if share == _NO_MORE else share,
        "array_data": loader.array_data and description_of(loader.array_data),
        "split": loader.torch and loader.torch.split(),
        "length": length,
    }


def _check_array_data(descriptions: Sequence[Mapping[str, PyTree]]) -> None:
    if difference := _first_difference(descriptions):
        raise ValueError(
            f"the processes give ArrayData different {difference}, so rows would be lost: it takes "
            "each process's share itself. Give all the same whole arrays, seed and options, or let "
            "each yield its own batches from a list or a generator"
        )


def _check_samplers(splits: Sequence[dict[str, PyTree]]) -> None:
    twins = _equal([split.pop("rank") for split in splits])
    if twins:
        raise ValueError(
            f"{_names(twins)} give DistributedSampler one rank, and so yield the same rows: pass "
            "rank=jax.process_index()"
        )
    if difference := _first_difference(splits):
        raise ValueError(
            f"the processes give DistributedSampler different {difference}, so some rows would be "
            "lost and others repeated: give all the same whole data set and the same seed"
        )


def _first_difference(descriptions: Sequence[Mapping[str, PyTree]]) -> str | None:
    for name, first in descriptions[0].items():
        for process, description in enumerate(descriptions):
            if description[name] == first:
                continue
            if name == "rows":  # A fingerprint would tell the reader nothing.
                return f"rows (processes 0 and {process})"
            return f"{name} ({first} on process 0, {description[name]} on process {process})"
    return None


def _yielding_the_same(first_marks: list[PyTree], peek: Peek) -> list[int]:
    """Returns processes whose first batches are all equal. It reads on only while some are."""
    histories: list[tuple[PyTree, ...] | None]
    histories = [None if mark is None else (mark,) for mark in first_marks]
    for index in range(1, _N_BATCHES_COMPARED):
        if not _equal(histories):
            return []
        marks = gather_json(_mark_of(peek(index)))
        histories = [
            None if history is None or mark is None else (*history, mark)
            for history, mark in zip(histories, marks, strict=True)
        ]
    return _equal(histories)


def _mark_of(share: Batch | Exception | None) -> int | str | None:
    """Equal marks mean the same rows. `None` is for a share that cannot be another's copy."""
    if share is None:
        return _NO_MORE
    if isinstance(share, Exception) or not _has_own_rows(share):
        return None
    return fingerprint(row_arrays(share))


def _has_own_rows(share: Batch) -> bool:
    arrays = row_arrays(share)
    return bool(arrays) and not any(map(is_global, arrays)) and share.n_rows > 0


def _check_reordered(sums: list[int | None]) -> None:
    if twins := _equal(sums):
        raise ValueError(
            f"{_names(twins)} yield the same rows in different orders, so each row would count "
            "more than once in an epoch: give each process its own shard, as with a "
            "DistributedSampler or ArrayData. If each is meant to draw from all the rows, sample "
            "them with RandomSampler(dataset, replacement=True), or in a generator"
        )


def _rows_in_any_order(loader: Loader) -> int | None:
    """A fingerprint of the rows of a short list, or of some that a `DataLoader` shuffles."""
    if isinstance(loader.data, list | tuple):
        raw_batches: Sequence[PyTree] = loader.data
    elif loader.torch and loader.is_torch and loader.torch.n_rows_shuffled_whole():
        raw_batches = loader.torch.probe()
    else:
        return None
    batches = []
    n_rows = n_bytes = 0
    for raw in raw_batches:
        try:
            batch = as_batch(raw, 0, may_change=False, split=loader.split)
        except ValueError:  # It is raised again at the step that needs this batch.
            return None
        n_rows += batch.n_rows
        n_bytes += sum(array.nbytes for array in row_arrays(batch))
        if not _has_own_rows(batch) or n_rows > _MOST_LIST_ROWS or n_bytes > _MOST_LIST_BYTES:
            return None
        batches.append(batch)
    return sum_of_examples(batches) if batches else None


def _equal(values: Sequence[PyTree]) -> list[int]:
    """Returns the first group of processes with one value other than `None`."""
    groups: dict[PyTree, list[int]] = {}
    for process, value in enumerate(values):
        if value is not None:
            groups.setdefault(value, []).append(process)
    return next((group for group in groups.values() if len(group) > 1), [])


def _names(processes: list[int]) -> str:
    return f"processes {processes[0]} and {processes[1]}"
