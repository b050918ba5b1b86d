"""Splits a batch that is one `Mapping` into the model's keyword arguments and the targets."""

import functools
from collections.abc import Callable, Mapping, Sequence

from flax_extra._internal.batch import Keywords
from flax_extra.typing import PyTree

Split = Callable[[PyTree], tuple[PyTree, PyTree]]
"""Makes `(inputs, targets)` of what the data yields."""


def split_by(targets: str | Sequence[str] | None) -> Split | None:
    """Returns the split that a task's `targets` asks for, or raises if that is no valid value."""
    return None if targets is None else functools.partial(_split, keys=_keys(targets))


def inputs_of(batch: PyTree, targets: str | Sequence[str]) -> Keywords:
    """Returns the entries that are no targets."""
    keys = _keys(targets)
    entries = _entries(batch, keys)
    inputs = Keywords({key: value for key, value in entries.items() if key not in keys})
    if not inputs:
        raise ValueError(
            f"targets={keys!r} leaves the model no input, as the batch has only {list(entries)}: "
            "to use an entry as both, add a copy of it under another key"
        )
    return inputs


def _split(batch: PyTree, keys: tuple[str, ...]) -> tuple[PyTree, PyTree]:
    entries = _entries(batch, keys)
    for key in keys:
        if key not in entries:
            raise ValueError(
                f"targets names {key!r}, but the batch has only {list(entries)}: name one of "
                "those, or let the data's collator add it"
            )
    return inputs_of(entries, keys), tuple(entries[key] for key in keys)


def _entries(batch: PyTree, keys: tuple[str, ...]) -> Mapping[str, PyTree]:
    is_pair = type(batch) is tuple and len(batch) == 2
    if is_pair and isinstance(batch[1], tuple) and not batch[1]:  # As from ArrayData(columns, ()).
        batch = batch[0]
    if not isinstance(batch, Mapping):
        raise ValueError(
            f"targets={keys!r} needs each batch to be one Mapping, such as a dict, but got a "
            f"{type(batch).__name__}: leave targets out for (inputs, targets) batches"
        )
    return batch


def _keys(targets: object) -> tuple[str, ...]:
    keys = (targets,) if isinstance(targets, str) else targets
    if not (isinstance(keys, tuple | list) and all(isinstance(key, str) for key in keys)):
        raise ValueError(
            f'targets must be a key such as "labels", or a tuple of keys, but got {targets!r}'
        )
    return tuple(keys)
