"""Lets one process write to a folder at a time."""

import contextlib
import errno
import os
import secrets
import threading
import warnings
import weakref
from pathlib import Path

from flax_extra.checkpoint import _folder
from flax_extra.checkpoint._retention import Inventory

_NO_LOCKS_HERE = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class FolderLock:
    """This process's hold on a folder, which lasts until its writers are closed or dropped.

    A POSIX record lock refuses a second process. The kernel drops that when the process dies, and
    unlike `flock` it does not pass to forked data workers, which can outlive a killed parent.

    In a bucket such a lock holds on one host only, and another host cannot tell a live writer from
    a killed one. So it takes over, and the first writer stops when it finds its signature replaced.

    Attributes:
        inventory: What the folder holds. Nobody else changes that meanwhile.
        holders: The writers that use the lock.
        recorder: What last wrote to the run's record, and so knows how that ends.
    """

    def __init__(self, root: Path) -> None:
        self.inventory = Inventory(root)
        self.holders: weakref.WeakSet[object] = weakref.WeakSet()
        self.recorder: object = None
        self._file = root / ".lock"
        self._signature = f"pid {os.getpid()} on its host\n{secrets.token_hex(16)}".encode()
        self._has_warned = False
        self._open_file = contextlib.ExitStack()
        weakref.finalize(self, self._open_file.close)

        # A new file, because Mountpoint changes none, and shows one only once it is closed.
        if self._lock_and_read() is not None:
            self._file.unlink(missing_ok=True)
        root.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), self._file.open("xb") as file:
            file.write(self._signature)
        self.confirm()

    def confirm(self) -> bool:
        """Raises if another process has taken over. Returns False if the folder was deleted."""
        with _guard:
            signature = self._lock_and_read()
        if signature not in (None, self._signature):
            raise RuntimeError(
                f"another process has begun to write checkpoints in {self._file.parent}, so this "
                "one stops. Let only one job write there, or give each its own output_dir"
            )
        return signature is not None

    def release(self, holder: object) -> None:
        """Unlocks the folder, unless another writer uses it."""
        with _guard:
            self.holders.discard(holder)
            if not self.holders:
                self._open_file.close()

    def _lock_and_read(self) -> bytes | None:
        """Opens the file anew, as that shows what another host has done."""
        import fcntl  # Not at the top, so that the package imports where there is none.

        try:
            file = self._file.open("r+b", buffering=0)
        except FileNotFoundError:
            return None
        except PermissionError:  # It cannot be locked then, but the signature still tells.
            return self._file.read_bytes()
        self._open_file.close()  # Closing any descriptor of a file drops the process's lock on it.
        self._open_file.enter_context(file)
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            owner = file.readline(200).decode(errors="replace").strip()
            raise RuntimeError(
                f"{self._file.parent} is locked: another process ({owner or 'unknown'}) is writing "
                "checkpoints there. Stop it, close its writers, or choose another output_dir"
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE:
                raise
            self._warn_once()
        return file.read(200)

    def _warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = "cannot be locked: if a second process writes there, the first one will stop"
            warnings.warn(f"{self._file.parent} {message}", stacklevel=2)


_held: weakref.WeakValueDictionary[Path, FolderLock] = weakref.WeakValueDictionary()
_guard = threading.RLock()


def acquire(root: Path, holder: object) -> FolderLock:
    """Creates and locks `root`, or confirms the lock that this process's writers share."""
    with _guard:
        lock = _held.get(root)
        if lock is not None and holder in lock.holders and lock.confirm():
            return lock
        if lock is not None and lock.holders and _is_still_ours(lock):
            lock.inventory.forget()  # The user may have changed the folder between two runs.
        else:
            lock = FolderLock(root)
            _folder.clear_unfinished(root)
            _held[root] = lock
        lock.holders.add(holder)
        return lock


def _is_still_ours(lock: FolderLock) -> bool:
    """A new writer is a new start, and so may take the folder back."""
    try:
        return lock.confirm()
    except RuntimeError:
        return False
