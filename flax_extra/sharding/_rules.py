"""Decides along which mesh axes each dimension of a weight is split."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import linen as nn
from flax.linen import spmd
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from flax_extra._internal.annotations import OptionalPartitioned
from flax_extra._internal.trees import by_name, leaves
from flax_extra.state import Checkpoint
from flax_extra.typing import PyTree

Split = tuple[tuple[str, ...], ...]
"""For each dimension of an array, the mesh axes that it is split along."""

Splits = Mapping[str, Sequence[Sequence[str]]]
"""The splits that a run asked for, under the variables' paths, as a checkpoint stores them."""


class Request(NamedTuple):
    """A split to follow. If it is optional, it may name axes that the mesh lacks."""

    split: Split
    is_optional: bool = False


def recorded_splits(checkpoint: Checkpoint) -> Splits:
    """Returns the splits of a checkpoint's run. Its arrays lose their annotations when stored."""
    splits: Splits = checkpoint.loop_state.get("splits") or {}
    return splits


def as_split(spec: PartitionSpec, rank: int) -> Split:
    """Reads a `PartitionSpec`, in which a dimension may have one name, several or none."""
    entries = [*spec, *[None] * rank][:rank]
    return tuple(e if isinstance(e, tuple) else (e,) if isinstance(e, str) else () for e in entries)


def as_spec(split: Split) -> PartitionSpec:
    """Undoes `as_split`."""
    entries = [axes[0] if len(axes) == 1 else axes or None for axes in split]
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


def annotations(tree: PyTree) -> Iterator[Request]:
    """Yields what each leaf's annotation asks for, in the order of the leaves."""
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nn.Partitioned)):
        spec = PartitionSpec()
        if isinstance(node, nn.LogicallyPartitioned):
            spec = spmd.logical_to_mesh_axes(node.names, node.rules) or spec
        elif isinstance(node, nn.Partitioned):
            spec = node.get_partition_spec()
        for leaf in jax.tree.leaves(node):
            yield Request(as_split(spec, np.ndim(leaf)), isinstance(node, OptionalPartitioned))


def unresolved(tree: PyTree) -> Iterator[str]:
    """Yields the paths of the leaves that have logical names, if no rules map those to axes."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nn.Partitioned))
    boxes = [node for node in nodes for _ in jax.tree.leaves(node)]
    for name, box in zip(by_name(tree), boxes, strict=True):
        is_logical = isinstance(box, nn.LogicallyPartitioned) and any(box.names)
        if is_logical and not (box.rules or nn.get_logical_axis_rules()):
            yield name


def existing(leaf: object, mesh: Mesh) -> Split | None:
    """Returns how an array is already split on `mesh`, unless it is whole there or elsewhere."""
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
        return None
    if sharding.is_fully_replicated or _arrangement(sharding.mesh) != _arrangement(mesh):
        return None
    split = as_split(sharding.spec, len(getattr(leaf, "shape", ())))
    return tuple(tuple(axis for axis in axes if axis in mesh.shape) for axes in split)


def fitted(
    request: Request, shape: tuple[int, ...], sizes: Mapping[str, int]
) -> tuple[Split, list[str]]:
    """Returns an annotation without the axes that cannot be used, and the reason for each."""
    kept = []
    faults = []
    for axes, length in zip(request.split, shape, strict=True):
        if not request.is_optional:
            faults += [f"names the axis {a!r}, which is not in use" for a in axes if a not in sizes]
        known = tuple(axis for axis in axes if axis in sizes)
        n_parts = math.prod(sizes[axis] for axis in known)
        if length % n_parts:
            listed = " x ".join(map(repr, known))
            faults.append(f"splits {length} over {listed}, whose {n_parts} does not divide it")
        kept.append(() if length % n_parts else known)
    return tuple(kept), faults


def split_further(
    split: Split, shape: tuple[int, ...], axes: tuple[str, ...], sizes: Mapping[str, int]
) -> Split:
    """Splits the longest dimension that is still whole, and that divides, along `axes`."""
    if any(axis in axes for used in split for axis in used):
        return split
    n_parts = math.prod(sizes[axis] for axis in axes)
    whole = [i for i, used in enumerate(split) if all(sizes.get(axis, 1) == 1 for axis in used)]
    free = [i for i in whole if shape[i] and shape[i] % n_parts == 0]
    # A dimension that is annotated with an axis of size one is whole too, but comes last.
    chosen = max(free, key=lambda i: (not split[i], shape[i]), default=None)
    return tuple(axes if i == chosen else used for i, used in enumerate(split))


def followed(state: PyTree, params: PyTree) -> Iterator[int | None]:
    """Yields, for each leaf of an optimizer's state, the index of the parameter that it mirrors.

    That is the parameter of the same shape whose path ends most like the leaf's.
    """
    by_ending = {
        (path[start:], np.shape(leaf)): index
        for index, (path, leaf) in enumerate(leaves(params, ()))
        for start in range(max(len(path), 1))
    }
    for path, leaf in leaves(state, ()):
        endings = ((path[start:], np.shape(leaf)) for start in range(len(path) + 1))
        yield next((by_ending[ending] for ending in endings if ending in by_ending), None)


def _arrangement(mesh: Mesh) -> object:
    return list(mesh.devices.flat), [axis for axis in mesh.shape.items() if axis[1] > 1]
