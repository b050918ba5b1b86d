"""A folder of TensorBoard's event files: adding records, and reading back what is shown.

tensorboardX's own writer queues events where `flush` does not reach them, holds its file open,
which a mounted bucket then never shows, and rewrites tags so that `a b` merges with `a_b`.
"""

import contextlib
import os
import re
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from flax_extra.report._training import STEP_TIME_TAG

Record: TypeAlias = Any
"""An `Event` message of tensorboardX, which has no type annotations."""

_PREFIX = "events.out.tfevents."
# A record is its length, that length's checksum, the message, and the message's checksum.
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")


def new_record(step: int, **fields: object) -> Record:
    from tensorboardX.proto import event_pb2

    return event_pb2.Event(wall_time=time.time(), step=step, **fields)


def restart_marks(step: int) -> list[Record]:
    """Returns the records that make TensorBoard drop what it has from `step` on."""
    # One of its readers ignores a folder's first mark.
    return [new_record(step, session_log={"status": "START"})] * 2


class EventFiles:
    """Adds records after all that the folder holds. No file stays open between two calls.

    TensorBoard reads the files in the order of their names. Each new one takes the next number,
    whatever the clock says, so a writer sees without a listing that another has come after it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._number: int | None = None

    @property
    def wrote_last(self) -> bool:
        """Whether the folder still ends with what this object added."""
        if self._number is None:
            return False
        return self._path(self._number).exists() and not self._path(self._number + 1).exists()

    def add(self, records: list[Record]) -> None:
        """Puts the records on the disk: in this object's file if it can, or else in a new one."""
        number = self._number if self.wrote_last else None
        self._number = None  # Readers stop at half a record, so nothing may follow a failure.
        content = b"".join(map(_framed, records))
        if number is not None:
            # Some mounted buckets cannot append. Any other fault will come again.
            with contextlib.suppress(OSError):
                self._write(number, "ab", content)
                return
        self._create(self._next_number() if number is None else number + 1, content)

    def shown_from(self, step: int) -> list[Record]:
        """Returns the summaries that TensorBoard shows at `step` and later, as they were added."""
        files: list[list[Record]] = []
        for path in sorted(self._folder.glob(f"{_PREFIX}*"), reverse=True):
            files.append([])
            reaches_back = False
            for record in _records_in(path):
                if record.step >= step or _is_restart(record):
                    files[-1].append(record)
                reaches_back |= record.step < step and _outdates_later_steps(record)
            if reaches_back:
                break
        shown: list[Record] = []
        for records in reversed(files):
            for record in records:
                if _is_restart(record):
                    shown = [earlier for earlier in shown if earlier.step < record.step]
                elif record.HasField("summary"):
                    shown.append(record)
        return shown

    def _create(self, number: int, content: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        version = _framed(new_record(0, file_version="brain.Event:2"))
        while self._number is None:
            with contextlib.suppress(FileExistsError):  # A listing may be out of date.
                self._write(number, "xb", version + content)
            number += 1

    def _write(self, number: int, mode: str, content: bytes) -> None:
        with self._path(number).open(mode) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        self._number = number

    def _path(self, number: int) -> Path:
        return self._folder / f"{_PREFIX}{number:010d}.flax_extra"

    def _next_number(self) -> int:
        names = (path.name.removeprefix(_PREFIX) for path in self._folder.glob(f"{_PREFIX}*"))
        matches = (re.match(r"\d{10}\b", name) for name in names)
        return max((int(match[0]) + 1 for match in matches if match), default=int(time.time()))


def _is_restart(record: Record) -> bool:
    return bool(record.session_log.status == record.session_log.START)


def _outdates_later_steps(record: Record) -> bool:
    """Whether no older file can hold anything that is still shown after this record's step."""
    return _is_restart(record) or any(value.tag == STEP_TIME_TAG for value in record.summary.value)


def _framed(record: Record) -> bytes:
    from tensorboardX.record_writer import masked_crc32c

    message: bytes = record.SerializeToString()
    length = _LENGTH.pack(len(message))
    parts = (part + _CHECKSUM.pack(masked_crc32c(part)) for part in (length, message))
    return b"".join(parts)


def _records_in(path: Path) -> Iterator[Record]:
    """Yields the records up to the first that is cut short or damaged."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboardX.proto import event_pb2

    n_left = path.stat().st_size
    n_framing = _LENGTH.size + 2 * _CHECKSUM.size
    with path.open("rb") as file, contextlib.suppress(DecodeError):
        while n_left >= n_framing:
            (length,) = _LENGTH.unpack_from(file.read(_LENGTH.size + _CHECKSUM.size))
            n_left -= length + n_framing
            if n_left >= 0:
                yield event_pb2.Event.FromString(file.read(length + _CHECKSUM.size)[:length])
