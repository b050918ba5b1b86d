"""A local folder that behaves like a mounted bucket or like NFS, as one host sees it.

    with mounted(tmp_path / "bucket", "mountpoint") as mount:   # or "gcsfuse", "nfs": see KINDS
        write_something(mount.folder / "run")
        mount.kill()            # Optional: what is still open is lost, and nothing more changes.

    with mounted(folder, kind, host="b"): ...                   # Another host, or a restart there.
    mounted(folder, kind, host="b").start()                     # In a subprocess, for good.

    for _ in killed_at_every_change(folder, kind, action):      # Kills `action` at each change.
        check(folder)                                           # As a restarted job sees it.

Outside the block, the folder holds what the bucket or the server would. The double keeps its own
files in a hidden folder beside it.

| Behaviour | mountpoint | gcsfuse | nfs |
|---|---|---|---|
| A file appears when it is closed, so a kill loses an open one | x | x | |
| `lockf` and `flock` hold on one host only | x | x | |
| No hard links | x | x | |
| No folder can be renamed | x | x | |
| No file can be renamed, truncated, overwritten, appended to, or written out of order | x | | |
| No symbolic links, `chmod` or `utime` | x | | |
| A folder vanishes with its last file, and `rmdir` then fails; listings are sorted | x | | |
| Other hosts see no empty folder, and an empty file only a moment after it was closed | x | | |
| Reading a file that has been deleted is ESTALE | | x | x |
| "No such file" is cached for 45 seconds, or until this host lists or changes the folder | | | x |

It replaces functions of `os`, `io` and `fcntl`, so it does not see what native code does by itself:
TensorStore's reads and writes, or those of the safetensors package when it is given a path.
"""

import builtins
import contextlib
import errno
import fcntl
import hashlib
import io
import itertools
import os
import shutil
import stat
import tempfile
import threading
import time
import types
from dataclasses import dataclass
from pathlib import Path

import pytest

KINDS = ("mountpoint", "gcsfuse", "nfs")

_ABSENCE_SECONDS = 45.0
_UPLOAD_SECONDS = 0.2
_WRITING = os.O_WRONLY | os.O_RDWR

_real = types.SimpleNamespace(**vars(os) | vars(fcntl), io_open=io.open)


class Killed(BaseException):
    """Ends the code that a simulated kill has hit."""


@dataclass
class _Handle:
    """An open file. `upload` holds its bytes until it is closed, and `lock` stands in for locks."""

    path: str
    upload: str | None = None
    lock: int | None = None
    is_read_only: bool = False


class Mount:
    """One host's view of a folder.

    Attributes:
        folder: The root of the mount.
        operations: The name and the path of every call so far.
        n_changes: How many calls could have changed what is stored.
        kill_at: The change before which to raise `Killed`, counting from 0.
        unlisted: Names that listings leave out, as a stale cache does.
    """

    def __init__(self, folder, kind, host):
        assert kind in KINDS
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.folder = Path(folder).resolve()
        self.kind = kind
        self.operations = []
        self.n_changes = 0
        self.kill_at = None
        self.unlisted = set()
        self._root = str(self.folder)
        self._private = self.folder.with_name(f".{self.folder.name}.mount") / str(host)
        self._private.mkdir(parents=True, exist_ok=True)
        self._is_bucket = kind != "nfs"
        self._is_mountpoint = kind == "mountpoint"
        self._is_killed = False
        self._handles = {}
        self._uploads = {}
        self._own_folders = set()
        self._absent_since = {}
        self._timers = []
        self._guard = threading.RLock()
        self._rmdir_errors = itertools.cycle([errno.EPERM, errno.ENOENT])
        self._patch = pytest.MonkeyPatch()

    def start(self):
        for name in ("open", "close", "stat", "lstat", "scandir", "listdir", "mkdir", "rmdir"):
            self._patch.setattr(os, name, getattr(self, f"_{name}"))
        for name in ("unlink", "remove"):
            self._patch.setattr(os, name, self._unlink)
        for name in ("rename", "replace", "link", "symlink"):
            self._patch.setattr(os, name, self._with_two_paths(name))
        for name in ("truncate", "ftruncate", "chmod", "fchmod", "utime"):
            self._patch.setattr(os, name, self._refused_by_mountpoint(name))
        for name in ("write", "pwrite"):
            self._patch.setattr(os, name, self._writing(name))
        for name in ("lockf", "flock"):
            self._patch.setattr(fcntl, name, self._locking(name))
        self._patch.setattr(io, "open", self._open_file)
        self._patch.setattr(builtins, "open", self._open_file)
        return self

    def kill(self):
        """Loses the files that are open, drops the locks, and lets nothing change any more."""
        self._is_killed = True
        for handle in list(self._handles.values()):
            self._unlock(handle)

    def __enter__(self):
        return self.start()

    def __exit__(self, kind, *_):
        for timer in self._timers:
            timer.cancel()
            self._send(*timer.args)
        self._patch.undo()
        for handle in list(self._handles.values()):
            self._unlock(handle)
        return kind is Killed

    # What this host sees

    def _inside(self, operation, path, dir_fd=None):
        """Returns the absolute path, if it is on the mount."""
        if isinstance(path, int):
            path = self._handles[path].path if path in self._handles else None
        elif dir_fd is not None and not os.path.isabs(path):
            parent = self._handles.get(dir_fd)
            path = os.path.join(parent.path, os.fsdecode(path)) if parent else None
        if path is None:
            return None
        path = os.path.abspath(os.fsdecode(path))
        if not (path + os.sep).startswith(self._root + os.sep):
            return None
        self.operations.append((operation, path))
        return path

    def _look_up(self, path):
        """Returns where the path's bytes are, or raises if this host cannot see it."""
        if path in self._uploads:
            return self._uploads[path]
        if time.monotonic() < self._absent_since.get(path, -_ABSENCE_SECONDS) + _ABSENCE_SECONDS:
            raise _error(errno.ENOENT, path)
        try:
            status = _real.lstat(path)
        except FileNotFoundError:
            if self.kind == "nfs":
                self._absent_since[path] = time.monotonic()
            raise
        if stat.S_ISDIR(status.st_mode) and self._is_unseen_folder(path):
            raise _error(errno.ENOENT, path)
        return path

    def _sees(self, path):
        try:
            self._look_up(path)
        except FileNotFoundError:
            return False
        return True

    def _is_unseen_folder(self, path):
        is_known = path == self._root or path in self._own_folders
        return self._is_mountpoint and not is_known and not _holds_a_file(path)

    def _revalidate(self, folder):
        for path in list(self._absent_since):
            if (path + os.sep).startswith(folder + os.sep):
                self._absent_since.pop(path, None)

    def _stat(self, path, *, dir_fd=None, follow_symlinks=True):
        inside = None if isinstance(path, int) else self._inside("stat", path, dir_fd)
        if inside is None:
            return _real.stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
        with self._guard:
            return _real.stat(self._look_up(inside), follow_symlinks=follow_symlinks)

    def _lstat(self, path, *, dir_fd=None):
        return self._stat(path, dir_fd=dir_fd, follow_symlinks=False)

    def _listdir(self, path="."):
        inside = self._inside("list", path)
        return _real.listdir(path) if inside is None else list(self._listing(inside))

    def _scandir(self, path="."):
        inside = self._inside("list", path)
        if inside is None:
            return _real.scandir(path)
        prefix = "" if isinstance(path, int) else os.fspath(path)
        listing = self._listing(inside).items()
        return _Entries(_Entry(name, os.path.join(prefix, name), at) for name, at in listing)

    def _listing(self, folder):
        self._look_up(folder)
        self._revalidate(folder)
        with self._guard:
            found = {name: os.path.join(folder, name) for name in _real.listdir(folder)}
            found = {name: path for name, path in found.items() if self._sees(path)}
            for path, upload in self._uploads.items():
                if os.path.dirname(path) == folder:
                    found[os.path.basename(path)] = upload
        names = sorted(found) if self._is_mountpoint else found
        return {name: found[name] for name in names if name not in self.unlisted}

    # Changes

    def _change(self, path):
        if self.n_changes == self.kill_at:
            self.kill()
        if self._is_killed:
            raise Killed
        self.n_changes += 1
        self._revalidate(os.path.dirname(path))

    def _mkdir(self, path, mode=0o777, *, dir_fd=None):
        inside = self._inside("mkdir", path, dir_fd)
        if inside is None:
            _real.mkdir(path, mode, dir_fd=dir_fd)
            return
        self._revalidate(inside)
        if self._sees(inside):
            raise _error(errno.EEXIST, inside)
        self._look_up(os.path.dirname(inside))
        self._change(inside)
        try:
            _real.mkdir(inside, mode)
        except FileExistsError:
            if not self._is_mountpoint:  # There a new folder is the host's own, whoever has one.
                raise
        self._own_folders.add(inside)

    def _rmdir(self, path, *, dir_fd=None):
        inside = self._inside("rmdir", path, dir_fd)
        if inside is None:
            _real.rmdir(path, dir_fd=dir_fd)
            return
        self._change(inside)
        if self._is_mountpoint and not _exists(inside):
            raise _error(next(self._rmdir_errors), inside)
        if self._is_mountpoint and _holds_a_file(inside):
            raise _error(errno.EPERM, inside)
        _real.rmdir(inside)

    def _unlink(self, path, *, dir_fd=None):
        inside = self._inside("unlink", path, dir_fd)
        if inside is None:
            _real.unlink(path, dir_fd=dir_fd)
            return
        with self._guard:
            self._look_up(inside)
            self._change(inside)
            is_unsent = self._uploads.pop(inside, None) is not None
            if _exists(inside) or not is_unsent:
                _real.unlink(inside)
            if self._is_mountpoint:
                self._drop_empty_folders(os.path.dirname(inside))

    def _drop_empty_folders(self, folder):
        while folder != self._root and not any(p.startswith(folder) for p in self._uploads):
            try:
                _real.rmdir(folder)
            except OSError:
                return
            self._own_folders.discard(folder)
            folder = os.path.dirname(folder)

    def _with_two_paths(self, name):
        def call(source, target, *args, **options):
            inside = self._inside(name, target)
            if inside is not None:
                is_rename = name in ("rename", "replace")
                if self._is_mountpoint or (self._is_bucket and name == "link"):
                    raise _error(errno.ENOSYS if is_rename else errno.EPERM, inside)
                if self._is_bucket and is_rename and os.path.isdir(source):
                    raise _error(errno.EOPNOTSUPP, inside)
                self._change(inside)
            return getattr(_real, name)(source, target, *args, **options)

        return call

    def _refused_by_mountpoint(self, name):
        def call(path, *args, **options):
            inside = self._inside(name, path)
            if inside is not None:
                if self._is_mountpoint:
                    raise _error(errno.EPERM, inside)
                self._change(inside)
                if name == "ftruncate":
                    self._before_write(path)
            return getattr(_real, name)(path, *args, **options)

        return call

    # Open files

    def _open(self, path, flags, mode=0o777, *, dir_fd=None):
        inside = self._inside("open", path, dir_fd)
        if inside is None:
            return _real.open(path, flags, mode, dir_fd=dir_fd)
        handle = _Handle(inside)
        with self._guard:
            source = self._open_for_writing(handle, flags) if flags & _WRITING else None
            if handle.upload:
                flags &= ~os.O_EXCL
            descriptor = _real.open(source or self._look_up(inside), flags, mode)
        self._handles[descriptor] = handle
        return descriptor

    def _open_for_writing(self, handle, flags):
        """Returns the local file to open in place of the handle's."""
        path = handle.path
        self._change(path)
        if not self._is_bucket:
            return path
        exists = self._sees(path)
        self._look_up(os.path.dirname(path) if flags & os.O_CREAT else path)
        if exists and flags & os.O_EXCL:
            raise _error(errno.EEXIST, path)
        if exists and self._is_mountpoint:
            if flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
                raise _error(errno.EPERM, path)
            handle.is_read_only = True
            return self._look_up(path)
        descriptor, handle.upload = tempfile.mkstemp(dir=self._private)
        _real.close(descriptor)
        _real.chmod(handle.upload, 0o644)
        if exists:
            with _real.io_open(self._look_up(path), "rb") as old:
                Path(handle.upload).write_bytes(old.read())
        if not exists or flags & os.O_TRUNC:  # Otherwise it is sent only if it is written to.
            self._uploads[path] = handle.upload
        return handle.upload

    def _close(self, descriptor):
        handle = self._handles.pop(descriptor, None)
        _real.close(descriptor)
        if handle is None:
            return
        self._unlock(handle)
        if self._is_killed or self._uploads.get(handle.path, "") != handle.upload:
            return
        if self._is_mountpoint and _real.stat(handle.upload).st_size == 0:
            self._timers.append(threading.Timer(_UPLOAD_SECONDS, self._send, [handle]))
            self._timers[-1].start()
            return
        self._change(handle.path)
        self._send(handle)

    def _send(self, handle):
        with self._guard:
            if self._is_killed or self._uploads.get(handle.path) != handle.upload:
                return
            del self._uploads[handle.path]
            for folder in reversed(Path(handle.path).parents):  # A key needs no folder.
                with contextlib.suppress(FileExistsError):
                    _real.mkdir(folder)
            _real.replace(handle.upload, handle.path)

    def _before_write(self, descriptor, offset=None):
        handle = self._handles.get(descriptor)
        if handle is None:
            return
        if handle.is_read_only:
            raise _error(errno.EBADF, handle.path)
        if handle.upload is None:
            self._change(handle.path)
        else:
            self._uploads[handle.path] = handle.upload
        if offset is None:
            offset = _real.lseek(descriptor, 0, os.SEEK_CUR)
        if self._is_mountpoint and offset != _real.fstat(descriptor).st_size:
            raise _error(errno.EINVAL, handle.path)

    def _before_read(self, descriptor):
        if not self._is_mountpoint and _real.fstat(descriptor).st_nlink == 0:
            raise _error(errno.ESTALE, self._handles[descriptor].path)

    def _writing(self, name):
        def call(descriptor, data, *offset):
            self._before_write(descriptor, *offset)
            return getattr(_real, name)(descriptor, data, *offset)

        return call

    def _open_file(self, file, mode="r", buffering=-1, *args, **options):
        is_descriptor = isinstance(file, int)
        if self._inside("open", file) is None:
            return _real.io_open(file, mode, buffering, *args, **options)
        self.operations.pop()  # `_open` counts it.
        if not is_descriptor:
            file = os.fspath(file)
        stream = _File(self, file, mode.replace("b", "").replace("t", ""))
        if buffering == 0:
            return stream
        if "+" in mode:
            stream = io.BufferedRandom(stream)
        else:
            stream = io.BufferedReader(stream) if "r" in mode else io.BufferedWriter(stream)
        return stream if "b" in mode else io.TextIOWrapper(stream, *args[:3], **options)

    # Locks

    def _locking(self, name):
        def call(file, operation, *args):
            handle = self._handles.get(file if isinstance(file, int) else file.fileno())
            if handle is not None and self._is_bucket:
                if handle.lock is None:
                    digest = hashlib.sha256(os.fsencode(handle.path)).hexdigest()
                    handle.lock = _real.open(self._private / digest, os.O_RDWR | os.O_CREAT)
                file = handle.lock
            return getattr(_real, name)(file, operation, *args)

        return call

    def _unlock(self, handle):
        if handle.lock is not None:
            _real.close(handle.lock)
            handle.lock = None


def mounted(folder, kind, host="a"):
    """Returns a context manager, inside which `folder` behaves like a mount of this kind."""
    return Mount(folder, kind, host)


def killed_at_every_change(folder, kind, action, stride=1):
    """Runs `action` again and again from the folder's present content, and kills it ever later.

    After each kill, and once after the run that ends by itself, it yields a fresh mount on another
    host. The action must make its changes on the calling thread. `stride` skips some moments.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        original = shutil.copytree(folder, Path(temporary, "original"), symlinks=True)
        for moment in itertools.count(0, stride):
            with mounted(folder, kind) as mount:
                mount.kill_at = moment
                action()
            with mounted(folder, kind, host="restarted") as restarted:
                yield restarted
            if not mount._is_killed:
                return
            shutil.rmtree(folder)
            shutil.copytree(original, folder, symlinks=True)


class _File(io.FileIO):
    """A file whose reads, writes and closing the mount sees."""

    def __init__(self, mount, file, mode):
        self._mount = mount
        self._descriptor = None
        if not isinstance(file, int):
            flags = {"r": 0, "w": os.O_TRUNC, "x": os.O_EXCL, "a": os.O_APPEND}[mode.strip("+")]
            if "r" not in mode:
                flags |= os.O_CREAT | (0 if "+" in mode else os.O_WRONLY)
            file = mount._open(file, flags | (os.O_RDWR if "+" in mode else 0), 0o666)
        self._descriptor = file
        super().__init__(file, mode, closefd=False)

    def write(self, data):
        self._mount._before_write(self._descriptor)
        return super().write(data)

    def truncate(self, size=None):
        os.ftruncate(self._descriptor, self.tell() if size is None else size)

    def readinto(self, buffer):
        self._mount._before_read(self._descriptor)
        return super().readinto(buffer)

    def readall(self):
        self._mount._before_read(self._descriptor)
        return super().readall()

    def close(self):
        super().close()
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            self._mount._close(descriptor)


class _Entry:
    """What `os.scandir` yields."""

    def __init__(self, name, path, source):
        self.name = name
        self.path = path
        self._source = source

    def __fspath__(self):
        return self.path

    def stat(self, *, follow_symlinks=True):
        return _real.stat(self._source, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks=True):
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks=True):
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self):
        return self._is(stat.S_ISLNK, False)

    def is_junction(self):
        return False

    def _is(self, has_type, follow_symlinks):
        try:
            return has_type(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False


class _Entries(contextlib.AbstractContextManager):
    def __init__(self, entries):
        self._entries = entries

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._entries)

    def __exit__(self, *_):
        pass

    def close(self):
        pass


def _error(code, path):
    return OSError(code, os.strerror(code), path)


def _exists(path):
    try:
        _real.lstat(path)
    except FileNotFoundError:
        return False
    return True


def _holds_a_file(folder):
    try:
        with _real.scandir(folder) as entries:
            return any(not entry.is_dir() or _holds_a_file(entry.path) for entry in entries)
    except FileNotFoundError:
        return False
