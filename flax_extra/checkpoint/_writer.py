"""The stage that saves every checkpoint, and what it shares with those that save the best."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import jax.numpy as jnp
import numpy as np

from flax_extra._internal.checks import whole_number
from flax_extra._internal.files import local_folder
from flax_extra._internal.processes import on_first
from flax_extra._internal.trees import leaves, path_name
from flax_extra.checkpoint import _folder, _lock, _orbax
from flax_extra.checkpoint._format import Snapshot
from flax_extra.state import Checkpoint


class Writer:
    """Puts steps on one shelf of a run's folder. Only process 0 touches the disk."""

    def __init__(
        self, root: Path, shelf: Path, keep: int | None, overwrite: bool, background: bool
    ) -> None:
        self.output_dir = root
        self._shelf = shelf
        self._keep = keep
        self._overwrite = overwrite
        self._background = background
        self._lock: _lock.FolderLock | None = None
        self._thread: ThreadPoolExecutor | None = None
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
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
            if self._thread:
                on_first(self._wait)
        finally:
            self._release()

    def _release(self) -> None:
        if self._thread:
            self._thread.shutdown()
        self._thread = self._lock = None
        self._wait()

    def _wait(self) -> None:
        if self._pending:
            self._pending.exception()  # An interrupt here must leave the save pending.
            finished, self._pending = self._pending, None
            finished.result()

    def _claim(self, step: int) -> None:
        """Makes the folder this writer's to look at and change."""
        self._wait()
        with self._explaining_failure(step):
            self._lock = _lock.acquire(self.output_dir)

    def _save(self, checkpoint: Checkpoint) -> None:
        snapshot = Snapshot.of(checkpoint)
        on_first(lambda: self._start_saving(checkpoint, snapshot))

    def _start_saving(self, checkpoint: Checkpoint, snapshot: Snapshot) -> None:
        self._claim(checkpoint.step)
        _require_finite(checkpoint.step, snapshot)
        displaced = self._displaced_by(checkpoint)
        self._require_consent(checkpoint.step, displaced)
        # The last save has no training to overlap, and a warning belongs on the user's thread.
        if self._thread and not (checkpoint.is_last or displaced):
            self._pending = self._thread.submit(self._store, checkpoint.step, snapshot.write, [])
        else:
            self._store(checkpoint.step, snapshot.write, displaced)

    def _displaced_by(self, checkpoint: Checkpoint) -> list[Path]:
        """Returns the steps that a reader must not find beside `checkpoint`."""
        later = [f for f in _folder.steps(self._shelf) if _folder.step_of(f) >= checkpoint.step]
        return list(dict.fromkeys(self._of_other_runs(checkpoint.run_id) + later))

    def _of_other_runs(self, run_id: str) -> list[Path]:
        # A best writer leaves the regular steps to their own writer, which may be set to refuse.
        shelves = dict.fromkeys([*_folder.best_shelves(self.output_dir), self._shelf])
        return [folder for shelf in shelves for folder in _folder.of_other_run(shelf, run_id)]

    def _require_consent(self, step: int, displaced: list[Path]) -> None:
        if not self._overwrite and (whole := list(filter(_folder.is_whole, displaced))):
            raise FileExistsError(
                f"cannot save step {step}: {self.output_dir} already holds {self._list(whole)}, "
                "from this step on or from another run, and overwrite=False. Resume from there, "
                "choose another output_dir, or pass overwrite=True to have them moved aside"
            )

    def _store(self, step: int, write: Callable[[Path], object], displaced: list[Path]) -> None:
        """Changes nothing that a reader sees until the new step is safely on the disk."""
        root = self.output_dir
        with self._explaining_failure(step), _folder.scratch(root) as scratch:
            staged = scratch / str(step)
            write(staged)
            _folder.flush(staged)
            aside = _folder.set_aside(root, displaced) if displaced else None
            _folder.publish(staged, self._shelf)
        if self._keep:
            _folder.prune(root, self._shelf, self._keep)
        if aside:
            self._announce(step, displaced, aside)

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

    @contextlib.contextmanager
    def _explaining_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # Orbax reports a full disk as a ValueError.
            reason = str(error).partition(" [source locations=")[0]
            raise OSError(
                f"could not save step {step} in {self.output_dir}: {reason}. Earlier checkpoints "
                "are unharmed; check that the folder is writable and that the disk has space"
            ) from error


class CheckpointFileWriter(Writer):
    """A stage that saves every checkpoint, and keeps the newest few.

    When it returns, the checkpoint is on the disk. From its first save until it is closed or
    dropped, no other process can write to the folder.

    Args:
        output_dir: The run's folder. The lowest and highest writers can share it.
        keep: How many checkpoints to keep, or None for all.
        overwrite: What to do when the folder holds this step, later ones or another run's: move
            those to `set-aside/` with a warning, or, if False, raise `FileExistsError`.
        background: Whether to write while training goes on. It takes effect only inside a `with`
            block, whose end waits for the write. A failure is raised there or at the next save.

    Example:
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
        overwrite: bool = True,
        background: bool = False,
    ) -> None:
        root = local_folder("output_dir", output_dir)
        keep = None if keep is None else whole_number("keep", keep)
        super().__init__(root, root, keep, overwrite, background)

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Saves `checkpoint` and returns it.

        Raises:
            OSError: If the disk is full or the folder cannot be written.
            RuntimeError: If another process is writing to the folder.
            ValueError: If a parameter is not finite, or a value cannot be stored.
        """
        self._save(checkpoint)
        return checkpoint


def _require_finite(step: int, snapshot: Snapshot) -> None:
    for path, leaf in leaves(snapshot.params(), ("model_params",)):
        dtype = getattr(leaf, "dtype", type(leaf))
        if jnp.issubdtype(dtype, np.inexact) and not np.isfinite(leaf).all():
            raise ValueError(
                f"step {step} was not saved: {path_name(path)} is not finite (NaN or infinity). "
                "Resume from an earlier checkpoint, with a lower learning rate or clipping"
            )
