"""Trains a learner on some rows, and runs the trained model on others."""

import dataclasses
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from flax_extra.cross_validation._encoders import Encoder, Inputs, Scaler
from flax_extra.cross_validation._features import NumpyArray, Table
from flax_extra.cross_validation._problems import Problem, Regression
from flax_extra.cross_validation._recipe import Recipe
from flax_extra.cross_validation._splits import random_state
from flax_extra.evaluation import predict
from flax_extra.state import Progress
from flax_extra.step import modes
from flax_extra.training import TrainLoop, TrainTask
from flax_extra.typing import Apply, PyTree, Variables


class _FullBatches:
    """Shuffled batches of one size, whatever the fold's, so that all share a compiled step.

    An epoch's last batch is filled up with rows from its first.
    """

    def __init__(self, x: Inputs, targets: tuple[NumpyArray, ...], size: int, seed: int) -> None:
        self._x = x
        self._targets = targets
        self._size = min(size, len(x))
        self._random = random_state(seed)

    def __len__(self) -> int:
        return math.ceil(len(self._x) / self._size)

    def __iter__(self) -> Iterator[tuple[NumpyArray, tuple[NumpyArray, ...]]]:
        for rows in np.resize(self._random.permutation(len(self._x)), (len(self), self._size)):
            if jax.process_count() > 1:
                rows = np.array_split(rows, jax.process_count())[jax.process_index()]
            yield self._x[rows], tuple(target[rows] for target in self._targets)


class Fold(NamedTuple):
    """A place in a cross-validation."""

    repeat: int
    fold: int

    def __str__(self) -> str:
        return f"fold {self.fold} of repeat {self.repeat}"


@dataclasses.dataclass(frozen=True, eq=False)
class Trained:
    """A model's variables, with the preprocessing that was fitted on the same rows."""

    learner: Recipe
    problem: Problem
    encoder: Encoder
    target_scaler: Scaler | None
    variables: Variables
    fold: Fold | None = None

    def outputs(self, x: Table) -> NumpyArray:
        """Returns logits, or numbers in the targets' units, for the rows of a table."""
        outputs = self.apply(self.encoder(x))
        if (bad := np.argwhere(~np.isfinite(outputs))).size:
            where = f"on row {bad[0, 0]} of x are not finite"
            if self.fold is not None:
                where = f"on the test rows are not finite in {self.fold}"
            raise FloatingPointError(
                f"the outputs {where}: lower the learning rate, or check those rows"
            )
        if isinstance(self.problem, Regression) and self.target_scaler is not None:
            return self.problem.restore_units(outputs, self.target_scaler)
        return outputs

    def apply(self, inputs: Inputs) -> NumpyArray:
        """Runs the model in evaluation mode, on encoded rows."""
        size = self.learner.batch_size
        # Full batches compile one shape.
        batches = np.resize(np.arange(len(inputs)), (math.ceil(len(inputs) / size), size))
        outputs = predict(
            modes(self.learner.model).eval_apply,
            self.variables,
            (inputs[rows] for rows in batches),
            batch_size=size,
            precision=self.learner.precision,
        )
        return np.asarray(outputs, np.float32)[: len(inputs)]


def train_model(
    learner: Recipe, problem: Problem, x: Table, y: NumpyArray, fold: Fold | None = None
) -> Trained:
    """Fits the preprocessing to a table, and trains a fresh model on it."""
    encoder = Encoder.fit(x, preprocess=learner.preprocess)
    seeds = np.random.SeedSequence([learner.seed, *(fold or (0, 0))]).generate_state(2)
    targets = problem.training_targets(y)
    batches = _FullBatches(encoder(x), targets, learner.batch_size, int(seeds[0]))
    init, apply, _ = modes(learner.model)
    task = TrainTask(
        functools.partial(_one_array, apply),
        learner.optimizer,
        problem.loss,
        batches,
        metrics=problem.metrics,
        precision=learner.precision,
    )
    n_steps = learner.n_epochs * len(batches)
    loop = TrainLoop(
        init,
        task,
        jax.random.key(seeds[1]),
        n_steps=n_steps,
        n_steps_per_checkpoint=n_steps,
        stdout=False,
        on_step=_naming_the_fold(learner.on_step, fold),
    )
    try:
        # Running the loop out lets it exit after SIGTERM, before a half-trained model is used.
        (last,) = deque(loop, maxlen=1)
    except FloatingPointError as error:
        if fold is not None:
            error.add_note(f"Training diverged in {fold}.")
        raise
    return Trained(learner, problem, encoder, problem.target_scaler(y), last.eval_variables, fold)


def _one_array(apply: Apply, variables: Variables, x: jax.Array, **options: object) -> PyTree:
    result = apply(variables, x, **options)
    check_one_array(result if options.get("mutable", False) is False else result[0])
    return result


def check_one_array(outputs: object) -> None:
    if not hasattr(outputs, "shape"):
        raise ValueError(f"the model must return one array, but gave a {type(outputs).__name__}")


def _naming_the_fold(
    on_step: Callable[[Progress], object] | None, fold: Fold | None
) -> Callable[[Progress], object] | None:
    if on_step is None or fold is None:
        return on_step
    return lambda progress: on_step(dataclasses.replace(progress, **fold._asdict()))
