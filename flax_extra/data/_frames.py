"""Turns a frame into one array, unless that would change a column's values."""

from collections.abc import Iterator
from numbers import Integral, Number

import jax
import numpy as np
from numpy.typing import NDArray

from flax_extra.typing import PyTree


def is_table(leaf: object) -> bool:
    """Whether `leaf` is a table with named columns, or one column of pandas."""
    return hasattr(leaf, "columns") or (hasattr(leaf, "to_numpy") and hasattr(leaf, "isna"))


def is_text_column(leaf: PyTree) -> bool:
    """Whether `leaf` is one column of pandas that holds something other than numbers."""
    if not is_table(leaf) or hasattr(leaf, "columns"):
        return False
    return _first_non_number(np.asarray(leaf.dropna())) is not None


def frame_values(frame: PyTree) -> NDArray[np.generic]:
    """Returns the values as numbers, or raises an error that names the column at fault."""
    array = np.asarray(frame)
    is_pandas = hasattr(frame, "isna")
    if is_pandas and array.dtype.kind in "biu":
        return array
    is_float = array.dtype.kind in "fc"
    dtype = jax.dtypes.canonicalize_dtype(array.dtype if is_float else float)
    exact_below = 2 ** (np.finfo(dtype).nmant + 1)
    if is_pandas and is_float and not (abs(array) >= exact_below).any():
        return array
    for name, values in _columns(frame):
        _check_numbers(name, values)
        if array.dtype.kind not in "biu":
            _check_exact(name, values, dtype)
    if array.dtype != object:
        return array
    return np.asarray(frame.to_numpy(dtype=float, na_value=np.nan) if is_pandas else array, float)


def _columns(frame: PyTree) -> Iterator[tuple[object, NDArray[np.generic]]]:
    """Yields each column's name, and its values without the missing ones."""
    if not hasattr(frame, "isna"):  # Arrow's or Polars's.
        for name in getattr(frame, "column_names", frame.columns):
            yield name, np.asarray(frame[name])
        return
    columns = frame.items() if frame.ndim == 2 else [(getattr(frame, "name", None), frame)]
    for name, column in columns:
        yield name, np.asarray(column.dropna())


def _check_numbers(name: object, values: NDArray[np.generic]) -> None:
    if (value := _first_non_number(values)) is not None:
        raise ValueError(
            f"the column {name!r} has values such as {str(value)!r}, which are not numbers "
            f"but of type {type(value).__name__}: encode the column, or leave it out"
        )


def _first_non_number(values: NDArray[np.generic]) -> object:
    if values.dtype.kind in "biufc":
        return None
    is_mixed = values.dtype == object
    return next((x for x in values if not (is_mixed and isinstance(x, Number | np.bool_))), None)


def _check_exact(name: object, values: NDArray[np.generic], dtype: np.dtype[np.floating]) -> None:
    if values.dtype == object:
        integers = [int(value) for value in values if isinstance(value, Integral)]
    elif values.dtype.kind in "iu":
        integers = values[abs(values.astype(float)) >= 2 ** np.finfo(dtype).nmant].tolist()
    else:
        return
    for value in integers:
        if (rounded := dtype.type(value).real.item()) != value:
            raise ValueError(
                f"the column {name!r} holds the integer {value}, which would become "
                f"{rounded:.0f} in one {dtype} array with the rest: pass the column as an integer "
                f"array of its own, or convert it with astype({str(dtype)!r}) if rounding is fine"
            )
