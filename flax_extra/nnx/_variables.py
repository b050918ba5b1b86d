"""Maps an NNX module's leaves to and from a dict of variables, laid out as Linen's is."""

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import errors, nnx
from flax import linen as nn
from flax.core import spmd
from flax.core.scope import Filter, in_filter
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import NamedSharding, PartitionSpec

from flax_extra._internal.annotations import PendingPartitioned, is_loop_asking
from flax_extra._internal.trees import by_name, path_name
from flax_extra.step import WRITTEN_PARAMS, ModelCall, ModelError
from flax_extra.typing import PyTree, Variables

_Path: TypeAlias = tuple[str, ...]
Keys: TypeAlias = Mapping[str, jax.Array]

_SOWN = ("losses", "intermediates")
_LASTING = ("params", "batch_stats", "state")


class Loss(nnx.Intermediate[PyTree]):
    """What a module sows as `self.sow(Loss, "name", value)` is added to the loss."""


def loss_types() -> tuple[type, ...]:
    """Ours, and the one behind `self.sow("losses", ...)`."""
    return Loss, nnx.variable_type_from_name("losses", allow_register=True)


def full_path(path: tuple[object, ...], leaf: object) -> _Path:
    """Where a leaf goes in the variables dict."""
    if isinstance(leaf, loss_types()):
        collection = "losses"
    elif isinstance(leaf, nnx.Param):
        collection = "params"
    elif isinstance(leaf, nnx.BatchStat):
        collection = "batch_stats"
    else:
        collection = "intermediates" if isinstance(leaf, nnx.Intermediate) else "state"
    return (collection, *map(str, path))


def _value_of(leaf: object) -> PyTree:
    """What a leaf stores, which is what NNX trains. `get_value` may compute something from it."""
    stored = leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf
    return jax.tree.map(lambda x: x[...] if isinstance(x, jax.Ref) else x, stored)


def _leaves(*states: PyTree) -> dict[_Path, object]:
    return {
        full_path(path, leaf): leaf
        for state in states
        for path, leaf in nnx.to_flat_state(state)
        if not isinstance(leaf, nnx.RngState) and _value_of(leaf) is not None
    }


def values_of(*states: PyTree) -> dict[_Path, PyTree]:
    return {path: _value_of(leaf) for path, leaf in _leaves(*states).items()}


def variables_of(module: nnx.Module, place: Callable[..., jax.Array]) -> dict[str, PyTree]:
    """A module's variables. An annotated one is passed through `place`, or else boxed."""

    def boxed(leaf: object) -> PyTree:
        value = _value_of(leaf)
        metadata = leaf.get_metadata() if isinstance(leaf, nnx.Variable) else {}
        if not (metadata.get("out_sharding") and hasattr(value, "shape")):
            return value
        # With logical names resolved, this is a PartitionSpec, a NamedSharding or a Format.
        resolved = spmd.get_pspec(metadata["out_sharding"], metadata.get("sharding_rules"))
        sharding = getattr(resolved, "sharding", resolved)
        spec = getattr(sharding, "spec", sharding)
        mesh = getattr(sharding, "mesh", metadata.get("mesh"))
        has_mesh = mesh is not None or not jax.sharding.get_abstract_mesh().empty
        value = place(value, spec, mesh)
        is_placed = has_mesh or isinstance(getattr(value, "sharding", None), NamedSharding)
        return (
            value if is_placed and not is_loop_asking() else PendingPartitioned(value, tuple(spec))
        )

    leaves = _leaves(nnx.state(module))
    lasting = {path: boxed(leaf) for path, leaf in leaves.items() if path[0] not in _SOWN}
    return {"params": {}, **unflatten_dict(lasting)}


def sharded(value: jax.Array, spec: PartitionSpec, own_mesh: jax.sharding.Mesh | None) -> jax.Array:
    """Shards a new variable as NNX would, if there is a mesh and the annotation fits it."""
    mesh = own_mesh or jax.sharding.get_abstract_mesh()
    groups = [names if isinstance(names, tuple) else (names,) for names in spec]
    # An axis that the mesh lacks has size 0 here.
    sizes = [math.prod(mesh.shape.get(name, 0) for name in group if name) for group in groups]
    divides = (
        size and length % size == 0 for size, length in zip(sizes, value.shape, strict=False)
    )
    if mesh.empty or len(sizes) > value.ndim or not all(divides):
        return value
    if mesh.are_all_axes_explicit:
        value = jax.sharding.reshard(value, NamedSharding(mesh, spec))
    elif mesh.are_all_axes_auto:
        value = jax.lax.with_sharding_constraint(value, NamedSharding(mesh, spec))
    return value


def value_for(path: _Path, leaf: Any, variables: Variables, rngs: Keys) -> PyTree:
    expected = _value_of(leaf)
    if isinstance(leaf, nnx.RngKey):
        return jax.random.split(key_for(leaf.tag, path, rngs), expected.shape)
    if isinstance(leaf, nnx.RngState) or path[0] in _SOWN or expected is None:
        return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), expected)
    value = _look_up(variables, path)
    if isinstance(value, nn.Partitioned):
        value = value.value
    if hasattr(expected, "shape") and jnp.shape(value) != expected.shape:
        raise ValueError(
            f"{path_name(path)} has shape {jnp.shape(value)}, but the model's has {expected.shape}"
        )
    return value


def _look_up(variables: Variables, path: _Path) -> PyTree:
    value: PyTree = variables
    for name in path:
        if name not in value:
            raise ValueError(f"the variables lack {path_name(path)}: are they of another model?")
        value = value[name]
    return value


def check_none_is_left_over(variables: Variables, used: set[_Path]) -> None:
    """Raises if the model has no place for one of the variables, and so would ignore it."""
    given = flatten_dict({name: variables.get(name, {}) for name in _LASTING})
    left_over = [
        path_name(path)
        for path, value in given.items()
        # A variable may hold a dict, whose entries have longer paths.
        if value is not None and not any(path[:end] in used for end in range(len(path), 1, -1))
    ]
    if left_over:
        more = f" and {len(left_over) - 1} more" if left_over[1:] else ""
        raise ModelError(
            f"the variables have {left_over[0]}{more}, which the model lacks and would ignore: "
            "adapt the model that they are of, or leave them out. If a loss of yours needs them, "
            "wrap apply so that it passes on only the model's own"
        )


def key_for(stream: str, path: _Path, rngs: Keys) -> jax.Array:
    """A key for one holder of a stream. As in NNX, a missing stream falls back on another."""
    if not rngs:
        raise errors.InvalidRngError('the model needs PRNG for "dropout"')
    key = rngs[stream] if stream in rngs else rngs[min(rngs)]
    return jax.random.fold_in(key, zlib.crc32(path_name(path).encode()))


def checked(
    before: dict[_Path, PyTree], after: dict[_Path, PyTree], mutable: Filter, task: ModelCall
) -> dict[_Path, PyTree]:
    """Returns the values after a task's call. Raises if training would lose one of them."""
    values = dict(after)
    is_strict = task.rules.training and not task.rules.is_lenient
    for path, value in after.items():
        if path[0] == "losses":
            task.check_loss_is_kept(path[-1], is_stored=in_filter(mutable, "losses"))
            values[path] = task.marked(value)
        elif path[0] == "params" and path not in before and is_strict:
            raise ModelError(
                f"the model creates {path_name(path)} when it is called, so that would start anew "
                "at every step: create it in __init__, or call the model once in make_model"
            )
    return values


def mutated_collections(
    given: Variables, before: dict[_Path, PyTree], after: dict[_Path, PyTree], mutable: Filter
) -> dict[str, PyTree]:
    """Returns the mutable collections, boxed as in `given`. Raises if the call changed another."""
    mutated = {}
    written = {}
    for path, value in after.items():
        is_state = path in before and path[0] not in _SOWN
        if in_filter(mutable, path[0]):
            box = _look_up(given, path) if is_state else None
            mutated[path] = box.replace_boxed(value) if isinstance(box, nn.Partitioned) else value
        elif is_state and _differs(before[path], value):
            # SpectralNorm and WeightNorm overwrite a kernel in every call, also in evaluation.
            if path[0] != "params":
                raise errors.ModifyScopeVariableError(path[0], path[-1], path_name(path[1:-1]))
            written[path[1:]] = value
    if written and in_filter(mutable, WRITTEN_PARAMS):
        mutated[WRITTEN_PARAMS,] = by_name(unflatten_dict(written))
    return dict(unflatten_dict(mutated))


def _differs(old: PyTree, new: PyTree) -> bool:
    return list(map(id, jax.tree.leaves(old))) != list(map(id, jax.tree.leaves(new)))
