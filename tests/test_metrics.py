from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

from flax_extra.metrics import (
    accuracy,
    binary_cross_entropy,
    cross_entropy,
    mean_squared_error,
    next_token_loss,
    whole_set,
)

LOGITS = np.random.default_rng(0).normal(size=(2, 3, 5)).astype("float32")
LABELS = np.array([[4, 0, -100], [2, -100, 1]])
PROBABILITIES = np.random.default_rng(1).dirichlet(np.ones(5), (2, 3)).astype("float32")
WEIGHTS = [0.1, 0.0, 0.3, 2.0, 0.05]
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


def assert_equals_pytorch(ours, theirs):
    torch = pytest.importorskip("torch")
    logits = torch.tensor(LOGITS, requires_grad=True)
    expected = theirs(torch, logits)
    expected.backward()
    found, gradient = jax.jit(jax.value_and_grad(ours))(LOGITS)
    np.testing.assert_allclose(found, expected.item(), rtol=1e-6)
    np.testing.assert_allclose(gradient, logits.grad, atol=1e-6)


@pytest.mark.parametrize("labels", [LABELS, PROBABILITIES], ids=["classes", "probabilities"])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_equals_pytorchs(labels, weights, smoothing):
    assert_equals_pytorch(
        lambda x: cross_entropy(x, labels, label_smoothing=smoothing, class_weights=weights)[0],
        lambda torch, x: torch.nn.functional.cross_entropy(
            x.flatten(0, 1),
            torch.tensor(labels).flatten(0, 1),
            weights and torch.tensor(weights),
            label_smoothing=smoothing,
        ),
    )


def test_next_token_loss_equals_pytorchs_on_shifted_labels():
    assert_equals_pytorch(
        lambda x: next_token_loss(x, LABELS)[0],
        lambda torch, x: torch.nn.functional.cross_entropy(
            x[:, :-1].flatten(0, 1), torch.tensor(LABELS)[:, 1:].flatten()
        ),
    )
    assert next_token_loss(LOGITS, LABELS)[1] == 2
    assert next_token_loss(LOGITS[:, :1], LABELS[:, :1]) == (0, 0)


@pytest.mark.parametrize("labels", [PROBABILITIES, PROBABILITIES > 0.2], ids=["soft", "hard"])
def test_binary_cross_entropy_equals_pytorchs(labels):
    assert_equals_pytorch(
        lambda x: binary_cross_entropy(x * 40, labels) / 40,
        lambda torch, x: (
            torch.nn.functional.binary_cross_entropy_with_logits(
                x * 40, torch.tensor(labels).float()
            )
            / 40
        ),
    )
    assert np.isnan(binary_cross_entropy(LOGITS, 2.0 * labels - 1))


@pytest.mark.parametrize("top_k", [1, 2, 5])
def test_accuracy_ranks_as_a_stable_sort_does(top_k):
    rng = np.random.default_rng(0)
    logits = rng.choice([-np.inf, 0.0, 1.0, np.inf], (64, 5))
    labels = rng.integers(0, 5, 64)
    best = np.argsort(-logits, kind="stable")[:, :top_k]
    expected = (best == labels[:, None]).any(-1).mean()
    assert jax.jit(partial(accuracy, top_k=top_k))(logits, labels) == (expected, 64)


@pytest.mark.parametrize("label", [-1, -5, -6, 5, 2**31 - 1])
def test_a_label_that_is_no_class_gives_nan(label):
    labels = np.where(LABELS == 2, label, LABELS)
    assert np.isnan(LOSS_AND_GRADIENT(LOGITS, labels)[0][0])
    assert np.isnan(accuracy(LOGITS, labels)[0])


def test_one_logit_has_no_accuracy():
    with pytest.raises(ValueError, match="single logit is always the largest"):
        accuracy(np.array([[3.0], [2.0]]), np.array([0, 0]))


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
    (mean, _), gradient = LOSS_AND_GRADIENT(logits, np.eye(5)[LABELS % 3])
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
        (cross_entropy, np.ones((3, 1)), np.ones((3, 1)), "use binary_cross_entropy"),
        (next_token_loss, LOGITS, LABELS[:, 1:], r"labels of shape \(2, 3\)"),
        (next_token_loss, LOGITS[0, 0], 1, "no axis of positions"),
        (binary_cross_entropy, np.ones((3, 1)), np.ones(3), r"\(3, 1\) and labels of shape"),
        (partial(cross_entropy, class_weights=[1.0]), LOGITS, LABELS, "must be 5 numbers"),
        (partial(cross_entropy, class_weights={0: 1.0}), LOGITS, LABELS, "must be 5 numbers"),
        (partial(cross_entropy, label_smoothing=10), LOGITS, LABELS, "from 0 to 1, but got 10"),
        (partial(accuracy, top_k=0), LOGITS, LABELS, "top_k must be"),
        (mean_squared_error, np.ones((3, 1)), np.ones(3), r"\(3, 1\) and targets of shape \(3,\)"),
    ],
)
def test_what_does_not_fit_is_refused(function, outputs, targets, message):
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
