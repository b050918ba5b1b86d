"""The folder of one step, as docs/checkpoint-format.md describes it. It reads every format."""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import jax
from jax.sharding import Sharding

from flax_extra._internal.checks import whole_number
from flax_extra._internal.json_values import Arrays, Json, Location, Reference, from_json, to_json
from flax_extra._internal.trees import plain
from flax_extra.checkpoint import _folder, _integrity, _orbax
from flax_extra.checkpoint._folder import ARRAYS, DOCUMENT
from flax_extra.checkpoint._integrity import Checksums, Damage, DamagedCheckpointError
from flax_extra.checkpoint._structure import TREE_FIELDS, all_leaves
from flax_extra.checkpoint._upgrade import upgraded
from flax_extra.state import Checkpoint

FORMAT = 3

_SUMMARY_FIELDS = (
    *("run_id", "loss", "n_completed_steps", "elapsed_time", "is_last", "metrics"),
    *("epoch", "is_preempted", "should_stop", "n_examples", "n_terms"),
)
_STATE_FIELDS = (
    "data_state",
    "stage_state",
    "loop_state",
    "params_checksum",
    "statistics_checksum",
)
_VERSION = re.compile(rb'\s*\{\s*"format"\s*:\s*(\d{1,9})')


def to_document(checkpoint: Checkpoint, arrays: Arrays) -> dict[str, Json]:
    """Returns the content of checkpoint.json, and adds the arrays that it refers to to `arrays`."""
    document: dict[str, Json] = {
        "format": FORMAT,
        "step": whole_number("step", checkpoint.step, minimum=0),
        "frozen": sorted(checkpoint.frozen_paths),
        "bases": {},
    }
    try:
        for field in (*_SUMMARY_FIELDS, *_STATE_FIELDS):
            document[field] = to_json(getattr(checkpoint, field), (field,))
        for field in TREE_FIELDS:
            document[field] = to_json(plain(getattr(checkpoint, field)), (field,), arrays)
    except RecursionError:
        raise _past_limit(checkpoint.step, _integrity.TOO_DEEP) from None
    return document


def to_bytes(document: dict[str, Json], bases: Mapping[Location, str]) -> bytes:
    """Returns the bytes of checkpoint.json, given the base that holds each frozen array."""
    by_base: dict[str, list[list[str]]] = {}
    for at, name in sorted(bases.items()):
        by_base.setdefault(name, []).append(list(at))
    document = document | {"bases": by_base}
    text = json.dumps(document, allow_nan=False).encode()
    if excess := _integrity.excess_of(document, text):
        raise _past_limit(document["step"], excess)
    return text


@dataclass(frozen=True)
class StoredStep:
    """A step's folder, whose checkpoint.json has been read and has passed its checksum.

    Attributes:
        folder: The step's folder.
        summary: The step, the run and the metrics.
        bases: The folder of the base that holds each frozen array.
    """

    folder: Path
    summary: Checkpoint
    bases: Mapping[Location, Path]
    _document: Mapping[str, Json]
    _checksums: Checksums

    @classmethod
    def open(cls, folder: Path) -> "StoredStep":
        """Reads checkpoint.json, or raises `DamagedCheckpointError`."""
        with _reporting_damage(folder):
            document, checksums = _verified_document(folder)
            with _decoding():
                if document["format"] != FORMAT:
                    document, checksums = upgraded(document, checksums)
                if document["step"] != _folder.step_of(folder):
                    raise Damage(f"it holds step {document['step']}")
                fields = {field: from_json(document[field]) for field in _SUMMARY_FIELDS}
                summary = Checkpoint(document["step"], **fields)
                return cls(folder, summary, _bases(folder, document), document, checksums)

    def verify(self, part: int = 0, n_parts: int = 1, trusted: Collection[Path] = ()) -> None:
        """Checks the step's files and those of its bases, or one of `n_parts` parts of them."""
        with _reporting_damage(self.folder):
            _integrity.verify(self.folder, self._checksums, part, n_parts)
            for base in sorted(set(self.bases.values()).difference(trusted)):
                try:
                    _integrity.verify(base, _integrity.read_checksums(base), part, n_parts)
                except Damage as damage:
                    raise Damage(f"in its base of frozen parameters, {base}, {damage}") from None

    def outline(self) -> Checkpoint:
        """Returns the checkpoint, with a `jax.ShapeDtypeStruct` for each array not yet read."""
        return self._decode(lambda found: jax.ShapeDtypeStruct(found.shape, found.dtype))

    def read(self, template: Checkpoint | None = None) -> tuple[Checkpoint, Arrays]:
        """Returns the checkpoint and its arrays: in the template's shardings, or on the host."""
        shardings = self._shardings(template) if template else {}
        wanted: dict[Path, dict[Reference, Sharding | None]] = {}

        def want(found: Reference) -> Reference:
            folder = self.bases.get(found.at, self.folder)
            wanted.setdefault(folder, {})[found] = shardings.get(found)
            return found

        self._decode(want)
        arrays: Arrays = {}
        try:
            for folder, part in wanted.items():
                arrays |= _orbax.restore(folder / ARRAYS, part)
        except Exception:  # Orbax has no narrower class for a file that it could not read.
            self.verify()
            raise
        return self._decode(lambda found: arrays[found.at]), arrays

    def _shardings(self, template: Checkpoint) -> dict[Reference, Sharding | None]:
        stored = all_leaves(self._decode(lambda found: found))
        targets = all_leaves(template)
        return {
            leaf: getattr(targets[path], "sharding", None)
            for path, leaf in stored.items()
            if isinstance(leaf, Reference)
        }

    def _decode(self, resolve: Callable[[Reference], object]) -> Checkpoint:
        document = self._document
        with _reporting_damage(self.folder), _decoding():
            fields = {
                key: from_json(document[key], resolve) for key in (*_STATE_FIELDS, *TREE_FIELDS)
            }
            return self.summary.replace(**fields, frozen_paths=frozenset(document["frozen"]))


def _bases(folder: Path, document: Mapping[str, Json]) -> dict[Location, Path]:
    found: dict[Location, Path] = {}
    for name, locations in document["bases"].items():
        if not re.fullmatch(_folder.BASE_NAME, name):
            raise Damage(f"{DOCUMENT} names the base {name[:80]!r}")
        found |= dict.fromkeys(map(tuple, locations), _folder.base_of(folder, name))
    return found


def _verified_document(folder: Path) -> tuple[dict[str, Json], Checksums]:
    _integrity.size_of(folder, DOCUMENT)
    # The version comes first, because a later format may be checked in another way.
    with _integrity.missing_is_damage(DOCUMENT):
        start = _VERSION.match(next(_integrity.blocks(folder / DOCUMENT), b""))
    if start:
        _require_known(folder, int(start[1]))
    checksums = _integrity.read_checksums(folder)
    document = _integrity.read_json(folder / DOCUMENT, checksums)
    _require_known(folder, document.get("format"))
    return document, checksums


def _require_known(folder: Path, version: Json) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"{folder} has format version {version}, which is newer than the {FORMAT} that this "
            "release reads: upgrade flax_extra"
        )


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Damage(f"{DOCUMENT} does not describe a checkpoint: {error!r:.200}") from None


@contextlib.contextmanager
def _reporting_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except Damage as damage:
        raise DamagedCheckpointError(f"the checkpoint {folder} is damaged ({damage})") from None


def _past_limit(step: int, excess: str) -> ValueError:
    return ValueError(
        f"step {step} was not saved: its {DOCUMENT} {excess}. Keep data_state and stage_state "
        "small and flat, and put large values in model_state, as arrays"
    )
