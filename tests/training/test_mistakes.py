import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from flax_extra.training import DivergenceError, TrainLoop, TrainTask
from tests.toys import KEY, LINEAR, Net, arrays, batches, last, linear_loop, make_loop, mse

DATA = batches(4, 4)
X, Y = arrays(4)


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(x) + jax.random.normal(self.make_rng("noise"))


class Counting(nn.Module):
    @nn.compact
    def __call__(self, x):
        if not self.is_initializing():
            self.variable("late", "total", lambda: 0).value += 0.5
        return nn.Dense(2)(x)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: linear_loop([]), "data is empty"),
        (lambda: linear_loop([(X[:0], Y[:0])]), "batch 1 is empty"),
        (lambda: linear_loop([(X, Y[:3])]), "batch 1: inputs have 4 rows but targets have 3"),
        (lambda: linear_loop((X, Y)), "got one ndarray.*ArrayData"),
        (lambda: linear_loop([{"x": X, "y": Y}]), "got one dict"),
        (lambda: linear_loop([(X, X, Y)]), "got 3 items"),
        (lambda: linear_loop([(X, list("abcd"))]), "'a'.*not numbers"),
        (lambda: linear_loop([(X, np.full(4, 2**31))]), "2147483648 does not fit int32"),
        (lambda: linear_loop(batches), "call it"),
        (lambda: linear_loop(DATA, strategy="ddp"), "unknown strategy 'ddp'.*'jit', 'pmap'"),
        (lambda: linear_loop(DATA, n_steps_per_checkpoint=0), "n_steps_per_checkpoint must"),
        (lambda: linear_loop(DATA, n_steps_per_dispatch=0), "n_steps_per_dispatch must"),
        (lambda: linear_loop(DATA, n_steps=2.5), "n_steps must"),
        (lambda: linear_loop(DATA, devices=9), f"JAX has {jax.device_count()}"),
        (lambda: linear_loop(DATA, devices=np.int64(9)), f"JAX has {jax.device_count()}"),
        (lambda: linear_loop(DATA, devices=[]), "devices must"),
        (lambda: linear_loop(DATA, collections=["dropout"]), "collections must look like"),
        (lambda: linear_loop(DATA, collections={"train": []}), "unknown key of collections"),
        (lambda: linear_loop(DATA, mutable_collections=3), "mutable_collections must"),
        (lambda: linear_loop(DATA, init=LINEAR), "model.init"),
        (lambda: linear_loop(DATA, init={"kernel": X}), '"params" collection'),
        (lambda: linear_loop(DATA, init=nn.Dropout(0, deterministic=True).init), "no variables"),
        (lambda: TrainTask(LINEAR, optax.sgd(1), mse, DATA), "model.apply"),
        (lambda: TrainTask(LINEAR.apply, optax.sgd, mse, DATA), "optax transformation"),
        (lambda: make_loop(LINEAR, DATA, task={"metrics": ["accuracy"]}), "metrics must"),
        (lambda: make_loop(LINEAR, DATA, task={"metrics": {"a": "top1"}}), "unknown metric 'a'"),
        (lambda: make_loop(LINEAR, DATA, task={"metrics": {"loss": mse}}), "rename"),
        (lambda: make_loop(LINEAR, DATA, task={"reduction": "none"}), "unknown reduction"),
        (lambda: make_loop(LINEAR, DATA, task={"n_micro_batches": 0}), "n_micro_batches must"),
        (lambda: TrainLoop(LINEAR.init, TrainTask(print, optax.sgd(1), mse, DATA), X), "rnkey"),
    ],
)
def test_mistakes_found_on_construction(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LINEAR, {"loss": jnp.subtract}, r"loss must be a scalar.*\(4, 2\).*jnp.mean"),
        (LINEAR, {"loss": lambda a, b: (mse(a, b), {})}, "weight of the loss must be a scalar"),
        (LINEAR, {"task": {"metrics": {"gap": jnp.subtract}}}, "metric 'gap' must be a scalar"),
        (Noisy(), {}, r"stream 'noise'.*collections=dict\(apply="),
        (Net(dropout=0.5), {"collections": {"apply": []}}, "stream 'dropout'"),
        (LINEAR, {"collections": {"init": ["dropout"]}}, r"'params'.*dict\(init="),
        (Net(batch_norm=True), {"mutable_collections": False}, "'batch_stats' to mutable_coll"),
        (Net(batch_norm=True, axis_name="batch"), {}, 'strategy="pmap"'),
    ],
)
def test_mistakes_found_before_the_step_compiles(model, options, message, caplog):
    with jax.log_compiles(), pytest.raises(ValueError, match=message):
        next(make_loop(model, DATA, **options))
    assert "Compiling jit(_train_step)" not in caplog.text


def test_state_that_init_did_not_create_is_not_dropped_silently():
    with pytest.raises(ValueError, match="apply creates late/total"):
        next(make_loop(Counting(), DATA))


def test_state_is_not_truncated_silently():
    variables = {**Counting().init(KEY, X), "late": {"total": 0}}
    with pytest.raises(ValueError, match=r"total.* from int32\(\) into float32"):
        next(make_loop(Counting(), DATA, init=variables))


def test_a_bad_batch_costs_no_finished_step():
    loop = linear_loop([*DATA, (X, Y[:3])])
    assert [next(loop).step, next(loop).step] == [1, 2]
    with pytest.raises(ValueError, match="batch 3: inputs have 4 rows"):
        next(loop)


@pytest.mark.parametrize("k", [1, 4])
def test_a_non_finite_loss_names_its_step_and_is_never_handed_out(k):
    data = [*DATA, *DATA, (X * np.nan, Y), *DATA]
    loop = linear_loop(data, n_steps_per_checkpoint=9, n_steps_per_dispatch=k)
    assert next(loop).step == 1
    for _ in range(2):
        with pytest.raises(DivergenceError, match="loss became non-finite at step 5"):
            next(loop)


def test_non_finite_parameters_are_named_while_the_loss_is_still_finite():
    with pytest.raises(DivergenceError, match="params/bias is non-finite at step 1"):
        next(make_loop(LINEAR, DATA, optimizer=optax.sgd(np.inf)))


def test_bad_gradients_that_the_optimizer_drops_are_no_error():
    def loss(outputs, _):
        return jnp.sqrt(0 * outputs.sum())

    optimizer = optax.apply_if_finite(optax.sgd(0.1), 5)
    checkpoint = last(make_loop(LINEAR, DATA, optimizer=optimizer, loss=loss))
    assert checkpoint.optimizer_state.total_notfinite == 2


def test_shapes_are_no_weights_to_start_from():
    with pytest.raises(ValueError, match=r"only the shape of params/bias.*pass model\.init"):
        linear_loop(DATA, jax.eval_shape(LINEAR.init, KEY, X))
