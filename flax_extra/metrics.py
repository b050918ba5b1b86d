"""Ready losses and metrics, and a way to compute a metric on a whole evaluation set."""

import functools
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_extra._internal.checks import whole_number
from flax_extra._internal.logits import Terms, marked
from flax_extra._internal.whole_set import PerBatch, WholeSet
from flax_extra.typing import Loss, Metric

__all__ = [
    "accuracy",
    "binary_cross_entropy",
    "cross_entropy",
    "mean_squared_error",
    "next_token_loss",
    "per_batch",
    "whole_set",
]

# How far rounding may take a probability out of its range.
_ROUNDING = 0.01


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_label: int = -100,
    label_smoothing: float = 0.0,
    class_weights: ArrayLike | Sequence[float] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the mean softmax cross-entropy, and the number of labels that it averages over.

    A label that is neither a class nor `ignore_label` makes the mean NaN. If every label is
    ignored, the mean, its gradient and the count are zero.

    Args:
        logits: Unnormalised log-probabilities, with the classes on the last axis.
        labels: Integers from 0, with the shape of `logits` less its last axis. Or each class's
            probability, as floats in the shape of `logits`.
        ignore_label: The label of positions that do not count, such as padding.
        label_smoothing: The share of each label that is spread evenly over all classes.
        class_weights: A factor for each class. As in PyTorch, the mean is then over the sum of the
            integer labels' weights, which is returned as the count. For probabilities it is still
            over the rows.

    Examples:
        >>> mean, count = cross_entropy(jnp.zeros((3, 2)), jnp.array([0, 1, -100]))
        >>> print(f"{mean:.4f} over {count:.0f}")
        0.6931 over 2
    """
    logits = _array("cross_entropy", "logits", logits)
    labels = _array("cross_entropy", "labels", labels)
    if not (isinstance(label_smoothing, numbers.Real) and 0 <= label_smoothing <= 1):
        raise ValueError(
            f"label_smoothing must be a number from 0 to 1, but got {label_smoothing!r}"
        )
    if _are_probabilities(labels, logits):
        logits = _at_least_float32(logits)
        counted = jnp.ones(logits.shape[:-1], bool)
        of_rows = _cross_entropy_of_probabilities
    else:
        logits, labels, counted = _classification("cross_entropy", logits, labels, ignore_label)
        of_rows = _cross_entropy_of_classes
    terms = functools.partial(of_rows, smoothing=float(label_smoothing))
    return _mean(terms, logits, labels, counted, _checked_weights(class_weights, logits))


def next_token_loss(
    logits: ArrayLike, labels: ArrayLike, *, ignore_label: int = -100
) -> tuple[jax.Array, jax.Array]:
    """Returns the mean cross-entropy of each position for the next label, and how many count.

    Args:
        logits: A language model's outputs, of shape `(..., length, vocabulary)`.
        labels: The tokens, of shape `(..., length)` and not shifted, as transformers has them.
        ignore_label: The label of tokens that are not to be predicted, such as a prompt's.

    Examples:
        >>> mean, count = next_token_loss(jnp.zeros((1, 4, 2)), jnp.array([[1, -100, 0, 1]]))
        >>> print(f"{mean:.4f} over {count:.0f}")
        0.6931 over 2
    """
    logits, labels, counted = _classification("next_token_loss", logits, labels, ignore_label)
    if not labels.ndim:
        raise ValueError(
            f"next_token_loss got logits of shape {logits.shape}, which have no axis of positions: "
            "give it (..., length, vocabulary), or use cross_entropy"
        )
    # Shifting the labels spares a copy of the logits. The last position has nothing to predict.
    padding = [*[(0, 0)] * (labels.ndim - 1), (0, 1)]
    labels = jnp.pad(labels[..., 1:], padding)
    counted = jnp.pad(counted[..., 1:], padding)
    terms = functools.partial(_cross_entropy_of_classes, smoothing=0.0)
    return _mean(terms, logits, labels, counted)


def binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Returns the mean sigmoid cross-entropy, over all elements.

    A label that is not from 0 to 1 makes the mean NaN.

    Args:
        logits: The log-odds of each label, ahead of any sigmoid.
        labels: Zeros and ones, or probabilities, with the same shape: nothing is broadcast.
    """
    logits = _at_least_float32(_array("binary_cross_entropy", "logits", logits))
    labels = _array("binary_cross_entropy", "labels", labels).astype(logits.dtype)
    if logits.shape != labels.shape:
        raise ValueError(
            f"binary_cross_entropy got logits of shape {logits.shape} and labels of shape "
            f"{labels.shape}: give both one shape, for example with labels.reshape(-1, 1) "
            "for a model with one output"
        )
    terms = labels * jax.nn.softplus(-logits) + (1 - labels) * jax.nn.softplus(logits)
    is_probability = (labels >= -_ROUNDING) & (labels <= 1 + _ROUNDING)
    return jnp.where(is_probability, terms, jnp.nan).mean()


def accuracy(
    logits: ArrayLike, labels: ArrayLike, *, ignore_label: int = -100, top_k: int = 1
) -> tuple[jax.Array, jax.Array]:
    """Returns the fraction of labels that have the largest logit, and the number of labels.

    A tie goes to the first class. A label that is neither a class nor `ignore_label` makes the
    fraction NaN, and so does a NaN logit where the label counts.

    Args:
        logits: Scores or probabilities, with the classes on the last axis.
        labels: Integers from 0, with the shape of `logits` less its last axis.
        ignore_label: The label of positions that do not count, such as padding.
        top_k: A label is right if its logit is among this many largest.
    """
    logits, labels, counted = _classification("accuracy", logits, labels, ignore_label)
    if logits.shape[-1] == 1:
        raise ValueError(
            f"accuracy got logits of shape {logits.shape}, and a single logit is always the "
            "largest: for log-odds, use jnp.mean((logits[..., 0] > 0) == labels)"
        )
    terms = functools.partial(_is_right, top_k=whole_number("top_k", top_k))
    return _mean(terms, logits, labels, counted)


def mean_squared_error(outputs: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Returns the mean of the squared absolute differences, over all elements.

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
    errors = outputs - targets
    if jnp.iscomplexobj(errors):
        return (jnp.square(errors.real) + jnp.square(errors.imag)).mean()
    return jnp.square(errors).mean()


def whole_set(fn: Metric) -> Metric:
    """Marks a metric of an `EvalTask` that is not a mean over examples, such as AUC or F1.

    Args:
        fn: Is called once for each evaluation, with the `(*outputs, *targets)` of the whole set
            as NumPy arrays. It is not traced, so it may call scikit-learn. It returns a number,
            an array such as a confusion matrix, or a dict of those.

    Examples:
        >>> import numpy as np
        >>> median_error = whole_set(lambda outputs, targets: np.median(abs(outputs - targets)))
    """
    if not callable(fn):
        raise ValueError(f"fn must be a function of the outputs and the targets, but got {fn!r}")
    return fn if isinstance(fn, WholeSet) else WholeSet(fn)


def per_batch(fn: Metric) -> Loss:
    """Marks a loss or a metric whose value on each batch, micro-batch or device is to be averaged.

    Without it, a function has its value on the whole batch in training, and on the whole set in
    evaluation. With it, a contrastive loss draws its negatives from each part alone.

    Args:
        fn: A plain function or an objective. The parts weigh by their rows, or by the weight that
            it returns. Under `reduction="sum"` the parts' losses are added.

    Examples:
        >>> worst_of_a_batch = per_batch(lambda outputs, targets: abs(outputs - targets).max())
    """
    if not callable(fn) or isinstance(fn, WholeSet):
        raise ValueError(f"fn must be a loss or a metric that is compiled, but got {fn!r}")
    return fn if isinstance(fn, PerBatch) else PerBatch(fn)


def _classification(
    caller: str, logits: ArrayLike, labels: ArrayLike, ignore_label: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the logits, the labels with class 0 for the ignored ones, and which ones count."""
    logits = _array(caller, "logits", logits)
    labels = _array(caller, "labels", labels)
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


def _are_probabilities(labels: jax.Array, logits: jax.Array) -> bool:
    if not logits.ndim or labels.shape != logits.shape:
        return False
    if logits.shape[-1] == 1:
        raise ValueError(
            f"cross_entropy got logits and labels of shape {logits.shape}, and a softmax over one "
            "class is always 1: for one output a row use binary_cross_entropy"
        )
    return jnp.issubdtype(labels.dtype, jnp.floating)


def _checked_weights(
    class_weights: ArrayLike | Sequence[float] | None, logits: jax.Array
) -> jax.Array | None:
    if class_weights is None:
        return None
    expected = f"class_weights must be {logits.shape[-1]} numbers, one for each class in order"
    try:
        weights = jnp.asarray(class_weights, logits.dtype)
    except (TypeError, ValueError):
        raise ValueError(f"{expected}, but got {class_weights!r}") from None
    if weights.shape != logits.shape[-1:]:
        raise ValueError(f"{expected}, but got the shape {weights.shape}")
    return weights


def _cross_entropy_of_classes(
    logits: jax.Array, labels: jax.Array, weights: jax.Array | None = None, *, smoothing: float
) -> jax.Array:
    # The shift cancels out, so no gradient needs to flow through it.
    shift = jax.lax.stop_gradient(logits.max(-1))
    log_total = jnp.log(jnp.exp(logits - shift[..., None]).sum(-1))
    terms = log_total + (shift - _at_labels(logits, labels))
    if weights is not None:
        terms *= weights[labels]
    if not smoothing:
        return terms
    of_each_class = log_total[..., None] + (shift[..., None] - logits)
    return (1 - smoothing) * terms + smoothing * _weighted(of_each_class, weights).mean(-1)


def _cross_entropy_of_probabilities(
    logits: jax.Array, labels: jax.Array, weights: jax.Array | None = None, *, smoothing: float
) -> jax.Array:
    labels = (1 - smoothing) * labels.astype(logits.dtype) + smoothing / logits.shape[-1]
    # A class that is masked out and has no probability adds nothing, where 0 * inf would be NaN.
    is_absent = (labels == 0) & jnp.isneginf(logits)
    of_each_class = jnp.where(is_absent, 0, -jax.nn.log_softmax(logits))
    return _weighted(labels * of_each_class, weights).sum(-1)


def _weighted(by_class: jax.Array, weights: jax.Array | None) -> jax.Array:
    return by_class if weights is None else by_class * jnp.broadcast_to(weights, by_class.shape)


def _is_right(logits: jax.Array, labels: jax.Array, *, top_k: int) -> jax.Array:
    own = _at_labels(logits, labels)[..., None]
    classes = jax.lax.broadcasted_iota(labels.dtype, logits.shape, logits.ndim - 1)
    is_ahead = jnp.where(classes < labels[..., None], logits >= own, logits > own)
    # One sum gives the label's rank and finds any NaN, in less time than a sort or an argmax.
    is_unknown = jnp.isnan(logits) | jnp.isnan(own)
    rank = jnp.where(is_unknown, jnp.nan, is_ahead.astype(float)).sum(-1)
    return jnp.where(jnp.isnan(rank), jnp.nan, (rank < top_k).astype(float))


def _mean(
    terms: Terms,
    logits: jax.Array,
    labels: jax.Array,
    counted: jax.Array,
    class_weights: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Averages the terms of the rows that count. By the marks, a step can sum them in blocks."""
    arguments = [marked(logits, terms, "logits"), marked(labels, terms, "labels")]
    if class_weights is not None:
        arguments.append(marked(class_weights, terms, "class_weights"))
    of_rows = terms(*arguments)
    count = counted.sum().astype(of_rows.dtype)
    of_rows = jnp.where(marked(counted, terms, "counted"), of_rows, 0)
    total = marked(of_rows, terms, "terms").sum()
    if class_weights is None or labels.shape == logits.shape:
        return total / jnp.maximum(count, 1), count
    weight = jnp.where(counted, class_weights[labels], 0).sum()
    return total / jnp.where(weight == 0, 1, weight), weight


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
