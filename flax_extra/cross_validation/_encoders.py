"""Turns rows into a model's inputs, with what was learned from the training rows alone."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from flax_extra.cross_validation._features import NumpyArray, Table, categories, storable
from flax_extra.cross_validation._frames import Column, Content, columns_of, is_data_frame
from flax_extra.typing import PyTree

# A column of identifiers would otherwise become a square matrix.
_MAX_CATEGORIES = 1000


@dataclass(frozen=True)
class Scaler:
    """Standardises each column. A missing value becomes the mean."""

    mean: NumpyArray
    deviation: NumpyArray

    @classmethod
    def fit(cls, values: NumpyArray) -> Self:
        values = np.asarray(values, np.float64)
        known = ~np.isnan(values)
        n_known = np.maximum(known.sum(axis=0), 1)
        mean = values.sum(axis=0, where=known) / n_known
        deviation = np.sqrt(np.square(values - mean).sum(axis=0, where=known) / n_known)
        # Rounding leaves a constant column a tiny deviation, which must not be divided by.
        varies = np.fmax.reduce(values) > np.fmin.reduce(values)
        return cls(mean, np.where(varies & (deviation > 0), deviation, 1.0))

    def __call__(self, values: NumpyArray) -> NumpyArray:
        scaled = (values - self.mean) / self.deviation
        return np.where(np.isnan(scaled), 0, scaled).astype(np.float32)


@dataclass(frozen=True)
class _Scaled:
    """A column of numbers, dates or durations, which takes one input."""

    holds: Content
    scaler: Scaler
    width = 1

    @classmethod
    def fit(cls, column: Column) -> Self:
        return cls(column.holds, Scaler.fit(column.numbers()))

    def __call__(self, column: Column) -> NumpyArray:
        if column.holds != self.holds and _is_all_missing(column):  # It may then have any dtype.
            return np.zeros(len(column.cells()), np.float32)
        try:
            return self.scaler(column.numbers())
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"the column {column.name!r} mixes numbers with other values ({error}): "
                "give it a numeric or a categorical dtype"
            ) from None

    def mismatch(self, column: Column) -> str | None:
        """Says what the column held in training, if it now holds something else."""
        # Numbers may come as text, or with a categorical dtype.
        holds = "numbers" if column.holds == "categories" else column.holds
        return None if holds == self.holds or _is_all_missing(column) else self.holds


@dataclass(frozen=True)
class _OneHot:
    """A slot for each category, and the last for a missing value. An unseen one is all zeros."""

    slots: Mapping[Hashable, int]
    width: int

    @classmethod
    def fit(cls, column: Column) -> Self:
        counts = Counter(categories(column))
        # A categorical dtype declares its width, which keeps one compiled step for all folds.
        declared = column.declared
        if not 0 < len(declared) <= _MAX_CATEGORIES:
            commonest = [value for value, _ in counts.most_common() if value is not None]
            declared = sorted(commonest[:_MAX_CATEGORIES], key=repr)
        slots = {storable(v): slot for slot, v in enumerate([*declared, None]) if v in counts}
        return cls(slots, len(declared) + 1)

    def __call__(self, column: Column) -> NumpyArray:
        """Returns each row's slot, or -1."""
        values = categories(column)
        slots = {value: self.slots.get(storable(value), -1) for value in set(values)}
        return np.array([slots[value] for value in values], np.int16)

    def mismatch(self, column: Column) -> str | None:
        """Says what the column held in training, if it now holds something else."""
        known = {_kind(value): value for value in self.slots if value is not None}
        given = {_kind(storable(value)) for value in set(categories(column)) - {None}}
        if known and given and given.isdisjoint(known):
            return f"categories that are {' or '.join(known)}"
        return None


class EncodedFrame:
    """A DataFrame as inputs. One-hot columns are expanded only for the rows that are taken."""

    def __init__(self, encoders: Sequence[_Scaled | _OneHot], frame: Table) -> None:
        widths = np.array([encoder.width for encoder in encoders])
        starts = np.cumsum(widths) - widths
        is_hot = np.array([isinstance(encoder, _OneHot) for encoder in encoders])
        self._width = int(widths.sum())
        self._scaled_at = starts[~is_hot]
        self._hot_at = starts[is_hot]
        self._scaled = np.empty((len(frame), len(self._scaled_at)), np.float32)
        self._slots = np.empty((len(frame), len(self._hot_at)), np.int16)
        columns = columns_of(frame)
        for table, positions in (self._scaled, ~is_hot), (self._slots, is_hot):
            for index, position in enumerate(np.flatnonzero(positions).tolist()):
                table[:, index] = encoders[position](columns[position])

    def __len__(self) -> int:
        return len(self._scaled)

    def __getitem__(self, rows: NumpyArray | slice) -> NumpyArray:
        slots = self._slots[rows]
        inputs = np.zeros((len(slots), self._width), np.float32)
        inputs[:, self._scaled_at] = self._scaled[rows]
        row, column = np.nonzero(slots >= 0)
        inputs[row, self._hot_at[column] + slots[row, column]] = 1
        return inputs


Inputs = NumpyArray | EncodedFrame


@dataclass(frozen=True)
class Encoder:
    """Encodes any rows of a table as the training rows were.

    Attributes:
        row_shape: The shape of the model's input for one row.
        dtype: The type of that input.
        scaler: Standardises a 2-D float array.
        columns: Encode the columns of a DataFrame. With neither, rows pass as they are.
    """

    row_shape: tuple[int, ...]
    dtype: str
    scaler: Scaler | None = None
    columns: Sequence[_Scaled | _OneHot] = ()

    @classmethod
    def fit(cls, x: Table, *, preprocess: bool) -> Self:
        if is_data_frame(x):
            columns = [_fit_column(column) for column in columns_of(x)]
            return cls((sum(column.width for column in columns),), "float32", columns=columns)
        if preprocess and x.ndim == 2 and x.dtype.kind == "f":
            return cls(x.shape[1:], "float32", Scaler.fit(x))
        return cls(x.shape[1:], x.dtype.name)

    def __call__(self, x: Table) -> Inputs:
        if self.columns:
            return EncodedFrame(self.columns, x)
        return np.asarray(x) if self.scaler is None else self.scaler(x)

    def conform(self, x: Table) -> Table:
        """Returns new rows in the form of the training rows, or raises if they are of another."""
        if self.columns:
            for encoder, column in zip(self.columns, columns_of(x), strict=True):
                if (held := encoder.mismatch(column)) is not None:
                    example = next(cell for cell in column.cells() if cell is not None)
                    raise ValueError(
                        f"the column {column.name!r} held {held} in training, but now has the "
                        f"dtype {column.dtype}, with values such as {example!r}: convert it"
                    )
            return x
        # A sequence or an image may have another size, but a float table must have its columns.
        is_table = len(self.row_shape) == 1 and np.dtype(self.dtype).kind == "f"
        if x.ndim != 1 + len(self.row_shape) or (is_table and x.shape[1:] != self.row_shape):
            raise ValueError(
                f"x has rows of shape {x.shape[1:]}, but the model was fitted on rows of shape "
                f"{self.row_shape}: pass a batch of such rows, or row[None] for a single one"
            )
        if self.scaler is not None:
            return x
        # A model may treat types differently, as one that scales uint8 pixels does.
        with np.errstate(invalid="ignore", over="ignore"):
            cast = x.astype(self.dtype, copy=False)
        return cast if cast is x or np.array_equal(cast, x) else x

    def sample(self, n_rows: int, magnitude: int = 1) -> NumpyArray:
        """Returns made-up inputs, the same in every process."""
        shape = (n_rows, *self.row_shape)
        fractions = np.arange(math.prod(shape)).reshape(shape) * 0.618 % 1
        if np.dtype(self.dtype).kind == "f":
            return np.asarray(magnitude * (4 * fractions - 2), self.dtype)
        whole: NumpyArray = np.round(magnitude * fractions).astype(self.dtype)
        return whole

    @classmethod
    def from_dict(cls, fields: PyTree) -> Self:
        """Undoes `dataclasses.asdict`."""
        columns = [
            _OneHot(**part) if "slots" in part else _Scaled(part["holds"], Scaler(**part["scaler"]))
            for part in fields["columns"]
        ]
        scaler = fields["scaler"] and Scaler(**fields["scaler"])
        return cls(fields["row_shape"], fields["dtype"], scaler, columns)


def _fit_column(column: Column) -> _Scaled | _OneHot:
    return _OneHot.fit(column) if column.holds == "categories" else _Scaled.fit(column)


def _is_all_missing(column: Column) -> bool:
    return all(cell is None for cell in column.cells())


def _kind(value: Hashable) -> str:
    if isinstance(value, tuple):
        return "objects, such as dates or intervals"
    return "text" if isinstance(value, str) else "numbers"
