"""What a loop reports of one step: each module's norms, and the learning rate."""

import jax
import numpy as np
import optax
import pytest

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.optimizer import dynamic_loss_scale
from flax_extra.report import LivePlot
from tests.toys import LINEAR, Net, assert_same, batches, last, make_loop, mse, variables_of

ON = {"layer_metrics": True}


def norm(tree):
    return np.linalg.norm(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]))


@pytest.mark.parametrize(
    "options",
    [
        {"n_steps_per_dispatch": 2, "task": ON | {"n_micro_batches": 2}},
        pytest.param({"devices": 2, "strategy": "pmap"}, marks=pytest.mark.slow),
        pytest.param({"devices": 2, "strategy": "fsdp"}, marks=pytest.mark.slow),
    ],
)
def test_the_norms_are_those_of_the_checkpoints_step(options):
    model = Net()
    data = batches(8, 8, 8, 8)
    params = variables_of(model)["params"]
    optimizer = dynamic_loss_scale(optax.sgd(0.1))
    loop = make_loop(
        model, data, init={"params": params}, optimizer=optimizer, **{"task": ON} | options
    )

    gradient = jax.jit(jax.grad(lambda params, x, y: mse(model.apply({"params": params}, x), y)))
    for batch in data:
        grads = jax.device_get(gradient(params, *batch))
        params = jax.tree.map(lambda weight, grad: np.asarray(weight) - 0.1 * grad, params, grads)
    expected = {}
    for module in "Dense_0", "Dense_1":
        expected[f"{module}/gradients_l2norm"] = norm(grads[module])
        expected[f"{module}/updates_l2norm"] = 0.1 * norm(grads[module])
        expected[f"{module}/weights_l2norm"] = norm(params[module])
    assert last(loop).metrics["layers"] == pytest.approx(expected, rel=1e-5)


def test_they_can_be_turned_on_at_a_resume_and_change_no_weight(tmp_path):
    data = batches(4, 4, 4)
    first, whole = make_loop(LINEAR, data)
    assert set(whole.metrics) == {"train"}
    CheckpointFileWriter(tmp_path)(first)
    resumed = last(make_loop(LINEAR, data, init=CheckpointFileReader(tmp_path), task=ON))
    assert_same(resumed.model_params, whole.model_params)
    bias = resumed.model_params["bias"]
    assert resumed.metric("bias/weights_l2norm", "layers") == pytest.approx(norm(bias))

    plot = LivePlot()
    plot(resumed)
    assert "'loss'" in repr(plot)
    assert "bias" not in repr(plot)


def test_a_skipped_step_has_no_update_and_a_frozen_module_no_norms():
    [(x, y)] = batches(4)
    task = ON | {"skip_non_finite": 1, "trainable": "Dense_1/*"}
    layers = last(make_loop(Net(), [(x, y), (x, y * np.nan)], task=task)).metrics["layers"]
    assert {name.partition("/")[0] for name in layers} == {"Dense_1"}
    assert layers["Dense_1/updates_l2norm"] == 0
    assert np.isnan(layers["Dense_1/gradients_l2norm"])


def test_on_step_gets_the_rate_of_each_step():
    seen = []
    optimizer = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.4, 0.0, 4))
    options = {"on_step": seen.append, "n_steps_per_dispatch": 2}
    checkpoint = last(make_loop(LINEAR, batches(4, 4, 4, 4), optimizer=optimizer, **options))
    rates = [progress.metrics["learning_rate"] for progress in seen]
    assert rates == pytest.approx([0.4, 0.3, 0.2, 0.1])
    assert checkpoint.metric("learning_rate", "train") == rates[-1]
