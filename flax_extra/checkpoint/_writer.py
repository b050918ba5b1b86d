"""The stage that saves every checkpoint, and what it shares with those that save the best."""

import contextlib
import functools
import os
import warnings
import weakref
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from flax_extra._internal.checks import whole_number
from flax_extra._internal.files import local_folder
from flax_extra._runtime.processes import on_first
from flax_extra.checkpoint import _folder, _format, _frozen, _lock, _orbax, _retention
from flax_extra.checkpoint._integrity import Checksums, DamagedCheckpointError
from flax_extra.checkpoint._save import Save, explaining_failure
from flax_extra.state import Checkpoint

# Open regular writers with overwrite=False. A best writer ahead of one must not move its steps.
_refusing: weakref.WeakSet["Writer"] = weakref.WeakSet()


class Writer(ABC):
    """Adds steps to one series of a run's folder.

    Every process writes its own shards. Process 0 alone decides, commits, moves and deletes.
    """

    def __init__(self, root: Path, series: Path, overwrite: bool, background: bool) -> None:
        self.output_dir = root
        self._series = series
        self._overwrite = overwrite
        self._background = background
        self._lock: _lock.FolderLock | None = None
        self._thread: ThreadPoolExecutor | None = None
        self._pending: Save | None = None
        self._guard()

    def __enter__(self) -> Self:
        self._guard()
        if self._background and self._thread is None:
            _orbax.library()  # It changes warning filters, which a thread cannot do safely.
            self._thread = ThreadPoolExecutor(1, thread_name_prefix="flax-extra-checkpoint")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:  # The other processes may not be leaving, so they cannot be waited for.
            self._release()

    def close(self) -> None:
        """Waits for a background save, raises its failure if any, and unlocks the folder."""
        try:
            self._wait()
        finally:
            self._release()

    @abstractmethod
    def _in_the_way_of(self, checkpoint: Checkpoint) -> list[Path]:
        """Returns the steps of this series that `checkpoint` does not follow on from."""

    @abstractmethod
    def _surplus(self) -> list[Path]:
        """Returns the steps of this series to delete, after a commit."""

    def _guard(self) -> None:
        if self._series == self.output_dir and not self._overwrite:
            _refusing.add(self)

    def _release(self) -> None:
        pending, self._pending = self._pending, None
        try:
            if pending:
                pending.wait_alone()
        finally:
            if self._thread:
                self._thread.shutdown()
            self._thread = self._lock = None
            _refusing.discard(self)

    def _wait(self) -> None:
        """Waits for the background save. An interrupt leaves it pending."""
        if save := self._pending:
            try:
                save.wait()
            except Exception:
                self._pending = None
                raise
            self._pending = None
            self._remove_unused_bases(save)

    def _claim(self, step: int) -> _lock.FolderLock:
        """Makes the folder this process's to look at and change."""
        with explaining_failure(self.output_dir, step):
            self._lock = _lock.acquire(self.output_dir)
        return self._lock

    def _save(self, checkpoint: Checkpoint) -> None:
        """Saves a checkpoint. All processes must call it."""
        root, step = self.output_dir, whole_number("step", checkpoint.step, minimum=0)
        displaced: list[Path] = []

        def begin() -> tuple[str, bool]:
            self._claim(step)
            displaced.extend(self._displaced_by(checkpoint))
            return self._begin(step, displaced).name, bool(displaced)

        self._wait()
        if checkpoint.repeat and on_first(lambda: self._has(checkpoint)):
            return
        name, displaces = on_first(begin)
        folder = self._series / name
        save = Save(root, folder, step, functools.partial(self._publish, folder, displaced))
        # The last save has no training to overlap, and a warning belongs on the user's thread.
        is_final = checkpoint.is_last or checkpoint.is_preempted or checkpoint.should_stop
        if self._thread and not (is_final or displaces):
            save.start(checkpoint, self._thread)
            self._pending = save
        else:
            save.run(checkpoint)
            self._remove_unused_bases(save)

    def _has(self, checkpoint: Checkpoint) -> bool:
        """Whether a repeated step is stored already, with nothing in it to bring up to date."""
        for folder in _folder.steps(self._series):
            stored = _format.summary(folder) if _folder.step_of(folder) == checkpoint.step else None
            if stored is None or stored.run_id != checkpoint.run_id:
                continue
            if checkpoint.repeat != "unfinished" or stored.is_preempted == checkpoint.is_preempted:
                return True
        return False

    def _displaced_by(self, checkpoint: Checkpoint) -> list[Path]:
        """Returns the steps that a reader must not find beside `checkpoint`."""
        stale = _retention.of_other_runs(self.output_dir, checkpoint.run_id)
        return list(dict.fromkeys(stale + self._in_the_way_of(checkpoint)))

    def _begin(self, step: int, displaced: list[Path]) -> Path:
        """Returns a new, uncommitted folder for `step`, if this writer may move `displaced`."""
        self._require_consent(step, displaced)
        folder = _folder.free_folder(self._series, step)
        with explaining_failure(self.output_dir, step):
            _folder.begin(folder)
        return folder

    def _require_consent(self, step: int, displaced: list[Path]) -> None:
        refusing = {writer._series for writer in list(_refusing)}
        guarded = [f for f in displaced if not self._overwrite or f.parent in refusing]
        if intact := list(filter(self._is_intact, guarded)):
            raise FileExistsError(
                f"cannot save step {step}: {self.output_dir} already holds {self._list(intact)}, "
                "from this step on or from another run, and overwrite=False. Resume from there, "
                "choose another output_dir, or pass overwrite=True to have them moved aside"
            )

    def _is_intact(self, folder: Path, part: int = 0, n_parts: int = 1) -> bool:
        try:
            trusted = _frozen.known_bases(self.output_dir)
            _format.StoredStep.open(folder).verify(part, n_parts, trusted)
        except DamagedCheckpointError:
            return False
        return True

    def _publish(self, folder: Path, displaced: list[Path], checksums: Checksums | None) -> None:
        """Commits a finished step. Nothing that a reader sees has changed before this."""
        step = _folder.step_of(folder)
        with explaining_failure(self.output_dir, step):
            aside = _retention.set_aside(self.output_dir, displaced) if displaced else None
            _folder.commit(folder, checksums)
        with self._lock.deleting if self._lock else contextlib.nullcontext():
            for old in self._surplus():
                _folder.remove(old)
            _folder.drop_version(folder)
        if aside:
            self._announce(step, displaced, aside)

    def _remove_unused_bases(self, save: Save) -> None:
        # On the loop's thread, where no other writer is between finding a base and using it.
        on_first(lambda: _frozen.remove_unused(self.output_dir, set(save.bases.values())))

    def _announce(self, step: int, moved: list[Path], aside: Path) -> None:
        warnings.warn(
            f"step {step} does not follow on from what was in {self.output_dir}: "
            f"moved {self._list(moved)} aside to {aside}",
            stacklevel=2,
        )

    def _list(self, folders: list[Path]) -> str:
        names = [str(folder.relative_to(self.output_dir)) for folder in folders]
        shown = names if len(names) <= 8 else [*names[:4], "...", *names[-3:]]
        return f"{'step' if len(names) == 1 else 'steps'} {', '.join(shown)}"


class CheckpointFileWriter(Writer):
    """A stage that saves every checkpoint, and keeps the newest few.

    When it returns, the checkpoint is on disk. From its first save until it is closed or
    dropped, no other process can write to the folder.

    Args:
        output_dir: The run's folder. The lowest and highest writers can share it.
        keep: How many checkpoints to keep, or None for all.
        keep_every: Also keeps the first checkpoint of each span of this many steps, for good.
        overwrite: What to do when the folder holds this step, later ones or another run's: move
            those to `set-aside/` with a warning, or, if False, raise `FileExistsError`.
        background: Whether to write while training goes on. It takes effect only inside a `with`
            block, whose end waits for the write. A failure is raised there or at the next save.

    Examples:
        >>> import tempfile
        >>> from flax_extra.checkpoint import Checkpoint, CheckpointFileReader
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with CheckpointFileWriter(folder, keep=2) as write:
        ...         for step in (1, 2, 3):
        ...             _ = write(Checkpoint(step))
        ...     CheckpointFileReader(folder).steps()
        [2, 3]
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        keep: int | None = 3,
        *,
        keep_every: int | None = None,
        overwrite: bool = True,
        background: bool = False,
    ) -> None:
        root = local_folder("output_dir", output_dir)
        self._keep = None if keep is None else whole_number("keep", keep)
        self._keep_every = None if keep_every is None else whole_number("keep_every", keep_every)
        super().__init__(root, root, overwrite, background)

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Saves `checkpoint` and returns it.

        Raises:
            OSError: If the disk is full or the folder cannot be written.
            RuntimeError: If another process is writing to the folder.
            ValueError: If a parameter is not finite, or a value cannot be stored.
        """
        self._save(checkpoint)
        if checkpoint.interval is None:  # It comes from no loop, so no stages are under way.
            return checkpoint
        return checkpoint.replace(is_saved=True)

    def __repr__(self) -> str:
        spans = f", keep_every={self._keep_every}" if self._keep_every else ""
        return f"{type(self).__name__}({str(self.output_dir)!r}, keep={self._keep}{spans})"

    def _in_the_way_of(self, checkpoint: Checkpoint) -> list[Path]:
        later = (f for f in _folder.steps(self._series) if _folder.step_of(f) >= checkpoint.step)
        return [folder for folder in later if not _retention.is_replaced_by(folder, checkpoint)]

    def _surplus(self) -> list[Path]:
        return _retention.surplus(self._series, self._keep, self._keep_every)
