import itertools
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from flax_extra import combinator as cb
from flax_extra.data import ArrayData
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.state import Checkpoint
from tests.toys import KEY, LINEAR, Net, arrays, batches, linear_loop, make_loop, mse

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


@pytest.mark.parametrize("batch_size", [1, 8, 64])
@pytest.mark.parametrize(("devices", "strategy"), [(1, None), (3, "jit"), (4, "pmap"), (2, "fsdp")])
def test_equal_to_numpy_on_the_whole_set(batch_size, devices, strategy):
    metrics = {"mse": mse, "positive": positive_mse}
    data = ArrayData(X, Y, batch_size)
    loop = evaluator(data, metrics=metrics, devices=devices, strategy=strategy)
    errors = (X.astype(float) @ KERNEL - Y) ** 2
    expected = {"mse": errors.mean(), "positive": errors[Y > 0.3].mean()}
    assert loop(CHECKPOINT).metrics["eval"] == pytest.approx(expected, rel=1e-6)


def test_many_batches_on_four_devices_finish():
    loop = evaluator(itertools.repeat((X[:8], Y[:8])), n_steps=1000)
    assert loop(CHECKPOINT).metric("mse") == numpy_mse(X[:8], Y[:8])


def test_data_restarts_if_it_can_and_is_read_onward_if_not():
    first, second = data = batches(4, 4)
    again, onward = evaluator(data, n_steps=1), evaluator(iter(data), n_steps=1, group="test")
    one, two = map(cb.serial(again, onward), [CHECKPOINT] * 2)
    assert one.metric("mse") == two.metric("mse") == one.metric("mse", "test") == numpy_mse(*first)
    assert two.metric("mse", "test") == numpy_mse(*second)
    with pytest.raises(ValueError, match="'test' is empty"):
        onward(CHECKPOINT)


def test_evaluating_on_the_training_data_does_not_move_it():
    data = ArrayData(X[:12], Y[:12], 4, shuffle=True)
    checkpoints = list(evaluator(data, n_steps=1).run(linear_loop(data, n_steps=5)))
    assert [c.loss for c in checkpoints] == [c.loss for c in linear_loop(data, n_steps=5)]
    assert all(set(c.metrics) == {"train", "eval"} for c in checkpoints)


def test_it_runs_as_the_checkpoint_was_trained():
    model = Net(batch_norm=True, axis_name="cores")
    trained = next(make_loop(model, batches(8), devices=2, strategy="pmap", axis_name="cores"))
    metrics = {"rows": lambda outputs, _: len(outputs)}

    def apply(variables, x):
        return model.apply(variables, x, train=False)

    assert evaluator(batches(8), apply, metrics)(trained).metric("rows") == 4
    assert evaluator(batches(8), apply, metrics, strategy="jit")(trained).metric("rows") == 8
    with pytest.raises(ValueError, match=r"'batch_stats'.*evaluation mode"):
        evaluator(batches(8), partial(model.apply, train=True))(trained)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: evaluator(iter(batches(4))), "one-shot iterator.*n_steps"),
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
