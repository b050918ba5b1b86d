"""The folder of one step, as docs/checkpoint-format.md describes it."""

import io
import json
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from flax_extra._internal.checks import whole_number
from flax_extra._internal.json_values import Arrays, from_json, to_json
from flax_extra._internal.trees import plain
from flax_extra.checkpoint import _orbax
from flax_extra.checkpoint._structure import TREE_FIELDS
from flax_extra.state import Checkpoint

FORMAT = 1
DOCUMENT = "checkpoint.json"

_CHECKSUMS = "checksums.json"
_ARRAYS = "arrays"
_SUMMARY_FIELDS = ("run_id", "loss", "n_completed_steps", "elapsed_time", "is_last", "metrics")
_STATE_FIELDS = ("data_state", "stage_state")


class DamagedCheckpointError(ValueError):
    """A stored checkpoint is not as it was written, and no whole one can stand in for it."""


class Snapshot(NamedTuple):
    """A checkpoint in host memory, which any thread can write."""

    document: dict[str, Any]
    arrays: Arrays

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Snapshot":
        """Fetches the arrays. With several processes, all of them must call it."""
        arrays: Arrays = {}
        document = {"format": FORMAT, "step": whole_number("step", checkpoint.step, minimum=0)}
        for field in (*_SUMMARY_FIELDS, *_STATE_FIELDS):
            document[field] = to_json(getattr(checkpoint, field), (field,))
        for field in TREE_FIELDS:
            document[field] = to_json(plain(getattr(checkpoint, field)), (field,), arrays)
        return cls(document, arrays)

    def params(self) -> Any:
        """Returns the model's parameters, on the host."""
        return from_json(self.document["model_params"], self.arrays)

    def write(self, folder: Path) -> None:
        """Creates `folder` and fills it."""
        folder.mkdir()
        if self.arrays:
            _orbax.save(folder / _ARRAYS, self.arrays)
        (folder / DOCUMENT).write_text(json.dumps(self.document, allow_nan=False))
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        checksums = {file.relative_to(folder).as_posix(): _checksum(file) for file in files}
        (folder / _CHECKSUMS).write_text(json.dumps(checksums, indent=1))


def verify(folder: Path) -> None:
    """Raises `DamagedCheckpointError` unless every file is as it was written."""
    _document(folder)
    for name in _json(folder, _CHECKSUMS).keys() - {DOCUMENT}:
        _verify_file(folder, name)


def read_summary(folder: Path) -> Checkpoint:
    """Returns the step, the run and the metrics, without reading or checking the arrays."""
    return _checkpoint(_document(folder), _SUMMARY_FIELDS, {})


def read(folder: Path) -> Checkpoint:
    """Verifies a step's folder and returns its checkpoint, with host arrays."""
    verify(folder)
    try:
        arrays = _orbax.restore(folder / _ARRAYS) if (folder / _ARRAYS).exists() else {}
    except Exception:  # Orbax has no narrower class for a file that has gone.
        verify(folder)
        raise
    fields = (*_SUMMARY_FIELDS, *_STATE_FIELDS, *TREE_FIELDS)
    return _checkpoint(_document(folder), fields, arrays)


def _checkpoint(document: dict[str, Any], fields: tuple[str, ...], arrays: Arrays) -> Checkpoint:
    values = {field: from_json(document[field], arrays) for field in fields}
    return Checkpoint(step=document["step"], **values)


def _document(folder: Path) -> dict[str, Any]:
    document = _json(folder, DOCUMENT)
    # The version comes first, because a later format may be checked in another way.
    version = document.get("format")
    if isinstance(version, int) and version > FORMAT and not _is_flipped(folder, document):
        raise ValueError(
            f"{folder} has format version {version}, which is newer than the {FORMAT} that this "
            "release reads: upgrade flax_extra"
        )
    _verify_file(folder, DOCUMENT)
    if str(document["step"]) != folder.name:
        raise _damaged(folder, f"it holds step {document['step']}")
    return document


def _is_flipped(folder: Path, document: dict[str, Any]) -> bool:
    """Whether the version is ours with one bit flipped, which the checksum can tell."""
    if (document["format"] ^ FORMAT).bit_count() != 1:
        return False
    mended = io.BytesIO(json.dumps(document | {"format": FORMAT}).encode())
    try:
        return bool(_stream_checksum(mended) == _json(folder, _CHECKSUMS).get(DOCUMENT))
    except DamagedCheckpointError:
        return False


def _json(folder: Path, name: str) -> dict[str, Any]:
    try:
        content = json.loads((folder / name).read_bytes())
    except (OSError, ValueError) as error:
        raise _unreadable(folder, name, error) from None
    if not isinstance(content, dict):
        raise _damaged(folder, f"{name} is not a JSON object")
    return content


def _verify_file(folder: Path, name: str) -> None:
    try:
        checksum = _checksum(folder / name)
    except (OSError, ValueError) as error:
        raise _unreadable(folder, name, error) from None
    if checksum != _json(folder, _CHECKSUMS).get(name):
        raise _damaged(folder, f"{name} fails its checksum")


def _checksum(file: os.PathLike[str]) -> str:
    with open(file, "rb") as stream:
        return _stream_checksum(stream)


def _stream_checksum(stream: BinaryIO) -> str:
    crc = 0
    while block := stream.read(1 << 20):
        crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


def _unreadable(folder: Path, name: str, error: Exception) -> DamagedCheckpointError:
    missing = isinstance(error, FileNotFoundError)
    return _damaged(folder, f"{name} is missing" if missing else f"{name} is unreadable: {error}")


def _damaged(folder: Path, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"the checkpoint {folder} is damaged ({reason})")
