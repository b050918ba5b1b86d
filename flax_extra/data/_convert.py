"""Turns batches as people bring them into the one form that the loops use."""

import dataclasses
from collections.abc import Iterable, Mapping

import jax
import numpy as np
from jax.tree_util import keystr

from flax_extra._internal.batch import Batch, Keywords, Unsplit, is_unsplit, row_arrays
from flax_extra._internal.checks import is_array
from flax_extra.data._frames import frame_values, is_table, is_text_column
from flax_extra.data._mappings import Split
from flax_extra.typing import PyTree

_READY_DTYPES = frozenset(map(np.dtype, ("float32", "int32", "uint8")))
_MOST_NAMES = 4
_PAD = "an array cannot be ragged, so pad the examples to one length and stack them"


def unsplit(tree: PyTree) -> PyTree:
    """Marks arrays in a batch that have no example axis: a graph, boundary points, a shared mask.

    Every device and micro-batch gets all of `tree`, and the model gets it without the mark. It
    may be an argument or stand inside one. A batch with nothing else counts as one example.
    With several processes, each must give the same values.

    Examples:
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


def as_batch(
    raw: PyTree, number: int, may_change: bool = True, split: Split | None = None
) -> Batch:
    """Returns a batch in JAX's dtypes. `number` names it in errors.

    It owns its memory if the arrays `may_change` before the step has read them.
    """
    try:
        if split is not None:
            raw = split(raw)
        inputs, targets = raw if type(raw) is tuple and len(raw) == 2 else _sides(raw)
        # The usual case comes at every step, so it makes no Python call.
        is_plain = type(inputs) is type(targets) is np.ndarray and inputs.ndim and targets.ndim
        if is_plain and len(inputs) == len(targets) != 0:
            if inputs.dtype not in _READY_DTYPES or targets.dtype not in _READY_DTYPES:
                inputs = _for_jax(inputs)
                targets = _for_jax(targets)
            elif may_change:
                inputs = inputs.copy()
                targets = targets.copy()
            return tuple.__new__(Batch, (inputs, targets))
        batch = Batch(as_side(inputs), as_side(targets))
        n_rows = count_rows(*batch)
    except ValueError as error:
        raise ValueError(f"batch {number}: {error}") from None
    if not n_rows and jax.process_count() == 1:  # One process's share of a batch may be empty.
        raise ValueError(f"batch {number} is empty: its arrays have 0 rows; leave it out")
    return batch


def as_side(side: PyTree) -> PyTree:
    """Returns one side of a batch in the same structure, with arrays that JAX can take."""
    if type(side) is np.ndarray:
        return _for_jax(side)
    if isinstance(side, Keywords):
        return Keywords({key: _as_entry(key, value) for key, value in side.items()})
    return jax.tree.map(_for_jax, as_arrays(side))


def as_arrays(tree: PyTree, *, keep_text: bool = False) -> PyTree:
    """Turns the tensors, frames and lists of numbers in a pytree into arrays.

    `keep_text` lets a lone column of text or dates through, for the user's own code to encode.
    """

    def convert(leaf: PyTree) -> PyTree:
        return np.asarray(leaf) if keep_text and is_text_column(leaf) else _as_array(leaf)

    return jax.tree.map(convert, tree, is_leaf=_is_list_of_numbers)


def count_rows(inputs: PyTree, targets: PyTree) -> int:
    """Returns the length that all the arrays share, or raises."""
    arrays = row_arrays((inputs, targets))
    sizes = set(map(len, arrays))
    if len(sizes) > 1 and any(map(is_global, arrays)):  # The rest are this process's share.
        sizes = {len(array) for array in arrays if not is_global(array)}
    if len(sizes) == 1:
        return sizes.pop()
    if arrays:
        lists = [side for side in (inputs, targets) if type(side) is list]
        is_ragged = any(len(set(map(len, row_arrays(side)))) > 1 for side in lists)
        hint = f". A list is several arguments. If it holds examples: {_PAD}" if is_ragged else ""
        raise ValueError(
            f"{_describe_lengths(inputs, targets)}: axis 0 of every array must have one row for "
            "each example. Wrap what has no example axis, such as a graph or a shared mask, in "
            f"flax_extra.data.unsplit(...){hint}"
        )
    if any(map(is_unsplit, jax.tree.leaves((inputs, targets), is_leaf=is_unsplit))):
        return 1
    raise ValueError(
        "inputs have no rows: axis 0 of every array must have one row for each example"
    )


def is_global(leaf: PyTree) -> bool:
    """Whether `leaf` is one array that spans the devices of several processes."""
    return type(leaf) is not np.ndarray and not getattr(leaf, "is_fully_addressable", True)


def _as_entry(key: str, value: PyTree) -> PyTree:
    try:
        return as_side(value)
    except ValueError as error:
        raise ValueError(f"in {key!r}, {error}") from None


def _sides(raw: PyTree) -> tuple[PyTree, PyTree]:
    if not isinstance(raw, (tuple, list)):
        fix = "yield pairs, with () for no targets, or cut whole arrays into batches with ArrayData"
        if isinstance(raw, Mapping):
            fix = (
                f"give the task targets=, with one of the keys {list(raw)}, or yield (batch, ()) "
                "to give the model all of it"
            )
        raise ValueError(f"expected (inputs, targets) but got one {type(raw).__name__}: {fix}")
    if len(raw) not in (1, 2):
        raise ValueError(
            f"expected (inputs, targets) but got {len(raw)} items: "
            "group several inputs or targets, as in ((a, b), y)"
        )
    return raw[0], raw[1] if len(raw) == 2 else ()


def _describe_lengths(inputs: PyTree, targets: PyTree) -> str:
    """Says which arrays have which length, as in "inputs.nodes has 5 rows but targets have 2"."""
    names: dict[int, list[str]] = {}
    for side, tree in ("inputs", inputs), ("targets", targets):
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_unsplit):
            if row_arrays(leaf):
                names.setdefault(len(leaf), []).append(side + keystr(path))
    clauses = []
    for length, group in names.items():
        verb = "have" if len(group) > 1 or group[0] in ("inputs", "targets") else "has"
        more = f" and {len(group) - _MOST_NAMES} more" if len(group) > _MOST_NAMES else ""
        clauses.append(f"{', '.join(group[:_MOST_NAMES])}{more} {verb} {length}")
    fields = f"{clauses[0]} rows but {' and '.join(clauses[1:])}"
    if len(of_inputs := dict.fromkeys(str(len(array)) for array in row_arrays(inputs))) > 1:
        return f"inputs have {' and '.join(of_inputs)} rows ({fields})"
    return fields


def _is_list_of_numbers(node: PyTree) -> bool:
    if type(node) is not list or not node:
        return False
    return all(np.isscalar(item) or _is_list_of_numbers(item) for item in node)


def _as_array(leaf: PyTree) -> PyTree:
    if type(leaf) is np.ndarray or isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, Mapping):  # One that JAX does not know, such as a tokenizer's output.
        return as_arrays(dict(leaf))
    if isinstance(leaf, np.ma.MaskedArray) and leaf.dtype.names is None and leaf.mask.any():
        raise ValueError(
            f"found a masked array that hides {leaf.mask.sum()} of its {leaf.size} values, which "
            "would be used as data, since JAX has no masks: pass array.filled(0), and "
            "~np.ma.getmaskarray(array) as an array of its own"
        )
    if is_table(leaf):
        return frame_values(leaf)
    if hasattr(leaf, "detach"):  # A torch tensor; NumPy cannot view its bfloat16.
        leaf = leaf.detach().cpu()
        leaf = leaf.float() if "bfloat16" in str(leaf.dtype) else leaf
    try:
        array = np.asarray(leaf)
    except ValueError:
        _refuse_ragged(list(leaf))
        raise
    if array.dtype == object and dataclasses.is_dataclass(leaf):
        raise ValueError(
            f"found a {type(leaf).__name__}, a dataclass that JAX cannot look into: decorate its "
            "class with @jax.tree_util.register_dataclass, or use a dict or a NamedTuple"
        )
    return array


def _refuse_ragged(rows: list[PyTree]) -> None:
    lengths = {len(row) for row in rows if isinstance(row, list | tuple) or is_array(row)}
    if len(lengths) > 1:
        raise ValueError(f"found rows of {min(lengths)} to {max(lengths)} values: {_PAD}")


def _for_jax(array: PyTree) -> PyTree:
    if isinstance(array, jax.Array):
        return array
    if array.dtype.kind in "OUSMm":
        _refuse_ragged(list(array.flat))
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
