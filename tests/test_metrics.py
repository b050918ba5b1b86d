import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

from flax_extra.metrics import accuracy, cross_entropy, mean_squared_error, whole_set

LOGITS = np.random.default_rng(0).normal(size=(2, 3, 5)).astype("float32")
LABELS = np.array([[4, 0, -100], [2, -100, 1]])
LOSS_AND_GRADIENT = jax.jit(jax.value_and_grad(cross_entropy, has_aux=True))


def test_the_means_leave_ignored_labels_out():
    counted = LABELS != -100
    log_p, classes = log_softmax(LOGITS.astype(float), -1), np.eye(5)[LABELS * counted]
    (mean, count), gradient = LOSS_AND_GRADIENT(LOGITS, LABELS)
    assert count == 4
    np.testing.assert_allclose(mean, -(log_p * classes)[counted].sum() / 4, rtol=1e-6)
    expected = (np.exp(log_p) - classes) * counted[..., None] / 4
    np.testing.assert_allclose(gradient, expected, atol=1e-7)
    labels = np.where(counted, LOGITS.argmax(-1), 7)
    labels[0, 0] = (labels[0, 0] + 1) % 5
    assert accuracy(LOGITS, labels, ignore_label=7) == (0.75, 4)


@pytest.mark.parametrize("label", [-1, -5, -6, 5, 2**31 - 1])
def test_a_label_that_is_no_class_gives_nan(label):
    labels = np.where(LABELS == 2, label, LABELS)
    assert np.isnan(LOSS_AND_GRADIENT(LOGITS, labels)[0][0])
    assert np.isnan(accuracy(LOGITS, labels)[0])


def test_nan_logits_have_no_accuracy_unless_they_are_ignored():
    logits = LOGITS.copy()
    logits[0, 2] = np.nan
    assert accuracy(logits, LABELS) == accuracy(LOGITS, LABELS)
    logits[0, 0, 1] = np.nan
    assert np.isnan(accuracy(logits, LABELS)[0])


def test_a_batch_of_padding_has_no_weight_and_no_gradient():
    padding = np.full_like(LABELS, -100)
    result, gradient = LOSS_AND_GRADIENT(LOGITS, padding)
    assert result == (0, 0) == accuracy(LOGITS, padding)
    assert not gradient.any()


def test_large_and_masked_logits_are_exact():
    logits = np.tile(np.float32([1e8, 1e8, 1e8, -np.inf, 1e8]), (2, 3, 1))
    (mean, _), gradient = LOSS_AND_GRADIENT(logits, LABELS)
    np.testing.assert_allclose(mean, np.log(4), rtol=1e-6)
    assert np.isfinite(gradient).all()


def test_narrow_types_do_not_wrap_or_round():
    mean, count = jax.jit(cross_entropy)(jnp.zeros((2, 300), "bfloat16"), np.uint8([156, 255]))
    assert count == 2
    np.testing.assert_allclose(mean, np.log(300), rtol=1e-6)
    assert mean_squared_error(np.uint8([0, 20]), np.uint8([30, 20])) == 450


@pytest.mark.parametrize(
    ("function", "outputs", "targets", "message"),
    [
        (cross_entropy, LOGITS, LABELS[:1], r"labels of shape \(2, 3\), but got \(1, 3\)"),
        (accuracy, LOGITS, LABELS[..., None], "squeeze"),
        (accuracy, LOGITS, LOGITS, "one-hot"),
        (cross_entropy, LOGITS, LABELS * 1.0, "integer labels"),
        (cross_entropy, {"logits": LOGITS}, LABELS, "got a dict"),
        (mean_squared_error, np.ones((3, 1)), np.ones(3), r"\(3, 1\) and targets of shape \(3,\)"),
    ],
)
def test_nothing_is_broadcast(function, outputs, targets, message):
    with pytest.raises(ValueError, match=message):
        function(outputs, targets)


def test_cross_entropy_costs_no_more_than_optax():
    def cost(loss):
        shapes = jax.ShapeDtypeStruct((4, 64, 50257), "f"), jax.ShapeDtypeStruct((4, 64), "i")
        compiled = jax.jit(jax.value_and_grad(loss)).lower(*shapes).compile()
        return compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes

    flops, memory = cost(lambda *batch: cross_entropy(*batch)[0])
    theirs = cost(lambda *batch: optax.softmax_cross_entropy_with_integer_labels(*batch).mean())
    assert flops <= theirs[0]
    assert memory <= theirs[1]


def test_a_whole_set_metric_is_still_its_function():
    assert whole_set(max)(1, 2) == 2
    assert repr(whole_set(whole_set(max))) == "whole_set(max)"
    with pytest.raises(ValueError, match="fn must be a function"):
        whole_set("auc")
