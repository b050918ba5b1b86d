"""A model with the recipe that trains it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import optax

from flax_extra._internal.checks import check_optimizer, one_of, whole_number
from flax_extra._internal.output import short_name
from flax_extra.cross_validation._features import Table
from flax_extra.cross_validation._fitted import FittedLearner, fit, load
from flax_extra.precision import Policy, as_policy
from flax_extra.state import Progress
from flax_extra.step import check_metrics, is_objective, modes
from flax_extra.typing import Loss, Metric


@dataclass(frozen=True, eq=False, repr=False)
class Learner:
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
            default cross-entropy, or the squared error.
        metrics: More such functions by name, for `on_step` and for the scores. One that is
            marked by `whole_set` gets a test fold as NumPy arrays, and gives a score only.
        preprocess: Whether to standardise and encode a DataFrame or a 2-D float array and, under
            the default loss, to standardise regression targets. Integer arrays and images pass
            as they are.
        precision: A `Policy` or a dtype name, for mixed precision.
        on_step: Called with the `Progress` of each step, which names the fold and the repeat.
        seed: Fixes the splits and each fold's weights, batch order and dropout.
    """

    model: Any
    optimizer: optax.GradientTransformation = optax.adam(1e-3)
    _: KW_ONLY
    n_epochs: int = 10
    batch_size: int = 64
    task: Literal["classification", "regression"] | None = None
    loss: Loss | None = None
    metrics: Mapping[str, Metric] | None = None
    preprocess: bool = True
    precision: Policy | str | None = None
    on_step: Callable[[Progress], object] | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        modes(self.model)
        as_policy(self.precision)
        check_optimizer(self.optimizer)
        whole_number("n_epochs", self.n_epochs)
        whole_number("batch_size", self.batch_size)
        whole_number("seed", self.seed, minimum=0)
        one_of("task", self.task, (None, "classification", "regression"))
        for name, function in {"loss": self.loss, "on_step": self.on_step}.items():
            if function is not None and not callable(function):
                raise ValueError(f"{name} must be a function or None, but got {function!r}")
        if self.loss is not None and is_objective(self.loss):
            raise ValueError(
                "a Learner scores its loss on stored outputs, so loss cannot be an objective: pass "
                "a function of (outputs, targets), or train with a TrainLoop"
            )
        if self.metrics is not None:
            check_metrics(self.metrics)
            if "loss" in self.metrics:
                raise ValueError("metrics has the name 'loss', which is taken: choose another")

    def fit(self, x: Table, y: Table) -> FittedLearner:
        """Fits the preprocessing and trains a fresh model, on all the rows.

        Args:
            x: An array or a DataFrame, with one row for each example.
            y: A label, a number or a row of numbers for each example, matched by position.

        Examples:
            >>> import flax.linen as nn
            >>> learner = Learner(nn.Dense(2), optax.sgd(1.0))
            >>> fitted = learner.fit([[-2.0], [-1.0], [1.0], [2.0]], ["no", "no", "yes", "yes"])
            >>> fitted.predict([[3.0], [-3.0]]).tolist()
            ['yes', 'no']
        """
        return fit(self, x, y)

    def load(self, folder: str | os.PathLike[str]) -> FittedLearner:
        """Returns a fitted model that was saved, with its weights in this learner's model.

        Args:
            folder: What was given to `FittedLearner.save`.

        Raises:
            ValueError: If the file is damaged, or was saved from another model.
        """
        return load(self, folder)

    def __repr__(self) -> str:
        settings = f"n_epochs={self.n_epochs}, batch_size={self.batch_size}, seed={self.seed}"
        return f"Learner({short_name(self.model)}, {settings})"
