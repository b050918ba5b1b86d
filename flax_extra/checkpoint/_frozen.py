"""Frozen parameters, which are stored once in a base that the steps refer to.

A base is named by a hash of its content, so it never changes, and equal values share one. A JAX
array cannot change either, so one that this process has stored or restored is not read again.
"""

import contextlib
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path

import jax

from flax_extra._internal.json_values import Arrays, Location
from flax_extra._internal.trees import by_name
from flax_extra._runtime.processes import on_every
from flax_extra.checkpoint import _folder, _format, _integrity, _shards
from flax_extra.state import Checkpoint

# By base, location in it and the array's id. An entry goes when its array does.
_stored: weakref.WeakValueDictionary[tuple[Path, Location, int], jax.Array]
_stored = weakref.WeakValueDictionary()


def frozen_arrays(checkpoint: Checkpoint, arrays: Arrays) -> Arrays:
    """Returns those of a checkpoint's arrays that do not train."""
    if not (names := checkpoint.frozen_paths):
        return {}
    ids = {id(leaf) for name, leaf in by_name(checkpoint.model_params).items() if name in names}
    return {at: x for at, x in arrays.items() if at[0] == "model_params" and id(x) in ids}


def remember(bases: Mapping[Location, Path], arrays: Arrays) -> None:
    """Records that these very arrays are what the bases hold."""
    for at, base in bases.items():
        if isinstance(array := arrays[at], jax.Array):  # A NumPy array can change in place.
            _stored[base, at, id(array)] = array


def known_bases(root: Path) -> set[Path]:
    """Returns the bases that this process wrote or verified, if all their files are still there."""
    bases = {base for base, _, _ in list(_stored) if base.parent == root}
    return set(filter(_has_all_files, bases))


def look_up(root: Path, arrays: Arrays) -> dict[Location, str]:
    """Returns the base of each array that is known to be stored. All processes must call it."""
    locations = sorted(arrays)

    def names() -> list[str | None]:
        bases = sorted(known_bases(root))
        return [
            next((base.name for base in bases if (base, at, id(arrays[at])) in _stored), None)
            for at in locations
        ]

    answers = zip(locations, *on_every(names), strict=True)
    return {at: first for at, first, *others in answers if first and set(others) <= {first}}


def base_name(arrays: Arrays) -> str:
    """Returns the name of the base that holds these arrays. All processes must call it."""
    total = sum(on_every(lambda: _shards.content_hash(arrays)))
    return f"frozen-{total % 2**128:032x}"


def is_intact(base: Path) -> bool:
    """Tells whether a base is stored and passes its checksums. All processes must call it."""

    def check_part() -> bool:
        with contextlib.suppress(_integrity.Damage):
            _integrity.verify(base, jax.process_index(), jax.process_count())
            return _folder.is_committed(base)
        return False

    return all(on_every(check_part))


def remove_unused(root: Path, in_use: Collection[str]) -> None:
    """Deletes the bases that no step needs. `in_use` names some that the caller knows one does."""
    unused = {base for base in _folder.bases(root) if base.name not in in_use}
    # What a step in flight or a damaged step needs cannot be read, so everything stays for them.
    if not unused or _folder.has_uncommitted_steps(root):
        return
    for series in _folder.all_series(root):
        for stored in map(_format.try_open, _folder.steps(series)):
            if stored is None or not (unused := unused.difference(stored.bases.values())):
                return
    for base in unused:
        _folder.remove(base)


def _has_all_files(base: Path) -> bool:
    try:
        for name in _integrity.read_checksums(base):
            _integrity.size_of(base, name)
    except _integrity.Damage:
        return False
    return _folder.is_committed(base)
