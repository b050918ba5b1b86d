"""Learns the data's batch size and first rows, and says on a resume what has changed."""

from collections.abc import Callable

import jax

from flax_extra._internal.batch import Batch
from flax_extra.data._fingerprints import row_sums
from flax_extra.data._loader import Loader
from flax_extra.data._position import Position

ADVANCED_BY_ROWS = "The data is read again from its beginning, up to the first unused row."
STARTS_OVER = "The data starts from its beginning."
_NO_ROW_IS_LOST = "The data goes on at the next unused row."
_OWN_STATE_DECIDES = "The data goes on from its own state."


class DataSettings:
    """What the data tells of itself, and what its batches show."""

    def __init__(self, loader: Loader, announce: Callable[[str], None]) -> None:
        self._loader = loader
        self.announce = announce
        self.values = dict(loader.settings)
        # Processes that share out an `ArrayData` store one position for all.
        is_shared_out = loader.is_array_data and jax.process_count() > 1
        self._learns_first_rows = not (loader.is_scored or is_shared_out)
        self._sizes_after_restore: list[int] | None = None

    def is_rebatched(self, target: Position) -> bool:
        """Whether `target` was reached with another batch size, so that only its rows count."""
        old = target.settings.get("batch_size")
        new = self.values.get("batch_size")
        return None not in (old, new, target.counts.n_rows_in_epoch) and old != new

    def learn_from(self, batch: Batch, *, is_first: bool) -> None:
        if self._sizes_after_restore is not None:
            self._sizes_after_restore.append(batch.n_rows)
            self._compare_batch_size(self._sizes_after_restore)
        elif is_first and self._learns_first_rows:
            found = {"batch_size": batch.n_rows, "first_rows": row_sums(batch)}
            self.values = found | self._loader.settings

    def take_first_rows(self, target: Position) -> None:
        """For data that goes on in the order of `target` without showing its first batch."""
        is_reseeded = target.settings.get("seed") != self.values.get("seed")
        if "first_rows" in target.settings and not (is_reseeded or self.is_rebatched(target)):
            self.values = self.values | {"first_rows": target.settings["first_rows"]}

    def note_restore(self, target: Position) -> None:
        """Names the changes, and prepares to learn the batch size of data that does not tell it."""
        is_exact = self._loader.is_array_data
        self.announce_changes(target, _NO_ROW_IS_LOST if is_exact else _OWN_STATE_DECIDES)
        self.take_first_rows(target)
        if "batch_size" in self.values or "batch_size" not in target.settings:
            return
        size = target.settings["batch_size"]
        self.values = self.values | {"batch_size": size}
        _, _, n_batches, n_rows = target.counts
        if n_batches and n_batches > 1 and n_rows == n_batches * size:  # The size did not vary.
            self._sizes_after_restore = []

    def announce_advance(self, target: Position) -> None:
        if target.is_within_epoch:
            self.announce(f"The data or the number of processes has changed. {ADVANCED_BY_ROWS}")
            return
        if target.counts.n_used and not self.is_rebatched(target):
            self.announce(
                f"The data has no state that holds its place, so it is advanced past the "
                f"{target.counts.n_used} batches already used (skip_on_resume=False turns this "
                "off). If it reshuffles from global random state, what the run stored of that "
                "state is put back first."
            )
        self.announce_changes(target, ADVANCED_BY_ROWS)
        if not (self.has_same_first_rows(target) or self.is_rebatched(target) or target.ends_epoch):
            self.announce(
                "The data's first batch is not the one that the run began with. That is as it "
                "should be for fresh samples or random augmentation; a shuffle needs a fixed seed."
            )

    def has_same_first_rows(self, target: Position) -> bool:
        """Whether nothing shows that the data begins otherwise than it did for `target`."""
        old = target.settings.get("first_rows")
        new = self.values.get("first_rows")
        return old is None or new is None or old == new

    def announce_changes(self, target: Position, on_new_size: str) -> None:
        old = target.settings
        new = self.values
        if self.is_rebatched(target):
            self._announce_batch_size(old["batch_size"], new["batch_size"], on_new_size)
        if "seed" in old and "seed" in new and old["seed"] != new["seed"]:
            before, now = ("no shuffle" if s["seed"] is None else s["seed"] for s in (old, new))
            notice = f"The data's seed has changed from {before} to {now}."
            if self._loader.is_array_data:
                notice += " This epoch ends in its old order, and the next takes the new one."
            elif on_new_size != STARTS_OVER:
                notice += " What the run stored of its order is kept."
            self.announce(notice)

    def _compare_batch_size(self, sizes: list[int]) -> None:
        old = self.values["batch_size"]
        new = max(sizes)
        if new < old and len(sizes) == 1:
            return  # It may be the short batch at the end of an epoch.
        self._sizes_after_restore = None
        if new != old:
            self.values = self._loader.settings | {"batch_size": new}
            self._announce_batch_size(old, new, _OWN_STATE_DECIDES)

    def _announce_batch_size(self, old: int, new: int, consequence: str) -> None:
        self.announce(f"The batch size has changed from {old} to {new}. {consequence}")
