"""One process's position in the user's data, and the ways back to it."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flax_extra.data._array_data import private_view


class Source:
    """The user's data, an iterator over its current epoch, and how far that has come.

    Attributes:
        epoch: The current pass, from 0.
        n_used: The batches drawn in all passes.
        n_owed: The batches that a stored run had used, and that are still to be passed over.
    """

    def __init__(self, data: Any) -> None:
        self._data = private_view(data)
        self._iterator: Iterator[Any] | None = None
        self._released_state: Any = None
        self.epoch = self.n_used = self.n_owed = self._n_used_in_epoch = 0

    @property
    def iterator(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = self._reopen()
        return self._iterator

    @property
    def is_open(self) -> bool:
        return self._iterator is not None

    def count(self, n_batches: int) -> None:
        self.n_used += n_batches
        self._n_used_in_epoch += n_batches

    def begin_epoch(self) -> None:
        """Iterates the data again. One-shot data then yields nothing."""
        self._close_iterator()
        self._iterator = iter(self._data)
        self.epoch += 1
        self._n_used_in_epoch = 0

    def position(self) -> dict[str, Any]:
        position: dict[str, Any] = {
            "epoch": self.epoch,
            "n_used": self.n_used,
            "n_used_in_epoch": self._n_used_in_epoch,
        }
        if (keeper := self._keeper()) is not None:
            # A copy, as a loader may hand out the dict that it goes on changing.
            position |= {"kind": self._kind(), "state": copy.deepcopy(keeper.get_state())}
        return position

    def restore(self, position: Mapping[str, Any]) -> bool:
        """Goes to a stored position by the data's own `set_state`, and tells whether it could."""
        if "state" not in position or (keeper := self._keeper()) is None:
            return False
        try:
            keeper.set_state(position["state"])
        except Exception as error:
            if position["kind"] == self._kind():
                raise
            warnings.warn(
                f"the stored position is of {position['kind']}, and {self._kind()} cannot take it "
                f"({error!r}): treating the data as one without a state",
                stacklevel=2,
            )
            return False
        self._set_counts(position)
        return True

    def pass_over_owed(self, announce: Callable[[str], None]) -> None:
        """Draws and drops batches, epoch by epoch as the stored run did, until none is owed."""
        owed, self.n_owed = self.n_owed, 0
        announce(
            f"The data has no get_state, so it is advanced past the {owed} batches already used "
            "(skip_on_resume=False turns this off). That is exact for a sequence or a fresh "
            "deterministic generator, and cannot be for a loader that reshuffles from global "
            "random state. ArrayData and Grain are restored exactly, with nothing to skip."
        )
        if type(self._data) in (list, tuple) and self._data:
            n_epochs = max(0, owed - 1) // len(self._data)
            self.epoch, self.n_used = n_epochs, self.n_used + n_epochs * len(self._data)
        self.count(_drop(self.iterator, owed - self.n_used))
        while self.n_used < owed:
            self.begin_epoch()
            if not (n_dropped := _drop(self.iterator, owed - self.n_used)):
                raise ValueError(
                    f"the stored run used {owed} batches, but the data ended after {self.n_used}: "
                    "pass the same data from its beginning, or skip_on_resume=False"
                )
            self.count(n_dropped)

    def release(self, position: Mapping[str, Any], *, workers_too: bool) -> bool:
        """Closes the iterator if it may hold threads, to reopen it at `position` when needed.

        Without a state that means skipping, and perhaps a new shuffle: not for a mere `break`.
        """
        iterator = self._iterator
        if iterator is self._data or _has_state(self._data):
            return False
        n_workers = getattr(self._data, "num_workers", 0)  # A torch DataLoader's.
        if not (_has_state(iterator) or (workers_too and n_workers)):
            return False
        self._close_iterator()
        self._released_state = position.get("state")
        self._set_counts(position)
        return True

    def _reopen(self) -> Iterator[Any]:
        iterator: Any = iter(self._data)
        if self._released_state is not None:
            iterator.set_state(self._released_state)
        elif not _has_state(self._data):
            _drop(iterator, self._n_used_in_epoch)
        reopened: Iterator[Any] = iterator
        return reopened

    def _close_iterator(self) -> None:
        iterator: Any = self._iterator
        self._iterator = None
        if iterator is not self._data and _has_state(iterator) and hasattr(iterator, "close"):
            iterator.close()

    def _set_counts(self, position: Mapping[str, Any]) -> None:
        self.epoch, self.n_used = position["epoch"], position["n_used"]
        self._n_used_in_epoch = position["n_used_in_epoch"]

    def _keeper(self) -> Any:
        """Whichever of the data and its iterator can save a position."""
        if _has_state(self._data):
            return self._data
        return self.iterator if _has_state(self.iterator) else None

    def _kind(self) -> str:
        return type(self._data).__name__


def _has_state(source: object) -> bool:
    return hasattr(source, "get_state") and hasattr(source, "set_state")


def _drop(iterator: Iterator[Any], n_batches: int) -> int:
    return sum(1 for _ in itertools.islice(iterator, max(0, n_batches)))
