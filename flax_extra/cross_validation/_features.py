"""Turns rows into a model's inputs, with what was learned from the training rows alone."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Encoder = Callable[[Any], Array]

# A column of identifiers would otherwise become a square matrix.
_MAX_CATEGORIES = 1000
_NUMBERS_AS_OBJECTS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean"}


def is_frame(x: object) -> bool:
    """Whether `x` is a pandas DataFrame, without importing pandas."""
    return isinstance(x, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def as_table(x: Any, *, preprocess: bool) -> Any:
    """Returns `x` as a DataFrame to encode or as an array of numbers, or says what is wrong."""
    if hasattr(x, "to_frame"):
        x = x.to_frame()
    if not (preprocess and is_frame(x)):
        x = _as_array(x)
    if 0 in x.shape:
        raise ValueError(f"x is empty: it has shape {x.shape}")
    _check_finite(x, may_miss=preprocess and (is_frame(x) or x.ndim == 2))
    return x


def plain_array(values: Any) -> Array:
    """As `np.asarray`, which would unmask what is masked, and not know bfloat16 for a float."""
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        is_numeric = values.dtype.kind in "biuf"
        return np.where(values.mask, np.nan if is_numeric else np.array(None), values.data)
    array = np.asarray(values)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def take(x: Any, rows: Array) -> Any:
    """Selects rows by position."""
    return x.iloc[rows] if is_frame(x) else x[rows]


def fit_encoder(x: Any, *, preprocess: bool) -> Encoder:
    """Learns from the rows `x` of a table how to encode any of its rows."""
    if is_frame(x):
        return _fit_frame(x)
    if preprocess and x.ndim == 2 and x.dtype.kind == "f":
        return Scaler.fit(x)
    return np.asarray


@dataclass(frozen=True)
class Scaler:
    """Standardises each column. A missing value becomes the mean."""

    mean: Array
    deviation: Array

    @classmethod
    def fit(cls, values: Array) -> Self:
        values = np.asarray(values, np.float64)
        known = ~np.isnan(values)
        n_known = np.maximum(known.sum(axis=0), 1)
        mean = values.sum(axis=0, where=known) / n_known
        deviation = np.sqrt(np.square(values - mean).sum(axis=0, where=known) / n_known)
        # Rounding leaves a constant column a tiny deviation, which must not be divided by.
        varies = np.fmax.reduce(values) > np.fmin.reduce(values)
        return cls(mean, np.where(varies & (deviation > 0), deviation, 1.0))

    def __call__(self, values: Array) -> Array:
        scaled = (values - self.mean) / self.deviation
        return np.where(np.isnan(scaled), 0, scaled).astype(np.float32)


@dataclass(frozen=True)
class _OneHot:
    """A slot for each category, and the last for a missing value. An unseen one is all zeros."""

    slots: dict[Any, int]
    width: int

    @classmethod
    def fit(cls, column: Any) -> Self:
        counts = Counter(_categories(column))
        # A categorical dtype declares its width, which keeps one compiled step for all folds.
        declared = list(getattr(column.dtype, "categories", []))
        if not 0 < len(declared) <= _MAX_CATEGORIES:
            commonest = [value for value, _ in counts.most_common() if value is not None]
            declared = sorted(commonest[:_MAX_CATEGORIES], key=repr)
        slots = {value: slot for slot, value in enumerate([*declared, None]) if value in counts}
        return cls(slots, len(declared) + 1)

    def __call__(self, column: Any) -> Array:
        slots = np.array([self.slots.get(value, -1) for value in _categories(column)])
        return np.asarray(slots[:, None] == np.arange(self.width), np.float32)


def _fit_frame(frame: Any) -> Encoder:
    encoders = [_fit_column(column) for _, column in frame.items()]

    def encode(rows: Any) -> Array:
        pairs = zip(encoders, rows.items(), strict=True)
        return np.column_stack([encoder(column) for encoder, (_, column) in pairs])

    return encode


def _fit_column(column: Any) -> Encoder:
    if not _holds_numbers(column):
        return _OneHot.fit(column)
    scaler = Scaler.fit(_numbers(column))
    return lambda rows: scaler(_numbers(rows))


def _holds_numbers(column: Any) -> bool:
    if column.dtype == object:
        return sys.modules["pandas"].api.types.infer_dtype(column) in _NUMBERS_AS_OBJECTS
    return column.dtype.kind in "biufmM"


def _numbers(column: Any) -> Array:
    if column.dtype.kind == "M":
        column = column - sys.modules["pandas"].Timestamp(0, tz=column.dt.tz)
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    try:
        return np.asarray(column.to_numpy(dtype=np.float64, na_value=np.nan))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"the column {column.name!r} mixes numbers with other values ({error}): "
            "give it a numeric or a categorical dtype"
        ) from None


def _categories(column: Any) -> list[Any]:
    values = column.tolist()
    for kind in dict.fromkeys(map(type, values)):
        if not issubclass(kind, Hashable):
            raise ValueError(
                f"the column {column.name!r} has cells of type {kind.__name__}: "
                "give each value a column of its own, or pass x as one array"
            )
    pairs = zip(values, column.isna().tolist(), strict=True)
    return [None if is_missing else value for value, is_missing in pairs]


def _as_array(x: Any) -> Array:
    if is_frame(x) and all(_holds_numbers(column) for _, column in x.items()):
        is_plain = x.to_numpy().dtype.kind in "biuf"
        x = x.to_numpy() if is_plain else np.transpose([_numbers(c) for _, c in x.items()])
    array = plain_array(x.toarray() if hasattr(x, "toarray") else x)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise ValueError(
            f"x must hold rows of numbers, but has dtype {array.dtype} and shape {array.shape}: "
            "to have categories encoded, pass a DataFrame, with preprocess=True"
        )
    return array[:, None] if array.ndim == 1 else array


def _check_finite(x: Any, *, may_miss: bool) -> None:
    if is_frame(x):
        parts = [(f"the column {n!r}", _numbers(c)) for n, c in x.items() if _holds_numbers(c)]
    else:
        parts = [("x", x)]
    for name, values in parts:
        is_bad = np.isinf(values) if may_miss else ~np.isfinite(values)
        if is_bad.any():
            raise ValueError(
                f"{name} has {values[is_bad][0]} in row {np.argwhere(is_bad)[0, 0]}: replace it; "
                "only NaN is filled in, and only in a table with preprocess=True"
            )
