"""Finds a stored position in data that has changed, or says why no position there is right."""

import sys
from typing import NamedTuple

import jax

from flax_extra._internal.json_values import encode
from flax_extra._runtime.processes import gather_json, on_every
from flax_extra.data._array_data import ArrayData, can_go_on
from flax_extra.data._epochs import Epochs
from flax_extra.data._feed import Feed
from flax_extra.data._position import Counts, Position

_START_OVER = "give TrainLoop skip_on_resume=False to start the data from its beginning"


class Lost(NamedTuple):
    """The data has no place that skips and repeats no row.

    Attributes:
        change: What is not as the stored run had it.
        remedy: How to go on exactly. It is `None` between epochs, where no row is at stake.
    """

    change: str
    remedy: str | None

    def refusal(self) -> ValueError:
        return ValueError(
            f"{self.change}, so going on in mid-epoch would skip some rows and repeat others: "
            f"{self.remedy}, or {_START_OVER}"
        )


class Changes:
    """Compares the data with what a stored run knew of it. All processes call it together."""

    def __init__(self, epochs: Epochs, feed: Feed) -> None:
        self._epochs = epochs
        self._loader = epochs.loader
        self._settings = epochs.settings
        self._feed = feed

    def find(self, stored: list[Position], *, skip: bool) -> Position | Lost:
        """Returns this process's position. If one process is `Lost`, all are."""
        found: list[Position | Lost] = []
        if len(stored) == jax.process_count():
            on_every(lambda: found.append(self._in_same_share(stored[jax.process_index()], skip)))
        elif self._has_common_state(stored):
            found.append(self._in_same_share(self._without_share(stored[0]), skip))
        else:
            found.append(self._in_other_shares(stored, skip))
        outcomes = gather_json(found[0] if isinstance(found[0], Lost) else None)
        lost = [Lost(*outcome) for outcome in outcomes if outcome]
        return max(lost, key=lambda outcome: outcome.remedy is not None, default=found[0])

    def _has_common_state(self, stored: list[Position]) -> bool:
        if not self._loader.is_elastic:
            return False
        if not all(old.saved and old.saved.kind == self._loader.kind for old in stored):
            return False
        return len({encode(old.saved and old.saved.state) for old in stored}) == 1

    def _without_share(self, old: Position) -> Position:
        """Leaves out what describes one process's share, which is another share now."""
        names = ["size", "seed"]
        if self._loader.is_array_data:
            names += ["batch_size", "n_batches"]
        settings = {name: old.settings[name] for name in names if name in old.settings}
        return old._replace(counts=old.counts._replace(n_rows_in_epoch=None), settings=settings)

    def _in_other_shares(self, stored: list[Position], skip: bool) -> Position | Lost:
        """Only rows that lie in the same order over all processes can be told apart as used."""
        if not any(old.counts.n_used for old in stored):
            return Position(Counts(), None, {})
        epoch = max(old.counts.epoch for old in stored)
        n_used = max(old.counts.n_used for old in stored)
        n_batches = max(
            old.counts.n_used_in_epoch or 0 for old in stored if old.counts.epoch == epoch
        )
        if skip and all(old.ends_epoch for old in stored):
            return self._within_epoch(Counts(epoch, n_used, sys.maxsize, None), has_ended=True)
        n_rows = self._n_rows_interleaved(stored)
        if skip and all(gather_json(n_rows is not None)):
            return self._within_epoch(Counts(epoch, n_used, n_batches, n_rows))
        if skip and self._has_same_whole_batches(stored):
            return self._within_epoch(Counts(epoch, n_used, n_batches, None))
        return Lost(
            f"the run was stored by {_processes(len(stored))} and resumes on "
            f"{jax.process_count()}, among which this {self._loader.kind} is not known to deal out "
            "the same rows step by step",
            f"resume on {_processes(len(stored))} (ArrayData, a DistributedSampler and Grain's "
            "ElasticIterator can change the count)",
        )

    def _n_rows_interleaved(self, stored: list[Position]) -> int | None:
        """This process's part of the used rows, if old and new take turns in one order."""
        order = self._settings.values.get("interleaved")
        counts = stored[0].counts
        for old in stored:
            if order is None or old.settings.get("interleaved") != order or old.is_within_epoch:
                return None
            n_samples = (old.counts.n_used_in_epoch or 0) * old.settings.get("batch_size", 0)
            if (old.counts.epoch, n_samples) != (counts.epoch, counts.n_rows_in_epoch):
                return None
        return len(range(jax.process_index(), n_samples * len(stored), jax.process_count()))

    def _has_same_whole_batches(self, stored: list[Position]) -> bool:
        """Whether the new shares of the first batch add up to the rows that the old ones did."""
        old = _whole([position.settings.get("first_rows") for position in stored])
        return old is not None and old == _whole(on_every(self._first_rows))

    def _in_same_share(self, old: Position, skip: bool) -> Position | Lost:
        if not old.counts.n_used or (old.saved is None and not skip):
            return old
        is_same_kind = old.saved is not None and old.saved.kind == self._loader.kind
        array_data = self._loader.data
        if old.saved is not None and is_same_kind and isinstance(array_data, ArrayData):
            if can_go_on(array_data, old.saved.state):
                return old
            return Lost(
                f"the data has changed from {old.saved.state['n_rows']} rows to "
                f"{array_data.get_state()['n_rows']}, and not by new rows at its end",
                "give ArrayData the old rows first",
            )
        is_unopened = self._epochs.iterator is None
        if is_unopened:
            self._loader.randomness.remember(old.epoch_starts)
        growth = self._growth(old)
        if growth:
            return self._in_other_size(old, has_grown=growth > 0, skip=skip)
        if old.ends_epoch:
            return old
        holds_order = (is_same_kind or bool(old.epoch_starts)) and self._loader.state_may_hold_order
        seed = self._settings.values.get("seed")
        is_reseeded = seed is not None and old.settings.get("seed", seed) != seed
        if is_reseeded and not holds_order and not self._starts_alike(old):
            change = f"the data's seed has changed from {old.settings['seed']} to {seed}"
            return Lost(change, "give it the old seed")
        # A stream orders its shards as it is built, so no stored state brings that order back.
        shard_seeds = old.settings.get("shard_seeds"), self._settings.values.get("shard_seeds")
        is_reordered = None not in shard_seeds and shard_seeds[0] != shard_seeds[1]
        if is_reordered and not self._starts_alike(old):
            change = "the stream's shards are shuffled with another seed, or with none"
            return Lost(change, "give its shuffle the same seed")
        # The order of stock samplers is known, so another first batch is random augmentation.
        is_order_known = is_same_kind or (self._loader.has_stock_samplers and old.epoch_starts)
        is_comparable = self._loader.needs_same_start and (is_unopened or not old.epoch_starts)
        if is_comparable and not is_order_known and self._starts_unlike(old):
            return Lost(
                "the data's first batch is not the one that the run began with",
                "give the data the same rows, and any shuffle the same seed",
            )
        return old

    def _growth(self, old: Position) -> int:
        """Positive if the data has grown, negative if it has shrunk, and otherwise 0."""
        if "size" in old.settings and "size" in self._settings.values:
            return int(self._settings.values["size"] - old.settings["size"])
        lengths = old.settings.get("n_batches"), self._settings.values.get("n_batches")
        if None in lengths or lengths[0] == lengths[1] or "batch_size" not in old.settings:
            return 0
        self._first_rows()  # It shows the batch size, which may be all that has changed.
        sizes = old.settings["batch_size"], self._settings.values.get("batch_size", 0)
        growth: int = lengths[1] * sizes[1] - lengths[0] * sizes[0]
        return growth if abs(growth) >= max(sizes) else 0  # A last batch may be short.

    def _in_other_size(self, old: Position, *, has_grown: bool, skip: bool) -> Position | Lost:
        counts = old.counts
        # Data that repeats itself within a pass has no end at which rows could be added.
        n_rows = (counts.n_rows_in_epoch or 0) * jax.process_count()
        is_in_first_round = n_rows <= old.settings.get("size", sys.maxsize)
        is_finite = "n_batches" in old.settings or is_in_first_round
        if skip and has_grown and is_finite and self._starts_alike(old):
            return self._within_epoch(counts)._replace(epoch_starts=old.epoch_starts)
        change = f"the data has {'grown' if has_grown else 'shrunk'} since the run was stored"
        if not old.ends_epoch:
            return Lost(change, "resume on data of the old size, and change it at an epoch's end")
        next_epoch = self._loader.start_of_epoch(counts.epoch + 1)
        return self._within_epoch(next_epoch) if skip and next_epoch else Lost(change, None)

    def _starts_alike(self, old: Position) -> bool:
        """Whether the first batch is known to have the rows that it had."""
        return "first_rows" in old.settings and old.settings["first_rows"] == self._first_rows()

    def _starts_unlike(self, old: Position) -> bool:
        """Whether none of its arrays has. Random augmentation leaves the labels alone."""
        if not old.settings.get("first_rows"):
            return False
        first_rows = self._first_rows()
        if first_rows is None or self._settings.is_rebatched(old):
            return False
        return set(first_rows).isdisjoint(old.settings["first_rows"])

    def _first_rows(self) -> list[int] | None:
        if self._epochs.iterator is None and not self._epochs.counts.n_used:
            self._feed.sample(1)
        first_rows: list[int] | None = self._settings.values.get("first_rows")
        return first_rows

    def _within_epoch(self, counts: Counts, *, has_ended: bool = False) -> Position:
        self._first_rows()  # The next resume compares them, and the move may not pass them.
        settings = self._settings.values
        return Position(counts, None, settings, has_ended=has_ended, is_within_epoch=True)


def _whole(shares: list[list[int] | None]) -> list[int] | None:
    """Adds up the `row_sums` of a batch's shares."""
    known = [sums for sums in shares if sums is not None]
    if len(known) < len(shares) or len(set(map(len, known))) > 1:
        return None
    return [sum(sums) for sums in zip(*known, strict=True)]


def _processes(count: int) -> str:
    return "1 process" if count == 1 else f"{count} processes"
