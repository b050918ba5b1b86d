"""Arrays on disk. This is the one file that uses Orbax, which is slow to import.

Orbax's own way to save a `jax.Array` fetches the whole state at once, meets the other processes
at barriers, which a background thread must not do, and needs file locks. So `Shards` have a type
handler of their own, which writes the same layout. Reading is Orbax's.
"""

import asyncio
import contextlib
import functools
import gc
import math
import re
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Sharding

from flax_extra._internal.json_values import Array, Arrays, Json, Reference
from flax_extra.checkpoint._shards import Shards, Share, stored_dtype

if TYPE_CHECKING:
    import tensorstore
    from orbax.checkpoint.type_handlers import ParamInfo

_BYTES_WRITTEN_AT_ONCE = 2**24
_BYTES_READ_AT_ONCE = 2**25
_MANIFEST = "manifest.ocdbt"

# Orbax tells its saves apart by one counter for the whole process.
_one_save_at_a_time = threading.Lock()


@functools.cache
def library() -> ModuleType:
    """Imports Orbax, without the warning about its own use of JAX, which users cannot act on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"orbax\.")
        import orbax.checkpoint

    module: ModuleType = orbax.checkpoint
    return module


def own_folder(folder: Path) -> Path:
    """Returns the subfolder in which this process's shards lie."""
    return folder / f"ocdbt.process_{jax.process_index()}"


def save(folder: Path, share: Share) -> None:
    """Writes this process's share of one Orbax pytree. It involves no other process."""
    ocp = library()
    registry = ocp.type_handlers.create_type_handler_registry(
        (Shards, _shards_handler()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Orbax logs a warning without it.
    )
    handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry, use_compression=False)
    with _one_save_at_a_time, contextlib.closing(handler), _literal(folder) as path:
        handler.save(path, args=ocp.args.PyTreeSave(traverse_util.unflatten_dict(share)))


def merge(folder: Path) -> None:
    """Joins the processes' shares into a pytree that Orbax opens. It copies no array."""
    merge_files = library().type_handlers.merge_ocdbt_per_process_files
    # A notebook's own thread already runs an event loop.
    with _literal(folder) as path, ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, merge_files(path, _context(), use_zarr3=False)).result()
    (folder / "commit_success.txt").write_text("The pytree is complete.\n")


def restore(folder: Path, wanted: Mapping[Reference, Sharding | None]) -> Arrays:
    """Reads each array into its sharding, or whole into host memory if it has none."""
    ocp = library()
    arrays: Arrays = {}
    with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler, _literal(folder) as path:
        for batch in _batches(wanted):
            how = {
                found.at: ocp.RestoreArgs(restore_type=np.ndarray)
                if wanted[found] is None
                else ocp.ArrayRestoreArgs(sharding=wanted[found], global_shape=found.shape)
                for found in batch
            }
            item, args = map(traverse_util.unflatten_dict, (dict.fromkeys(how, 0), how))
            tree = handler.restore(
                path, args=ocp.args.PyTreeRestore(item, args, partial_restore=True)
            )
            read = traverse_util.flatten_dict(jax.block_until_ready(tree))
            arrays |= {found.at: _viewed_as(found.dtype, read[found.at]) for found in batch}
            gc.collect(1)  # JAX lets go of a host copy only when the collector runs.
    return arrays


def _batches(arrays: Iterable[Reference]) -> Iterator[list[Reference]]:
    """Groups the arrays, largest first. Orbax holds a host copy of all that it reads in a call."""
    batch, n_bytes = [], 0
    for found in sorted(arrays, key=_n_bytes, reverse=True):
        batch.append(found)
        n_bytes += _n_bytes(found)
        if n_bytes >= _BYTES_READ_AT_ONCE:
            yield batch
            batch, n_bytes = [], 0
    if batch:
        yield batch


def _n_bytes(found: Reference) -> int:
    return math.prod(found.shape) * found.dtype.itemsize


def _viewed_as(dtype: np.dtype[np.generic], array: Array) -> Array:
    """Undoes `stored_dtype`."""
    if not isinstance(array, jax.Array):
        return np.asarray(array).view(dtype)
    if stored_dtype(dtype) == dtype:
        return array
    shards = [
        jax.device_put(np.array(shard.data).view(dtype), shard.device)
        for shard in array.addressable_shards
    ]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


@functools.cache
def _shards_handler() -> object:
    async def serialize(
        _: object, values: Sequence[Shards], infos: Sequence["ParamInfo"], args: object = None
    ) -> list[object]:
        _write(values, infos)
        return []  # No write is left to wait for.

    # As NumPy arrays, they open in plain Orbax on any devices, with no sharding given.
    numpy_handler = library().type_handlers.NumpyHandler
    return type("ShardsHandler", (numpy_handler,), {"serialize": serialize})()


def _write(values: Sequence[Shards], infos: Sequence["ParamInfo"]) -> None:
    """Streams the chunks to disk in small transactions, so that the state is never copied whole."""
    import tensorstore as ts

    context, transaction, n_bytes = _context(), ts.Transaction(atomic=True), 0
    is_first = jax.process_index() == 0
    for shards, info in zip(values, infos, strict=True):
        # The first process describes every array, and the others add chunks.
        store = ts.open(
            _spec(shards, info),
            context=context,
            transaction=transaction,
            create=is_first,
            open=not is_first,
            assume_metadata=not is_first,
        ).result()
        for index, chunk in shards.chunks():
            store[index].write(chunk, can_reference_source_data_indefinitely=True).result()
            n_bytes += chunk.nbytes
            if n_bytes >= _BYTES_WRITTEN_AT_ONCE:
                transaction.commit_sync()
                transaction, n_bytes = ts.Transaction(atomic=True), 0
                store = store.with_transaction(transaction)
    transaction.commit_sync()
    manifest = ts.KvStore.open("memory://", context=context).result().read(_MANIFEST).result()
    if manifest.value:
        folder = own_folder(Path(infos[0].parent_dir))
        folder.mkdir(exist_ok=True)
        (folder / _MANIFEST).write_bytes(manifest.value)


def _spec(shards: Shards, info: "ParamInfo") -> Json:
    dtype = stored_dtype(shards.dtype)
    spec = library().type_handlers.get_json_tspec_write(
        info,
        use_ocdbt=True,
        global_shape=shards.shape,
        local_shape=shards.chunk_shape,
        dtype=dtype,
        process_index=jax.process_index(),
    )
    # Each transaction rewrites the manifest, and a bucket's files are best written once.
    spec["kvstore"]["manifest"] = "memory://"
    return spec


def _context() -> "tensorstore.Context":
    import tensorstore as ts

    # No reader looks at a step before it is flushed and committed, so no file needs either.
    options = {"file_io_locking": {"mode": "non_atomic"}, "file_io_sync": False}
    return ts.Context(options, parent=library().type_handlers.get_ts_context())


@contextlib.contextmanager
def _literal(folder: Path) -> Iterator[Path]:
    """Lends a path to `folder` that means the same as a glob pattern.

    Orbax uses it as one, and under `runs[1]/` leaves an unreadable checkpoint without an error.
    """
    library()
    from etils import epath

    if not re.search(r"[*?[\\]", str(folder)):
        yield epath.Path(folder)
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "step")
        link.symlink_to(folder.parent)
        yield epath.Path(link / folder.name)
