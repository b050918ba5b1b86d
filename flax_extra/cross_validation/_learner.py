"""A model with the recipe that trains it."""

import os
from dataclasses import dataclass

from flax_extra._internal.output import short_name
from flax_extra.cross_validation._features import Table, as_table, column_names
from flax_extra.cross_validation._fit import train_model
from flax_extra.cross_validation._fitted import FittedLearner, load_fitted
from flax_extra.cross_validation._numbers_as_text import refuse_numbers_as_text
from flax_extra.cross_validation._problems import pose_problem
from flax_extra.cross_validation._recipe import Recipe


@dataclass(frozen=True, eq=False, repr=False)
class Learner(Recipe):
    """An untrained model, and how to train it. It holds no weights.

    Attributes:
        model: A Linen module, or what `flax_extra.nnx.adapt` returns. It gives a logit for each
            class (one is enough for two classes), or a number for each target. An argument or a
            field named `train`, `training`, `is_training`, `deterministic` or
            `use_running_average` is switched between training and prediction.
        optimizer: An optax transformation. By default Adam, at a rate of 0.001.
        n_epochs: The passes over the training rows.
        batch_size: The rows in a batch.
        task: `"classification"` or `"regression"`. By default float targets mean regression.
        loss: A function of `(outputs, targets)` that returns the batch's mean. Classes come as
            indices into the sorted labels, and regression outputs in the targets' shape. By
            default cross-entropy, or the squared error. One output a row is never broadcast
            against the targets, here or in a metric.
        metrics: More such functions by name, for `on_step` and for the scores. One that is
            marked by `whole_set` gets a test fold as NumPy arrays, and gives a score only.
        preprocess: Whether to standardise and encode a DataFrame or a 2-D float array and, under
            the default loss, to standardise regression targets. Integer arrays and images pass
            as they are.
        precision: A `Policy` or a dtype name, for mixed precision.
        on_step: Called with the `Progress` of each step, which names the fold and the repeat.
        seed: Fixes the splits and each fold's weights, batch order and dropout.
    """

    def fit(self, x: Table, y: Table) -> FittedLearner:
        """Fits the preprocessing and trains a fresh model, on all the rows.

        Args:
            x: An array or a DataFrame, with one row for each example.
            y: A label, a number or a row of numbers for each example, matched by position.

        Examples:
            >>> import flax.linen as nn
            >>> import optax
            >>> learner = Learner(nn.Dense(2), optax.sgd(1.0))
            >>> fitted = learner.fit([[-2.0], [-1.0], [1.0], [2.0]], ["no", "no", "yes", "yes"])
            >>> fitted.predict([[3.0], [-3.0]]).tolist()
            ['yes', 'no']
        """
        table = as_table(x, preprocess=self.preprocess)
        refuse_numbers_as_text(table)
        problem, targets = pose_problem(self, y, n_rows=len(table))
        return FittedLearner(train_model(self, problem, table, targets), column_names(x))

    def load(self, folder: str | os.PathLike[str]) -> FittedLearner:
        """Returns a fitted model that was saved, with its weights in this learner's model.

        Args:
            folder: What was given to `FittedLearner.save`.

        Raises:
            ValueError: If the file is damaged, or was saved from another model.
        """
        return load_fitted(self, folder)

    def __repr__(self) -> str:
        settings = f"n_epochs={self.n_epochs}, batch_size={self.batch_size}, seed={self.seed}"
        return f"Learner({short_name(self.model)}, {settings})"
