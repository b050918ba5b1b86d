"""The parts of an array that lie in this process. No array is ever gathered."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.json_values import Array, Arrays, HostArray, Location

_PIECE_BYTES = 2**20


def first_non_finite(arrays: Arrays) -> Location | None:
    """Returns the first array with a NaN or an infinity. A shard is checked where it lies."""
    failed: list[Location] = []
    on_device: dict[jax.Device, list[tuple[Location, jax.Array]]] = defaultdict(list)
    for at, array in arrays.items():
        if not jnp.issubdtype(array.dtype, np.inexact):
            continue
        for shard in _own_shards(array).values():
            if isinstance(shard, jax.Array) and not _is_in_host_memory(shard):
                on_device[next(iter(shard.devices()))].append((at, shard))
            elif not all(np.isfinite(piece).all() for piece in _pieces(shard)):
                failed.append(at)
    with jax.set_mesh(None):  # A mesh in scope refuses arrays on a single device.
        verdicts = [_are_finite([x for _, x in found]) for found in on_device.values()]
    for found, verdict in zip(on_device.values(), verdicts, strict=True):
        failed += [at for (at, _), ok in zip(found, np.asarray(verdict), strict=True) if not ok]
    return min(failed, default=None)


def content_hash(arrays: Arrays) -> int:
    """Hashes the names and the values. The sum over all processes identifies the arrays."""
    total = 0
    for at, array in arrays.items():
        for corner, shard in _own_shards(array).items():
            hashed = hashlib.sha256(ascii((at, array.shape, array.dtype.name, corner)).encode())
            for piece in _pieces(shard):
                hashed.update(piece.tobytes())
            total += int.from_bytes(hashed.digest())
    return total


def shard_bytes(array: Array) -> int:
    """Returns the size of one shard."""
    shape = array.sharding.shard_shape(array.shape) if isinstance(array, jax.Array) else array.shape
    return math.prod(shape) * array.dtype.itemsize


def viewed_as(array: Array, dtype: np.dtype[np.generic]) -> Array:
    """Returns the same bytes as another dtype of the same width."""
    if not isinstance(array, jax.Array):
        return np.asarray(array).view(dtype)
    if array.dtype == dtype:
        return array
    return _map_shards(array, lambda x: jax.device_put(np.array(x).view(dtype), x.sharding))


def detached(array: jax.Array, *, copy: bool) -> jax.Array:
    """Returns a second handle to an array, which takes with it the host copies made of it.

    Fetching from a CPU makes no copy but a view, which blocks donation. `copy` prevents that.
    """
    if copy and _is_in_host_memory(array):
        return _map_shards(array, lambda shard: jax.device_put(shard, may_alias=False))
    return _map_shards(array, _second_handle)


def _map_shards(array: jax.Array, function: Callable[[jax.Array], jax.Array]) -> jax.Array:
    # On one device `addressable_shards` makes a reference cycle, which keeps the array alive.
    is_whole = len(array.sharding.device_set) == 1
    shards = [array] if is_whole else [shard.data for shard in array.addressable_shards]
    with jax.set_mesh(None):
        mapped = [function(shard) for shard in shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, mapped)


def _own_shards(array: Array) -> dict[tuple[int, ...], Array]:
    """Returns the shards whose first replica is here, by the position of their first element."""
    is_local = isinstance(array, np.ndarray) or array.is_fully_addressable
    if is_local and jax.process_index() != 0:  # Every process has its own, and the first counts.
        return {}
    if isinstance(array, np.ndarray) or len(array.sharding.device_set) == 1:
        return {(0,) * array.ndim: array}
    first_replicas = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    return {tuple(part.start or 0 for part in x.index): x.data for x in first_replicas}


def _pieces(shard: Array) -> list[HostArray]:
    """Returns a shard's values in pieces, so that what is computed from one takes little memory."""
    values = np.asarray(_second_handle(shard) if isinstance(shard, jax.Array) else shard)
    return np.array_split(values.reshape(-1), 1 + values.nbytes // _PIECE_BYTES)


def _second_handle(shard: jax.Array) -> jax.Array:
    return jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])


def _is_in_host_memory(array: jax.Array) -> bool:
    return all(device.platform == "cpu" for device in array.devices())


@jax.jit
def _are_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(array).all() for array in arrays])
