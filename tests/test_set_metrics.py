"""An ordinary metric has its value on the whole set, whether or not it is a mean."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import f1_score, r2_score

from flax_extra.data import ArrayData
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.metrics import cross_entropy, mean_squared_error, per_batch
from flax_extra.state import Checkpoint
from flax_extra.training import objective

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(25, 3)).astype(np.float32)
LABELS = RANDOM.integers(3, size=25).astype(np.int32)
CHECKPOINT = Checkpoint(1, {"w": np.float32(2)})
LOGITS = 2 * X.astype(float)
LOSSES = np.log(np.exp(LOGITS).sum(1)) - LOGITS[np.arange(25), LABELS]


def scale(variables, x):
    return variables["params"]["w"] * x


def evaluator(metrics, data, apply=scale, **options):
    return EvalLoop(EvalTask(apply, metrics, data), 0, **{"devices": 1} | options)


def macro_f1(logits, labels):
    confusion = jnp.zeros((3, 3)).at[labels, logits.argmax(-1)].add(1)
    return jnp.mean(2 * jnp.diag(confusion) / (confusion.sum(0) + confusion.sum(1)))


def r2(logits, labels):
    return 1 - jnp.sum((logits[:, 0] - labels) ** 2) / jnp.sum((labels - labels.mean()) ** 2)


OF_SUMS = {
    "rmse": (lambda z, _: jnp.sqrt(jnp.mean(z**2)), np.sqrt(np.mean(LOGITS**2))),
    "perplexity": (lambda z, y: jnp.exp(cross_entropy(z, y)[0]), np.exp(LOSSES.mean())),
    "f1": (macro_f1, f1_score(LABELS, LOGITS.argmax(1), average="macro")),
    "masked": (lambda z, y: cross_entropy(z, y, ignore_label=0)[0], LOSSES[LABELS > 0].mean()),
    "errors": (lambda z, y: jnp.sum(z.argmax(1) != y), np.sum(LOGITS.argmax(1) != LABELS)),
    "worst": (lambda z, _: z.max(), LOGITS.max()),
    "mean": (cross_entropy, LOSSES.mean()),
}
OF_ALL_OUTPUTS = {
    "r2": (r2, r2_score(LABELS, LOGITS[:, 0])),
    "median": (lambda z, _: jnp.median(z), np.median(LOGITS)),
    "deviation": (lambda z, _: z.std(ddof=1), LOGITS.std(ddof=1)),
}


@pytest.mark.parametrize(
    ("batch_size", "options"), [(8, {}), (12, {"devices": 4, "strategy": "pmap"})]
)
def test_metrics_that_are_no_means(batch_size, options):
    cases = OF_SUMS | OF_ALL_OUTPUTS
    metrics = {name: function for name, (function, _) in cases.items()}
    found = evaluator(metrics, ArrayData(X, LABELS, batch_size), **options)(CHECKPOINT)
    assert list(found.metrics["eval"]) == list(cases)
    expected = {name: value for name, (_, value) in cases.items()}
    assert found.metrics["eval"] == pytest.approx(expected, rel=1e-5)


def test_objectives_and_time_major_outputs():
    def as_objective(function):
        return objective(lambda model, x, y: function(model(x).T, y))

    metrics = {name: as_objective(function) for name, (function, _) in OF_SUMS.items()}
    metrics["r2"] = lambda z, y: r2(z.T, y)
    found = evaluator(metrics, ArrayData(X, LABELS, 12), lambda v, x: scale(v, x).T)(CHECKPOINT)
    expected = {name: (OF_SUMS | OF_ALL_OUTPUTS)[name][1] for name in metrics}
    assert found.metrics["eval"] == pytest.approx(expected, rel=1e-5)


def test_a_root_over_batches_of_different_lengths():
    data = [(X[:4], ()), (X[4:, :2], ())]
    found = evaluator({"rmse": lambda z: jnp.sqrt(jnp.mean(z**2))}, data)(CHECKPOINT)
    values = np.concatenate([LOGITS[:4].ravel(), LOGITS[4:, :2].ravel()])
    assert found.metric("rmse") == pytest.approx(np.sqrt(np.mean(values**2)), rel=1e-6)
    with pytest.raises(ValueError, match=r"'median'.*differ.*whole_set.*per_batch"):
        evaluator({"median": jnp.median}, data)(CHECKPOINT)


def test_an_objective_that_compares_examples_needs_one_batch_or_per_batch():
    median = objective(lambda model, x, _: jnp.median(model(x)))
    with pytest.raises(ValueError, match=r"'median' is no mean.*whole_set.*per_batch"):
        evaluator({"median": median}, ArrayData(X, LABELS, 5))(CHECKPOINT)
    whole = evaluator({"median": median}, [(X, LABELS)])(CHECKPOINT)
    assert whole.metric("median") == pytest.approx(np.median(LOGITS))
    parts = evaluator({"median": per_batch(median)}, ArrayData(X, LABELS, 5))(CHECKPOINT)
    assert parts.metric("median") == pytest.approx(np.median(LOGITS.reshape(5, -1), 1).mean())


def test_a_metric_of_the_first_row_is_not_taken_for_one_of_the_set():
    def first(logits, _):
        return logits[0].sum()

    with pytest.raises(ValueError, match=r"'first'.*picks rows.*per_batch"):
        evaluator({"first": first}, ArrayData(X, LABELS, 1))(CHECKPOINT)
    found = evaluator({"first": per_batch(first)}, ArrayData(X, LABELS, 1))(CHECKPOINT)
    assert found.metric("first") == pytest.approx(LOGITS.sum(1).mean(), rel=1e-5)


def test_a_batch_may_be_one_mapping():
    data = [{"x": X[rows], "labels": LABELS[rows]} for rows in (slice(20), slice(20, None))]
    task = EvalTask(scale, {"r2": r2, "f1": macro_f1}, data, targets="labels")
    found = EvalLoop(task, 0, devices=1)(CHECKPOINT).metrics["eval"]
    assert found == pytest.approx({"r2": OF_ALL_OUTPUTS["r2"][1], "f1": OF_SUMS["f1"][1]}, rel=1e-5)


def test_a_metric_that_is_written_for_one_batch_size_is_averaged():
    metrics = {"picked": lambda z, y: z[np.arange(5), y].mean()}
    found = evaluator(metrics, ArrayData(X, LABELS, 5))(CHECKPOINT)
    assert found.metric("picked") == pytest.approx(LOGITS[np.arange(25), LABELS].mean())


@pytest.mark.slow
def test_only_a_metric_that_needs_every_output_is_bounded_by_their_size():
    def wide(variables, x):
        return jnp.broadcast_to(scale(variables, x)[:, :1], (len(x), 2**22))

    data = ArrayData(X[:20], (), 4)  # 320 MiB of outputs.
    found = evaluator({"root": lambda z: jnp.sqrt(jnp.mean(z[:, 0] ** 2))}, data, wide)(CHECKPOINT)
    assert found.metric("root") == pytest.approx(np.sqrt(np.mean(LOGITS[:20, 0] ** 2)))
    with pytest.raises(ValueError, match=r"'median'.*256 MiB.*whole_set"):
        evaluator({"median": lambda z: jnp.median(z[:, 0])}, data, wide)(CHECKPOINT)


def test_the_squared_error_of_complex_numbers_is_their_squared_distance():
    error = mean_squared_error(jnp.array([1j, 4 + 0j]), jnp.array([0j, 1 + 4j]))
    assert (error, error.dtype) == (13, jnp.float32)


def counting(n_batches, fails_at=None):
    """A loader that reuses its buffer."""
    buffer = np.empty(4, np.float32)
    for number in range(n_batches):
        if number == fails_at:
            raise OSError("gone")
        buffer[:] = number
        yield buffer, ()


@pytest.mark.parametrize(("n_steps", "expected"), [(2, 1), (None, 4), (9, 4)])
def test_a_stream_is_kept(n_steps, expected):
    evaluate = evaluator({"mean": jnp.mean}, counting(5), n_steps=n_steps)
    assert [evaluate(CHECKPOINT).metric("mean") for _ in range(3)] == [expected] * 3


def test_a_pass_that_is_cut_short_does_not_shorten_the_stream():
    class Resumable:
        """Fails once, and then goes on."""

        def __init__(self):
            self.numbers = iter([0, 1, None, 2, 3, 4])

        def __iter__(self):
            return self

        def __next__(self):
            number = next(self.numbers)
            if number is None:
                raise OSError("gone")
            return np.full(4, number, np.float32), ()

    resumable = evaluator({"mean": jnp.mean}, Resumable())
    generator = evaluator({"mean": jnp.mean}, counting(5, fails_at=2))
    for evaluate in (resumable, generator):
        with pytest.raises(OSError, match="gone"):
            evaluate(CHECKPOINT)
    assert resumable(CHECKPOINT).metric("mean") == 4
    with pytest.raises(ValueError, match="cut off after 2 batches"):
        generator(CHECKPOINT)


@pytest.mark.slow
def test_a_stream_that_is_too_long_to_keep_is_refused():
    endless = itertools.repeat((jax.device_put(np.zeros((1, 2**25), np.float32)), ()))
    with pytest.raises(ValueError, match=r"only 7 fit in 1 GiB.*n_steps=7"):
        evaluator({"first": lambda z: z[:, 0].mean()}, endless)(CHECKPOINT)
