"""Learns the data's batch size and order, and says on a resume what has changed."""

from collections.abc import Callable

from flax_extra._internal.batch import Batch
from flax_extra.data._convert import fingerprint
from flax_extra.data._loader import Loader
from flax_extra.data._position import Position

ADVANCED_BY_ROWS = "The data is read again from its beginning, up to the first unused row."
STARTS_OVER = "The data starts from its beginning, as skip_on_resume=False asks."
_NO_ROW_IS_LOST = "The data goes on at the next unused row."
_OWN_STATE_DECIDES = (
    "The data goes on from its own state, which skips or repeats rows if it counts batches."
)


class DataSettings:
    """What the data tells of itself, and what its batches show."""

    def __init__(self, loader: Loader, announce: Callable[[str], None]) -> None:
        self._loader = loader
        self.announce = announce
        self.values = dict(loader.settings)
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
        elif is_first:
            found = {"batch_size": batch.n_rows}
            if not (self._loader.keeps_own_state or self._loader.is_grain):
                found["first_batch"] = fingerprint(batch)
            self.values = found | self._loader.settings

    def note_restore(self, target: Position) -> None:
        """Names the changes, and prepares to learn the batch size of data that does not tell it."""
        is_exact = self._loader.is_array_data
        self.announce_changes(target, _NO_ROW_IS_LOST if is_exact else _OWN_STATE_DECIDES)
        if "batch_size" in self.values or "batch_size" not in target.settings:
            return
        size = target.settings["batch_size"]
        self.values = self.values | {"batch_size": size}
        _, _, n_batches, n_rows = target.counts
        if n_batches and n_batches > 1 and n_rows == n_batches * size:  # The size did not vary.
            self._sizes_after_restore = []

    def announce_advance(self, target: Position) -> None:
        if target.counts.n_used and not self.is_rebatched(target):
            self.announce(
                f"The data has no get_state, so it is advanced past the {target.counts.n_used} "
                "batches already used (skip_on_resume=False turns this off). That is exact for a "
                "sequence or a fresh deterministic generator, and cannot be for a loader that "
                "reshuffles from global random state. ArrayData and Grain are restored exactly, "
                "with nothing to skip."
            )
        self.announce_changes(target, ADVANCED_BY_ROWS)

    def announce_changes(self, target: Position, on_new_size: str) -> None:
        old, new = target.settings, self.values
        if self.is_rebatched(target):
            self._announce_batch_size(old["batch_size"], new["batch_size"], on_new_size)
        if "seed" in old and "seed" in new and old["seed"] != new["seed"]:
            before, now = ("no shuffle" if s["seed"] is None else s["seed"] for s in (old, new))
            consequence = "This epoch ends in its old order, and the next takes the new one."
            if not self._loader.is_array_data:
                consequence = (
                    "Unless the data's own state holds its order, the rest of this epoch may "
                    "skip or repeat rows."
                )
            self.announce(f"The data's seed has changed from {before} to {now}. {consequence}")
        is_comparable = "first_batch" in old and old["batch_size"] == new.get("batch_size")
        if is_comparable and old["first_batch"] != new.get("first_batch", old["first_batch"]):
            self.announce(
                "The data's first batch is not the one that the run began with: its seed or its "
                "contents have changed, or it draws from global random state. The rest of this "
                "epoch may skip or repeat rows."
            )

    def _compare_batch_size(self, sizes: list[int]) -> None:
        old = self.values["batch_size"]
        new = max(sizes)
        if new < old and len(sizes) == 1:
            return  # It may be the short batch at the end of an epoch.
        self._sizes_after_restore = None
        self.values = self.values | {"batch_size": new}
        if new != old:
            self._announce_batch_size(old, new, _OWN_STATE_DECIDES)

    def _announce_batch_size(self, old: int, new: int, consequence: str) -> None:
        self.announce(f"The batch size has changed from {old} to {new}. {consequence}")
