"""Classification and regression: their targets, losses, predictions and scores."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from flax_extra.cross_validation._features import Array, Scaler, plain_array
from flax_extra.cross_validation._learner import Learner

Score = Callable[..., Any]


class Predictions(NamedTuple):
    values: Array
    probabilities: Array | None


class Classification:
    """Targets are indices into `classes`."""

    def __init__(self, learner: Learner, classes: Array) -> None:
        self.classes = classes
        self.loss: Score = learner.loss or self._cross_entropy
        self.metrics: Mapping[str, Score] = {"accuracy": self._accuracy, **(learner.metrics or {})}

    def training_targets(self, y: Array) -> tuple[Array, ...]:
        """What the loss and the metrics get after the outputs."""
        return (y,)

    def restore_units(self, outputs: Array, y_train: Array) -> Array:
        """Logits have no units to restore."""
        return outputs

    def predictions(self, outputs: Array) -> Predictions:
        logits = np.asarray(self._logits(outputs), np.float64)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return Predictions(self.classes[logits.argmax(axis=1)], odds / odds.sum(1, keepdims=True))

    def scores(self, outputs: Array, y: Array) -> dict[str, float]:
        # In double precision, so that it equals the accuracy of the predictions exactly.
        accuracy = float(np.mean(self.predictions(outputs).values == self.classes[y]))
        own = {name: fn for name, fn in self.metrics.items() if fn != self._accuracy}
        return {"accuracy": accuracy, **_evaluate({**own, "loss": self.loss}, outputs, y)}

    def _logits(self, outputs: Any) -> Any:
        n_classes = len(self.classes)
        if n_classes == 2 and outputs.shape[1:] in ((), (1,)):
            return outputs.reshape(-1, 1) * np.array([0, 1], outputs.dtype)
        if outputs.ndim != 2 or outputs.shape[1] < n_classes:
            raise ValueError(
                f"there are {n_classes} classes, but the model's outputs have shape "
                f"{outputs.shape}: end it in {n_classes} logits, or pass task='regression'"
            )
        return outputs[:, :n_classes]

    def _cross_entropy(self, outputs: jax.Array, y: jax.Array) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(self._logits(outputs), y).mean()

    def _accuracy(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean(self._logits(outputs).argmax(axis=1) == y)


class Regression:
    """Targets are numbers, standardised for training and restored for everything else."""

    classes = None

    def __init__(self, learner: Learner, row_shape: tuple[int, ...]) -> None:
        self._row_shape = row_shape
        # A user's loss may depend on the units, as a Poisson loss does.
        self._standardises = learner.preprocess and learner.loss is None
        self._loss = learner.loss or _squared_error
        self._own_metrics = learner.metrics or {}
        metrics = {"mae": _absolute_error, **self._own_metrics}
        self.metrics = {name: self._in_units(metric) for name, metric in metrics.items()}

    def loss(self, outputs: jax.Array, y: jax.Array, *scaler: jax.Array) -> Any:
        return self._loss(self._shaped(outputs), y)

    def training_targets(self, y: Array) -> tuple[Array, ...]:
        """The targets, then their mean and deviation: as data, so that no fold compiles anew."""
        scaler = self._scaler(y)
        units = (np.broadcast_to(part, y.shape) for part in (scaler.mean, scaler.deviation))
        return scaler(y), *(part.astype(np.float32) for part in units)

    def restore_units(self, outputs: Array, y_train: Array) -> Array:
        scaler = self._scaler(y_train)
        return np.asarray(self._shaped(outputs) * scaler.deviation + scaler.mean)

    def predictions(self, outputs: Array) -> Predictions:
        return Predictions(outputs, None)

    def scores(self, outputs: Array, y: Array) -> dict[str, float]:
        errors = np.mean(np.square(outputs - y), axis=0)
        varies = np.all(np.ptp(y, axis=0) > 0)
        return {
            "rmse": math.sqrt(errors.mean()),
            "mae": float(np.abs(outputs - y).mean()),
            "r2": float(np.mean(1 - errors / y.var(axis=0))) if varies else math.nan,
            "loss": float(errors.mean()),
        } | _evaluate(self._own_scores(), outputs, y)

    def _own_scores(self) -> dict[str, Score]:
        own_loss = {} if self._loss is _squared_error else {"loss": self._loss}
        return {**self._own_metrics, **own_loss}

    def _scaler(self, y: Array) -> Scaler:
        return Scaler.fit(y) if self._standardises else Scaler(np.zeros(1), np.ones(1))

    def _in_units(self, metric: Score) -> Score:
        def restored(outputs: Any, y: Any, mean: Any, deviation: Any) -> Any:
            return metric(self._shaped(outputs) * deviation + mean, y * deviation + mean)

        return restored

    def _shaped(self, outputs: Any) -> Any:
        # Outputs [n, 1] against targets [n] would broadcast to [n, n], silently.
        if math.prod(outputs.shape[1:]) != math.prod(self._row_shape):
            raise ValueError(
                f"regression needs {math.prod(self._row_shape)} output(s) a row, but the model's "
                f"have shape {outputs.shape}: change its last layer or, if the targets are "
                "classes, pass task='classification'"
            )
        return outputs.reshape(-1, *self._row_shape)


Problem = Classification | Regression


def pose(learner: Learner, y: Any) -> tuple[Problem, Array]:
    """Returns the problem that the targets pose, and the targets as it takes them."""
    values = _as_targets(y)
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


def _as_targets(y: Any) -> Array:
    values = plain_array(y)
    if values.dtype.kind == "U" and isinstance(y, list | tuple):
        values = np.array(y, object)  # Or a NaN among strings would become the label "nan".
    if values.ndim == 0 or values.size == 0:
        raise ValueError(f"y must hold a target for each row, but got {y!r}")
    is_missing = np.asarray(y.isna()) if hasattr(y, "isna") else np.zeros(values.shape, bool)
    if values.dtype.kind in "OT" and not is_missing.any():
        is_missing = np.equal(values.astype(object), np.array(None)) | (values != values)
        values = np.array(values.tolist())
    if values.dtype.kind == "f":
        is_missing = is_missing | ~np.isfinite(values)
    if is_missing.any():
        row = np.argwhere(is_missing)[0, 0]
        raise ValueError(f"y is missing or infinite in row {row}: drop such rows from x and y")
    return values if values.dtype.kind != "O" else values.astype(str)


def _evaluate(functions: Mapping[str, Score], outputs: Array, y: Array) -> dict[str, float]:
    results = {name: fn(jnp.asarray(outputs), jnp.asarray(y)) for name, fn in functions.items()}
    return {name: float(r[0] if isinstance(r, tuple | list) else r) for name, r in results.items()}


def _squared_error(outputs: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.square(outputs - y).mean()


def _absolute_error(outputs: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.abs(outputs - y).mean()
