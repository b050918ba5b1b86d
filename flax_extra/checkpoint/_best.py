"""The stages that keep the checkpoint with the lowest or the highest value of a metric."""

import functools
import math
import os
import shutil
from typing import ClassVar

from flax_extra._internal.files import local_folder
from flax_extra._internal.processes import on_first
from flax_extra.checkpoint import _folder
from flax_extra.checkpoint._writer import Writer
from flax_extra.state import Checkpoint


class BestWriter(Writer):
    """Saves a checkpoint when it beats the one on the disk, the only record of the best."""

    _mode: ClassVar[str]
    _worst: ClassVar[float]

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        metric: str,
        group: str = "eval",
        *,
        overwrite: bool = True,
        background: bool = False,
    ) -> None:
        root = local_folder("output_dir", output_dir)
        shelf = _folder.Criterion(self._mode, metric, group).shelf(root)
        super().__init__(root, shelf, 1, overwrite, background)
        self.metric = metric
        self.group = group
        self._best: float | None = None
        self._joined_run: str | None = None

    @property
    def best_metric(self) -> float:
        """The best value so far: before the first call, that of the checkpoint in the folder."""
        return self._stored_best() if self._best is None else self._best

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Saves `checkpoint` if it is the best of its run, and returns it."""
        score = self._score(checkpoint)
        self._best = None
        best, improved = on_first(lambda: self._judge(checkpoint))
        if improved:
            self._save(checkpoint)
        self._best = score if improved else best
        return checkpoint

    def _score(self, checkpoint: Checkpoint) -> float:
        return float(checkpoint.metric(self.metric, self.group))

    def _beats(self, score: float, best: float) -> bool:
        # Strict, so that neither a tie nor NaN wins.
        return score < best if self._mode == "lowest" else score > best

    def _stored_best(self, run_id: str | None = None) -> float:
        for stored in filter(None, map(_folder.summary, reversed(_folder.steps(self._shelf)))):
            return self._score(stored) if run_id in (None, stored.run_id) else self._worst
        return self._worst

    def _judge(self, checkpoint: Checkpoint) -> tuple[float, bool]:
        """Returns the value to beat, and whether `checkpoint` does."""
        self._claim(checkpoint.step)
        if self._joined_run != checkpoint.run_id:
            self._clear_shelf(checkpoint)
            self._catch_up(checkpoint)
            self._joined_run = checkpoint.run_id
        best = self._stored_best(checkpoint.run_id)
        return best, self._beats(self._score(checkpoint), best)

    def _clear_shelf(self, checkpoint: Checkpoint) -> None:
        """Sets aside a best that is damaged or another run's, even if none takes its place."""
        damaged = [folder for folder in _folder.steps(self._shelf) if not _folder.is_whole(folder)]
        stale = list(dict.fromkeys(self._of_other_runs(checkpoint.run_id) + damaged))
        if stale:
            self._require_consent(checkpoint.step, stale)
            with self._explaining_failure(checkpoint.step):
                aside = _folder.set_aside(self.output_dir, stale)
            self._announce(checkpoint.step, stale, aside)

    def _catch_up(self, checkpoint: Checkpoint) -> None:
        """Judges the regular steps before a resume, which a kill may have kept from this stage."""
        for missed in filter(None, map(_folder.summary, _folder.steps(self.output_dir))):
            if missed.run_id != checkpoint.run_id or missed.step >= checkpoint.step:
                continue
            folder = self.output_dir / str(missed.step)
            score = missed.metrics.get(self.group, {}).get(self.metric, math.nan)
            if self._beats(score, self._stored_best()) and _folder.is_whole(folder):
                displaced = self._displaced_by(missed)
                self._require_consent(missed.step, displaced)
                self._store(missed.step, functools.partial(shutil.copytree, folder), displaced)


class LowestCheckpointFileWriter(BestWriter):
    """A stage that keeps the checkpoint with the lowest value of a metric.

    The best holds across resumes of a run, and a new run moves it aside. Of equal values the
    earliest stays, and NaN never wins. `best_metric` is `inf` until there is a best.

    Args:
        output_dir: The run's folder, which other writers can share.
        metric: The metric's name.
        group: The metric's group.
        overwrite: As for `CheckpointFileWriter`.
        background: As for `CheckpointFileWriter`.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with LowestCheckpointFileWriter(folder, "loss") as write:
        ...         for step, loss in enumerate([0.5, 0.25, 0.75], start=1):
        ...             _ = write(Checkpoint(step).with_metrics("eval", {"loss": loss}))
        >>> write.best_metric
        0.25
    """

    _mode = "lowest"
    _worst = math.inf


class HighestCheckpointFileWriter(BestWriter):
    """A stage that keeps the checkpoint with the highest value of a metric.

    It takes the arguments of `LowestCheckpointFileWriter`, and follows the same rules.
    `best_metric` is `-inf` until there is a best.
    """

    _mode = "highest"
    _worst = -math.inf
