"""Classification and regression: their targets, losses, predictions and scores."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from flax_extra._internal.whole_set import WholeSet, value_of
from flax_extra.cross_validation._encoders import Scaler
from flax_extra.cross_validation._features import NumpyArray, Table, plain_array
from flax_extra.cross_validation._pairing import call_row_by_row
from flax_extra.cross_validation._recipe import Recipe
from flax_extra.typing import Loss, Metric, Score

Outputs = TypeVar("Outputs", NumpyArray, jax.Array)

_N_CLASSES_SHOWN = 30


class Predictions(NamedTuple):
    values: NumpyArray
    probabilities: NumpyArray | None


class Classification:
    """Targets are indices into `classes`."""

    def __init__(self, learner: Recipe, classes: NumpyArray) -> None:
        self.classes = classes
        self.loss = _own_loss(learner) or self._cross_entropy
        self.metrics = {"accuracy": self._accuracy, **_per_batch_metrics(learner)}
        self._scored = {**(learner.metrics or {}), "loss": learner.loss or self._cross_entropy}

    def target_scaler(self, y: NumpyArray) -> None:
        """Classes have no units."""

    def training_targets(self, y: NumpyArray) -> tuple[NumpyArray, ...]:
        """What the loss and the metrics get after the outputs."""
        return (y,)

    def predictions(self, outputs: NumpyArray) -> Predictions:
        logits = np.asarray(self._logits(outputs), np.float64)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return Predictions(self.classes[logits.argmax(axis=1)], odds / odds.sum(1, keepdims=True))

    def scores(self, outputs: NumpyArray, y: NumpyArray) -> dict[str, float]:
        # In double precision, so that it equals the accuracy of the predictions exactly.
        accuracy = float(np.mean(self.predictions(outputs).values == self.classes[y]))
        return {"accuracy": accuracy, **_evaluate(self._scored, outputs, y)}

    def _logits(self, outputs: Outputs) -> Outputs:
        n_classes = len(self.classes)
        if n_classes == 2 and outputs.shape[1:] in ((), (1,)):
            both: Outputs = outputs.reshape(-1, 1) * np.array([0, 1], outputs.dtype)
            return both
        if outputs.ndim != 2 or outputs.shape[1] < n_classes:
            raise ValueError(
                f"there are {n_classes} classes, but the model's outputs have shape "
                f"{outputs.shape}: end it in {n_classes} logits, mend any stray label, or pass "
                f"task='regression'. The classes are {_listed(self.classes)}"
            )
        return outputs[:, :n_classes]

    def _cross_entropy(self, outputs: jax.Array, y: jax.Array) -> Score:
        # Folders of folds know this loss by its program, which must therefore stay as it is.
        mean: Score = optax.softmax_cross_entropy_with_integer_labels(
            self._logits(outputs), y
        ).mean()
        return mean

    def _accuracy(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean(self._logits(outputs).argmax(axis=1) == y)


class Regression:
    """Targets are numbers, standardised for training and restored for everything else."""

    classes = None

    def __init__(self, learner: Recipe, row_shape: tuple[int, ...]) -> None:
        self.row_shape = row_shape
        # A user's loss may depend on the units, as a Poisson loss does.
        self._standardises = learner.preprocess and learner.loss is None
        self._loss = _own_loss(learner) or _squared_error
        self._scored = dict(learner.metrics or {})
        if learner.loss is not None:
            self._scored["loss"] = learner.loss
        metrics = {"mae": _absolute_error, **_per_batch_metrics(learner)}
        self.metrics = {name: self._in_units(metric) for name, metric in metrics.items()}

    def loss(self, outputs: jax.Array, y: jax.Array, *scaler: jax.Array) -> Score:
        return self._loss(self._shaped(outputs), y)

    def training_targets(self, y: NumpyArray) -> tuple[NumpyArray, ...]:
        """The targets, then their mean and deviation: as data, so that no fold compiles anew."""
        scaler = self.target_scaler(y)
        units = (np.broadcast_to(part, y.shape) for part in (scaler.mean, scaler.deviation))
        return scaler(y), *(part.astype(np.float32) for part in units)

    def restore_units(self, outputs: NumpyArray, scaler: Scaler) -> NumpyArray:
        return np.asarray(self._shaped(outputs) * scaler.deviation + scaler.mean)

    def predictions(self, outputs: NumpyArray) -> Predictions:
        return Predictions(outputs, None)

    def scores(self, outputs: NumpyArray, y: NumpyArray) -> dict[str, float]:
        errors = np.mean(np.square(outputs - y), axis=0)
        varies = np.all(np.ptp(y, axis=0) > 0)
        return {
            "rmse": math.sqrt(errors.mean()),
            "mae": float(np.abs(outputs - y).mean()),
            "r2": float(np.mean(1 - errors / y.var(axis=0))) if varies else math.nan,
            "loss": float(errors.mean()),
        } | _evaluate(self._scored, outputs, y)

    def target_scaler(self, y: NumpyArray) -> Scaler:
        return Scaler.fit(y) if self._standardises else Scaler(np.zeros(1), np.ones(1))

    def _in_units(self, metric: Metric) -> Metric:
        def restored(
            outputs: jax.Array, y: jax.Array, mean: jax.Array, deviation: jax.Array
        ) -> Score | Mapping[str, Score]:
            return metric(self._shaped(outputs) * deviation + mean, y * deviation + mean)

        return restored

    def _shaped(self, outputs: Outputs) -> Outputs:
        # Outputs [n, 1] against targets [n] would broadcast to [n, n], silently.
        if math.prod(outputs.shape[1:]) != math.prod(self.row_shape):
            raise ValueError(
                f"regression needs {math.prod(self.row_shape)} output(s) a row, but the model's "
                f"have shape {outputs.shape}: change its last layer or, if the targets are "
                "classes, pass task='classification'"
            )
        return outputs.reshape(-1, *self.row_shape)


Problem = Classification | Regression


def pose_problem(learner: Recipe, y: Table, *, n_rows: int) -> tuple[Problem, NumpyArray]:
    """Returns the problem that the targets pose, and the targets as it takes them."""
    values = _as_targets(y)
    if len(values) != n_rows:
        raise ValueError(
            f"x has {n_rows} rows but y has {len(values)}: give one target for each row"
        )
    is_categorical = str(getattr(y, "dtype", "")) == "category"
    default = "regression" if values.dtype.kind == "f" and not is_categorical else "classification"
    if (learner.task or default) == "regression":
        if values.dtype.kind not in "biuf":
            raise ValueError(f"regression needs numbers in y, but got {values.flat[0].item()!r}")
        return Regression(learner, values.shape[1:]), values.astype(np.float64)
    if values.size != len(values):
        raise ValueError(f"y must hold one label a row, but has shape {values.shape}")
    classes, indices = np.unique(values.ravel(), return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"y must hold at least two classes, but has only {classes.tolist()}")
    return Classification(learner, classes), indices.astype(np.int32)


def _as_targets(y: Table) -> NumpyArray:
    values = plain_array(y)
    if values.dtype.kind == "U" and isinstance(y, list | tuple):
        values = np.array(y, object)  # Or a NaN among strings would become the label "nan".
    if values.ndim == 0 or values.size == 0:
        raise ValueError(f"y must hold a target for each row, but got {y!r}")
    is_missing = np.zeros(values.shape, bool)
    if hasattr(y, "isna"):
        is_missing = np.asarray(y.isna())
    elif hasattr(y, "is_null") and hasattr(y, "to_pylist"):
        # NumPy reads a null in an Arrow dictionary as some category.
        is_missing = np.asarray(y.is_null())
    if values.dtype.kind in "OT" and not is_missing.any():
        is_missing = np.equal(values.astype(object), np.array(None)) | (values != values)
        values = np.array(values.tolist())
    if values.dtype.kind == "f":
        is_missing = is_missing | ~np.isfinite(values)
    if is_missing.any():
        row = np.argwhere(is_missing)[0, 0]
        raise ValueError(f"y is missing or infinite in row {row}: drop such rows from x and y")
    return values if values.dtype.kind != "O" else values.astype(str)


def _listed(classes: NumpyArray) -> str:
    shown = ", ".join(map(repr, classes[:_N_CLASSES_SHOWN].tolist()))
    n_more = len(classes) - _N_CLASSES_SHOWN
    return f"{shown} and {n_more} more" if n_more > 0 else shown


def _own_loss(learner: Recipe) -> Loss | None:
    if learner.loss is None:
        return None
    return functools.partial(call_row_by_row, "the loss", learner.loss)


def _per_batch_metrics(learner: Recipe) -> dict[str, Metric]:
    return {
        name: functools.partial(call_row_by_row, f"the metric {name!r}", metric)
        for name, metric in (learner.metrics or {}).items()
        if not isinstance(metric, WholeSet)
    }


def _evaluate(
    metrics: Mapping[str, Metric], outputs: NumpyArray, y: NumpyArray
) -> dict[str, float]:
    scores: dict[str, float] = {}
    for given_name, metric in metrics.items():
        convert = np.array if isinstance(metric, WholeSet) else jnp.asarray
        result = call_row_by_row(repr(given_name), metric, convert(outputs), convert(y))
        named = result if isinstance(result, Mapping) else {given_name: result}
        for name, score in named.items():
            if name in scores:
                raise ValueError(f"two of the learner's scores are named {name!r}: rename one")
            is_pair = isinstance(score, tuple | list) and not isinstance(metric, WholeSet)
            scores[name] = value_of(name, score[0] if is_pair else score)
    return scores


def _squared_error(outputs: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.square(outputs - y).mean()


def _absolute_error(outputs: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.abs(outputs - y).mean()
