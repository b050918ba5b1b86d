"""Turns batches as people bring them into the one form that the loops use."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from flax_extra._internal.batch import Batch, Unsplit, is_unsplit, row_arrays
from flax_extra.typing import PyTree

_READY_DTYPES = frozenset(map(np.dtype, ("float32", "int32", "uint8")))


def unsplit(tree: PyTree) -> PyTree:
    """Marks arrays in a batch that have no example axis: a graph, boundary points, a shared mask.

    Every device and micro-batch gets all of `tree`, and the model gets it without the mark. It
    may be an argument or stand inside one. A batch with nothing else counts as one example.

    >>> from flax_extra.data import ArrayData
    >>> data = ArrayData((np.ones((4, 2)), unsplit(np.eye(3))), (), batch_size=2)
    >>> len(data)
    2
    """
    return Unsplit(tree)


def check_iterable(data: object) -> None:
    """Raises unless `data` could yield batches."""
    if isinstance(data, Iterable) or hasattr(data, "__getitem__"):
        return
    fix = "call it" if callable(data) else "use a list, a generator, a loader or ArrayData"
    raise ValueError(f"data must yield (inputs, targets) batches, but got {data!r}: {fix}")


def as_batch(raw: Any, number: int) -> Batch:
    """Returns a batch that owns its memory, in JAX's dtypes. `number` names it in errors."""
    try:
        inputs, targets = _sides(raw)
        if _is_ready(inputs) and _is_ready(targets) and len(inputs) == len(targets):
            return Batch(inputs.copy(), targets.copy())
        batch = Batch(as_side(inputs), as_side(targets))
        count_rows(*batch)
    except ValueError as error:
        raise ValueError(f"batch {number}: {error}") from None
    return batch


def as_side(side: PyTree) -> PyTree:
    """Returns one side of a batch in the same structure, with arrays that JAX can take."""
    if type(side) is np.ndarray:
        return _for_jax(side)
    return jax.tree.map(_for_jax, as_arrays(side))


def as_arrays(tree: Any) -> Any:
    """Turns the tensors, frames and lists of numbers in a pytree into arrays."""
    return jax.tree.map(_as_array, tree, is_leaf=_is_list_of_numbers)


def count_rows(inputs: Any, targets: Any) -> int:
    """Returns the length that all the arrays share, or raises."""
    sizes = set(map(len, row_arrays((inputs, targets))))
    if not sizes and any(map(is_unsplit, jax.tree.leaves((inputs, targets), is_leaf=is_unsplit))):
        return 1
    if len(sizes) == 1:
        return int(sizes.pop())
    of_inputs, of_targets = (
        " and ".join(dict.fromkeys(str(len(leaf)) for leaf in row_arrays(side)))
        for side in (inputs, targets)
    )
    found = f"inputs have {of_inputs or 'no'} rows"
    if of_targets:
        found += f" but targets have {of_targets}"
    raise ValueError(f"{found}: axis 0 of every array must have one row for each example")


def _sides(raw: Any) -> tuple[Any, Any]:
    if not isinstance(raw, (tuple, list)):
        raise ValueError(
            f"expected (inputs, targets) but got one {type(raw).__name__}: yield pairs, "
            "with () for no targets, or cut whole arrays into batches with ArrayData"
        )
    if len(raw) not in (1, 2):
        raise ValueError(
            f"expected (inputs, targets) but got {len(raw)} items: "
            "group several inputs or targets, as in ((a, b), y)"
        )
    return raw[0], raw[1] if len(raw) == 2 else ()


def _is_ready(side: Any) -> bool:
    """Spots the usual case quickly, as this runs at every step."""
    return type(side) is np.ndarray and side.dtype in _READY_DTYPES and side.ndim > 0


def _is_list_of_numbers(node: Any) -> bool:
    if type(node) is not list or not node:
        return False
    return all(np.isscalar(item) or _is_list_of_numbers(item) for item in node)


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    if hasattr(leaf, "detach"):  # A torch tensor; NumPy cannot view its bfloat16.
        leaf = leaf.detach().cpu()
        leaf = leaf.float() if "bfloat16" in str(leaf.dtype) else leaf
    array = np.asarray(leaf)
    if array.dtype == object and hasattr(leaf, "to_numpy"):  # A frame of mixed column types.
        try:
            return leaf.to_numpy(dtype=float, na_value=np.nan)
        except (TypeError, ValueError):
            return array
    return array


def _for_jax(array: Any) -> Any:
    if isinstance(array, jax.Array):
        return array
    if array.dtype.kind in "OUSMm":
        raise ValueError(
            f"found values such as {array.flat[0] if array.size else array!r}, "
            "which are not numbers: encode them, or leave them out of the batch"
        )
    # Always a copy: a step runs after its dispatch, by when a loader may have reused its buffer.
    owned = array.astype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")), order="C")
    if owned.itemsize < array.itemsize and array.dtype.kind in "iu" and (owned != array).any():
        raise ValueError(
            f"{array[owned != array].flat[0]} does not fit {owned.dtype}: "
            "renumber the values, or turn on jax_enable_x64"
        )
    return owned
