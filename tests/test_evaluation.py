import itertools
from functools import partial

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.errors import FlaxError
from sklearn.metrics import f1_score, roc_auc_score

from flax_extra import combinator as cb
from flax_extra.data import ArrayData
from flax_extra.evaluation import EvalLoop, EvalTask, predict
from flax_extra.metrics import accuracy, whole_set
from flax_extra.state import Checkpoint
from tests.toys import (
    KEY,
    LINEAR,
    Net,
    arrays,
    assert_close,
    batches,
    last,
    linear_loop,
    make_loop,
    mse,
    variables_of,
)

X, Y = arrays(29)
KERNEL = arrays(3, seed=1)[1]
CHECKPOINT = Checkpoint(1, {"kernel": KERNEL, "bias": np.zeros(2, np.float32)})


def positive_mse(outputs, targets):
    counted = targets > 0.3
    return jnp.sum(counted * (outputs - targets) ** 2) / counted.sum(), counted.sum()


def evaluator(data, apply=LINEAR.apply, metrics=None, **options):
    return EvalLoop(EvalTask(apply, metrics or {"mse": mse}, data), KEY, **options)


def numpy_mse(x, y):
    return pytest.approx(np.mean((x.astype(float) @ KERNEL - y) ** 2), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 8, 64])
@pytest.mark.parametrize(("devices", "strategy"), [(1, None), (3, "jit"), (4, "pmap"), (2, "fsdp")])
def test_equal_to_numpy_on_the_whole_set(batch_size, devices, strategy):
    metrics = {"mse": mse, "positive": positive_mse}
    data = ArrayData(X, Y, batch_size)
    loop = evaluator(data, metrics=metrics, devices=devices, strategy=strategy)
    errors = (X.astype(float) @ KERNEL - Y) ** 2
    expected = {"mse": errors.mean(), "positive": errors[Y > 0.3].mean()}
    assert loop(CHECKPOINT).metrics["eval"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_many_batches_on_four_devices_finish():
    loop = evaluator(itertools.repeat((X[:8], Y[:8])), n_steps=1000)
    assert loop(CHECKPOINT).metric("mse") == numpy_mse(X[:8], Y[:8])


def test_every_checkpoint_is_scored_on_the_same_batches():
    first, _ = data = batches(4, 4)
    again, stream = evaluator(data, n_steps=1), evaluator(iter(data), n_steps=1, group="test")
    for checkpoint in map(cb.serial(again, stream), [CHECKPOINT] * 3):
        assert checkpoint.metric("mse") == checkpoint.metric("mse", "test") == numpy_mse(*first)


def test_evaluating_on_the_training_data_does_not_move_it():
    data = ArrayData(X[:12], Y[:12], 4, shuffle=True)
    checkpoints = list(evaluator(data, n_steps=1).run(linear_loop(data, n_steps=5)))
    assert [c.loss for c in checkpoints] == [c.loss for c in linear_loop(data, n_steps=5)]
    assert all(set(c.metrics) == {"train", "eval"} for c in checkpoints)


@pytest.mark.slow
def test_it_runs_as_the_checkpoint_was_trained():
    model = Net(batch_norm=True, axis_name="cores")
    trained = next(make_loop(model, batches(8), devices=2, strategy="pmap", axis_name="cores"))
    metrics = {"rows": lambda outputs, _: len(outputs)}

    def apply(variables, x):
        return model.apply(variables, x, train=False)

    assert evaluator(batches(8), apply, metrics)(trained).metric("rows") == 4
    assert evaluator(batches(8), apply, metrics, strategy="jit")(trained).metric("rows") == 8
    in_training = evaluator(batches(8), partial(model.apply, train=True), metrics)
    assert in_training(trained).metric("rows") == 4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: evaluator(batches(4), n_steps=0), "n_steps must"),
        (lambda: evaluator(batches(4), strategy="ddp"), "unknown strategy"),
        (lambda: evaluator([])(CHECKPOINT), "empty"),
        (lambda: evaluator(batches(4))([CHECKPOINT]), r"\.run\("),
        (lambda: evaluator(batches(4), metrics={"gap": jnp.subtract})(CHECKPOINT), "'gap' must"),
        (lambda: EvalTask(LINEAR.apply, {}, []), "metrics is empty"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


LABELS = (Y[:, 0] > 0).astype(np.int32)


@pytest.mark.parametrize(("batch_size", "devices", "strategy"), [(29, 1, None), (8, 4, "pmap")])
def test_whole_set_and_dict_metrics_equal_scikit_learn(batch_size, devices, strategy):
    metrics = {
        "auc": whole_set(lambda logits, y: roc_auc_score(y, logits[:, 1])),
        "more": whole_set(lambda logits, y: {"f1": f1_score(y, logits.argmax(1), average="macro")}),
        "both": lambda logits, y: {"mean": logits.mean(), "accuracy": accuracy(logits, y)},
    }
    data = ArrayData(X, LABELS, batch_size)
    found = evaluator(data, metrics=metrics, devices=devices, strategy=strategy)(CHECKPOINT)
    logits = X @ KERNEL
    assert found.metrics["eval"] == pytest.approx(
        {
            "auc": roc_auc_score(LABELS, logits[:, 1]),
            "f1": f1_score(LABELS, logits.argmax(1), average="macro"),
            "mean": logits.mean(),
            "accuracy": (logits.argmax(1) == LABELS).mean(),
        },
        rel=1e-5,
    )


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"f1": lambda logits, y: f1_score(y, logits.argmax(1))}, "'f1'.*whole_set"),
        ({"auc": roc_auc_score}, "'auc'.*whole_set"),
        ({"median": lambda logits, _: np.median(logits)}, "'median'.*whole_set"),
        ({"a": accuracy, "b": lambda *_: {"a": 1.0}}, "two metrics are named 'a'"),
        ({"a": accuracy, "b": whole_set(lambda *_: {"a": 1.0})}, "two metrics are named 'a'"),
    ],
)
def test_metrics_that_cannot_work(metrics, message):
    with pytest.raises(ValueError, match=message):
        evaluator([(X, LABELS)], metrics=metrics, devices=1)(CHECKPOINT)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (mse, "eval/m is NaN, and batch 2 is the first"),
        (whole_set(lambda a, b: np.mean(a - b)), "eval/m is NaN, and batch 2 is the first"),
        (lambda *_: (0.0, 0), "eval/m is NaN, and its weight is 0"),
    ],
)
def test_a_nan_result_is_announced(metric, message):
    data = [(X, Y), (X * np.nan, Y), (X * np.nan, Y)]
    with pytest.warns(UserWarning, match=message):
        assert np.isnan(evaluator(data, metrics={"m": metric}, devices=1)(CHECKPOINT).metric("m"))


@pytest.mark.parametrize(("batch_size", "devices"), [(64, 1), (8, 4)])
def test_predict_equals_a_plain_apply(batch_size, devices):
    def apply(variables, x, extra):
        return {"sum": LINEAR.apply(variables, x) + extra["shift"]}, x[:, 0] > 0

    options = {"batch_size": batch_size, "devices": devices}
    found = predict(apply, CHECKPOINT, (X, {"shift": Y}), **options)
    assert {type(found[0]["sum"]), type(found[1])} == {np.ndarray}
    assert_close(found, ({"sum": X @ KERNEL + Y}, X[:, 0] > 0))
    streamed = predict(LINEAR.apply, CHECKPOINT.variables, iter([X[:8], X[8:]]), **options)
    assert_close(streamed, X @ KERNEL)


@pytest.mark.slow
def test_evaluation_and_predict_use_the_weights_to_evaluate():
    checkpoint = last(
        make_loop(LINEAR, batches(4, 4), optimizer=optax.contrib.schedule_free_sgd(0.3))
    )
    params = optax.contrib.schedule_free_eval_params(
        checkpoint.optimizer_state, checkpoint.model_params
    )
    outputs = X @ params["kernel"] + params["bias"]
    assert_close(predict(LINEAR.apply, checkpoint, X), outputs)
    assert evaluator([(X, Y)])(checkpoint).metric("mse") == pytest.approx(
        float(mse(outputs, Y)), rel=1e-5
    )
    swapped = checkpoint.replace(model_params=CHECKPOINT.model_params)
    assert evaluator([(X, Y)])(swapped).metric("mse") == numpy_mse(X, Y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda v, x: x.sum(), CHECKPOINT, X), r"shape \(\) for 29 examples"),
        ((LINEAR.apply, "runs/first", X), "Checkpoint or a model's variables"),
        ((LINEAR.apply, CHECKPOINT, iter([])), "inputs is empty"),
        ((lambda v, x: x, CHECKPOINT, iter([X, Y])), "pad all batches"),
    ],
)
def test_mistakes_in_predict(arguments, message):
    with pytest.raises(ValueError, match=message):
        predict(*arguments, devices=1)


def test_missing_variables_are_not_made_up():
    model = Net(batch_norm=True)
    apply, params = partial(model.apply, train=False), variables_of(model)["params"]
    with pytest.raises(FlaxError, match="params"):
        predict(apply, params, X, devices=1)
    with pytest.raises(FlaxError, match="batch_stats"):
        evaluator([(X, Y)], apply, devices=1)(Checkpoint(1, params))


def test_a_whole_set_takes_scalar_outputs_under_pmap():
    def apply(variables, x):
        return LINEAR.apply(variables, x), x.mean()

    metrics = {"mse": whole_set(lambda outputs, _, y: np.mean((outputs - y) ** 2))}
    found = evaluator([(X[:8], Y[:8])], apply, metrics, devices=4, strategy="pmap")(CHECKPOINT)
    assert found.metric("mse") == numpy_mse(X[:8], Y[:8])
