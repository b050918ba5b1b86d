"""Checksums, and the limits on a JSON file.

Only a file that is missing or not as it was written counts as damage. Any other failure to read,
such as a permission or an I/O error, is raised as it is.
"""

import contextlib
import errno
import json
import stat
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from flax_extra._internal.files import flush
from flax_extra._internal.json_values import Json

Checksums: TypeAlias = dict[str, str]
"""The CRC-32 of each file, by its path from the step's folder or the base's."""

CHECKSUMS = "checksums.json"

_MAX_JSON_BYTES = 128 * 2**20
_MAX_JSON_VALUES = 5_000_000
_MAX_JSON_DEPTH = 200
_BLOCK_BYTES = 2**20

TOO_DEEP = f"is nested over the limit of {_MAX_JSON_DEPTH} levels"


class DamagedCheckpointError(ValueError):
    """A stored checkpoint is not as it was written, and no intact one can stand in for it."""


class Damage(Exception):
    """What is wrong with a file. Whoever knows which checkpoint needs it reports it."""


def flushed_checksums(folder: Path, files: Iterable[Path]) -> Checksums:
    """Flushes files under `folder`, and returns their checksums by their paths from there."""
    checksums = {}
    for file in files:
        flush(file)
        checksums[file.relative_to(folder).as_posix()] = _crc32(blocks(file))
    return checksums


def write_checksums(folder: Path, checksums: Checksums) -> None:
    """Writes and flushes a folder's list of checksums."""
    (folder / CHECKSUMS).write_text(json.dumps(checksums, indent=1, sort_keys=True))
    flush(folder / CHECKSUMS)


def read_checksums(folder: Path) -> Checksums:
    """Returns the checksums of a folder's files."""
    checksums = read_json(folder / CHECKSUMS)
    for name in checksums:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not name.isprintable() or len(name) > 255:
            raise Damage(f"{CHECKSUMS} lists {name[:80]!r}, which is no file of a checkpoint")
    return checksums


def verify(folder: Path, checksums: Checksums, part: int = 0, n_parts: int = 1) -> None:
    """Checks a folder's files, or one of `n_parts` parts of about equal size."""
    sizes = {name: size_of(folder, name) for name in sorted(checksums)}
    total = sum(sizes.values()) + 1
    before = 0
    # In order, so that a process mostly checks the shards that it goes on to read.
    for name, size in sizes.items():
        if (before + size // 2) * n_parts // total == part:
            _verify_file(folder, name, checksums)
        before += size


def _verify_file(folder: Path, name: str, checksums: Checksums) -> None:
    """Checks one file."""
    with missing_is_damage(name):
        content = blocks(folder / name)
        if name.endswith(".txt"):  # Git may have converted its line ends.
            content = (block.replace(b"\r\n", b"\n") for block in content)
        if _crc32(content) != checksums.get(name):
            raise Damage(f"{name} fails its checksum")


def size_of(folder: Path, name: str) -> int:
    """Returns the size of a file, having checked that it is there and is a plain one."""
    with missing_is_damage(name):
        status = (folder / name).stat()
    if not stat.S_ISREG(status.st_mode):
        raise Damage(f"{name} is not a file")
    return status.st_size


def read_json(file: Path, checksums: Checksums | None = None) -> dict[str, Json]:
    """Returns a JSON object. A file past the limits, or that fails `checksums`, is not parsed."""
    with missing_is_damage(file.name):
        if excess := _excess(size_of(file.parent, file.name), blocks(file)):
            raise Damage(f"{file.name} {excess}")
        if checksums is not None:
            _verify_file(file.parent, file.name, checksums)
        try:
            content = json.loads(file.read_bytes())
        except RecursionError:
            raise Damage(f"{file.name} {TOO_DEEP}") from None
        except ValueError as error:
            raise Damage(f"{file.name} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise Damage(f"{file.name} is not a JSON object")
    if _is_too_deep(content):
        raise Damage(f"{file.name} {TOO_DEEP}")
    return content


def excess_of(content: Json, text: bytes) -> str | None:
    """Returns the limit for which `read_json` would refuse this content, if there is one."""
    return _excess(len(text), [text]) or (TOO_DEEP if _is_too_deep(content) else None)


def blocks(file: Path) -> Iterator[bytes]:
    """Yields a file's bytes."""
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            yield block


@contextlib.contextmanager
def missing_is_damage(name: str) -> Iterator[None]:
    """Reports the absence of a file, which a live writer may delete at any moment."""
    try:
        yield
    except OSError as error:
        # On NFS and gcsfuse, a file that is deleted while it is open goes stale.
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            raise
        raise Damage(f"{name} is missing") from None


def _crc32(content: Iterable[bytes]) -> str:
    crc = 0
    for block in content:
        crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


def _excess(n_bytes: int, content: Iterable[bytes]) -> str | None:
    if n_bytes > _MAX_JSON_BYTES:
        return f"has {n_bytes:,} bytes, over the limit of {_MAX_JSON_BYTES >> 20} MiB"
    n_values = 0
    for block in content:
        n_values += sum(map(block.count, (b",", b"[", b"{")))
        if n_values > _MAX_JSON_VALUES:
            return f"has more values than the limit of {_MAX_JSON_VALUES:,}"
    return None


def _is_too_deep(content: Json) -> bool:
    level = [content]
    for _ in range(_MAX_JSON_DEPTH):
        children = (x for node in level for x in (node.values() if type(node) is dict else node))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return False
    return True
