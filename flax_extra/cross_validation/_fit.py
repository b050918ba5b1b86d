"""Trains a learner on one fold after another, compiling once."""

import dataclasses
import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax.errors import ModifyScopeVariableError

from flax_extra.cross_validation._features import Array, fit_encoder
from flax_extra.cross_validation._learner import Learner
from flax_extra.cross_validation._problems import Problem
from flax_extra.cross_validation._splits import random_state
from flax_extra.precision import as_policy
from flax_extra.state import Progress
from flax_extra.step import Forward, modes
from flax_extra.training import TrainLoop, TrainTask

_MODE_ADVICE = "give the model a `train` argument that switches it"


class _FullBatches:
    """Shuffled batches of one size, whatever the fold's, so that all share a compiled step.

    An epoch's last batch is filled up with rows from its first.
    """

    def __init__(self, x: Array, targets: tuple[Array, ...], size: int, seed: int) -> None:
        self._x, self._targets = x, targets
        self._size = min(size, len(x))
        self._random = random_state(seed)

    def __len__(self) -> int:
        return math.ceil(len(self._x) / self._size)

    def __iter__(self) -> Iterator[tuple[Array, tuple[Array, ...]]]:
        for rows in np.resize(self._random.permutation(len(self._x)), (len(self), self._size)):
            if jax.process_count() > 1:
                rows = np.array_split(rows, jax.process_count())[jax.process_index()]
            yield self._x[rows], tuple(target[rows] for target in self._targets)


class Fitter:
    """A learner's compiled functions for one problem. No weights pass from fold to fold."""

    def __init__(self, learner: Learner, problem: Problem) -> None:
        self.learner = learner
        self.problem = problem
        self._modes = modes(learner.model)
        self._task: TrainTask | None = None
        self._forward = jax.jit(
            Forward(self._modes.eval_apply, as_policy(learner.precision), streams=None).__call__
        )

    def fit(self, x: Any, y: Array, *, repeat: int, fold: int) -> Callable[[Any], Array]:
        """Trains afresh on a table, and returns a function from other rows to their outputs."""
        encode = fit_encoder(x, preprocess=self.learner.preprocess)
        try:
            variables = self._train(encode(x), self.problem.training_targets(y), repeat, fold)
        except FloatingPointError as error:
            error.add_note(f"Training diverged in fold {fold} of repeat {repeat}.")
            raise

        def predict(rows: Any) -> Array:
            outputs = self._outputs(variables, encode(rows))
            _check_outputs(outputs, repeat, fold)
            return self.problem.restore_units(outputs, y)

        return predict

    def _train(self, x: Array, targets: tuple[Array, ...], repeat: int, fold: int) -> Any:
        seeds = np.random.SeedSequence([self.learner.seed, repeat, fold]).generate_state(2)
        batches = _FullBatches(x, targets, self.learner.batch_size, int(seeds[0]))
        n_steps = self.learner.n_epochs * len(batches)
        loop = TrainLoop(
            self._modes.init,
            self._task_on(batches),
            jax.random.key(seeds[1]),
            n_steps=n_steps,
            n_steps_per_checkpoint=n_steps,
            stdout=False,
            on_step=self._on_step(repeat, fold),
        )
        # Running the loop out lets it exit after SIGTERM, before a half-trained fold is scored.
        (last,) = deque(loop, maxlen=1)
        return last.variables

    def _task_on(self, batches: _FullBatches) -> TrainTask:
        if self._task is not None:
            return self._task.with_data(batches)
        self._task = TrainTask(
            self._train_apply,
            self.learner.optimizer,
            self.problem.loss,
            batches,
            metrics=self.problem.metrics,
            precision=self.learner.precision,
        )
        return self._task

    def _train_apply(self, variables: Any, x: Any, *, rngs: Any, mutable: Any) -> Any:
        outputs, state = self._modes.train_apply(variables, x, rngs=rngs, mutable=mutable)
        if not hasattr(outputs, "shape"):
            raise ValueError(
                f"the model must return one array, but gave a {type(outputs).__name__}"
            )
        return outputs, state

    def _on_step(self, repeat: int, fold: int) -> Callable[[Progress], object] | None:
        if (on_step := self.learner.on_step) is None:
            return None
        return lambda progress: on_step(dataclasses.replace(progress, fold=fold, repeat=repeat))

    def _outputs(self, variables: Any, x: Array) -> Array:
        size = self.learner.batch_size
        # On one device, whatever trained it, and in full batches, so that one shape is compiled.
        variables = jax.device_put(jax.device_get(variables))
        batches = np.resize(np.arange(len(x)), (math.ceil(len(x) / size), size))
        parts = [self._predict(variables, x[rows], seed=0) for rows in batches]
        again = self._predict(variables, x[batches[0]], seed=1)
        if not np.allclose(again, parts[0], rtol=1e-3, atol=1e-3, equal_nan=True):
            message = f"the predictions are random, as with dropout left on: {_MODE_ADVICE}"
            warnings.warn(message, stacklevel=1)
        return np.concatenate(parts)[: len(x)]

    def _predict(self, variables: Any, x: Array, *, seed: int) -> Array:
        try:
            (outputs,), _ = self._forward(variables, (x,), jax.random.key(seed))
        except ModifyScopeVariableError as error:
            raise ValueError(
                "the model updates its state while predicting, as BatchNorm does in training "
                f"mode: {_MODE_ADVICE}"
            ) from error
        return np.asarray(outputs, np.float32)


def _check_outputs(outputs: Array, repeat: int, fold: int) -> None:
    if not np.isfinite(outputs).all():
        raise FloatingPointError(
            f"the outputs on the test rows are not finite in fold {fold} of repeat {repeat}: "
            "lower the learning rate, or check those rows"
        )
