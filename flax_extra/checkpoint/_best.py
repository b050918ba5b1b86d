"""The stages that keep the checkpoints with the lowest or the highest values of a metric."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, Literal

import jax

from flax_extra._internal.checks import one_number, whole_number
from flax_extra._internal.files import local_folder
from flax_extra._runtime.processes import on_every, on_first
from flax_extra.checkpoint import _folder
from flax_extra.checkpoint._retention import Inventory, cost_of
from flax_extra.checkpoint._save import explaining_failure
from flax_extra.checkpoint._writer import Writer
from flax_extra.state import Checkpoint


class BestWriter(Writer):
    """Saves a checkpoint when it beats one of those on disk, the only record of the best."""

    _mode: ClassVar[Literal["lowest", "highest"]]

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        metric: str,
        group: str = "eval",
        *,
        keep: int = 1,
        overwrite: bool = True,
        background: bool = False,
    ) -> None:
        root = local_folder("output_dir", output_dir)
        self.metric = metric
        self.group = group
        self._criterion = _folder.Criterion(self._mode, metric, group)
        self._keep = whole_number("keep", keep)
        self._lowest_cost: float | None = None
        self._joined_run: str | None = None
        super().__init__(root, self._criterion.series(root), overwrite, background)

    @property
    def best_metric(self) -> float:
        """The best value so far: before the first call, that of the checkpoint in the folder."""
        cost = self._lowest_cost
        if cost is None:
            stored = self._ranked(Inventory(self.output_dir)).values()
            cost = min(map(self._cost, stored), default=math.inf)
        return self._criterion.cost(cost)

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Saves `checkpoint` if it is among the best of its run, and returns it."""
        if checkpoint.is_preempted:  # An undisturbed run would not have judged it.
            return checkpoint
        one_number(f"{self.group}/{self.metric}", checkpoint.metric(self.metric, self.group))
        self._lowest_cost = None
        self._wait()
        if self._joined_run != checkpoint.run_id:
            self._set_aside_stale(checkpoint)
            self._joined_run = checkpoint.run_id
            self._caught_up_with = None  # A damaged best may have made room.

        def judge() -> tuple[float, bool]:
            lock = self._claim(checkpoint.step)
            self._let_writers_catch_up(lock, checkpoint)
            return self._judge(lock.inventory, checkpoint)

        lowest_cost, is_admitted = on_first(judge)
        if is_admitted:
            self._save(checkpoint)
        self._lowest_cost = lowest_cost
        return checkpoint

    def __repr__(self) -> str:
        names = f"{str(self.output_dir)!r}, {self.metric!r}, {self.group!r}"
        return f"{type(self).__name__}({names}, keep={self._keep})"

    def _cost(self, checkpoint: Checkpoint) -> float:
        return float(cost_of(checkpoint, self._criterion))

    def _ranked(self, inventory: Inventory) -> dict[Path, Checkpoint]:
        return inventory.ranked(self._series, self._criterion)

    def _judge(self, inventory: Inventory, checkpoint: Checkpoint) -> tuple[float, bool]:
        """Returns the lowest cost, counting `checkpoint`, and whether to save it."""
        cost = self._cost(checkpoint)
        stored = self._ranked(inventory).values()
        rivals = [rival for rival in stored if rival.run_id == checkpoint.run_id]
        unbeaten = [rival.step for rival in rivals if self._cost(rival) <= cost]
        has_room = len(unbeaten) < self._keep and checkpoint.step not in unbeaten
        return min([cost, *map(self._cost, rivals)]), has_room and cost < math.inf

    def _in_the_way_of(self, inventory: Inventory, checkpoint: Checkpoint) -> list[Path]:
        others = [f for f in self._ranked(inventory) if _folder.step_of(f) != checkpoint.step]
        staying = others[: self._keep - 1]
        later = inventory.steps(self._series, since=checkpoint.step)
        return [folder for folder in later if folder not in staying]

    def _surplus(self, inventory: Inventory, step: int) -> list[Path]:
        return list(self._ranked(inventory))[self._keep :]

    def _missed(self, inventory: Inventory, checkpoint: Checkpoint) -> Iterator[Path]:
        """The best comes first, so that no step is copied only to be beaten."""
        for folder, regular in inventory.ranked(self.output_dir, self._criterion).items():
            is_earlier = regular.run_id == checkpoint.run_id and regular.step < checkpoint.step
            if is_earlier and self._judge(inventory, regular)[1]:
                yield folder

    def _is_intact_for_all(self, folder: Path) -> bool:
        """Verifies a step, each process a part of it."""
        part = jax.process_index()
        return all(on_every(lambda: self._is_intact(folder, part, jax.process_count())))

    def _set_aside_stale(self, checkpoint: Checkpoint) -> None:
        """Moves another run's steps and any damaged best, even if none takes their place."""
        step = checkpoint.step
        stale: list[Path] = []

        def list_own() -> list[str]:
            inventory = self._claim(step).inventory
            stale.extend(inventory.of_other_runs(checkpoint.run_id))
            return [folder.name for folder in inventory.steps(self._series) if folder not in stale]

        def move() -> None:
            if stale:
                self._require_consent(step, stale)
                inventory = self._claim(step).inventory
                with explaining_failure(self.output_dir, step):
                    aside = inventory.set_aside(stale)
                self._announce(step, stale, aside)

        own = [self._series / name for name in on_first(list_own)]
        stale += [folder for folder in own if not self._is_intact_for_all(folder)]
        on_first(move)


class LowestCheckpointFileWriter(BestWriter):
    """A stage that keeps the checkpoint with the lowest value of a metric.

    The best holds across resumes of a run, and a new run moves it aside. Of equal values the
    earliest stays. NaN never wins, and a preempted checkpoint is ignored. `best_metric` is `inf`
    until there is a best.

    Args:
        output_dir: The run's folder, which other writers can share.
        metric: The metric's name.
        group: The metric's group.
        keep: How many of the best checkpoints to keep.
        overwrite: What to do when the folder holds another run's checkpoints, or a later step
            that this one beats: move those to `set-aside/` with a warning, or, if False, raise
            `FileExistsError`.
        background: Whether to write while training goes on. It takes effect only inside a `with`
            block, whose end waits for the write.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with LowestCheckpointFileWriter(folder, "loss") as write:
        ...         for step, loss in enumerate([0.5, 0.25, 0.75], start=1):
        ...             _ = write(Checkpoint(step).with_metrics("eval", {"loss": loss}))
        >>> write.best_metric
        0.25
    """

    _mode = "lowest"


class HighestCheckpointFileWriter(BestWriter):
    """A stage that keeps the checkpoint with the highest value of a metric.

    It takes the arguments of `LowestCheckpointFileWriter`, and follows the same rules.
    `best_metric` is `-inf` until there is a best.
    """

    _mode = "highest"
