"""Runs a learner over every fold."""

import os

from numpy.typing import ArrayLike

from flax_extra._internal.checks import whole_number
from flax_extra.cross_validation._features import Table, as_table, take_rows
from flax_extra.cross_validation._fit import Fold, train_model
from flax_extra.cross_validation._learner import Learner
from flax_extra.cross_validation._numbers_as_text import refuse_numbers_as_text
from flax_extra.cross_validation._problems import pose_problem
from flax_extra.cross_validation._result import CrossValidationResult, FoldResult
from flax_extra.cross_validation._setup import describe_setup
from flax_extra.cross_validation._splits import SplitsArgument, make_splits
from flax_extra.cross_validation._store import FoldStore


def cross_validate(
    learner: Learner,
    x: Table,
    y: Table,
    splits: SplitsArgument = 5,
    *,
    n_repeats: int = 1,
    output_dir: str | os.PathLike[str] | None = None,
    groups: ArrayLike | None = None,
) -> CrossValidationResult:
    """Trains a fresh model on each fold, and tests it on the rows that it has not seen.

    Args:
        learner: The model and how to train it.
        x: An array or a DataFrame, with one row for each example.
        y: A label, a number or a row of numbers for each example, matched by position.
        splits: A number of folds (shuffled by the learner's seed, and stratified for classes),
            a scikit-learn splitter, or `(train, test)` pairs of row positions.
        n_repeats: How often to do it all, with new seeds. A number of folds is dealt anew.
        output_dir: A folder for finished folds. Another call with the same set-up trains only
            the rest, and a call with a changed set-up is refused.
        groups: A group for each row, for splitters such as `GroupKFold`.

    Returns:
        The scores, as `.scores[name][repeat, fold]`, and the out-of-fold predictions.

    Raises:
        FloatingPointError: If training diverges on a fold.

    Examples:
        >>> import flax.linen as nn, numpy as np, optax
        >>> x = np.linspace(-1, 1, 40)[:, None]
        >>> y = np.where(x[:, 0] > 0, "right", "left")
        >>> result = cross_validate(Learner(nn.Dense(2), optax.sgd(1.0)), x, y, splits=2)
        >>> result.scores["accuracy"].shape, result.predictions[0, [0, -1]].tolist()
        ((1, 2), ['left', 'right'])
    """
    if not isinstance(learner, Learner):
        raise ValueError(
            f"learner must be a Learner, but got {type(learner).__name__}: pass Learner(model)"
        )
    n_repeats = whole_number("n_repeats", n_repeats)
    x = as_table(x, preprocess=learner.preprocess)
    refuse_numbers_as_text(x)
    problem, y = pose_problem(learner, y, n_rows=len(x))
    stratify = problem.classes is not None
    plan = make_splits(
        splits, x, y, groups, stratify=stratify, n_repeats=n_repeats, seed=learner.seed
    )
    folds = {Fold(r, f): split for r, repeat in enumerate(plan) for f, split in enumerate(repeat)}

    store = None
    if output_dir is not None:
        store = FoldStore(output_dir, describe_setup(learner, problem, x, y, plan))
    results = []
    for fold, (train_rows, rows) in folds.items():
        outputs = None if store is None else store.read(fold)
        if outputs is None:
            trained = train_model(learner, problem, take_rows(x, train_rows), y[train_rows], fold)
            outputs = trained.outputs(take_rows(x, rows))
            if store is not None:
                store.write(fold, outputs)
        scores = problem.scores(outputs, y[rows])
        results.append(FoldResult(*fold, scores, rows, *problem.predictions(outputs)))
    return CrossValidationResult(results, problem.classes, len(y))
