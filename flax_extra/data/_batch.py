"""Turns batches as people bring them into the one form that the loops use."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

_READY_DTYPES = frozenset(map(np.dtype, ("float32", "int32", "uint8")))


class Batch(NamedTuple):
    """The arguments of the model, and those that the loss gets after the model's outputs."""

    inputs: tuple[Any, ...]
    targets: tuple[Any, ...]

    @property
    def n_rows(self) -> int:
        if self.inputs and getattr(self.inputs[0], "ndim", None):
            return len(self.inputs[0])
        return next(int(leaf.shape[0]) for leaf in jax.tree.leaves(self) if leaf.ndim)

    def map_rows(self, function: Callable[[Any], Any]) -> "Batch":
        """Applies `function` to each array that has rows. Scalars belong to every row."""
        batch: Batch = jax.tree.map(lambda leaf: function(leaf) if leaf.ndim else leaf, self)
        return batch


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
            return Batch((inputs.copy(),), (targets.copy(),))
        batch = Batch(as_arguments(inputs), as_arguments(targets))
        count_rows(*batch)
    except ValueError as error:
        raise ValueError(f"batch {number}: {error}") from None
    return batch


def as_arguments(side: Any) -> tuple[Any, ...]:
    """Returns one side of a batch as a tuple of arguments."""
    if type(side) is np.ndarray:
        return (_for_jax(side),)
    if side is None:
        return ()
    arrays = jax.tree.map(_for_jax, as_arrays(side))
    return tuple(arrays) if type(arrays) in (tuple, list) else (arrays,)


def as_arrays(tree: Any) -> Any:
    """Turns the tensors, frames and lists of numbers in a pytree into arrays."""
    return jax.tree.map(_as_array, tree, is_leaf=_is_list_of_numbers)


def count_rows(inputs: Any, targets: Any) -> int:
    """Returns the length that all the arrays share, or raises."""
    sizes = {leaf.shape[0] for leaf in jax.tree.leaves((inputs, targets)) if leaf.ndim}
    if len(sizes) == 1:
        return int(sizes.pop())
    of_inputs, of_targets = (
        " and ".join(dict.fromkeys(str(len(leaf)) for leaf in jax.tree.leaves(side) if leaf.ndim))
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
