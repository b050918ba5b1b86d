"""One save, from the encoding of a checkpoint to its commit. Every process takes part."""

import cmath
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, wait
from pathlib import Path

import jax

from flax_extra._internal.json_values import Arrays, Json, Location
from flax_extra._internal.trees import KeyPath, leaves, path_name
from flax_extra._runtime.processes import on_every, on_first
from flax_extra.checkpoint import _commit, _format, _frozen, _pytree_folder, _shards
from flax_extra.state import Checkpoint

# How long process 0 waits for the others' shards, once it has no more reason to expect them.
_GRACE_SECONDS = 30.0
_POLL_SECONDS = 0.05


class Save:
    """Writes a checkpoint into a folder that process 0 has begun, and removes it if that fails.

    Args:
        root: The run's folder.
        folder: The step's uncommitted folder.
        step: The checkpoint's step.
        publish: Commits the finished folder. It runs on process 0.

    Attributes:
        bases: The name of the base that holds each frozen array.
    """

    def __init__(self, root: Path, folder: Path, step: int, publish: Callable[[], None]) -> None:
        self.bases: dict[Location, str] = {}
        self._root, self._folder, self._step, self._publish = root, folder, step, publish
        self._share: _shards.Share = {}
        self._written: Future[None] = Future()
        self._published: Future[None] = Future()
        self._patience_ends = math.inf

    def prepare(self, checkpoint: Checkpoint) -> None:
        """Checks the checkpoint, and writes all but the step's own arrays."""
        with self._removing_on_failure(self._folder):
            arrays: Arrays = {}
            document: dict[str, Json] = {}

            def encode() -> None:
                document.update(_format.encode(checkpoint, arrays))
                for path, leaf in leaves(checkpoint.model_params, ("model_params",)):
                    if isinstance(leaf, float | complex) and not cmath.isfinite(leaf):
                        raise _not_finite(self._step, path)

            on_every(encode)
            frozen = _frozen.frozen_arrays(checkpoint, arrays)
            self._share = self._checked_share({at: arrays[at] for at in arrays.keys() - frozen})
            if frozen:
                self._store_frozen(frozen)
            on_first(lambda: self._write_document(document))

    def finish(self) -> None:
        """Writes the arrays straight from the devices, and commits the step."""
        with self._removing_on_failure(self._folder):
            on_every(self._write_share)
            on_first(self._seal_and_publish)

    def finish_on(self, thread: Executor) -> None:
        """Copies this process's shards to the host, and leaves the rest to `thread`."""

        def copy() -> None:
            self._share = {at: shards.copied() for at, shards in self._share.items()}

        with self._removing_on_failure(self._folder):
            on_every(copy)
        self._written = thread.submit(self._write_share)
        self._published = thread.submit(self._publish_when_written)

    def wait(self) -> None:
        """Waits for `finish_on`, and raises its failure on every process."""
        with self._removing_on_failure(self._folder):
            try:
                on_every(self._written.result)
            except Exception:
                self._patience_ends = -math.inf
                wait([self._published])
                raise
            self._patience_ends = time.monotonic() + _GRACE_SECONDS
            on_first(self._published.result)

    def wait_alone(self) -> None:
        """Waits for `finish_on` without meeting the other processes, which may not come."""
        wait([self._written])
        self._patience_ends = time.monotonic() + _GRACE_SECONDS
        # Another process may still be writing, and then only the next run can clear up.
        alone = jax.process_count() == 1
        with self._removing_on_failure(self._folder) if alone else contextlib.nullcontext():
            self._published.result()

    def _checked_share(self, arrays: Arrays) -> _shards.Share:
        share = _shards.share_of(arrays)

        def check() -> None:
            params = {at: shards for at, shards in share.items() if at[0] == "model_params"}
            if at := _shards.first_non_finite(params):
                raise _not_finite(self._step, at)

        on_every(check)
        return share

    def _store_frozen(self, frozen: Arrays) -> None:
        self.bases = _frozen.look_up(self._root, frozen)
        if not (new := {at: array for at, array in frozen.items() if at not in self.bases}):
            return
        share = self._checked_share(new)
        base = self._root / _frozen.base_name(share)
        if not _frozen.is_intact(base):
            self._write_base(base, share)
        _frozen.remember(dict.fromkeys(new, base), new)
        self.bases |= dict.fromkeys(new, base.name)

    def _write_base(self, base: Path, share: _shards.Share) -> None:
        def begin() -> None:
            if base.exists():  # It is damaged, and these values mend the steps that need it.
                _commit.remove(base)
            _commit.begin(base)

        def commit() -> None:
            _pytree_folder.seal(base)
            _commit.commit(base)

        with explaining_failure(self._root, self._step), self._removing_on_failure(base):
            on_first(begin)
            on_every(lambda: _pytree_folder.write_share(base, share))
            on_first(commit)

    def _write_document(self, document: dict[str, Json]) -> None:
        text = _format.serialize(document, self.bases)
        with explaining_failure(self._root, self._step):
            (self._folder / _format.DOCUMENT).write_bytes(text)

    def _write_share(self) -> None:
        try:
            with explaining_failure(self._root, self._step):
                _pytree_folder.write_share(self._folder, self._share)
        finally:
            self._share = {}

    def _publish_when_written(self) -> None:
        self._written.result()
        if jax.process_index() == 0:
            while not _pytree_folder.has_all_shares(self._folder):
                if time.monotonic() > self._patience_ends:
                    break
                time.sleep(_POLL_SECONDS)
            self._seal_and_publish()

    def _seal_and_publish(self) -> None:
        with explaining_failure(self._root, self._step):
            _pytree_folder.seal(self._folder)
        self._publish()

    @contextlib.contextmanager
    def _removing_on_failure(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except Exception:  # After an interrupt Orbax may still be writing, so the folder stays.
            if jax.process_index() == 0:
                discard(folder)
            raise


def discard(folder: Path) -> None:
    """Removes what a failed save has written, unless it was committed."""
    with contextlib.suppress(OSError):  # The failure of the save is the one to report.
        if folder in _commit.uncommitted(folder.parent):
            _commit.remove(folder)


def _not_finite(step: int, path: KeyPath) -> ValueError:
    return ValueError(
        f"step {step} was not saved: {path_name(path)} is not finite (NaN or infinity). "
        "Resume from an earlier checkpoint, with a lower learning rate or clipping"
    )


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
