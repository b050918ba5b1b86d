"""One save, from the encoding of a checkpoint to its commit. Every process takes part.

Each process writes and checksums its share of the arrays. Process 0 joins the shares, once it has
been told of them all and sees their files, and commits.
"""

import cmath
import contextlib
import json
import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from pathlib import Path

import jax

from flax_extra._internal.json_values import Arrays, Json, Location
from flax_extra._internal.trees import KeyPath, leaves, path_name
from flax_extra._runtime import key_value_store
from flax_extra._runtime.processes import on_every, on_first
from flax_extra.checkpoint import _folder, _format, _frozen, _integrity, _orbax, _shards
from flax_extra.checkpoint._integrity import Checksums
from flax_extra.state import Checkpoint

# How long process 0 waits for the others' shares, once it has no more reason to expect them.
_GRACE_SECONDS = 30.0
_POLL_SECONDS = 0.05


class Save:
    """Writes a checkpoint into a folder that process 0 has begun, and removes it if that fails.

    Args:
        root: The run's folder.
        folder: The step's uncommitted folder.
        step: The checkpoint's step.
        publish: Commits the finished folder, given its checksums. It runs on process 0.
        abandon: Removes an unfinished folder, on process 0, and does nothing on the others.

    Attributes:
        bases: The name of the base that holds each frozen array.
    """

    def __init__(
        self,
        root: Path,
        folder: Path,
        step: int,
        publish: Callable[[Checksums], None],
        abandon: Callable[[Path], None],
    ) -> None:
        self.bases: dict[Location, str] = {}
        self._root = root
        self._folder = folder
        self._step = step
        self._publish = publish
        self._abandon = abandon
        self._written: Future[Checksums] = Future()
        self._published: Future[None] = Future()
        self._deadline = math.inf

    def run(self, checkpoint: Checkpoint) -> None:
        """Writes the arrays straight from the devices, and commits the step."""
        with self._removing_on_failure(self._folder):
            arrays = self._prepare(checkpoint)
            shares = on_every(lambda: self._start_share(self._folder, arrays)())
            on_first(lambda: self._publish(self._join(self._folder, shares)))

    def start(self, checkpoint: Checkpoint, thread: Executor) -> None:
        """Copies this process's shards to the host, and leaves the rest to `thread`."""

        def start_share() -> None:
            self._written = thread.submit(self._start_share(self._folder, arrays, background=True))

        topic = on_first(lambda: f"flax_extra_shares/{secrets.token_hex(8)}")
        with self._removing_on_failure(self._folder):
            arrays = self._prepare(checkpoint)
            on_every(start_share)
        self._published = thread.submit(self._publish_when_written, topic)

    def wait(self) -> None:
        """Waits for the thread, and raises its failure on every process."""
        with self._removing_on_failure(self._folder):
            try:
                on_every(self._written.result)
            except Exception:
                self._deadline = -math.inf
                wait([self._published])
                raise
            on_first(self._published.result)

    def wait_alone(self) -> None:
        """Waits for the thread without meeting the other processes, which may not come."""
        wait([self._written])
        self._deadline = time.monotonic() + _GRACE_SECONDS
        # Another process may still be writing, and then only the next run can clear up.
        is_alone = jax.process_count() == 1
        with self._removing_on_failure(self._folder) if is_alone else contextlib.nullcontext():
            self._published.result()

    def _prepare(self, checkpoint: Checkpoint) -> Arrays:
        """Checks the checkpoint, writes all but the step's own arrays, and returns those."""
        arrays: Arrays = {}
        document: dict[str, Json] = {}

        def describe() -> None:
            document.update(_format.to_document(checkpoint, arrays))
            for path, leaf in leaves(checkpoint.model_params, ("model_params",)):
                if isinstance(leaf, float | complex) and not cmath.isfinite(leaf):
                    raise _not_finite(self._step, path)

        def write_document() -> None:
            content = _format.to_bytes(document, self.bases)
            with explaining_failure(self._root, self._step):
                (self._folder / _folder.DOCUMENT).write_bytes(content)

        on_every(describe)
        frozen = _frozen.frozen_arrays(checkpoint, arrays) if checkpoint.frozen_paths else {}
        own = {at: array for at, array in arrays.items() if at not in frozen}
        on_every(lambda: self._require_finite(own))
        if frozen:
            self._store_frozen(frozen)
        on_first(write_document)
        return own

    def _require_finite(self, arrays: Arrays) -> None:
        params = {at: array for at, array in arrays.items() if at[0] == "model_params"}
        if at := _shards.first_non_finite(params):
            raise _not_finite(self._step, at)

    def _store_frozen(self, frozen: Arrays) -> None:
        self.bases = _frozen.look_up(self._root, frozen)
        new = {at: array for at, array in frozen.items() if at not in self.bases}
        if not new:
            return
        on_every(lambda: self._require_finite(new))
        base = self._root / _frozen.base_name(new)
        if not _frozen.is_intact(base):
            self._write_base(base, new)
        _frozen.remember(dict.fromkeys(new, base), new)
        self.bases |= dict.fromkeys(new, base.name)

    def _write_base(self, base: Path, arrays: Arrays) -> None:
        def begin() -> None:
            with explaining_failure(self._root, self._step):
                if base.exists():  # It is damaged, and these values mend the steps that need it.
                    _folder.remove(base)
                _folder.begin(base)

        def commit() -> None:
            checksums = self._join(base, shares)
            with explaining_failure(self._root, self._step):
                _folder.commit(base, checksums)

        with self._removing_on_failure(base):
            on_first(begin)
            shares = on_every(lambda: self._start_share(base, arrays)())
            on_first(commit)

    def _start_share(
        self, folder: Path, arrays: Arrays, *, background: bool = False
    ) -> Callable[[], Checksums]:
        """Starts this process's write. The result waits for it, and returns its checksums."""
        with explaining_failure(self._root, self._step):
            if not _folder.is_begun(folder):
                raise _not_shared(folder)
            if not arrays:
                return dict
            write = _orbax.Write(folder / _folder.ARRAYS, arrays, background=background)

        def finish() -> Checksums:
            with explaining_failure(self._root, self._step):
                return _integrity.flushed_checksums(folder, write.finish())

        return finish

    def _join(self, folder: Path, shares: Sequence[Checksums]) -> Checksums:
        """Makes one pytree of the shares, and returns the checksums of all the folder's files."""
        checksums = {name: crc for share in shares for name, crc in share.items()}
        files = [folder / name for name in checksums]
        with explaining_failure(self._root, self._step):
            for file in files:
                if not _folder.is_visible(file):
                    raise OSError(f"process 0 does not see {file}, which has been written")
            added = _orbax.merge(folder / _folder.ARRAYS, files) if files else []
            if folder == self._folder:
                added.append(folder / _folder.DOCUMENT)
            return checksums | _integrity.flushed_checksums(folder, added)

    def _publish_when_written(self, topic: str) -> None:
        shares = [self._written.result()]
        if jax.process_index() != 0:
            key_value_store.put(f"{topic}/{jax.process_index()}", json.dumps(shares[0]).encode())
            return
        if jax.process_count() > 1:
            shares += self._shares_of_others(topic)
        self._publish(self._join(self._folder, shares))

    def _shares_of_others(self, topic: str) -> list[Checksums]:
        """Waits for their checksums without an exchange, which only the loop's thread may make."""
        while len(shares := key_value_store.get_all(topic)) < jax.process_count() - 1:
            if time.monotonic() > self._deadline:
                raise OSError(f"step {self._step} was not saved: a process's share did not arrive")
            time.sleep(_POLL_SECONDS)
        key_value_store.delete(topic, with_pieces=True)
        return [json.loads(share) for share in shares.values()]

    @contextlib.contextmanager
    def _removing_on_failure(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except Exception:  # After an interrupt Orbax may still be writing, so the folder stays.
            self._abandon(folder)
            raise


@contextlib.contextmanager
def explaining_failure(root: Path, step: int) -> Iterator[None]:
    """Turns a failure to write into an `OSError` that says what is safe and what to check."""
    try:
        yield
    except (OSError, ValueError) as error:  # Orbax reports a full disk as a ValueError.
        reason = str(error).partition(" [source locations=")[0]
        failure = OSError(
            f"could not save step {step} in {root}: {reason}. Earlier checkpoints are unharmed; "
            "check that the folder is writable and that the disk has space"
        )
        failure.errno = getattr(error, "errno", None)
        raise failure from error


def _not_finite(step: int, path: KeyPath) -> ValueError:
    return ValueError(
        f"step {step} was not saved: {path_name(path)} is not finite (NaN or infinity). "
        "Resume from an earlier checkpoint, with a lower learning rate or clipping"
    )


def _not_shared(folder: Path) -> OSError:
    return OSError(
        f"process {jax.process_index()} does not see {folder}, which process 0 has made: give "
        "every process the same output_dir, on a file system that they all share"
    )
