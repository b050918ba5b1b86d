"""Brings the data to a position: by its own state, or by drawing the batches before it."""

import operator

from flax_extra.data import _settings
from flax_extra.data._epochs import END, Epochs
from flax_extra.data._loader import StateRejectedError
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
        is_unknown = self._epochs.iterator is None and not self._loader.is_list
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

    def go_to(self, target: Position, *, skip: bool, is_resume: bool) -> None:
        """Restores `target` by the data's own state, or else plans to advance to it, if `skip`."""
        epochs = self._epochs
        epochs.direct = None
        epochs.states.are_wanted = True
        can_reopen = not self._loader.is_one_shot
        if self._loader.randomness.remember(target.epoch_starts) and can_reopen:
            self.must_reopen = True  # The open pass has another order.
            self._settings.take_first_rows(target)
        is_state_void = self._loader.state_counts_batches and self._settings.is_rebatched(target)
        if skip and is_state_void and can_reopen:
            self._settings.announce_changes(target, _settings.ADVANCED_BY_ROWS)
            self.plan_to_reopen(target._replace(saved=None))
            self._must_explain = False
            return
        if self._restore(target, skip=skip):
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
            self._begin_at(self._start_before(target))
        self.must_reopen = False
        if epochs.iterator is None:
            epochs.open(epochs.open_epoch)
        if self._must_explain:
            self._must_explain = False
            if epochs.counts.n_used == 0 and epochs.ahead is None and target.counts.n_used:
                epochs.fetch(1, False)  # The first batch shows whether the data is still the same.
            self._settings.announce_advance(target)
        if self._goes_by_epoch(target):
            self._drop_within_epoch(target)
        else:
            self._drop_batches(target)
        self.is_behind = False

    def _restore(self, target: Position, *, skip: bool) -> bool:
        if target.saved is None or not self.can_restore(target):
            return False
        try:
            return self._epochs.restore(target.saved)
        except StateRejectedError:
            if skip and target.saved.kind == self._loader.kind:
                raise
            self._settings.announce(
                f"This {self._loader.kind} cannot take the state that the run's "
                f"{target.saved.kind} stored, and is treated as data without one."
            )
            return False

    def _goes_by_epoch(self, target: Position) -> bool:
        """Whether the data is cut otherwise now, so that a count over all epochs would mislead."""
        return target.is_within_epoch or self._settings.is_rebatched(target)

    def _places(self, target: Position) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns where the data is and where `target` is, in terms that can be compared."""
        here = self._epochs
        there = target.counts
        if not self._goes_by_epoch(target):
            return (0, here.counts.n_used), (0, there.n_used)
        if there.n_rows_in_epoch is None:
            return (here.epoch, here.n_batches), (there.epoch, there.n_used_in_epoch or 0)
        return (here.epoch, here.n_rows), (there.epoch, there.n_rows_in_epoch)

    def _has_passed(self, target: Position) -> bool:
        here, there = self._places(target)
        return here > there

    def _start_before(self, target: Position) -> Counts:
        """Returns the latest start of a pass from which advancing leads to `target`."""
        counts = target.counts
        if target.is_within_epoch:
            return self._loader.start_of_epoch(counts.epoch) or Counts()
        if not self._loader.randomness.can_repeat(counts.epoch):
            return Counts()
        return counts.start_of_epoch()

    def _begin_at(self, start: Counts) -> None:
        self._epochs.open(start.epoch)
        self._epochs.set_counts(start)
        self._epochs.states.latest = None

    def _drop_batches(self, target: Position) -> None:
        epochs = self._epochs
        counts = target.counts
        if epochs.counts.n_used >= counts.n_used:
            return
        if self._loader.is_list and "n_batches" in self._loader.settings:
            length = self._loader.settings["n_batches"]
            epoch = (counts.n_used - 1) // length
            self._begin_at(Counts(epoch, epoch * length))
        for _ in range(counts.n_used - epochs.counts.n_used):
            if epochs.ahead is None and epochs.draw(may_restart=True) is END:
                raise self._ended_early(counts)
            epochs.count(0)
        epochs.error = None  # It was about a batch that is now behind.
        is_alike = (epochs.epoch, epochs.n_batches) == (counts.epoch, counts.n_used_in_epoch)
        if not (is_alike or self._loader.has_lossy_state):
            self._check_pass_length(target)
        n_rows = counts.n_rows_in_epoch if is_alike else None
        epochs.set_counts(epochs.counts._replace(n_rows_in_epoch=n_rows))

    def _check_pass_length(self, target: Position) -> None:
        """Data that does not tell its size shows a new one only by where its passes end."""
        is_same_data = self._settings.has_same_first_rows(target) and not self._loader.is_one_shot
        if is_same_data and target.counts.epoch and "first_rows" in target.settings:
            raise ValueError(
                "the data's passes are not as long as those of the stored run, so going on would "
                "skip some rows and repeat others: resume on data of the old size, or pass "
                "skip_on_resume=False to start the data from its beginning"
            )

    def _drop_within_epoch(self, target: Position) -> None:
        epochs = self._epochs
        counts = target.counts
        start = self._loader.start_of_epoch(counts.epoch)
        if target.is_within_epoch and start and epochs.open_epoch < counts.epoch:
            self._begin_at(start)
        while operator.lt(*self._places(target)):
            if epochs.ahead is None:
                epochs.fetch(epochs.counts.n_used + 1, True)
            epochs.raise_held_error()
            if epochs.open_epoch > counts.epoch or (epochs.ahead is None and target.has_ended):
                return
            if epochs.ahead is None:
                raise self._ended_early(counts)
            epochs.enter_open_epoch()
            if epochs.epoch == counts.epoch and counts.n_rows_in_epoch is not None:
                n_left = counts.n_rows_in_epoch - epochs.n_rows
                if n_left < epochs.ahead.n_rows:
                    epochs.ahead = epochs.ahead.map_rows(operator.itemgetter(slice(n_left, None)))
                    epochs.n_rows += n_left
                    return
            epochs.count(epochs.ahead.n_rows)

    def _ended_early(self, counts: Counts) -> ValueError:
        return ValueError(
            f"the stored run used {counts.n_used} batches, but the data ended after "
            f"{self._epochs.counts.n_used}: pass the same data from its beginning, or "
            "skip_on_resume=False"
        )
