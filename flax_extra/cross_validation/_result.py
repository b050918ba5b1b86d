"""What a cross-validation found."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from flax_extra._internal.checks import is_array
from flax_extra._internal.output import html_table, printable
from flax_extra.cross_validation._features import NumpyArray


@dataclass(frozen=True, eq=False)
class FoldResult:
    """One fold's test.

    Attributes:
        repeat: The repeat, from 0.
        fold: The fold, from 0.
        scores: The scores on the test rows, by name.
        rows: The positions of the test rows.
        predictions: A label or a number for each of them.
        probabilities: `[rows, classes]`, or `None` in regression.
    """

    repeat: int
    fold: int
    scores: Mapping[str, float]
    rows: NumpyArray = field(repr=False)
    predictions: NumpyArray = field(repr=False)
    probabilities: NumpyArray | None = field(repr=False)


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidationResult:
    """The scores and the out-of-fold predictions. It prints as a table.

    Attributes:
        folds: Every fold's result, repeat by repeat.
        classes: The sorted labels, or `None` in regression.
        n_rows: The number of rows in the data.
    """

    folds: Sequence[FoldResult]
    classes: NumpyArray | None
    n_rows: int

    @functools.cached_property
    def scores(self) -> dict[str, NumpyArray]:
        """An array `[repeats, folds]` for each score, followed by the score's own axes."""
        return {name: self._by_fold(name) for name in self.folds[0].scores}

    @functools.cached_property
    def predictions(self) -> NumpyArray:
        """`[repeats, rows]`: for each row, what the model that did not train on it predicts.

        If the splits leave some rows untested, this is a masked array. A row that several folds
        test has the prediction of the last.
        """
        return self._by_row("predictions")

    @functools.cached_property
    def probabilities(self) -> NumpyArray | None:
        """`[repeats, rows, classes]`, laid out as `predictions` is, or `None` in regression."""
        return None if self.classes is None else self._by_row("probabilities")

    def __repr__(self) -> str:
        rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)

    def _repr_html_(self) -> str:
        header, *rows = self._table()
        return html_table(header, rows)

    def _table(self) -> list[list[str]]:
        names = [name for name, score in self.folds[0].scores.items() if not is_array(score)]
        scores = [self._by_fold(name) for name in names]
        rows = [["repeat", "fold", *map(printable, names)]]
        for fold in self.folds:
            numbers = [_number(fold.scores[name]) for name in names]
            rows.append([str(fold.repeat), str(fold.fold), *numbers])
        with np.errstate(invalid="ignore"):  # An infinite score has no deviation.
            rows.append(["mean", "", *(_number(values.mean()) for values in scores)])
            rows.append(["std", "", *(_number(values.std()) for values in scores)])
        return rows

    @property
    def _n_repeats(self) -> int:
        return self.folds[-1].repeat + 1

    def _by_fold(self, name: str) -> NumpyArray:
        scores = [fold.scores[name] for fold in self.folds]
        shape, *others = dict.fromkeys(map(np.shape, scores))
        if others:
            raise ValueError(
                f"the score {name!r} has the shapes {shape} and {others[0]} in two folds: give it "
                "one shape, as scikit-learn's labels= does, or read it from .folds"
            )
        return np.reshape(scores, (self._n_repeats, -1, *shape))

    def _by_row(self, name: str) -> NumpyArray:
        first = getattr(self.folds[0], name)
        empty = np.zeros((self._n_repeats, self.n_rows, *first.shape[1:]), first.dtype)
        table = np.ma.masked_array(empty, mask=True)
        for fold in self.folds:
            table[fold.repeat, fold.rows] = getattr(fold, name)
        return table if table.mask.any() else np.asarray(table)


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"
