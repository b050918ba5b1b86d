"""Where arrays live under each strategy, and how a batch's work is spread."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from flax_extra._internal.batch import Batch
from flax_extra._internal.checks import one_of
from flax_extra.state import Layout
from flax_extra.typing import Devices

T = TypeVar("T")

STRATEGIES = ("jit", "pmap", "fsdp")


class Peers(NamedTuple):
    """The copies of a function that each work on a part of one batch."""

    size: int = 1
    axis_name: str | None = None

    def sum(self, tree: T) -> T:
        return tree if self.size == 1 else jax.lax.psum(tree, self.axis_name)

    def mean(self, tree: T) -> T:
        return tree if self.size == 1 else jax.lax.pmean(tree, self.axis_name)

    def agree(self, value: jax.Array) -> Any:
        """One value from the peers' own: the mean of floats, and the largest of others."""
        if self.size == 1 or jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return value
        if jnp.issubdtype(value.dtype, jnp.inexact):
            return self.mean(value)
        return jax.lax.pmax(value, self.axis_name)

    def own_key(self, key: jax.Array) -> jax.Array:
        if self.size == 1:
            return key
        return jax.random.fold_in(key, jax.lax.axis_index(self.axis_name))


class Placement:
    """Devices and a strategy."""

    def __init__(self, devices: Devices, strategy: str, axis_name: str) -> None:
        one_of("strategy", strategy, STRATEGIES)
        self.layout = Layout(_resolve(devices), strategy, axis_name)
        self._size = len(self.layout.devices)
        # `jax.make_mesh` would give Explicit axes, under which `nn.Embed` raises.
        self._mesh = Mesh(np.array(self.layout.devices), (axis_name,))
        self.replicated = self._along(None)

    @property
    def is_cpu(self) -> bool:
        return bool(self.layout.devices[0].platform == "cpu")

    @property
    def batch_sharding(self) -> Sharding | None:
        """What `jit` should assume of a batch; `None` where it depends on the batch."""
        return self.replicated if self._size == 1 else None

    def divides(self, n_rows: int) -> bool:
        return n_rows % self._size == 0

    def by_rows(self) -> Sharding:
        return self._along(0)

    def weight_shardings(self, tree: Any) -> Any:
        """A sharding for each leaf of the parameters, or of the optimizer's state."""
        return jax.tree.map(lambda leaf: self._along(self._axis_to_shard(leaf)), tree)

    def put(self, tree: T, shardings: Any = None) -> T:
        """Places a tree that is equal on all processes: replicated, unless told otherwise."""
        if shardings is None:
            shardings = jax.tree.map(lambda _: self.replicated, tree)
        placed: T = jax.tree.map(_put, tree, shardings)
        return placed

    def put_batch(self, batch: Batch, axis: int = 0) -> Batch:
        """Shards the rows, which lie along `axis`, where they divide among the devices."""
        if self._size == 1 and set(map(type, batch)) == {np.ndarray}:
            return batch  # `jit` takes NumPy arrays faster than `device_put` does.

        def sharding(leaf: Any) -> Sharding:
            fits = leaf.ndim > axis and self.divides(leaf.shape[axis])
            return self._along(axis if fits else None)

        return self.put(batch, jax.tree.map(sharding, batch))

    def spread(self, work: Callable[[Any, Batch, Peers], T], shared: Any, batch: Batch) -> T:
        """Traces `work(shared, rows, peers)`, which must return the same on all its peers."""
        if self.layout.strategy != "pmap" or self._size == 1 or not self.divides(batch.n_rows):
            whole = batch.map_rows(self.keep_by_rows)
            return self.as_one_device(lambda: work(shared, whole, Peers()))
        # What `jax.pmap` itself builds on, but with no device axis to add and strip. Without
        # `check_vma=False` gradients would be summed behind our back, and `nn.RNN` would raise.
        name = self.layout.axis_name
        by_rows = jax.tree.map(lambda leaf: PartitionSpec(*[name][: leaf.ndim]), batch)
        result: T = jax.shard_map(
            lambda shared, rows: work(shared, rows, Peers(self._size, name)),
            mesh=self._mesh,
            in_specs=(PartitionSpec(), by_rows),
            out_specs=PartitionSpec(),
            check_vma=False,
        )(shared, batch)
        return result

    def as_one_device(self, work: Callable[[], T]) -> T:
        """Traces `work()`; under "pmap" its collectives find an axis of size one."""
        if self.layout.strategy != "pmap":
            return work()
        stacked = jax.vmap(work, axis_size=1, axis_name=self.layout.axis_name)()
        result: T = jax.tree.map(lambda leaf: leaf[0], stacked)
        return result

    def keep_by_rows(self, array: jax.Array, axis: int = 0) -> Any:
        """Asks the compiler to shard rows. Unlike `device_put`, it can do so unevenly."""
        if self._size == 1 or array.shape[axis] < self._size:
            return array
        return jax.lax.with_sharding_constraint(array, self._along(axis))

    def _along(self, axis: int | None) -> Sharding:
        if self._size == 1:
            single: Sharding = jax.sharding.make_single_device_sharding(self.layout.devices[0])
            return single
        names = [] if axis is None else [*[None] * axis, self.layout.axis_name]
        return NamedSharding(self._mesh, PartitionSpec(*names))

    def _axis_to_shard(self, leaf: Any) -> int | None:
        shape = getattr(leaf, "shape", ()) if self.layout.strategy == "fsdp" else ()
        axes = [axis for axis, size in enumerate(shape) if size and self.divides(size)]
        return max(axes, key=shape.__getitem__, default=None)


def _put(leaf: Any, sharding: Sharding) -> Any:
    on_device = isinstance(leaf, jax.Array)
    if on_device and leaf.committed and leaf.sharding == sharding:
        return leaf
    if sharding.is_fully_addressable or (on_device and not leaf.is_fully_addressable):
        return jax.device_put(leaf, sharding)
    # Across processes `device_put` compares their values, which fails for keys and NaN.
    if on_device and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        bits = _put(jax.random.key_data(leaf), sharding)
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))
    host = np.asarray(leaf)
    return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)


def _resolve(devices: Devices) -> tuple[Any, ...]:
    available = jax.devices()
    if isinstance(devices, int | np.integer):
        if not 1 <= devices <= len(available):
            raise ValueError(
                f"devices={devices}, but JAX has {len(available)}: ask for 1 to {len(available)}, "
                "or emulate more with XLA_FLAGS=--xla_force_host_platform_device_count=N"
            )
        devices = available[:devices]
    elif isinstance(devices, jax.Device):
        devices = [devices]
    chosen = list(available if devices is None else devices)
    all_devices = all(isinstance(device, jax.Device) for device in chosen)
    if not chosen or not all_devices or len(set(chosen)) < len(chosen):
        raise ValueError(f"devices must be a count or distinct jax.devices(), but got {devices!r}")
    counts = np.bincount([device.process_index for device in chosen], minlength=jax.process_count())
    if len(set(counts)) > 1:
        raise ValueError(
            f"devices must hold as many from each process, but the counts are {counts.tolist()}: "
            "leave devices out to use them all"
        )
    # Each process's share of a batch must land on its own devices, in the processes' order.
    return tuple(sorted(chosen, key=lambda device: device.process_index))
