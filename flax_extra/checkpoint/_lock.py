"""Keeps a second process from writing to a folder."""

import errno
import os
import threading
import warnings
import weakref
from pathlib import Path

from flax_extra.checkpoint import _folder

_NO_LOCKS_HERE = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class FolderLock:
    """This process's hold on a folder, which lasts for as long as a writer refers to it.

    It is a POSIX record lock. The kernel drops that when the process dies, and unlike `flock` it
    does not pass to forked data workers, which can outlive a killed parent.

    Attributes:
        deleting: Held while a thread deletes steps, or reads steps that another writer deletes.
    """

    def __init__(self, file: Path) -> None:
        self.deleting = threading.Lock()
        self._file = file
        self._is_supported = True
        self._descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, self._descriptor)

    def is_current(self) -> bool:
        """Tells whether the file is still there, which it is not once the folder is deleted."""
        opened = os.fstat(self._descriptor)
        return self._file.exists() and os.path.samestat(opened, self._file.stat())

    def take(self) -> None:
        """Locks the file, or raises if another process has."""
        import fcntl  # Not at the top, so that the package imports where there is none.

        if not self._is_supported:
            return
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            owner = os.pread(self._descriptor, 200, 0).decode(errors="replace").strip()
            raise RuntimeError(
                f"{self._file.parent} is locked: another process ({owner or 'unknown'}) is writing "
                "checkpoints there. Stop it, close its writers, or choose another output_dir"
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE:
                raise
            self._is_supported = False
            message = f"{self._file.parent} cannot be locked: let only one process write there"
            warnings.warn(message, stacklevel=2)

    def sign(self) -> None:
        """Leaves this process's number for those that are refused."""
        if not self._is_supported:
            return
        os.ftruncate(self._descriptor, 0)
        os.pwrite(self._descriptor, f"pid {os.getpid()} on its host\n".encode(), 0)


# Closing any descriptor of a file drops the process's lock on it, so writers share one.
_held: weakref.WeakValueDictionary[Path, FolderLock] = weakref.WeakValueDictionary()
_held_guard = threading.Lock()


def acquire(root: Path) -> FolderLock:
    """Creates and locks `root`, or renews the lock that this process has on it."""
    with _held_guard:
        lock = _held.get(root)
        if lock and lock.is_current():
            lock.take()  # Copying the folder opens and closes the file too.
            return lock
        root.mkdir(parents=True, exist_ok=True)
        lock = FolderLock(root / ".lock")
        lock.take()
        _folder.clear_uncommitted(root)
        lock.sign()
        _held[root] = lock
        return lock
