"""Puts arrays on a mesh, and spreads the work on a batch over it."""

import contextlib
import functools
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from flax_extra._internal.batch import Batch
from flax_extra._internal.trees import by_name
from flax_extra._runtime.compiled import executable
from flax_extra.sharding import _rules
from flax_extra.sharding._mesh import resolve
from flax_extra.sharding._peers import Peers
from flax_extra.sharding._persistent_cache import compiling_alike
from flax_extra.typing import Devices, Params, PyTree, Strategy, Variables

S = TypeVar("S")
T = TypeVar("T")

# These work through `jax.jit`, and not through an executable.
_DEBUGGING_OPTIONS = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")


class Placement:
    """A mesh, and the rule for each array on it. The strategies are presets of the rules."""

    def __init__(
        self, devices: Devices, strategy: Strategy, axis_name: str | Sequence[str]
    ) -> None:
        self.layout, self._mesh, self._batch_axes = resolve(devices, strategy, axis_name)
        self.devices = tuple(self._mesh.devices.flat)
        self._axis_sizes = dict(self._mesh.shape)
        self.n_batch_parts = math.prod(self._axis_sizes[axis] for axis in self._batch_axes)
        self._is_users_mesh = isinstance(self.layout.devices, Mesh)
        # The step is traced later, perhaps outside the block that set these.
        self._logical_rules = nn.get_logical_axis_rules()
        self.is_single_device = len(self.devices) == 1 and not self._is_users_mesh

    @property
    def is_cpu(self) -> bool:
        return bool(self.devices[0].platform == "cpu")

    @property
    def may_split_weights(self) -> bool:
        return len(self.devices) > 1 and (self._is_users_mesh or self.layout.strategy == "fsdp")

    @property
    def replicated(self) -> Sharding:
        return self._sharding(())

    @property
    def n_shards(self) -> int:
        """The parts in which the compiler holds the rows that `spread` gives to its work."""
        return 1 if self.layout.strategy == "pmap" else self.n_batch_parts

    def divides(self, n_rows: int) -> bool:
        return n_rows % self.n_batch_parts == 0

    def by_rows(self, axis: int = 0) -> Sharding:
        return self._sharding((*[()] * axis, self._batch_axes))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Puts the user's mesh in scope, or else none. All tracing happens inside this."""
        rules = nn.logical_axis_rules(self._logical_rules or nn.get_logical_axis_rules())
        with jax.set_mesh(self._mesh if self._is_users_mesh else None), rules:
            yield

    def traced(self, trace: Callable[[], T]) -> T:
        """Calls `trace` in scope."""
        with self.scope(), jax.disable_jit(False):
            return trace()

    def first_traced(self, trace: Callable[[], T]) -> T:
        """Calls `trace` in scope, adding to the mesh each axis that Flax finds missing.

        Arrays that were placed before this, `trace`'s own included, must then be `moved`.
        """
        while True:
            try:
                return self.traced(trace)
            except ValueError as error:
                # Flax raises inside `init`, before any annotation can be read, and a model may
                # need the mesh to be traced at all. So only the message can name the axis.
                found = re.search(r"Resource axis: (\w+) of .* is not found in mesh", str(error))
                if not (found and self._add_axis(found[1])):
                    raise

    def compiled(
        self, jitted: jax.stages.Wrapped, *args: PyTree, traced: jax.stages.Traced | None = None
    ) -> Callable[..., PyTree]:
        """Compiles `jitted` for arguments like `args`, unless an identical program was compiled."""
        is_debugging = any(jax.config.values[name] for name in _DEBUGGING_OPTIONS)
        # On JAX 0.10.2 an executable refuses the layout that a placed int4 array has.
        if is_debugging or any(map(_is_narrower_than_a_byte, jax.tree.leaves(args))):
            return self.scope()(jitted)
        lowered = self.traced(lambda: (traced or jitted.trace(*args)).lower())
        with compiling_alike(self.devices):
            return executable(lowered, self.devices)

    def splits(self, variables: Variables, given: Variables) -> _rules.Splits:
        """Returns the splits that the variables ask for, on this mesh or any other."""
        requests = self._requests(variables, given, {})
        return {name: list(map(list, split)) for name, (split, _) in requests.items() if any(split)}

    def variable_shardings(
        self, variables: Variables, given: Variables, recorded: _rules.Splits, *, warn: bool = True
    ) -> Variables:
        """Returns each leaf's sharding: the one that it has, its annotation's or the strategy's.

        Args:
            variables: A model's variables, or their shapes. "fsdp" splits only the parameters.
            given: Arrays under the same paths, whose shardings on the user's mesh are kept.
            recorded: The splits of a checkpoint's run, for the leaves that have no annotation.
            warn: Whether to warn of annotations that cannot be followed.
        """
        with self.scope():
            annotations = list(_rules.annotations(variables))
            unresolved = list(_rules.unresolved(variables))
        for split, is_optional in annotations:
            for axis in () if is_optional else itertools.chain(*split):
                self._add_axis(axis)
        requests = self._requests(variables, given, recorded)
        shardings = []
        faults = []
        if not any(any(split) for split, _ in requests.values()):
            reason = "has logical names, but no nn.logical_axis_rules are in force"
            faults += [f"{name} {reason}" for name in unresolved]
        for name, leaf in by_name(variables).items():
            split, reasons = _rules.fitted(requests[name], np.shape(leaf), self._axis_sizes)
            faults += [f"{name} {reason}" for reason in reasons]
            is_param = name.partition("/")[0] == "params"
            shardings.append(self._sharding(self._by_strategy(split, leaf) if is_param else split))
        if faults and warn and len(self.devices) > 1:
            others = f" (as do {len(faults) - 1} more annotations)" if faults[1:] else ""
            warnings.warn(
                f"the partitioning annotation of {faults[0]}{others}, so the array stays whole "
                f"along it: the axes are {self._axis_sizes}; pass a mesh that fits as devices",
                stacklevel=2,
            )
        found: Variables = jax.tree.unflatten(jax.tree.structure(variables), shardings)
        return found

    def optimizer_shardings(self, state: PyTree, params: Params, shardings: PyTree) -> PyTree:
        """Returns the shardings of an optimizer's state, whose leaves follow their parameters."""
        flat, structure = jax.tree.flatten(state)
        of_params = jax.tree.leaves(shardings)

        def sharding(leaf: jax.Array, index: int | None) -> Sharding:
            if index is None:
                return self._sharding(self._by_strategy(((),) * np.ndim(leaf), leaf))
            followed: Sharding = of_params[index]
            return followed

        return jax.tree.unflatten(structure, map(sharding, flat, _rules.followed(state, params)))

    def gathered(self, weights: T, shardings: PyTree) -> T:
        """Undoes the split of "fsdp". Left to itself, XLA would move the activations instead."""
        if self.layout.strategy != "fsdp" or self.n_batch_parts == 1:
            return weights

        def gather(leaf: jax.Array, sharding: NamedSharding) -> jax.Array:
            split = _rules.as_split(sharding.spec, leaf.ndim)
            rest = tuple(tuple(a for a in axes if a not in self._batch_axes) for axes in split)
            whole: jax.Array = jax.lax.with_sharding_constraint(leaf, self._sharding(rest))
            return whole

        flat, structure = jax.tree.flatten(weights)
        whole: T = jax.tree.unflatten(structure, map(gather, flat, jax.tree.leaves(shardings)))
        return whole

    def put(self, tree: T, shardings: PyTree = None) -> T:
        """Places a tree that is equal on all processes: replicated, unless told otherwise."""
        if shardings is None:
            shardings = jax.tree.map(lambda _: self.replicated, tree)
        with jax.set_mesh(None):  # A mesh in scope refuses the arrays of any other.
            placed: T = jax.tree.map(_put, tree, shardings)
        return placed

    def moved(self, tree: T) -> T:
        """Places arrays as they are, but on the mesh with any axes that it has gained since."""
        if not self._is_users_mesh:
            return tree
        shardings = jax.tree.map(lambda leaf: NamedSharding(self._mesh, leaf.sharding.spec), tree)
        return self.put(tree, shardings)

    def put_copy(self, leaf: jax.typing.ArrayLike, sharding: Sharding) -> jax.Array:
        """Places an array in buffers of its own, which `device_put` does not promise."""
        with jax.set_mesh(None):
            return _put_copy(leaf, sharding)

    def put_scalar(self, value: np.int32 | np.uint32) -> jax.typing.ArrayLike:
        """Readies a number that is equal on all processes as a compiled function's argument."""
        return value if self.is_single_device else _put(value, self.replicated)

    def put_batch(self, batch: Batch, axis: int = 0) -> Batch:
        """Shards the rows, which lie along `axis`, where they divide among the devices."""
        leaves = jax.tree.leaves(batch)
        if self.is_single_device and set(map(type, leaves)) == {np.ndarray}:
            return batch  # A compiled function takes NumPy arrays faster than `device_put` does.
        whole = self.replicated
        by_rows = self.by_rows(axis)
        if all(getattr(leaf, "sharding", None) is by_rows and leaf.committed for leaf in leaves):
            return batch

        def sharding(leaf: jax.Array) -> Sharding:
            return by_rows if leaf.ndim > axis and self.divides(leaf.shape[axis]) else whole

        placed: Batch = jax.tree.map(_put, batch, batch.map_rows(sharding, lambda _: whole))
        return placed

    def sent_ahead(self, batch: Batch) -> Batch:
        """As `put_batch`, but leaves nothing on the host for a step's dispatch to send."""
        return self.put(batch) if self.is_single_device else self.put_batch(batch)

    def spread(self, work: Callable[[S, Batch, Peers], T], shared: S, batch: Batch) -> T:
        """Traces `work(shared, rows, peers)`, which must return the same on all its peers."""
        peers = Peers(self.n_batch_parts, self._batch_axes)
        if self.layout.strategy != "pmap" or peers.size == 1 or not self.divides(batch.n_rows):
            whole = batch.map_rows(self.keep_by_rows)
            return self.as_one_device(lambda: work(shared, whole, Peers()))
        # What `jax.pmap` itself builds on, but with no device axis to add and strip. Without
        # `check_vma=False` gradients would be summed behind our back, and `nn.RNN` would raise.
        by_rows = _rules.as_spec((self._batch_axes,))
        result: T = jax.shard_map(
            lambda shared, rows: work(shared, rows, peers),
            mesh=self._mesh,
            in_specs=(
                PartitionSpec(),
                batch.map_rows(lambda _: by_rows, lambda _: PartitionSpec()),
            ),
            out_specs=PartitionSpec(),
            check_vma=False,
        )(shared, batch)
        return result

    def as_one_device(self, work: Callable[[], T]) -> T:
        """Traces `work()`. Under "pmap" its collectives find an axis of size one."""
        if self.layout.strategy == "pmap":
            for axis in self._batch_axes:
                work = functools.partial(_with_axis_of_one, work, axis)
        return work()

    def keep_by_rows(self, array: jax.Array, axis: int = 0) -> jax.Array:
        """Asks the compiler to shard rows. Unlike `device_put`, it can do so unevenly."""
        if self.n_batch_parts == 1 or array.shape[axis] < self.n_batch_parts:
            return array
        kept: jax.Array = jax.lax.with_sharding_constraint(array, self.by_rows(axis))
        return kept

    def _requests(
        self, variables: Variables, given: Variables, recorded: _rules.Splits
    ) -> dict[str, _rules.Request]:
        with self.scope():
            requests = dict(zip(by_name(variables), _rules.annotations(variables), strict=True))
        for name, (split, _) in requests.items():
            if not any(split) and len(noted := recorded.get(name, split)) == len(split):
                requests[name] = _rules.Request(tuple(map(tuple, noted)), is_optional=True)
        for name, leaf in by_name(given).items() if self._is_users_mesh else ():
            if name in requests and (existing := _rules.existing(leaf, self._mesh)):
                requests[name] = _rules.Request(existing, is_optional=True)
        return requests

    def _add_axis(self, axis: str) -> bool:
        """Gives the mesh in scope an axis of size one, and tells whether it lacked it."""
        if not self._is_users_mesh or axis in self._mesh.shape:
            return False
        self._mesh = Mesh(self._mesh.devices[..., None], (*self._mesh.axis_names, axis))
        return True

    def _by_strategy(self, split: _rules.Split, leaf: jax.Array) -> _rules.Split:
        if self.layout.strategy != "fsdp":
            return split
        return _rules.split_further(split, np.shape(leaf), self._batch_axes, self._axis_sizes)

    def _sharding(self, split: _rules.Split) -> Sharding:
        return _sharding(self._mesh, split, self.is_single_device)


@functools.lru_cache(256)  # A batch is placed at every step.
def _sharding(mesh: Mesh, split: _rules.Split, is_single_device: bool) -> Sharding:
    if is_single_device:
        single: Sharding = jax.sharding.make_single_device_sharding(mesh.devices.item())
        return single
    return NamedSharding(mesh, _rules.as_spec(split))


def _with_axis_of_one(work: Callable[[], T], axis: str) -> T:
    result: T = jax.tree.map(lambda leaf: leaf[0], jax.vmap(work, axis_size=1, axis_name=axis)())
    return result


def _is_narrower_than_a_byte(leaf: jax.Array) -> bool:
    is_number = jnp.issubdtype(leaf.dtype, jnp.number)
    return is_number and jax.dtypes.itemsize_bits(leaf.dtype) < 8


def _is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _put(leaf: jax.typing.ArrayLike, sharding: Sharding) -> jax.Array:
    if isinstance(leaf, jax.Array) and leaf.committed and leaf.sharding == sharding:
        return leaf
    is_global = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
    if sharding.is_fully_addressable and not is_global:
        placed: jax.Array = jax.device_put(leaf, sharding)
        return placed
    if is_global and not _is_key(leaf):
        with jax.set_mesh(None):  # This one runs a program.
            resharded: jax.Array = jax.device_put(leaf, sharding)
        return resharded
    # Across processes `device_put` compares their values, which fails for keys and NaN.
    return _put_copy(leaf, sharding)


def _must_stay_in_shards(leaf: jax.Array, sharding: Sharding) -> bool:
    """A split array that is read whole keeps that copy on the host for as long as it lives."""
    is_split = sharding.is_fully_addressable and not leaf.is_fully_replicated
    return is_split or not leaf.is_fully_addressable


def _put_copy(leaf: jax.typing.ArrayLike, sharding: Sharding) -> jax.Array:
    """Goes through the host a shard at a time, which compiles nothing."""
    if _is_key(leaf):
        bits = _put_copy(jax.random.key_data(leaf), sharding)
        key: jax.Array = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(jnp.asarray(leaf)))
        return key
    if isinstance(leaf, jax.Array) and _must_stay_in_shards(leaf, sharding):
        shards = jax.device_put(leaf, sharding).addressable_shards
        parts = [jax.device_put(np.array(shard.data), shard.device) for shard in shards]
        return jax.make_array_from_single_device_arrays(leaf.shape, sharding, parts)
    host = np.asarray(leaf)
    dtype = jax.dtypes.canonicalize_dtype(host.dtype)
    return jax.make_array_from_callback(
        host.shape, sharding, lambda index: np.array(host[index or ()], dtype)
    )
