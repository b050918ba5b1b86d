"""Takes pytrees out of their own classes for storing, and puts them back into a loop's."""

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core.meta import AxisMetadata

from flax_extra.state import Checkpoint

TREE_FIELDS = ("model_params", "model_state", "optimizer_state")

KeyPath = tuple[Any, ...]

_PYTHON_NUMBERS = (bool, int, float, complex)
_DIFFERENCES_SHOWN = 5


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


def conform(stored: Checkpoint, template: Checkpoint) -> Checkpoint:
    """Returns `stored` with its arrays in the tree structures of `template`.

    Raises:
        ValueError: If a leaf is in only one of them, or differs in shape or dtype.
    """
    found, wanted = _all_leaves(stored), _all_leaves(template)
    if differences := list(_differences(found, wanted)):
        raise ValueError(_mismatch_message(stored.step, differences))
    structure = jax.tree.structure([getattr(template, field) for field in TREE_FIELDS])
    trees = jax.tree.unflatten(structure, [_like(found[at], leaf) for at, leaf in wanted.items()])
    return stored.replace(**dict(zip(TREE_FIELDS, trees, strict=True)))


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


def _all_leaves(checkpoint: Checkpoint) -> dict[KeyPath, Any]:
    return {
        path: leaf
        for field in TREE_FIELDS
        for path, leaf in leaves(getattr(checkpoint, field), (field,))
    }


def _differences(found: dict[KeyPath, Any], wanted: dict[KeyPath, Any]) -> Iterator[str]:
    for path in wanted | found:
        if path in found and path in wanted and _fits(found[path], wanted[path]):
            continue
        there, here = (
            _describe(side[path]) if path in side else "absent" for side in (found, wanted)
        )
        yield f"{path_name(path)} is {there} in the checkpoint but {here} here"


def _fits(stored: Any, wanted: Any) -> bool:
    if type(stored) in _PYTHON_NUMBERS or type(wanted) in _PYTHON_NUMBERS:
        # A Python number has no width, and becomes an array in the first step.
        return np.shape(stored) == np.shape(wanted) and _kind(stored) is _kind(wanted)
    if not (hasattr(stored, "dtype") and hasattr(wanted, "dtype")):
        return type(stored) is type(wanted)
    on_device = jax.dtypes.canonicalize_dtype(wanted.dtype, allow_extended_dtype=True)
    return bool(stored.shape == wanted.shape and stored.dtype in (wanted.dtype, on_device))


def _kind(leaf: Any) -> Any:
    dtype = getattr(leaf, "dtype", type(leaf))
    kinds = (np.bool_, np.integer, np.floating, np.complexfloating)
    return next((kind for kind in kinds if jnp.issubdtype(dtype, kind)), None)


def _like(stored: Any, wanted: Any) -> Any:
    if type(stored) in _PYTHON_NUMBERS and hasattr(wanted, "dtype"):
        return np.asarray(stored, wanted.dtype)
    return stored


def _describe(leaf: Any) -> str:
    return f"{leaf.dtype} of shape {tuple(leaf.shape)}" if hasattr(leaf, "dtype") else repr(leaf)


def _mismatch_message(step: int, differences: list[str]) -> str:
    lines = differences[:_DIFFERENCES_SHOWN]
    if len(differences) > len(lines):
        lines.append(f"and {len(differences) - len(lines)} more")
    return (
        f"the checkpoint of step {step} does not fit this model and optimizer: {'; '.join(lines)}. "
        "Use the ones that wrote it, or start a new run from its weights with "
        "init=reader.variables()"
    )
