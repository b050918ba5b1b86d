"""Arrays on disk. This is the one file that uses Orbax, which is slow to import.

It calls Orbax's handler, and no checkpointer: that one commits by itself, records the folder's
absolute path, and meets the other processes at barriers, which a background thread must not do.
"""

import asyncio
import contextlib
import functools
import gc
import math
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar, cast

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Sharding

from flax_extra._internal.json_values import Array, Arrays, Reference
from flax_extra.checkpoint import _shards

if TYPE_CHECKING:
    from orbax.checkpoint import Future, SaveArgs
    from orbax.checkpoint.type_handlers import ParamInfo, TypeHandlerRegistry

T = TypeVar("T")
A = TypeVar("A", bound=Array)

_BYTES_AT_ONCE = 2**25
_CHUNK_BYTES = 2**22
_MANIFEST = "manifest.ocdbt"
_DATA = "d"
# Orbax knows only some of the 8-bit floats and narrower integers. The others are stored as bytes.
_KNOWN_NARROW_DTYPES = ("bool", "int8", "uint8", "int4", "float8_e4m3fn", "float8_e5m2")


@functools.cache
def library() -> ModuleType:
    """Imports Orbax, without the warning about its own use of JAX, which users cannot act on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"orbax\.")
        import orbax.checkpoint

    module: ModuleType = orbax.checkpoint
    return module


class Write:
    """This process's share of a pytree, on its way to disk. It involves no other process.

    Args:
        folder: The pytree's folder.
        arrays: All the arrays. Orbax picks the shards that this process writes.
        background: Whether to copy those to the host and return. Otherwise they are fetched and
            written a few at a time.
    """

    def __init__(self, folder: Path, arrays: Arrays, *, background: bool = False) -> None:
        ocp = library()
        self._folder = folder
        self._share = f"ocdbt.process_{jax.process_index()}"
        on_host = {at: np.asarray(array) for at, array in arrays.items() if _is_for_numpy(array)}
        arrays = arrays | {at: _in_known_dtype(array) for at, array in on_host.items()}
        largest = max(map(_shards.shard_bytes, arrays.values()))
        handler = ocp.PyTreeCheckpointHandler(
            type_handler_registry=_type_handlers(background),
            save_concurrent_gb=(largest + _BYTES_AT_ONCE) / 1e9,
            use_compression=False,
        )
        options = {at: ocp.SaveArgs(chunk_byte_size=_chunk_bytes(x)) for at, x in arrays.items()}
        trees = map(traverse_util.unflatten_dict, (arrays, options))

        with contextlib.ExitStack() as stack:
            self._scratch = stack.enter_context(_scratch_folder(folder, self._share))
            saving = handler.async_save(
                _orbax_path(self._scratch), args=ocp.args.PyTreeSave(*trees)
            )
            # A notebook's own thread already runs an event loop.
            with ThreadPoolExecutor(1) as thread:
                self._futures: list[Future] = thread.submit(asyncio.run, saving).result()
            self._cleanup = stack.pop_all()

    def finish(self) -> list[Path]:
        """Waits for the write, and returns the files that this process has added."""
        with self._cleanup:
            while self._futures:
                self._futures.pop().result()
            return _collect(self._scratch, self._folder, self._share)


def merge(folder: Path, files: Sequence[Path]) -> list[Path]:
    """Joins the shares that have these files into one pytree, and returns the files that it adds.

    It copies no array, and it relies on no listing of `folder`, which may be out of date.
    """
    shares = [file.parent for file in files if file.name == _MANIFEST]
    with _scratch_folder(folder, "") as scratch:
        for share in shares:
            (scratch / share.name).symlink_to(share)
        library().PyTreeCheckpointHandler().finalize(_orbax_path(scratch))
        # Orbax passes over a share that it does not find, without a word.
        merged = _keys(scratch)
        for share in shares:
            keys = _keys(scratch / share.name)
            if not (keys and keys <= merged):
                raise OSError(f"the share {share} did not arrive")
        # Orbax's checkpointers open no folder that lacks it.
        (scratch / "commit_success.txt").write_text("The pytree is complete.")
        return _collect(scratch, folder, "")


def restore(folder: Path, wanted: Mapping[Reference, Sharding | None]) -> Arrays:
    """Reads each array into its sharding, or whole into host memory if it has none."""
    ocp = library()
    arrays: Arrays = {}
    sizes = {found: math.prod(found.shape) * found.dtype.itemsize for found in wanted}
    with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler, _literal(folder) as path:
        for batch in _batches(sizes):
            options = {found.at: _restore_options(found, wanted[found]) for found in batch}
            trees = map(traverse_util.unflatten_dict, (dict.fromkeys(options, 0), options))
            tree = handler.restore(path, args=ocp.args.PyTreeRestore(*trees, partial_restore=True))
            restored = traverse_util.flatten_dict(jax.block_until_ready(tree))
            for found in batch:
                arrays[found.at] = _shards.viewed_as(restored[found.at], found.dtype)
            gc.collect(1)  # JAX lets go of a host copy only when the collector runs.
    return arrays


def _restore_options(found: Reference, sharding: Sharding | None) -> object:
    if sharding is None:
        return library().RestoreArgs(restore_type=np.ndarray)
    return library().ArrayRestoreArgs(sharding=sharding, global_shape=found.shape)


def _batches(sizes: Mapping[T, int]) -> Iterator[list[T]]:
    """Groups arrays, largest first. Orbax holds a host copy of all that it moves in one call."""
    batch: list[T] = []
    n_bytes = 0
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        batch.append(key)
        n_bytes += sizes[key]
        if n_bytes >= _BYTES_AT_ONCE:
            yield batch
            batch = []
            n_bytes = 0
    if batch:
        yield batch


def _chunk_bytes(array: Array) -> int | None:
    """Returns the size of the unit of reading, which lets more processes each read only a part."""
    if isinstance(array, np.ndarray):  # In one piece it is written without a copy.
        return None
    # Orbax cuts an axis only evenly, so asking for too much would cut a prime one to bits.
    longest_axis = max(array.sharding.shard_shape(array.shape), default=1)
    return max(_CHUNK_BYTES, _shards.shard_bytes(array) // math.gcd(longest_axis, 64))


def _is_for_numpy(array: Array) -> bool:
    """Of an array that every process has made for itself, the first one's counts, as in NumPy."""
    return isinstance(array, np.ndarray) or (array.is_fully_addressable and jax.process_count() > 1)


def _in_known_dtype(array: A) -> A:
    if array.dtype.itemsize > 1 or array.dtype.name in _KNOWN_NARROW_DTYPES:
        return array
    return cast(A, _shards.viewed_as(array, np.dtype(np.uint8)))


@functools.cache
def _type_handlers(background: bool) -> "TypeHandlerRegistry":
    handlers = library().type_handlers

    class DeviceArrayHandler(handlers.ArrayHandler):  # type: ignore[misc, name-defined]
        def typestr(self) -> str:
            return "np.ndarray"  # As such it opens in plain Orbax, on any devices.

        async def serialize(
            self, values: list[jax.Array], infos: list["ParamInfo"], args: list["SaveArgs"]
        ) -> list["Future"]:
            if background:
                copies = [_shards.detached(_in_known_dtype(value), copy=True) for value in values]
                return list(await super().serialize(copies, infos, args))
            # Orbax's own limit on fetching is by default not applied, and batches need no other.
            for batch in _batches(dict(enumerate(map(_shards.shard_bytes, values)))):
                futures = await super().serialize(
                    [_shards.detached(_in_known_dtype(values[i]), copy=False) for i in batch],
                    [infos[i].replace(byte_limiter=None) for i in batch],
                    [args[i] for i in batch],
                )
                for future in futures:
                    future.result()
            return []

    # Whole replicas are dealt out to the processes, because slicing them would compile programs.
    on_device = DeviceArrayHandler(
        enable_write_sharding_file=False,
        use_replica_parallel=False,
        balance_arrays_across_replicas=True,
    )
    on_host = handlers.NumpyHandler(deepcopy_host_arrays=background)
    registry = handlers.create_type_handler_registry((np.ndarray, on_host))
    registry.add(jax.Array, on_device, override=True, ignore_warnings=True)
    return registry


@contextlib.contextmanager
def _scratch_folder(folder: Path, share: str) -> Iterator[Path]:
    """Lends Orbax a local folder, from which a link leads the arrays' data straight to `folder`.

    Orbax locks, renames and rewrites its small index files, and a mounted bucket allows none of it.
    """
    with tempfile.TemporaryDirectory(prefix="flax-extra-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        (folder / share / _DATA).mkdir(parents=True, exist_ok=True)
        (scratch / share).mkdir(exist_ok=True)
        (scratch / share / _DATA).symlink_to(folder / share / _DATA)
        yield scratch


def _collect(scratch: Path, folder: Path, share: str) -> list[Path]:
    """Copies the finished index files to `folder`, and returns them with the share's data files."""
    files = list((folder / share / _DATA).glob("[0-9a-f]" * 32))
    for index in {*scratch.iterdir(), *(scratch / share).iterdir()}:
        if index.is_file():
            files.append(folder / index.relative_to(scratch))
            shutil.copyfile(index, files[-1])
    return files


def _keys(folder: Path) -> set[bytes]:
    """Returns the names of the chunks in a share, or in the whole pytree."""
    import tensorstore

    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}
    return set(tensorstore.KvStore.open(spec).result().list().result())


@contextlib.contextmanager
def _literal(folder: Path) -> Iterator[object]:
    """Lends a path to `folder` that means the same as a glob pattern, which Orbax takes it for."""
    if not re.search(r"[*?[\\]", str(folder)):
        yield _orbax_path(folder)
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "step")
        link.symlink_to(folder.parent)
        yield _orbax_path(link / folder.name)


def _orbax_path(path: Path) -> object:
    from etils import epath

    return epath.Path(path)
