"""The weights that train, and those that are evaluated and handed out."""

import dataclasses
import math
import shutil
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose

from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    LowestCheckpointFileReader,
    LowestCheckpointFileWriter,
)
from flax_extra.data import ArrayData
from flax_extra.evaluation import EvalLoop, EvalTask, predict
from flax_extra.metrics import accuracy, cross_entropy
from flax_extra.nnx import adapt
from flax_extra.optimizer import average_weights, static_loss_scale
from flax_extra.precision import Policy
from flax_extra.training import DivergenceError, TrainLoop, TrainTask
from tests.toys import assert_close, assert_same, last
from tests.training import released_scripts

ONES = [(np.ones(4, np.float32), ())]
CONJUGATE = optax.stateless(lambda grads, _: optax.tree.conj(grads))


def scale(variables, x):
    return sum(leaf.sum() for leaf in jax.tree.leaves(variables["params"])) * x


def loop_of(init, task, n_steps, **options):
    options = {"devices": 1, "n_steps_per_checkpoint": 1000, "stdout": False} | options
    return TrainLoop(init, task, 0, n_steps=n_steps, **options)


def weights(**leaves):
    return {"params": {name: jnp.asarray(leaf) for name, leaf in leaves.items()}}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_weights_take_small_steps_and_frozen_ones_keep_their_type(dtype):
    task = TrainTask(scale, optax.sgd(1e-4), jnp.mean, ONES, trainable="w")
    params = last(loop_of(weights(w=dtype(1), base=dtype(1)), task, 100)).model_params
    assert (params["w"].dtype, params["base"].dtype) == (jnp.float32, dtype)
    assert_allclose(params["w"], 0.99, atol=1e-5)


def test_a_policy_can_ask_for_half_precision_weights():
    policy = Policy("bfloat16", "bfloat16")
    task = TrainTask(scale, optax.sgd(0.25), jnp.mean, ONES, precision=policy)
    w = last(loop_of(weights(w=jnp.bfloat16(1)), task, 2)).model_params["w"]
    assert (w.dtype, float(w)) == (jnp.bfloat16, 0.5)


def test_a_model_that_takes_only_half_precision_gets_master_weights_too():
    def apply(variables, x):
        return jax.lax.mul(variables["params"]["w"], x.astype(jnp.bfloat16))

    task = TrainTask(apply, optax.sgd(1e-4), jnp.mean, ONES)
    found = last(loop_of(weights(w=jnp.bfloat16(1)), task, 100))
    assert_allclose(found.model_params["w"], 0.99, atol=1e-5)


class HalfOnly(nn.Module):
    """As a recurrent cell's carry does, `lax.mul` needs one type. The gain is in float32."""

    @nn.compact
    def __call__(self, x):
        w = self.param("w", nn.initializers.ones, (), jnp.bfloat16)
        gain = self.param("gain", nn.initializers.ones, ())
        return jax.lax.mul(w, x.astype(jnp.bfloat16)) + gain * x


class HalfOnlyNnx(nnx.Module):
    def __init__(self, rngs):
        self.w = nnx.Param(jnp.ones((), jnp.bfloat16))
        self.gain = nnx.Param(jnp.ones(()))

    def __call__(self, x):
        return jax.lax.mul(self.w[...], x.astype(jnp.bfloat16)) + self.gain[...] * x


@pytest.mark.parametrize("model", [HalfOnly(), nn.jit(HalfOnly)(), adapt(HalfOnlyNnx)])
def test_master_weights_are_narrowed_for_a_module_that_takes_only_half_precision(model):
    task = TrainTask(model.apply, optax.sgd(1e-4), jnp.mean, ONES)
    halfway = last(loop_of(model.init, task, 50))
    found = last(loop_of(halfway, task, 100))
    assert_close(found.variables, weights(w=0.99, gain=0.99))
    expected = float(jnp.bfloat16(0.99)) + 0.99
    assert_allclose(predict(model.apply, found, ONES[0][0]), expected, atol=1e-5)
    scored = EvalLoop(EvalTask(model.apply, {"mean": jnp.mean}, ONES), 0)(found)
    assert_allclose(scored.metric("mean"), expected, atol=1e-5)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.25),
        optax.chain(CONJUGATE, optax.sgd(0.25)),
        optax.partition(
            {"a": optax.sgd(0.25), "b": optax.chain(optax.sgd(0.25), CONJUGATE)},
            {"a": "a", "b": "b"},
        ),
    ],
    ids=["plain", "conjugating", "each group its own way"],
)
def test_complex_weights_descend(optimizer):
    def distance(outputs):
        return (outputs.real**2 + (outputs.imag - 1) ** 2).sum()

    def both(variables, x):
        return jnp.stack([variables["params"]["a"], variables["params"]["b"]])

    found = last(loop_of(weights(a=0j, b=0j), TrainTask(both, optimizer, distance, ONES), 3))
    assert_allclose(list(found.model_params.values()), [0.875j] * 2, atol=1e-6)


@pytest.mark.slow
def test_a_line_search_finds_a_complex_minimum():
    task = TrainTask(scale, optax.lbfgs(), lambda y: (abs(y - 2 - 1j) ** 2).mean(), ONES)
    assert_allclose(last(loop_of(weights(w=0j), task, 4)).model_params["w"], 2 + 1j, atol=1e-4)


@pytest.mark.parametrize("is_models_own", [False, True])
def test_under_float16_a_bad_label_raises_unless_skipping_was_asked_for(is_models_own):
    model, x = nn.Dense(3, dtype=jnp.float16 if is_models_own else None), np.ones((4, 2))
    data = [(x, np.arange(4) % 3), (x, np.arange(4))]
    task = TrainTask(model.apply, optax.sgd(0.1), cross_entropy, data, precision="float16")
    if is_models_own:
        task = TrainTask(model.apply, static_loss_scale(optax.sgd(0.1), 8), cross_entropy, data)
    with pytest.raises(DivergenceError, match="the loss became non-finite at step 2"):
        last(loop_of(model.init, task, 6))
    skipping = dataclasses.replace(task, skip_non_finite=1)
    assert last(loop_of(model.init, skipping, 6)).metric("skipped_steps", "train") == 3


def test_gradients_that_no_scale_cures_raise_even_between_good_batches():
    data = [*ONES, (np.zeros(4, np.float32), ())]
    task = TrainTask(scale, optax.sgd(0.0), lambda y: jnp.sqrt(y).mean(), data, precision="float16")
    with pytest.raises(DivergenceError, match="not finite at any loss scale"):
        last(loop_of(weights(w=1.0), task, 101))


@pytest.fixture(scope="module")
def averaged():
    """Its weights are -1 to -5, so their mean is -3."""
    task = TrainTask(scale, average_weights(optax.sgd(1.0), decay=1), jnp.mean, ONES)
    return task, last(loop_of(weights(w=np.zeros(2)), task, 5))


def test_copied_weights_keep_their_average_and_edited_ones_are_evaluated(averaged, tmp_path):
    _, checkpoint = averaged
    params = checkpoint.model_params
    for copy in jax.device_get(params), jax.tree.map(jnp.copy, params), {"w": np.full(2, -5.0)}:
        assert_allclose(checkpoint.replace(model_params=copy).eval_variables["params"]["w"], -3)
    for edit in np.float32([5, 5]), np.float32([-5, 0]):
        edited = dataclasses.replace(checkpoint, model_params={"w": edit})
        CheckpointFileWriter(folder := tmp_path / str(edit))(edited)
        for found in edited, CheckpointFileReader(folder).read():
            assert_allclose(found.eval_variables["params"]["w"], edit)
        assert_allclose(edited.replace(model_params=params).eval_variables["params"]["w"], -3)


@pytest.mark.parametrize("donates", [False, True])
def test_an_average_goes_on_after_a_copy_and_starts_again_after_an_edit(averaged, donates):
    task, checkpoint = averaged
    moved = checkpoint.replace(model_params=jax.device_get(checkpoint.model_params))
    loop = loop_of(moved, task, 9, donate_checkpoints=donates)
    sixth = loop.next_step()
    assert_allclose(sixth.eval_variables["params"]["w"], -3.5)
    loop.continue_from(sixth.replace(model_params={"w": jnp.zeros(2)}))
    loop.next_step()
    assert_allclose(loop.next_step().eval_variables["params"]["w"], -1.5)


def test_a_schedule_free_optimizer_forgets_the_weights_from_before_an_edit():
    task = TrainTask(scale, optax.contrib.schedule_free_sgd(1e-3), jnp.mean, ONES)
    loop = loop_of(weights(w=1.0), task, 9)
    loop.continue_from(loop.next_step().replace(model_params={"w": jnp.zeros(())}))
    assert_allclose(loop.next_step().eval_variables["params"]["w"], 0, atol=1e-3)


def test_the_best_variables_earned_the_best_score(averaged, tmp_path):
    _, checkpoint = averaged
    evaluate = EvalLoop(EvalTask(scale, {"loss": jnp.mean}, ONES), 0)
    LowestCheckpointFileWriter(tmp_path, "loss")(scored := evaluate(checkpoint))
    variables = LowestCheckpointFileReader(tmp_path, metric="loss").variables()
    assert type(variables["params"]["w"]) is np.ndarray
    assert_allclose([variables["params"]["w"].sum(), scored.metric("loss")], -6)


@pytest.mark.parametrize(
    ("inner", "slopes"),
    [
        (optax.apply_if_finite(optax.sgd(1.0), 3), [np.inf, 2, np.nan, 2]),
        (optax.MultiSteps(optax.sgd(1.0), 2).gradient_transformation(), [1, 3, 2, 2, 9]),
    ],
    ids=["apply_if_finite", "MultiSteps"],
)
def test_an_average_leaves_out_skipped_steps(inner, slopes):
    data = [(np.full(4, slope, np.float32), ()) for slope in slopes]
    task = TrainTask(scale, average_weights(inner, decay=1), jnp.mean, data)
    found = last(loop_of(weights(w=1.0), task, None))
    assert_allclose(found.eval_variables["params"]["w"], -2)  # The mean of -1 and -3.


class Stretched(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        w = self.param("w", nn.initializers.ones, ())
        return nn.BatchNorm(not train, momentum=0.0, use_bias=False, use_scale=False)(w * x), w


@pytest.mark.parametrize("options", [{}, {"devices": 4, "strategy": "fsdp"}])
def test_an_average_has_the_statistics_of_its_own_activations(options):
    model, x = Stretched(), np.float32([[1], [2], [3], [6]])
    optimizer = average_weights(optax.sgd(1.0), decay=1)
    task = TrainTask(partial(model.apply, train=True), optimizer, lambda _, w: -w, [(x, ())])
    found = last(loop_of(model.init, task, 5, **options))  # The weights are 2 to 6.
    for variables, w in (found.eval_variables, 4), (found.variables, 5):
        statistics = variables["batch_stats"]["BatchNorm_0"]
        assert_close(statistics, {"mean": (w * x).mean(0), "var": (w * x).var(0)})
    recalibrated = found.replace(model_state=jax.tree.map(jnp.ones_like, found.model_state))
    assert_same(recalibrated.eval_variables, {"params": {"w": 4}, **recalibrated.model_state})


def test_logged_metrics_weigh_steps_by_their_terms_and_an_empty_step_has_no_score():
    x, y = np.tile(np.float32([1, 0]), (17, 1)), np.array([0] * 16 + [1])
    data = [(x[:8], y[:8]), (x[:8], np.full(8, -100)), *ArrayData(x, y, 8)]
    task = TrainTask(scale, optax.sgd(0.0), cross_entropy, data, metrics={"accuracy": accuracy})
    steps = []
    found = last(loop_of(weights(w=1.0), task, None, on_step=steps.append))
    right, wrong = math.log(1 + 1 / math.e), math.log(1 + math.e)
    assert_allclose(found.loss, (16 * right + wrong) / 17, rtol=1e-6)
    assert_allclose(found.metric("accuracy", "train"), 16 / 17, rtol=1e-6)
    assert np.isnan([steps[1].loss, steps[1].metrics["accuracy"]]).all()
    assert (found.n_examples, found.n_terms) == (33, 25)


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(Path(__file__).with_name("released_runs"), tmp_path / "runs")


def test_a_released_run_in_bfloat16_resumes_with_master_weights(released):
    stored = CheckpointFileReader(released / "bfloat16").read()
    assert stored.model_params["kernel"].dtype == jnp.bfloat16
    (found,) = released_scripts.bfloat16(released / "bfloat16", 4)
    x, y = released_scripts.DATA[0]
    params, optimizer = optax.tree.cast(stored.model_params, jnp.float32), optax.adamw(1e-4)
    moments = optax.tree.cast(stored.optimizer_state[0][1:], jnp.float32)
    state = (optax.ScaleByAdamState(3, *moments), *optimizer.init(params)[1:])
    grads = jax.grad(lambda p: released_scripts.error(x @ p["kernel"] + p["bias"], y))(params)
    updates, _ = optimizer.update(grads, state, params)
    assert_close(found.model_params, optax.apply_updates(params, updates), 1e-6)
    assert (found.step, found.n_examples) == (4, None)


def test_a_released_run_keeps_its_average(released):
    stored = CheckpointFileReader(released / "averaged").read()
    average = stored.optimizer_state.average
    assert_same(stored.eval_variables, {"params": average, **stored.model_state})
    (found,) = released_scripts.averaged(released / "averaged", 4)
    expected = jax.tree.map(lambda old, new: (3 * old + new) / 4, average, found.model_params)
    assert_close(found.eval_variables["params"], expected)
    dense = expected["Dense_0"]
    mean = (released_scripts.X @ dense["kernel"] + dense["bias"]).mean(0)
    old_mean = stored.model_state["batch_stats"]["BatchNorm_0"]["mean"]
    assert_close(found.eval_variables["batch_stats"]["BatchNorm_0"]["mean"], (old_mean + mean) / 2)


def test_a_released_run_that_stopped_early_stays_stopped(released):
    folder = released / "stopped_early"
    assert CheckpointFileReader(folder).read().should_stop
    assert [c.step for c in released_scripts.stopped_early(folder, 50)] == [5]
    assert [c.step for c in released_scripts.stopped_early(folder, 50, patience=3)] == [5, 6, 7]


def test_a_released_run_that_was_preempted_finishes_its_interval(released):
    (found,) = released_scripts.preempted(released / "preempted", 11)
    assert (found.step, found.loss) == (11, np.mean(range(2, 12)))
