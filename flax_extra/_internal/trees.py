"""Pytrees by path, with Flax's metadata boxes left out of the paths."""

import collections
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax.core.meta import AxisMetadata
from flax.traverse_util import unflatten_dict
from jax.experimental import multihost_utils
from jax.typing import ArrayLike, DTypeLike
from numpy.typing import NDArray

from flax_extra.typing import Params, PyTree

T = TypeVar("T")
KeyPath = tuple[Any, ...]


def plain(tree: Any) -> Any:
    """Returns `tree` in dicts, lists, tuples and named tuples alone, without Flax's boxes."""
    if tree is None or _is_leaf(tree):
        return tree
    entries = _children(tree)
    children = {_key(entry): plain(child) for entry, child in entries}
    if _is_box(tree, len(entries)):
        return next(iter(children.values()))
    kinds = {type(entry) for entry, _ in entries}
    if isinstance(tree, Mapping) or jax.tree_util.DictKey in kinds:
        return children
    if jax.tree_util.GetAttrKey in kinds:
        return record(type(tree).__name__, children)
    return list(children.values()) if isinstance(tree, list) else tuple(children.values())


def record(name: str, fields: dict[str, Any]) -> Any:
    """Returns a stand-in for an instance of a class that a reader may not be able to import.

    A named tuple keeps attribute access, indexing and the order of the leaves.
    """
    try:
        return _record_class(name, tuple(fields))(*fields.values())
    except ValueError:  # A field such as `_count` is not allowed in a named tuple.
        return fields


def is_record(node: object) -> bool:
    """Whether `node` is a named tuple, as the stand-ins are."""
    return isinstance(node, tuple) and hasattr(node, "_fields")


def classes_in(tree: PyTree) -> list[object]:
    """Returns the outermost nodes that `plain` cannot keep, such as Equinox modules."""

    def is_own(node: object) -> bool:
        is_builtin = isinstance(node, Mapping | AxisMetadata | None) or type(node) in (list, tuple)
        return not (is_builtin or _is_leaf(node))

    return list(filter(is_own, jax.tree.leaves(tree, is_leaf=is_own)))


def leaves(tree: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Yields the leaves in JAX's order, with paths that `plain` does not change."""
    if _is_leaf(tree):
        yield path, tree
        return
    entries = _children(tree)
    for entry, child in entries:
        yield from leaves(child, path if _is_box(tree, len(entries)) else (*path, _key(entry)))


def path_name(path: Iterable[Any]) -> str:
    """Spells a path for a message."""
    return "/".join(str(key) for key in path)


def by_name(tree: PyTree) -> dict[str, jax.Array]:
    """Returns the leaves in JAX's order, under their "/"-joined paths."""
    return {path_name(path): leaf for path, leaf in leaves(tree, ())}


def with_leaves(tree: PyTree, named: Mapping[str, jax.typing.ArrayLike]) -> PyTree:
    """Returns `tree` with the leaves that `named` has in place of its own."""
    replaced = [named.get(path_name(path), leaf) for path, leaf in leaves(tree, ())]
    return jax.tree.unflatten(jax.tree.structure(tree), replaced)


def nodes_of_type(tree: PyTree, kind: type[T]) -> list[T]:
    """Returns the outermost nodes of type `kind` in `tree`, which may itself be one."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def without(params: Params, names: Collection[str]) -> Params:
    """Returns the other leaves as nested dicts, or `params` itself if there are no `names`."""
    if not names:
        return params
    kept = ((path, leaf) for path, leaf in leaves(params, ()) if path_name(path) not in names)
    return unflatten_dict(dict(kept))


def as_vector(scalars: Iterable[ArrayLike], dtype: DTypeLike) -> jax.Array:
    """Stacks any number of scalars."""
    listed = list(scalars)
    # `jnp.array([])` is a constant, and JAX 0.11.2 crashes on a `shard_map` with an empty one.
    return jnp.array(listed, dtype) if listed else jnp.zeros(0, dtype)


def to_host(array: ArrayLike) -> NDArray[np.generic]:
    """Returns a whole array. If other processes hold shards of it, all must call this."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


@functools.cache
def _record_class(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields)


def _is_leaf(node: Any) -> bool:
    return jax.tree_util.all_leaves([node])


def _is_box(node: Any, n_children: int) -> bool:
    return isinstance(node, AxisMetadata) and n_children == 1


def _children(node: Any) -> list[tuple[Any, Any]]:
    entries, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return [(path[0], child) for path, child in entries]


def _key(entry: Any) -> Any:
    names = (name for name in ("key", "name", "idx") if hasattr(entry, name))
    return next((getattr(entry, name) for name in names), str(entry))
