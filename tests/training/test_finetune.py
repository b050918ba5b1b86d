"""Frozen bases and moving averages, through the loop, evaluation and storage."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.sharding import Mesh

from flax_extra._internal.trees import by_name
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.metrics import cross_entropy
from flax_extra.optimizer import average_weights, singd, static_loss_scale
from flax_extra.precision import cast
from tests.model.compare import random_variables
from tests.model.test_gpt2 import MODEL, TOKENS
from tests.optimizer.test_average import numpy_average
from tests.toys import (
    KEY,
    LINEAR,
    Net,
    arrays,
    assert_close,
    assert_same,
    batches,
    last,
    make_loop,
    mse,
    variables_of,
)

SGD = optax.sgd(0.1)
GPT2 = MODEL.clone(n_layers=1)
TEXT = [(TOKENS[:, :-1], TOKENS[:, 1:])]


def store(folder, checkpoint):
    with CheckpointFileWriter(folder) as write:
        write(checkpoint)
    return CheckpointFileReader(folder).read()


class Int8WithAdapter(nn.Module):
    @nn.compact
    def __call__(self, x):
        kernel = self.param(
            "quantized", lambda _: jnp.array([[127, -3], [40, 9], [-128, 77]], "i1")
        )
        down = self.param("lora_a", nn.initializers.normal(1), (3, 2))
        up = self.param("lora_b", nn.initializers.zeros, (2, 2))
        return x @ (kernel / 127) + x @ down @ up


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_an_int8_base_with_float_adapters_trains(precision, tmp_path):
    model, (x, y) = Int8WithAdapter(), arrays(16)
    variables = variables_of(model)
    base = {"quantized": variables["params"]["quantized"]}
    adapters = {name: leaf for name, leaf in variables["params"].items() if name not in base}
    gradient = jax.jit(jax.grad(lambda a: mse(model.apply({"params": base | a}, x), y)))
    for _ in range(5):
        adapters = optax.tree.add_scale(adapters, -0.1, gradient(adapters))
    task = {"trainable": "lora_*", "precision": precision}
    first, final = make_loop(model, [(x, y)], init=variables, task=task, n_steps=5)
    assert final.loss < first.loss
    assert_close(final.trainable_params, adapters, 1e-2 if precision else 1e-5)
    for checkpoint in (final, store(tmp_path, final)):
        found = checkpoint.model_params["quantized"]
        np.testing.assert_array_equal(found, base["quantized"], strict=True)


@pytest.mark.slow
def test_frozen_batch_statistics_stay_bit_identical():
    model = Net(batch_norm=True)
    variables = random_variables(model, arrays(2)[0])
    variables["batch_stats"] = jax.tree.map(abs, variables["batch_stats"])  # One is a variance.

    def statistics(trainable):
        task = {"trainable": trainable, "n_micro_batches": 2}
        loop = make_loop(model, batches(8, 8), init=variables, task=task, n_steps=3)
        return last(loop).model_state["batch_stats"]["BatchNorm_0"]

    before = variables["batch_stats"]["BatchNorm_0"]
    assert_same(statistics("Dense_*"), before)
    assert not np.allclose(statistics("BatchNorm_0/bias")["mean"], before["mean"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "task"),
    [
        (average_weights(SGD, 0.8), {"skip_non_finite": 1, "trainable": "kernel"}),
        (average_weights(SGD, 0.8), {"precision": "float16", "skip_non_finite": 1}),
        (static_loss_scale(average_weights(singd(0.1, update_every=1), 0.8), 4), {}),
    ],
    ids=["frozen leaves", "float16", "singd"],
)
def test_the_average_survives_a_skip_and_a_resume_and_is_what_is_evaluated(
    optimizer, task, tmp_path
):
    data = [(x / 4, y / 4) for x, y in batches(8, 8, 8, 8, 8)]  # Small, so that no scale overflows.
    data[1][0][0, 0] = np.nan
    options = {"optimizer": optimizer, "task": task, "n_steps": 5, "n_steps_per_checkpoint": 1}
    run = list(make_loop(LINEAR, data, **options))
    assert_same(run[1].eval_variables, run[0].eval_variables)
    wanted = {"params": numpy_average([c.model_params for c in run if c.step != 2], 0.8)}
    assert_close(run[-1].eval_variables, wanted, 1e-6)

    assert_same(store(tmp_path, run[2]).eval_variables, run[2].eval_variables)
    resumed = last(make_loop(LINEAR, data, init=CheckpointFileReader(tmp_path), **options))
    assert_same(resumed.eval_variables, run[-1].eval_variables)

    x, y = arrays(8)
    evaluate = EvalLoop(EvalTask(LINEAR.apply, {"mse": mse}, [(x, y)]), KEY)
    averaged, plain = (float(mse(LINEAR.apply(v, x), y)) for v in (wanted, resumed.variables))
    assert abs(averaged - plain) > 1e-3
    assert evaluate(resumed).metric("mse") == pytest.approx(averaged, abs=1e-5)
    copied = resumed.replace(model_params=jax.tree.map(jnp.copy, resumed.model_params))
    assert evaluate(copied).metric("mse") == pytest.approx(averaged, abs=1e-5)


def test_a_stored_schedule_free_run_gives_its_evaluation_point(tmp_path):
    free = optax.inject_hyperparams(optax.contrib.schedule_free_sgd)(learning_rate=0.3)
    optimizer, task = optax.chain(optax.clip(10), free), {"trainable": "kernel"}
    final = last(make_loop(LINEAR, batches(8, 8), optimizer=optimizer, task=task, n_steps=4))
    state = final.optimizer_state[1].inner_state
    point = optax.contrib.schedule_free_eval_params(state, final.trainable_params)
    assert not np.allclose(point["kernel"], final.model_params["kernel"], atol=1e-3)
    for checkpoint in (final, store(tmp_path, final)):
        assert_close(checkpoint.eval_variables, {"params": final.model_params | point})


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(average_weights(SGD), optax.scale(0.5)),
        optax.partition({"all": average_weights(SGD)}, {"kernel": "all", "bias": "all"}),
    ],
    ids=["chain", "partition"],
)
@pytest.mark.parametrize("precision", [None, "float16"])
def test_an_average_inside_another_transformation_is_refused(optimizer, precision):
    with pytest.raises(ValueError, match="average_weights must wrap the whole optimizer"):
        list(
            make_loop(
                LINEAR, batches(8), optimizer=optimizer, task={"precision": precision}, n_steps=1
            )
        )


def test_a_wrong_or_changed_trainable_is_explained(tmp_path):
    def train(trainable, n_steps, init=None):
        task = {"trainable": trainable}
        return last(make_loop(LINEAR, batches(8), init=init, task=task, n_steps=n_steps))

    with pytest.raises(ValueError, match=r"'\*lora_\*' matches no parameter.*bias, kernel"):
        train("*lora_*", 1)
    stored = store(tmp_path, train("bias", 1))
    for other in ("kernel", None):
        with pytest.raises(
            ValueError, match=r"trainable.*unfreeze in stages.*reader\.variables\(\)"
        ):
            train(other, 2, CheckpointFileReader(tmp_path, target=LINEAR.init))
    unfrozen = train(None, 1, CheckpointFileReader(tmp_path).variables())
    assert not np.array_equal(unfrozen.model_params["kernel"], stored.model_params["kernel"])


@pytest.mark.slow
@pytest.mark.devices(4)
def test_gpt2s_adapters_train_alike_on_any_devices_with_no_warning():
    variables = random_variables(GPT2, TOKENS)

    def train(devices):
        task = {"trainable": "*lora_*"}
        options = {"init": variables, "loss": cross_entropy, "task": task, "n_steps": 2}
        return last(make_loop(GPT2, TEXT, devices=devices, **options))

    alone = train(1)
    assert_close(train(2).trainable_params, alone.trainable_params)
    split = train(Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("batch", "model")))
    assert_close(split.trainable_params, alone.trainable_params)
    params = by_name(split.model_params)
    assert params["block_0/mlp/hidden/kernel"].addressable_shards[0].data.shape == (16, 32)
    assert params["block_0/attention/lora_b/kernel"].addressable_shards[0].data.shape == (2, 24)


@pytest.mark.slow
def test_singd_preconditions_gpt2s_adapters_over_a_bfloat16_base():
    variables = cast(random_variables(GPT2, TOKENS), "bfloat16")
    task = {"trainable": "*lora_*", "precision": "bfloat16"}
    optimizer = singd(0.3, update_every=1, loss_average="batch+sequence")
    options = {"init": variables, "loss": cross_entropy, "task": task, "n_steps": 20}
    first, final = make_loop(GPT2, TEXT, optimizer=optimizer, **options)
    assert final.loss < first.loss
    given = by_name(variables["params"])
    for name, leaf in by_name(final.model_params).items():
        assert leaf.dtype == (jnp.float32 if "lora_" in name else jnp.bfloat16)
        assert np.array_equal(leaf, given[name]) == ("lora_" not in name)
