"""Frozen parameters, which are stored once in a base that the steps refer to.

A base is named by a hash of its content, so it never changes, and equal values share one. A JAX
array cannot change either, so one that this process has stored or restored is not read again.
"""

import weakref
from collections.abc import Mapping
from pathlib import Path

import jax

from flax_extra._internal.json_values import Arrays, Location
from flax_extra._internal.trees import by_name
from flax_extra._runtime.processes import on_every, on_first
from flax_extra.checkpoint import _folder, _integrity, _shards
from flax_extra.state import Checkpoint

# By base, location in it and the array's id. An entry goes when its array does.
_stored: weakref.WeakValueDictionary[tuple[Path, Location, int], jax.Array]
_stored = weakref.WeakValueDictionary()


def frozen_arrays(checkpoint: Checkpoint, arrays: Arrays) -> Arrays:
    """Returns those of a checkpoint's arrays that do not train."""
    names = checkpoint.frozen_paths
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
    return set(filter(_folder.is_complete, bases))


def look_up(root: Path, arrays: Arrays) -> dict[Location, str]:
    """Returns the base of each array that is known to be stored. All processes must call it."""
    locations = sorted(arrays)
    bases = on_first(lambda: sorted(base.name for base in known_bases(root)))

    def base_of(at: Location) -> str | None:
        return next((name for name in bases if (root / name, at, id(arrays[at])) in _stored), None)

    answers = zip(locations, *on_every(lambda: list(map(base_of, locations))), strict=True)
    return {at: first for at, first, *others in answers if first and set(others) <= {first}}


def base_name(arrays: Arrays) -> str:
    """Returns the name of the base that holds these arrays. All processes must call it."""
    total = sum(on_every(lambda: _shards.content_hash(arrays)))
    return f"frozen-{total % 2**128:032x}"


def is_intact(base: Path) -> bool:
    """Tells whether a base is stored and passes its checksums. All processes must call it."""

    def check_part() -> bool:
        try:
            checksums = _integrity.read_checksums(base)
            _integrity.verify(base, checksums, jax.process_index(), jax.process_count())
        except _integrity.Damage:
            return False
        return True

    # The others do not look too early, since NFS would remember for a minute that it was absent.
    return on_first(lambda: _folder.is_complete(base)) and all(on_every(check_part))
