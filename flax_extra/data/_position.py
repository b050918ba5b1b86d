"""A place in one process's data, and its form in `Checkpoint.data_state`."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import jax

from flax_extra._internal.json_values import encode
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
    """A loader's own state, the name of its class, and the counts when it was taken."""

    state: PyTree
    kind: str
    counts: Counts


class Position(NamedTuple):
    """The place after a batch.

    Attributes:
        counts: How much has been used.
        saved: The loader's latest state. It is some batches old if the loader could not be
            asked, as after a stop, and a resume then reads those batches again and drops them.
        settings: What is known of the data's `"batch_size"`, `"seed"` and `"first_batch"`.
    """

    counts: Counts
    saved: LoaderState | None
    settings: Mapping[str, PyTree]

    def is_same(self, other: "Position") -> bool:
        """Whether the same batch follows both."""
        sizes = {place.settings.get("batch_size") for place in (self, other)} - {None}
        if self.counts.n_used != other.counts.n_used or len(sizes) > 1:
            return False
        ours, theirs = self.saved, other.saved
        if ours is None or theirs is None or ours.counts != theirs.counts:
            return theirs is None or self.counts.n_used > 0
        return ours.state is theirs.state or encode(ours.state) == encode(theirs.state)

    def as_data_state(self) -> dict[str, PyTree]:
        """Returns the position as a checkpoint holds it."""
        stored = self.counts._asdict() | {"settings": dict(self.settings)}
        if self.saved is not None:
            stored |= {"kind": self.saved.kind, "state": self.saved.state}
            if self.saved.counts != self.counts:
                stored["state_at"] = list(self.saved.counts)
        return stored | {"n_processes": jax.process_count()}


def own_position(data_state: PyTree, step: int) -> Position:
    """Returns this process's position in a checkpoint's `data_state`."""
    stored = _own_entry(data_state)
    if not isinstance(stored, dict) or "n_used" not in stored:
        stored = {"n_used": step}
    counts = Counts(
        stored.get("epoch", 0),
        stored["n_used"],
        stored.get("n_used_in_epoch"),
        stored.get("n_rows_in_epoch"),
    )
    settings = stored.get("settings", {})
    if stored.get("n_processes") != jax.process_count() and stored.get("kind") != "ArrayData":
        # These describe one process's share, which is another share now.
        counts, settings = counts._replace(n_rows_in_epoch=None), {}
    if "state" not in stored:
        return Position(counts, None, settings)
    taken_at = Counts(*stored["state_at"]) if "state_at" in stored else counts
    return Position(counts, LoaderState(stored["state"], stored["kind"], taken_at), settings)


def _own_entry(data_state: PyTree) -> PyTree:
    if not isinstance(data_state, list):
        return data_state
    if len(data_state) == jax.process_count():
        return data_state[jax.process_index()]
    places = {encode([entry["n_used"], entry.get("state")]) for entry in data_state}
    if len(places) == 1:
        return data_state[0]
    warnings.warn(
        f"the checkpoint holds the data positions of {len(data_state)} processes, but this run has "
        f"{jax.process_count()}: treating the data as one without a state",
        stacklevel=2,
    )
    return None
