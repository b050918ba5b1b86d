"""Brings the data to a position: by its own state, or by drawing the batches before it."""

import operator

from flax_extra.data import _settings
from flax_extra.data._epochs import END, Epochs
from flax_extra.data._position import Counts, Position


class Seeker:
    """Plans a move at once, and makes it when a batch is needed.

    Attributes:
        target: The position that was asked for, until a batch after it is taken.
        is_behind: Whether the data has yet to be moved there.
        must_reopen: Whether that move begins with a new pass.
    """

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs
        self._loader = epochs.loader
        self._settings = epochs.settings
        self.target: Position | None = None
        self.is_behind = self.must_reopen = self._must_explain = False

    def completed(self, target: Position) -> Position:
        """Gives the state that the data began with to an earlier position that has none."""
        if target.saved is None and self._has_passed(target):
            return target._replace(saved=self._epochs.states.first)
        return target

    def can_restore(self, target: Position) -> bool:
        """Whether the data's own state may lead to `target`. Unopened data has yet to show it."""
        is_unknown = self._epochs.iterator is None and not self._loader.n_batches
        return target.saved is not None and (is_unknown or self._epochs.has_state)

    def check_reachable(self, target: Position) -> None:
        """Raises if `target` is behind, and the data cannot go back."""
        if self.can_restore(target) or not self._has_passed(target):
            return
        if self._loader.is_one_shot or self._loader.keeps_own_state:
            reason = "is a one-shot iterator without get_state and set_state"
            if self._epochs.has_state:
                reason = "has no state in that checkpoint"
            raise ValueError(
                f"the data cannot go back from batch {self._epochs.counts.n_used} to batch "
                f"{target.counts.n_used}, as this {self._loader.kind} {reason}: use a checkpoint "
                "of the current step, or data that can be iterated again, such as a list or "
                "ArrayData"
            )

    def go_to(self, target: Position, *, skip: bool) -> None:
        """Restores `target` by the data's own state, or else plans to advance to it, if `skip`."""
        epochs = self._epochs
        epochs.direct = None
        epochs.states.are_wanted = True
        is_resume = epochs.iterator is None and self.target is None
        is_rebatched = self._loader.is_grain and self._settings.is_rebatched(target)
        if skip and is_rebatched and not self._loader.is_one_shot:
            self._settings.announce_changes(target, _settings.ADVANCED_BY_ROWS)
            self.plan_to_reopen(target._replace(saved=None))
            self._must_explain = False
            return
        if target.saved and self.can_restore(target) and epochs.restore(target.saved):
            self._settings.note_restore(target)
            self.must_reopen = self._must_explain = False
        elif skip:
            target = target._replace(saved=None)
            self.check_reachable(target)
            self.must_reopen |= self._has_passed(target)
            self._must_explain = is_resume or not self._loader.is_in_memory
        else:
            if is_resume:
                self._settings.announce_changes(target, _settings.STARTS_OVER)
            return
        self.target = target
        self.is_behind = True
        epochs.error = None

    def plan_to_reopen(self, position: Position) -> None:
        self.target = position
        self.is_behind = self.must_reopen = True
        self._epochs.ahead = self._epochs.error = None

    def move(self) -> None:
        """Goes to the target, by drawing and dropping the batches that lie before it."""
        epochs = self._epochs
        target = self.target
        assert target is not None
        if self.must_reopen and not (target.saved and epochs.restore(target.saved)):
            self._begin_at(target.counts.start_of_epoch())
        self.must_reopen = False
        if epochs.iterator is None:
            epochs.open(epochs.open_epoch)
        if self._must_explain:
            self._must_explain = False
            if epochs.counts.n_used == 0 and epochs.ahead is None and target.counts.n_used:
                epochs.fetch(1, False)  # The first batch shows whether the data is still the same.
            self._settings.announce_advance(target)
        if self._settings.is_rebatched(target):
            self._drop_rows(target.counts)
        else:
            self._drop_batches(target.counts)
        self.is_behind = False

    def _has_passed(self, target: Position) -> bool:
        here = self._epochs
        there = target.counts
        if self._settings.is_rebatched(target):
            return (here.epoch, here.n_rows) > (there.epoch, there.n_rows_in_epoch or 0)
        return here.counts.n_used > there.n_used

    def _begin_at(self, start: Counts) -> None:
        self._epochs.open(start.epoch)
        self._epochs.set_counts(start)
        self._epochs.states.latest = None

    def _drop_batches(self, counts: Counts) -> None:
        epochs = self._epochs
        if epochs.counts.n_used >= counts.n_used:
            return
        if self._loader.n_batches:
            epoch = (counts.n_used - 1) // self._loader.n_batches
            self._begin_at(Counts(epoch, epoch * self._loader.n_batches))
        for _ in range(counts.n_used - epochs.counts.n_used):
            if epochs.ahead is None and epochs.draw(may_restart=True) is END:
                raise self._ended_early(counts)
            epochs.count(0)
        epochs.error = None  # It was about a batch that is now behind.
        n_rows = counts.n_rows_in_epoch if epochs.n_batches == counts.n_used_in_epoch else None
        epochs.set_counts(epochs.counts._replace(n_rows_in_epoch=n_rows))

    def _drop_rows(self, counts: Counts) -> None:
        epochs = self._epochs
        n_rows = counts.n_rows_in_epoch or 0
        while (epochs.epoch, epochs.n_rows) < (counts.epoch, n_rows):
            if epochs.ahead is None:
                epochs.fetch(epochs.counts.n_used + 1, True)
            epochs.raise_held_error()
            if epochs.ahead is None:
                raise self._ended_early(counts)
            if epochs.open_epoch > counts.epoch:
                return
            n_left = n_rows - (epochs.n_rows if epochs.epoch == counts.epoch else 0)
            if epochs.open_epoch == counts.epoch and n_left < epochs.ahead.n_rows:
                epochs.ahead = epochs.ahead.map_rows(operator.itemgetter(slice(n_left, None)))
                epochs.enter_open_epoch()
                epochs.n_rows = n_rows
                return
            epochs.count(epochs.ahead.n_rows)

    def _ended_early(self, counts: Counts) -> ValueError:
        return ValueError(
            f"the stored run used {counts.n_used} batches, but the data ended after "
            f"{self._epochs.counts.n_used}: pass the same data from its beginning, or "
            "skip_on_resume=False"
        )
