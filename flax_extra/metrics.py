"""Ready losses and metrics, and a way to compute a metric on a whole evaluation set."""

import numbers

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_extra._internal.whole_set import WholeSet
from flax_extra.typing import Metric

__all__ = ["accuracy", "cross_entropy", "mean_squared_error", "whole_set"]


def cross_entropy(
    logits: ArrayLike, labels: ArrayLike, *, ignore_label: int = -100
) -> tuple[jax.Array, jax.Array]:
    """Returns the mean softmax cross-entropy, and the number of labels that it averages over.

    A label that is neither a class nor `ignore_label` makes the mean NaN. If every label is
    ignored, the mean, its gradient and the count are zero.

    Args:
        logits: Unnormalised log-probabilities, with the classes on the last axis.
        labels: Integers from 0, with the shape of `logits` less its last axis.
        ignore_label: The label of positions that do not count, such as padding.

    Examples:
        >>> mean, count = cross_entropy(jnp.zeros((3, 2)), jnp.array([0, 1, -100]))
        >>> print(f"{mean:.4f} over {count:.0f}")
        0.6931 over 2
    """
    logits, labels, counted = _classification("cross_entropy", logits, labels, ignore_label)
    # The shift cancels out, so no gradient needs to flow through it.
    shift = jax.lax.stop_gradient(logits.max(-1))
    log_total = jnp.log(jnp.exp(logits - shift[..., None]).sum(-1))
    return _mean(log_total + (shift - _at_labels(logits, labels)), counted)


def accuracy(
    logits: ArrayLike, labels: ArrayLike, *, ignore_label: int = -100
) -> tuple[jax.Array, jax.Array]:
    """Returns the fraction of labels that have the largest logit, and the number of labels.

    A tie goes to the first class. A label that is neither a class nor `ignore_label` makes the
    fraction NaN, and so does a NaN logit where the label counts.

    Args:
        logits: Scores or probabilities, with the classes on the last axis.
        labels: Integers from 0, with the shape of `logits` less its last axis.
        ignore_label: The label of positions that do not count, such as padding.
    """
    logits, labels, counted = _classification("accuracy", logits, labels, ignore_label)
    predicted = logits.argmax(-1)  # A NaN counts as the largest.
    is_unknown = jnp.isnan(_at_labels(logits, labels)) | jnp.isnan(_at_labels(logits, predicted))
    return _mean(jnp.where(is_unknown, jnp.nan, (predicted == labels).astype(float)), counted)


def mean_squared_error(outputs: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Returns the mean of the squared differences, over all elements.

    Args:
        outputs: The model's predictions.
        targets: The true values, with the same shape: nothing is broadcast.
    """
    outputs = _at_least_float32(_array("mean_squared_error", "outputs", outputs))
    targets = _array("mean_squared_error", "targets", targets)
    if outputs.shape != targets.shape:
        raise ValueError(
            f"mean_squared_error got outputs of shape {outputs.shape} and targets of shape "
            f"{targets.shape}: give both one shape, for example with targets.reshape(-1, 1) "
            "for a model with one output"
        )
    return jnp.square(outputs - targets).mean()


def whole_set(fn: Metric) -> Metric:
    """Marks a metric of an `EvalTask` that is not a mean over examples, such as AUC or F1.

    Args:
        fn: Is called once for each evaluation, with the `(*outputs, *targets)` of the whole set
            as NumPy arrays. It is not traced, so it may call scikit-learn. It returns a number,
            or a dict of numbers.

    Examples:
        >>> import numpy as np
        >>> median_error = whole_set(lambda outputs, targets: np.median(abs(outputs - targets)))
    """
    if not callable(fn):
        raise ValueError(f"fn must be a function of the outputs and the targets, but got {fn!r}")
    return fn if isinstance(fn, WholeSet) else WholeSet(fn)


def _classification(
    caller: str, logits: ArrayLike, labels: ArrayLike, ignore_label: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the logits, the labels with class 0 for the ignored ones, and which ones count."""
    logits, labels = _array(caller, "logits", logits), _array(caller, "labels", labels)
    if not isinstance(ignore_label, numbers.Integral):
        raise ValueError(f"ignore_label must be an integer such as -100, but got {ignore_label!r}")
    if not logits.ndim or labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"{caller} got logits of shape {logits.shape}, so it needs labels of shape "
            f"{logits.shape[:-1]}, but got {labels.shape}: put the classes on the last axis of "
            "the logits, and use labels.argmax(-1) for one-hot labels or labels.squeeze(-1) "
            "for a column"
        )
    if jnp.issubdtype(labels.dtype, jnp.inexact):
        raise ValueError(
            f"{caller} needs integer labels, but got {labels.dtype}: use labels.astype(int)"
        )
    labels = labels.astype(int)  # As a uint8, -100 would be class 156.
    counted = labels != ignore_label
    return _at_least_float32(logits), jnp.where(counted, labels, 0), counted


def _at_labels(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns each label's logit, or NaN if the label is no class."""
    return jnp.take_along_axis(
        logits, labels[..., None], -1, mode="fill", wrap_negative_indices=False
    )[..., 0]


def _mean(terms: jax.Array, counted: jax.Array) -> tuple[jax.Array, jax.Array]:
    count = counted.sum().astype(terms.dtype)
    return jnp.where(counted, terms, 0).sum() / jnp.maximum(count, 1), count


def _array(caller: str, name: str, value: ArrayLike) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError):
        raise ValueError(
            f"{caller} needs {name} to be an array of numbers, but got a {type(value).__name__}: "
            f"wrap it in a function that picks the array out, as in "
            f"lambda outputs, targets: {caller}(outputs['logits'], targets)"
        ) from None


def _at_least_float32(array: jax.Array) -> jax.Array:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))
