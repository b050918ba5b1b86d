"""A place in one process's data, and its form in `Checkpoint.data_state`."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax

from flax_extra._internal.json_values import encode
from flax_extra.data._randomness import GeneratorStates
from flax_extra.typing import PyTree


class Counts(NamedTuple):
    """How much of the data has been used.

    Attributes:
        epoch: The pass that the last batch came from, from 0.
        n_used: The batches of all passes.
        n_used_in_epoch: The batches of that pass, or `None` if only `n_used` is known.
        n_rows_in_epoch: The rows of those batches, or `None` if they were not counted.
    """

    epoch: int = 0
    n_used: int = 0
    n_used_in_epoch: int | None = 0
    n_rows_in_epoch: int | None = 0

    def start_of_epoch(self) -> "Counts":
        """The counts when this pass began, or those of the first pass if that is unknown."""
        if self.n_used_in_epoch is None:
            return Counts()
        return Counts(self.epoch, self.n_used - self.n_used_in_epoch)


class LoaderState(NamedTuple):
    """A loader's own state and the name of its class, with the counts and generators of then."""

    state: PyTree
    kind: str
    counts: Counts
    generators: GeneratorStates = MappingProxyType({})


class Position(NamedTuple):
    """The place after a batch.

    Attributes:
        counts: How much has been used.
        saved: The loader's latest state. It is some batches old if the loader could not be
            asked, as after a stop, and a resume then reads those batches again and drops them.
        settings: What is known of the data: its `"batch_size"` and `"seed"`, the `"n_batches"` of
            a pass, a `"size"` that does not depend on the batch size, the `row_sums` of its
            `"first_rows"`, an `"interleaved"` order that any processes deal out alike, and the
            `"shard_seeds"` of a Hugging Face stream.
        epoch_starts: The states of the random generators when the first pass and this one began.
        has_ended: Whether the pass was seen to have no further batch.
        is_within_epoch: Whether the data has changed, so that `n_used` no longer leads here. Only
            the epoch and its rows do, or its batches where the rows are `None`.
    """

    counts: Counts
    saved: LoaderState | None
    settings: Mapping[str, PyTree]
    epoch_starts: Mapping[int, GeneratorStates] = MappingProxyType({})
    has_ended: bool = False
    is_within_epoch: bool = False

    @property
    def ends_epoch(self) -> bool:
        """Whether every batch of the pass has been used."""
        n_batches = self.settings.get("n_batches")
        return self.has_ended or (
            n_batches is not None and self.counts.n_used_in_epoch == n_batches
        )

    def is_same(self, other: "Position") -> bool:
        """Whether the same batch follows both."""
        sizes = {place.settings.get("batch_size") for place in (self, other)} - {None}
        if self.counts.n_used != other.counts.n_used or len(sizes) > 1:
            return False
        if self.is_within_epoch or other.is_within_epoch:
            return self.is_within_epoch == other.is_within_epoch and self.counts == other.counts
        if other.epoch_starts and encode(self.epoch_starts) != encode(other.epoch_starts):
            return False
        ours = self.saved
        theirs = other.saved
        if ours is None or theirs is None or ours.counts != theirs.counts:
            return theirs is None or self.counts.n_used > 0
        return ours.state is theirs.state or encode(ours.state) == encode(theirs.state)

    def as_data_state(self) -> dict[str, PyTree]:
        """Returns the position as a checkpoint holds it."""
        stored = self.counts._asdict() | {"settings": dict(self.settings)}
        for name in "epoch_starts", "has_ended", "is_within_epoch":
            if getattr(self, name):
                stored[name] = getattr(self, name)
        if self.saved is not None:
            stored |= {"kind": self.saved.kind, "state": self.saved.state}
            if self.saved.counts != self.counts:
                stored["state_at"] = list(self.saved.counts)
            if self.saved.generators:
                stored["generators"] = self.saved.generators
        return stored | {"n_processes": jax.process_count()}


def stored_positions(data_state: PyTree, step: int) -> list[Position]:
    """Returns the position of each process that wrote a checkpoint's `data_state`."""
    if isinstance(data_state, list):
        return [_position_of(entry) for entry in data_state]
    if not isinstance(data_state, dict) or "n_used" not in data_state:
        data_state = {"n_used": step}
    n_processes: int = data_state.get("n_processes", jax.process_count())
    return [_position_of(data_state)] * n_processes


def _position_of(stored: Mapping[str, PyTree]) -> Position:
    counts = Counts(
        stored.get("epoch", 0),
        stored["n_used"],
        stored.get("n_used_in_epoch"),
        stored.get("n_rows_in_epoch"),
    )
    saved = None
    if "state" in stored:
        saved_at = Counts(*stored["state_at"]) if "state_at" in stored else counts
        saved = LoaderState(stored["state"], stored["kind"], saved_at, stored.get("generators", {}))
    return Position(
        counts,
        saved,
        stored.get("settings", {}),
        stored.get("epoch_starts", {}),
        stored.get("has_ended", False),
        stored.get("is_within_epoch", False),
    )
