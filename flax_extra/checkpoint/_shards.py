"""Which part of each array this process saves. No array is ever gathered."""

import dataclasses
import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.json_values import Array, Arrays, HostArray, Location

Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[slice, ...]

_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Shards:
    """This process's share of one array.

    Attributes:
        shape: The shape of the whole array.
        dtype: Its dtype.
        shard_shape: The shape of each of its shards.
        own: The shards that this process saves, by the position of their first element.
    """

    shape: Shape
    dtype: np.dtype[np.generic]
    shard_shape: Shape
    own: Mapping[Shape, Array]

    @property
    def chunk_shape(self) -> Shape:
        """The unit of reading. Every axis is cut, so that any other sharding reads little extra."""
        chunk = list(self.shard_shape)
        while math.prod(chunk) * self.dtype.itemsize > _CHUNK_BYTES:
            # A chunk may overhang the end of the array, but never the end of a shard.
            axes = [
                axis
                for axis, size in enumerate(chunk)
                if size % 2 == 0 or (size > 1 and self.shard_shape[axis] == self.shape[axis])
            ]
            if not axes:
                break
            least_cut = min(axes, key=lambda axis: round(self.shape[axis] / chunk[axis]))
            chunk[least_cut] = -(-chunk[least_cut] // 2)
        return tuple(chunk)

    def chunks(self) -> Iterator[tuple[Index, HostArray]]:
        """Yields a copy of each chunk and its place in the whole, fetching a shard at a time."""
        steps = self.chunk_shape
        for corner, shard in self.own.items():
            host = _on_host(shard)
            starts = (range(0, size, step) for size, step in zip(host.shape, steps, strict=True))
            for start in itertools.product(*starts):
                chunk = np.array(host[_index(start, steps)], order="C")
                place = tuple(a + b for a, b in zip(corner, start, strict=True))
                yield _index(place, chunk.shape), chunk.view(stored_dtype(self.dtype))

    def copied(self) -> "Shards":
        """Returns the same share in host memory of its own, which outlasts a donation."""
        return dataclasses.replace(self, own={at: _own_copy(x) for at, x in self.own.items()})


Share: TypeAlias = dict[Location, Shards]


def stored_dtype(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """Returns the dtype on disk. Orbax knows only some 8-bit floats and narrower integers."""
    is_narrow = dtype.itemsize == 1 and dtype.name not in ("bool", "int8")
    return np.dtype(np.uint8) if is_narrow else dtype


def share_of(arrays: Arrays) -> Share:
    """Gives each shard to one of the processes that hold it, and returns this one's."""
    n_bytes_given = [0] * jax.process_count()
    return {at: _shards_of(arrays[at], n_bytes_given) for at in sorted(arrays)}


def first_non_finite(share: Share) -> Location | None:
    """Returns the first array with a NaN or an infinity. A shard is checked where it lies."""
    failed: list[Location] = []
    on_device: dict[jax.Device, list[tuple[Location, jax.Array]]] = defaultdict(list)
    for at, shards in share.items():
        for shard in shards.own.values() if jnp.issubdtype(shards.dtype, np.inexact) else ():
            if isinstance(shard, jax.Array) and not _is_in_host_memory(shard):
                on_device[next(iter(shard.devices()))].append((at, shard))
            elif not _is_finite(_on_host(shard)):
                failed.append(at)
    with jax.set_mesh(None):  # A mesh in scope refuses arrays on a single device.
        verdicts = [_are_finite([x for _, x in found]) for found in on_device.values()]
    for found, verdict in zip(on_device.values(), verdicts, strict=True):
        failed += [at for (at, _), ok in zip(found, np.asarray(verdict), strict=True) if not ok]
    return min(failed, default=None)


def digest(share: Share) -> int:
    """Hashes the names and the values. The sum over all processes identifies the arrays."""
    total = 0
    for at, shards in share.items():
        for index, chunk in shards.chunks():
            hashed = hashlib.sha256(ascii((at, shards.shape, shards.dtype.name, index)).encode())
            hashed.update(chunk.reshape(-1).view(np.uint8).data)
            total += int.from_bytes(hashed.digest())
    return total


def _shards_of(array: Array, n_bytes_given: list[int]) -> Shards:
    me, shape = jax.process_index(), array.shape
    if isinstance(array, np.ndarray):
        return Shards(shape, array.dtype, shape, {} if me else {(0,) * array.ndim: array})
    shard_shape = array.sharding.shard_shape(shape)
    holders: dict[Shape, set[int]] = defaultdict(set)
    indices: Mapping[jax.Device, Index] = array.sharding.devices_indices_map(shape)
    for device, index in indices.items():
        holders[_corner(index)].add(device.process_index)
    if array.is_fully_addressable:  # Every process has made its own, so the first one's counts.
        holders = {corner: {0} for corner in holders}
    local = _local_shards(array)
    own: dict[Shape, Array] = {}
    for corner in sorted(holders):
        process = min(sorted(holders[corner]), key=n_bytes_given.__getitem__)
        if len(holders[corner]) > 1:
            n_bytes_given[process] += math.prod(shard_shape) * array.dtype.itemsize
        if process == me:
            own[corner] = local[corner]
    return Shards(shape, array.dtype, shard_shape, own)


def _local_shards(array: jax.Array) -> dict[Shape, jax.Array]:
    # On one device `addressable_shards` makes a reference cycle, which keeps the array alive.
    if len(array.sharding.device_set) == 1:
        return {(0,) * array.ndim: array}
    return {_corner(shard.index): shard.data for shard in reversed(array.addressable_shards)}


def _corner(index: Index) -> Shape:
    return tuple(part.start or 0 for part in index)


def _index(start: Shape, shape: Shape) -> Index:
    return tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))


def _on_host(shard: Array) -> HostArray:
    """Returns a shard's values. On a CPU this is a view, which blocks donation while it is held."""
    if isinstance(shard, jax.Array):
        # An accelerator's array keeps the host copy that is made of it, so ask a second handle.
        shard = jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
    return np.asarray(shard)


def _own_copy(shard: Array) -> HostArray:
    return np.array(_on_host(shard)) if _is_in_host_memory(shard) else _on_host(shard)


def _is_in_host_memory(shard: Array) -> bool:
    return isinstance(shard, np.ndarray) or next(iter(shard.devices())).platform == "cpu"


def _is_finite(array: HostArray) -> bool:
    # In pieces, because a mask of the whole would add a quarter to its memory.
    pieces = np.array_split(array.reshape(-1), 1 + array.nbytes // _CHUNK_BYTES)
    return all(np.isfinite(piece).all() for piece in pieces)


@jax.jit
def _are_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(array).all() for array in arrays])
