"""Fills an uncommitted folder, a step's or a base's, from every process.

Each process writes and checksums its own shards, and leaves the checksums in a receipt. The first
process seals the folder once it has all receipts. Neither needs an exchange between processes, so
a background thread can do both.
"""

import json
from pathlib import Path

import jax

from flax_extra.checkpoint import _integrity, _orbax
from flax_extra.checkpoint._format import ARRAYS
from flax_extra.checkpoint._shards import Share


def write_share(folder: Path, share: Share) -> None:
    """Writes this process's shards, and flushes them."""
    is_first = jax.process_index() == 0
    if not (is_first or folder.is_dir()):
        raise _not_shared(folder)
    if share:
        (folder / ARRAYS).mkdir(exist_ok=True)
        _orbax.save(folder / ARRAYS, share)
    if not is_first:
        files = _orbax.own_folder(folder / ARRAYS).rglob("*")
        checksums = _integrity.flushed_checksums(folder, files)
        _receipt(folder, jax.process_index()).write_text(json.dumps(checksums))


def has_all_shares(folder: Path) -> bool:
    """Tells whether the other processes have finished writing."""
    try:
        _received(folder)
    except OSError:
        return False
    return True


def seal(folder: Path) -> None:
    """Joins the shares, and writes the list of checksums. The folder can then be committed."""
    checksums = _received(folder)
    for process in range(1, jax.process_count()):
        _receipt(folder, process).unlink()
    if (folder / ARRAYS).exists():
        _orbax.merge(folder / ARRAYS)
    own = (f for f in folder.rglob("*") if f.relative_to(folder).as_posix() not in checksums)
    _integrity.write_checksums(folder, _integrity.flushed_checksums(folder, own) | checksums)


def _receipt(folder: Path, process: int) -> Path:
    return folder / f"checksums.{process}.json"


def _received(folder: Path) -> dict[str, str]:
    checksums: dict[str, str] = {}
    for process in range(1, jax.process_count()):
        try:
            checksums |= _integrity.read_json(_receipt(folder, process))
        except _integrity.Damage:
            raise OSError(f"the shards of process {process} did not arrive in {folder}") from None
    return checksums


def _not_shared(folder: Path) -> OSError:
    return OSError(
        f"process {jax.process_index()} does not see {folder}, which process 0 has made: give "
        "every process the same output_dir, on a file system that they all share"
    )
