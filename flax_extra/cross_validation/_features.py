"""Checks the arrays and DataFrames that users give, and reads their columns."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from flax_extra.cross_validation._frames import (
    Column,
    as_frame,
    columns_of,
    is_data_frame,
    is_pandas_frame,
    take_columns,
    unwrapped,
)

NumpyArray: TypeAlias = NDArray[Any]
# The libraries of data frames are optional, so their types cannot be named.
Table: TypeAlias = Any
"""An array, a DataFrame, or whatever converts to one, with a row for each example."""


def as_table(x: Table, *, preprocess: bool, may_miss: bool = False) -> Table:
    """Returns `x` as a DataFrame to encode or as an array of numbers, or says what is wrong."""
    x = as_frame(x)
    if not (preprocess and is_data_frame(x)):
        x = _as_array(x)
    if 0 in x.shape:
        raise ValueError(f"x is empty: it has shape {x.shape}")
    _check_finite(x, may_miss=may_miss or (preprocess and len(x.shape) == 2))
    return x


def plain_array(values: Table) -> NumpyArray:
    """As `np.asarray`, which would unmask what is masked, and not know bfloat16 for a float."""
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        is_numeric = values.dtype.kind in "biuf"
        return np.where(values.mask, np.nan if is_numeric else np.array(None), values.data)
    array = np.asarray(values)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def take_rows(x: Table, rows: NumpyArray) -> Table:
    """Selects rows by position."""
    return x.iloc[rows] if is_pandas_frame(x) else x[rows]


def storable(value: Hashable) -> Hashable:
    """Returns what stands for a category or a column's name in a form that needs no pickle."""
    if isinstance(value, np.number | np.bool):
        value = value.item()
    return value if isinstance(value, str | int | float | None) else (str(value),)


def column_names(x: Table) -> list[Hashable] | None:
    """Returns the names of a DataFrame's columns, or `None` for an array."""
    x = as_frame(x)
    return list(map(storable, x.columns)) if is_data_frame(x) else None


def columns_by_name(x: Table, names: Sequence[Hashable]) -> Table:
    """Returns the columns that `column_names` listed for another DataFrame, in that order."""
    x = as_frame(x)
    given = column_names(x)
    if given is None:
        raise ValueError(
            f"x is a {type(x).__name__}, but the model was fitted on a DataFrame: pass one with "
            f"the columns {_listed(names)}"
        )
    if given == list(names):
        return x
    positions = {name: position for position, name in enumerate(given)}
    if missing := [name for name in names if name not in positions]:
        raise ValueError(
            f"x lacks the column{'s' * (len(missing) > 1)} {_listed(missing)}, which the model "
            "was fitted on: add or rename what is missing (it may hold NaN)"
        )
    counts = Counter(given) | Counter(names)
    if repeated := [name for name in names if counts[name] > 1]:
        raise ValueError(
            f"several columns are named {_listed(repeated[:1])}, so they cannot be matched by "
            "name: pass exactly the columns that the model was fitted on, in their order"
        )
    return take_columns(x, [positions[name] for name in names])


def _listed(names: Sequence[Hashable]) -> str:
    shown = [name[0] if isinstance(name, tuple) else repr(name) for name in names[:20]]
    return ", ".join(shown) + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def categories(column: Column) -> list[Hashable]:
    """Returns the column's values, with `None` for a missing one, or raises if they are lists."""
    values = column.cells()
    for kind in dict.fromkeys(map(type, values)):
        if not issubclass(kind, Hashable):
            raise ValueError(
                f"the column {column.name!r} has cells of type {kind.__name__}: "
                "give each value a column of its own, or pass x as one array"
            )
    return values


def _as_array(x: Table) -> NumpyArray:
    if is_data_frame(x):
        columns = columns_of(x)
        x = np.asarray(unwrapped(x))
        if x.dtype.kind not in "biuf" and all(column.holds != "categories" for column in columns):
            x = np.transpose([column.numbers() for column in columns])
    array = plain_array(x.toarray() if hasattr(x, "toarray") else x)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise ValueError(
            f"x must hold rows of numbers, but has dtype {array.dtype} and shape {array.shape}: "
            "to have categories encoded, pass a DataFrame, with preprocess=True"
        )
    return array[:, None] if array.ndim == 1 else array


def _check_finite(x: Table, *, may_miss: bool) -> None:
    if is_data_frame(x):
        numeric = [column for column in columns_of(x) if column.holds != "categories"]
        parts = [(f"the column {column.name!r}", column.numbers()) for column in numeric]
    else:
        parts = [("x", x)]
    for name, values in parts:
        is_bad = np.isinf(values) if may_miss else ~np.isfinite(values)
        if is_bad.any():
            raise ValueError(
                f"{name} has {values[is_bad][0]} in row {np.argwhere(is_bad)[0, 0]}: replace it; "
                "only NaN is filled in, and only in a table with preprocess=True"
            )
