"""Which rows each fold trains and tests on."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from flax_extra._internal.checks import whole_number
from flax_extra.cross_validation._features import NumpyArray, Table
from flax_extra.cross_validation._frames import unwrapped

_Pair: TypeAlias = tuple[ArrayLike, ArrayLike]


@runtime_checkable
class Splitter(Protocol):
    """One of scikit-learn's splitters, or anything like them."""

    def split(self, x: Table, y: NumpyArray, groups: ArrayLike = ..., /) -> Iterable[_Pair]:
        """Yields the training rows and the test rows of each fold."""


SplitsArgument: TypeAlias = int | Splitter | Iterable[_Pair]


class FoldRows(NamedTuple):
    train: NumpyArray
    test: NumpyArray


def random_state(*seeds: int) -> np.random.RandomState:
    """Unlike a `Generator`, this draws the same numbers in every NumPy release."""
    return np.random.RandomState(np.random.MT19937(seeds))


def make_splits(
    splits: SplitsArgument,
    x: Table,
    y: NumpyArray,
    groups: ArrayLike | None,
    *,
    stratify: bool,
    n_repeats: int,
    seed: int,
) -> list[list[FoldRows]]:
    """Returns the splits as `[repeat][fold]`."""
    if isinstance(splits, Splitter) and not isinstance(splits, str):
        rounds = [_from_splitter(splits, unwrapped(x), y, groups) for _ in range(n_repeats)]
        return [repeat for repeats in rounds for repeat in repeats]
    if groups is not None:
        raise ValueError("groups needs a splitter that uses them: pass splits=GroupKFold(...)")
    if isinstance(splits, Iterable) and not isinstance(splits, str):
        return [_checked(splits, len(y))] * n_repeats
    n_folds = whole_number("splits", splits, minimum=2)
    if n_folds > len(y):
        raise ValueError(f"splits is {n_folds}, but there are only {len(y)} rows: lower it")
    strata = y if stratify else np.zeros(len(y))
    return [_deal(strata, n_folds, random_state(seed, repeat)) for repeat in range(n_repeats)]


def _deal(strata: NumpyArray, n_folds: int, random: np.random.RandomState) -> list[FoldRows]:
    """Deals the rows out like cards, class by class, so that every fold gets its share of each."""
    order = random.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    folds = np.argsort(order) % n_folds
    return [
        FoldRows(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(n_folds)
    ]


def _from_splitter(
    splitter: Splitter, x: Table, y: NumpyArray, groups: ArrayLike | None
) -> list[list[FoldRows]]:
    pairs = splitter.split(x, y) if groups is None else splitter.split(x, y, groups)
    splits = _checked(pairs, len(y))
    # RepeatedKFold and its kin yield their repeats one after another.
    n_folds = len(splits) // getattr(splitter, "n_repeats", 1)
    return [splits[start : start + n_folds] for start in range(0, len(splits), n_folds)]


def _checked(pairs: Iterable[_Pair], n_rows: int) -> list[FoldRows]:
    splits = [_split(f"split {index}", pair, n_rows) for index, pair in enumerate(pairs)]
    if not splits:
        raise ValueError("splits is empty: give at least one (train, test) pair of row indices")
    return splits


def _split(name: str, pair: _Pair, n_rows: int) -> FoldRows:
    try:
        train, test = pair
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a (train, test) pair of row indices") from None
    split = FoldRows(
        _rows(f"the training rows of {name}", train, n_rows),
        _rows(f"the test rows of {name}", test, n_rows),
    )
    if (shared := np.intersect1d(*split)).size:
        raise ValueError(f"{name} both trains and tests on row {shared[0]}: keep the two apart")
    return split


def _rows(name: str, indices: ArrayLike, n_rows: int) -> NumpyArray:
    rows = np.asarray(indices)
    if rows.dtype == bool and rows.shape == (n_rows,):
        rows = np.flatnonzero(rows)
    if rows.size == 0:
        raise ValueError(f"{name} are empty: give at least one")
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must be a list of integers or a mask of {n_rows} booleans, "
            f"but have dtype {rows.dtype} and shape {rows.shape}"
        )
    if (outside := rows[(rows < 0) | (rows >= n_rows)]).size:
        raise ValueError(f"{name} must be from 0 to {n_rows - 1}, but include {outside[0]}")
    return rows.astype(np.int64)
