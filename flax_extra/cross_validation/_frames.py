"""Reads the columns of a data frame: pandas' directly, and any other library's through narwhals.

narwhals refuses or hides some of what pandas allows: repeated names, intervals, sparse columns and
columns of Python objects.
"""

import sys
from collections.abc import Hashable, Sequence
from typing import Any, Literal, TypeAlias

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

# The libraries are optional, so their types cannot be named.
Frame: TypeAlias = Any
Content: TypeAlias = Literal["numbers", "dates", "durations", "categories"]

_NUMBERS_AS_OBJECTS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean"}
_CONTENT_BY_KIND: dict[str, Content] = {
    **dict.fromkeys("biuf", "numbers"),
    "M": "dates",
    "m": "durations",
}


class _PandasColumn:
    def __init__(self, series: Any) -> None:
        self._series = series
        self.name = series.name
        self.dtype = series.dtype
        self.is_categorical = hasattr(series.dtype, "categories")
        self.declared = list(series.dtype.categories) if self.is_categorical else []
        self.holds: Content = _CONTENT_BY_KIND.get(series.dtype.kind, "categories")
        infer_dtype = sys.modules["pandas"].api.types.infer_dtype
        if series.dtype == object and infer_dtype(series) in _NUMBERS_AS_OBJECTS:
            self.holds = "numbers"

    def numbers(self) -> NDArray[np.float64]:
        """Returns floats, with dates and durations in seconds, and NaN for a missing value."""
        series = self._series
        if self.holds == "dates":
            series = series - sys.modules["pandas"].Timestamp(0, tz=series.dt.tz)
        if self.holds in ("dates", "durations"):
            series = series.dt.total_seconds()
        return np.asarray(series.to_numpy(dtype=np.float64, na_value=np.nan))

    def cells(self) -> list[Hashable]:
        """Returns the values, with `None` for a missing one."""
        pairs = zip(self._series.tolist(), self._series.isna().tolist(), strict=True)
        return [None if is_missing else value for value, is_missing in pairs]


class _NarwhalsColumn:
    def __init__(self, series: nw.Series[Any]) -> None:
        self._series = series
        self.name = series.name
        self.dtype = series.dtype
        self.is_categorical = isinstance(self.dtype, nw.Categorical | nw.Enum)
        # Polars' other categorical type shares its list with every column in the process.
        self.declared = list(self.dtype.categories) if isinstance(self.dtype, nw.Enum) else []
        self.holds: Content = "categories"
        if self.dtype.is_numeric() or self.dtype == nw.Boolean:
            self.holds = "numbers"
        elif isinstance(self.dtype, nw.Date | nw.Datetime):
            self.holds = "dates"
        elif isinstance(self.dtype, nw.Duration):
            self.holds = "durations"

    def numbers(self) -> NDArray[np.float64]:
        """Returns floats, with dates and durations in seconds, and NaN for a missing value."""
        if self.holds == "categories":
            return np.array(self.cells(), np.float64)
        values = self._series.to_numpy()
        if self.holds == "dates":
            values = values - np.datetime64(0, "s")
        if self.holds != "numbers":
            values = values / np.timedelta64(1, "s")
        return np.asarray(values, np.float64)

    def cells(self) -> list[Hashable]:
        """Returns the values, with `None` for a missing one."""
        values = self._series.to_list()
        return [None if isinstance(value, float) and np.isnan(value) else value for value in values]


Column: TypeAlias = _PandasColumn | _NarwhalsColumn


def is_pandas_frame(x: object) -> bool:
    """Whether `x` is a pandas DataFrame, without importing pandas."""
    return isinstance(x, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def is_data_frame(x: object) -> bool:
    """Whether `as_frame` found a frame in what it returned."""
    return is_pandas_frame(x) or isinstance(x, nw.DataFrame)


def as_frame(x: Any) -> Any:
    """Returns a frame or a series as a frame that this module reads, and anything else as it is."""
    if is_data_frame(x):
        return x
    if hasattr(x, "to_frame"):
        x = x.to_frame()
    if is_pandas_frame(x):
        return x
    if hasattr(x, "__arrow_c_stream__") and hasattr(x, "column_names"):  # A record batch too.
        return nw.from_arrow(x, backend="pyarrow")
    return nw.from_native(x, eager_only=True, pass_through=True)


def unwrapped(x: Any) -> Any:
    """Returns a frame as its own library has it, and anything else as it is."""
    return nw.to_native(x, pass_through=True)


def columns_of(frame: Frame) -> list[Column]:
    if is_pandas_frame(frame):
        return [_PandasColumn(series) for _, series in frame.items()]
    return [_NarwhalsColumn(series) for series in frame.iter_columns()]


def take_columns(frame: Frame, positions: Sequence[int]) -> Frame:
    return frame.iloc[:, positions] if is_pandas_frame(frame) else frame[:, positions]
