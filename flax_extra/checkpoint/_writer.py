"""The stage that saves every checkpoint, and what it shares with those that save the best."""

import contextlib
import functools
import os
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from flax_extra._internal.checks import whole_number
from flax_extra._internal.files import local_folder
from flax_extra._runtime.processes import on_first
from flax_extra.checkpoint import _folder, _format, _frozen, _integrity, _lock, _orbax
from flax_extra.checkpoint._folder import step_of
from flax_extra.checkpoint._integrity import Checksums, DamagedCheckpointError
from flax_extra.checkpoint._recorder import Recorder
from flax_extra.checkpoint._retention import Inventory, KeepNewest
from flax_extra.checkpoint._save import Save, explaining_failure
from flax_extra.checkpoint._settings import as_settings
from flax_extra.state import Checkpoint, Interval

# Writers that share a folder have to mind each other, in whichever order they run.
_open_writers: weakref.WeakSet["Writer"] = weakref.WeakSet()


class Writer(ABC):
    """Adds steps to one series of a run's folder.

    Every process writes its own shards. Process 0 alone decides, commits, moves and deletes, and
    the methods that take its `FolderLock` or its `Inventory` run only there.
    """

    def __init__(self, root: Path, series: Path, overwrite: bool, background: bool) -> None:
        self.output_dir = root
        self._series = series
        self._overwrite = overwrite
        self._background = background
        self._lock: _lock.FolderLock | None = None
        self._thread: ThreadPoolExecutor | None = None
        self._pending: Save | None = None
        self._caught_up_with: str | None = None
        _open_writers.add(self)

    def __enter__(self) -> Self:
        _open_writers.add(self)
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
    def _in_the_way_of(self, inventory: Inventory, checkpoint: Checkpoint) -> list[Path]:
        """Returns the steps of this series that `checkpoint` does not follow on from."""

    @abstractmethod
    def _surplus(self, inventory: Inventory, step: int) -> list[Path]:
        """Returns the steps of this series to delete, after the commit of `step`."""

    @abstractmethod
    def _missed(self, inventory: Inventory, checkpoint: Checkpoint) -> Iterator[Path]:
        """Yields other writers' steps, from before `checkpoint`, that this one would have kept."""

    def _record_entry(self, lock: _lock.FolderLock, checkpoint: Checkpoint) -> Callable[[], None]:
        """Returns what adds `checkpoint` to the run's record. A best writer keeps none."""
        return lambda: None

    def _release(self) -> None:
        pending = self._pending
        self._pending = None
        try:
            if pending:
                pending.wait_alone()
        finally:
            if self._thread:
                self._thread.shutdown()
            self._thread = None
            if self._lock:
                self._lock.release(self)
            self._lock = None
            _open_writers.discard(self)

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
        _open_writers.add(self)
        with explaining_failure(self.output_dir, step):
            self._lock = _lock.acquire(self.output_dir, self)
        return self._lock

    def _writers_here(self) -> list["Writer"]:
        return [writer for writer in list(_open_writers) if writer.output_dir == self.output_dir]

    def _save(self, checkpoint: Checkpoint) -> None:
        """Saves a checkpoint. All processes must call it."""
        step = whole_number("step", checkpoint.step, minimum=0)
        displaced: list[Path] = []
        record: Callable[[], None]

        def begin() -> tuple[str, bool] | None:
            nonlocal record
            lock = self._claim(step)
            record = self._record_entry(lock, checkpoint)
            if checkpoint.repeat_reason and self._has(lock.inventory, checkpoint):
                with explaining_failure(self.output_dir, step):
                    record()
                return None
            self._let_writers_catch_up(lock, checkpoint)
            displaced.extend(self._displaced_by(lock.inventory, checkpoint))
            return self._begin(lock.inventory, step, displaced).name, bool(displaced)

        def publish(checksums: Checksums) -> None:
            assert self._lock is not None
            self._publish(self._lock, folder, displaced, checksums, record)

        self._wait()
        begun = on_first(begin)
        if begun is None:
            return
        name, displaces = begun
        folder = self._series / name
        abandon = functools.partial(_abandon, self._lock)
        save = Save(self.output_dir, folder, step, publish, abandon)
        # The last save has no training to overlap, and a warning belongs on the user's thread.
        is_final = checkpoint.is_last or checkpoint.is_preempted or checkpoint.should_stop
        if self._thread and not (is_final or displaces):
            save.start(checkpoint, self._thread)
            self._pending = save
        else:
            save.run(checkpoint)
            self._remove_unused_bases(save)

    def _has(self, inventory: Inventory, checkpoint: Checkpoint) -> bool:
        """Whether a repeated step is stored already, with nothing in it to bring up to date."""
        for stored in map(inventory.summary, inventory.versions(self._series, checkpoint.step)):
            if stored is None or stored.run_id != checkpoint.run_id:
                continue
            has_changed = stored.is_preempted != checkpoint.is_preempted
            if not (checkpoint.repeat_reason == "unfinished" and has_changed):
                return True
        return False

    def _let_writers_catch_up(self, lock: _lock.FolderLock, checkpoint: Checkpoint) -> None:
        """Makes up for a kill between two writers, before either can prune what the other lacks."""
        for writer in self._writers_here():
            if writer._caught_up_with != checkpoint.run_id:
                with lock.inventory.guard:
                    for source in writer._missed(lock.inventory, checkpoint):
                        writer._copy(lock, source)
                writer._caught_up_with = checkpoint.run_id

    def _copy(self, lock: _lock.FolderLock, source: Path) -> None:
        missed = lock.inventory.summary(source)
        if missed is None or not self._is_intact(source):
            return
        displaced = self._displaced_by(lock.inventory, missed)
        folder = self._begin(lock.inventory, missed.step, displaced)
        try:
            with explaining_failure(self.output_dir, missed.step):
                _folder.copy_files(source, folder)
        except OSError:
            _abandon(lock, folder)
            raise
        self._publish(lock, folder, displaced, _integrity.read_checksums(source))

    def _displaced_by(self, inventory: Inventory, checkpoint: Checkpoint) -> list[Path]:
        """Returns the steps that a reader must not find beside `checkpoint`."""
        stale = inventory.of_other_runs(checkpoint.run_id)
        return list(dict.fromkeys(stale + self._in_the_way_of(inventory, checkpoint)))

    def _begin(self, inventory: Inventory, step: int, displaced: list[Path]) -> Path:
        """Returns a new, uncommitted folder for `step`, if this writer may move `displaced`."""
        self._require_consent(step, displaced)
        with explaining_failure(self.output_dir, step):
            return inventory.begin(self._series, step)

    def _require_consent(self, step: int, displaced: list[Path]) -> None:
        # A best writer must not move the steps of a regular one that has overwrite=False.
        refusing = {writer._series for writer in self._writers_here() if not writer._overwrite}
        guarded = refusing & {self.output_dir}
        protected = [f for f in displaced if not self._overwrite or f.parent in guarded]
        if intact := list(filter(self._is_intact, protected)):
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

    def _publish(
        self,
        lock: _lock.FolderLock,
        folder: Path,
        displaced: list[Path],
        checksums: Checksums,
        record: Callable[[], None] = lambda: None,
    ) -> None:
        """Commits a finished step. Nothing that a reader sees has changed before this."""
        step = step_of(folder)
        inventory = lock.inventory
        with explaining_failure(self.output_dir, step):
            lock.confirm()
            aside = inventory.set_aside(displaced) if displaced else None
            # First, because a resume replaces a row that has no step, but repeats no stored step.
            record()
            inventory.commit(folder, checksums)
        with inventory.guard:
            inventory.drop_other_versions(folder)
            for old in self._surplus(inventory, step):
                inventory.remove(old)
        if aside:
            self._announce(step, displaced, aside)

    def _remove_unused_bases(self, save: Save) -> None:
        def remove() -> None:
            assert self._lock is not None
            self._lock.confirm()
            in_use = {self.output_dir / name for name in save.bases.values()}
            self._lock.inventory.remove_unused_bases(in_use)

        # On the loop's thread, where no other writer is between finding a base and using it.
        on_first(remove)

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


def _abandon(lock: _lock.FolderLock | None, folder: Path) -> None:
    """Removes a failed save, on process 0, unless the folder has become another job's."""
    if lock is not None:
        with contextlib.suppress(OSError, RuntimeError):  # The save's failure is the one to report.
            lock.confirm()
            lock.inventory.abandon(folder)


class CheckpointFileWriter(Writer):
    """A stage that saves every checkpoint, and keeps the newest few.

    When it returns, the checkpoint is on disk. From its first save until it is closed or
    dropped, the folder is this process's to write to. It also keeps the run's record, for
    `read_runs`: the metrics of every checkpoint, and what each start was made with.

    Args:
        output_dir: The run's folder. The lowest and highest writers can share it.
        keep: How many checkpoints to keep, or None for all.
        keep_every: Also keeps the first checkpoint of each span of this many steps, for good.
        overwrite: What to do when the folder holds this step, later ones or another run's: move
            those to `set-aside/` with a warning, or, if False, raise `FileExistsError`.
        background: Whether to write while training goes on. It takes effect only inside a `with`
            block, whose end waits for the write. A failure is raised there or at the next save.
        settings: JSON values that describe the run, in a dict, a dataclass or an
            `argparse.Namespace`. A resume names those that have changed, and goes on.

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
        settings: object = None,
    ) -> None:
        root = local_folder("output_dir", output_dir)
        self._settings = as_settings(settings)
        self._recorder: Recorder | None = None
        self._rule = KeepNewest(
            None if keep is None else whole_number("keep", keep),
            None if keep_every is None else whole_number("keep_every", keep_every),
        )
        self._is_entered = False
        self._last_saved: tuple[str, int, Interval | None] | None = None
        super().__init__(root, root, overwrite, background)

    def __enter__(self) -> Self:
        for other in self._other_regular_writers():
            if other._is_entered and repr(other) != repr(self):
                raise self._conflict_with(other)
        self._is_entered = True
        return super().__enter__()

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Saves `checkpoint` and returns it.

        Raises:
            OSError: If the disk is full or the folder cannot be written.
            RuntimeError: If another process is writing to the folder.
            ValueError: If a parameter is not finite, if a value cannot be stored, or if another
                `CheckpointFileWriter` saves the same checkpoints in the same folder.
        """
        # The interval tells this checkpoint from the same step, yielded by a resumed loop.
        identity = (checkpoint.run_id, checkpoint.step, checkpoint.interval)
        for other in self._other_regular_writers():
            if other._last_saved == identity and (checkpoint.is_saved or repr(other) != repr(self)):
                raise self._conflict_with(other)
        self._save(checkpoint)
        self._last_saved = identity
        if checkpoint.interval is None:  # It comes from no loop, so no stages are under way.
            return checkpoint
        return checkpoint.replace(is_saved=True)

    def __repr__(self) -> str:
        arguments = f"{str(self.output_dir)!r}, keep={self._rule.keep}"
        if self._rule.keep_every:
            arguments += f", keep_every={self._rule.keep_every}"
        return f"{type(self).__name__}({arguments})"

    def _release(self) -> None:
        self._is_entered = False
        self._recorder = None
        super()._release()

    def _record_entry(self, lock: _lock.FolderLock, checkpoint: Checkpoint) -> Callable[[], None]:
        recorder = self._recorder
        if not recorder or recorder is not lock.recorder or recorder.run_id != checkpoint.run_id:
            recorder = Recorder(lock.inventory, self._settings, checkpoint)
            self._recorder = recorder
            lock.recorder = recorder
        return recorder.entry(checkpoint)

    def _other_regular_writers(self) -> list["CheckpointFileWriter"]:
        others = [writer for writer in self._writers_here() if writer is not self]
        return [writer for writer in others if isinstance(writer, CheckpointFileWriter)]

    def _conflict_with(self, other: Writer) -> ValueError:
        return ValueError(
            f"{other!r} and {self!r} would delete or move each other's steps. Use one writer, with "
            "keep_every=N to keep milestones beside the newest steps, or give each its own folder"
        )

    def _in_the_way_of(self, inventory: Inventory, checkpoint: Checkpoint) -> list[Path]:
        later = inventory.steps(self._series, since=checkpoint.step)
        for version in inventory.versions(self._series, checkpoint.step):
            stored = inventory.summary(version)
            if stored is None or stored.run_id != checkpoint.run_id:
                continue
            if stored.is_preempted or checkpoint.is_preempted:
                later.remove(version)  # The step is the same, and the commit replaces it.
        return later

    def _surplus(self, inventory: Inventory, step: int) -> list[Path]:
        return self._rule.surplus(inventory, step)

    def _missed(self, inventory: Inventory, checkpoint: Checkpoint) -> Iterator[Path]:
        """The run may have resumed from a best writer's copy of a milestone."""
        resumed_at = checkpoint.step - checkpoint.n_completed_steps
        for series in inventory.all_series():
            newest = inventory.newest(self._series)
            is_behind = newest is None or newest.step < resumed_at
            if not (is_behind and self._rule.is_milestone(resumed_at, newest)):
                return
            for folder in inventory.versions(series, resumed_at)[-1:]:
                found = inventory.summary(folder)
                if found and found.run_id == checkpoint.run_id and found.step < checkpoint.step:
                    yield folder
