"""On any mesh, each array has the shards that it should, and the results are one device's."""

import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.sharding import PartitionSpec as P

from flax_extra._internal.trees import by_name
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.evaluation import EvalLoop, EvalTask, predict
from flax_extra.metrics import cross_entropy, whole_set
from flax_extra.optimizer import auto_singd, average_weights, singd
from flax_extra.training import StepTask, TrainLoop, TrainTask, objective
from flax_extra.weights import load_weights, save_weights
from tests.sharding.models import RULES, Linen, batches, init_and_apply, mesh_of, shard_shapes
from tests.toys import KEY, assert_close, last

pytestmark = pytest.mark.devices(4)

DATA, HELD_OUT = batches(8, 8, 8), batches(6)
MOMENTUM = optax.sgd(0.1, momentum=0.9)
TASKS = {
    "sgd": {"optimizer": MOMENTUM},
    "parts": {"optimizer": MOMENTUM, "n_micro_batches": 2, "trainable": ["up/*", "embed/*"]},
    "singd": {"optimizer": singd(0.02, update_every=2, lr_cov=0.1)},
    "singd parts": {
        "optimizer": auto_singd(0.01),
        "n_micro_batches": 2,
        "trainable": ["up/*", "down/*"],
    },
    "bfloat16": {"optimizer": MOMENTUM, "precision": "bfloat16"},
    "float16": {"optimizer": MOMENTUM, "precision": "float16"},
    "average": {"optimizer": average_weights(optax.inject_hyperparams(optax.sgd)(0.1), 0.5)},
    "schedule-free": {"optimizer": optax.contrib.schedule_free_sgd(0.1, b1=0.9)},
}
# The shards of embed/embedding (7 x 8), up/kernel (8 x 16) and down/kernel (16 x 7).
SHARDS = {
    ((2, 2), "jit"): [(7, 8), (8, 8), (8, 7)],
    ((1, 4), "jit"): [(7, 8), (8, 4), (4, 7)],
    ((4, 1), "jit"): [(7, 8), (8, 16), (16, 7)],
    ((2, 2), "fsdp"): [(7, 4), (4, 8), (8, 7)],
    ((1, 4), "fsdp"): [(7, 8), (8, 4), (4, 7)],
    ((4, 1), "fsdp"): [(7, 2), (2, 16), (4, 7)],
}
MATRICES = ("embed/embedding", "up/kernel", "down/kernel")


def loop_of(init, apply, name="sgd", n_steps=3, **options):
    task = TrainTask(apply, loss=cross_entropy, data=DATA, **TASKS[name])
    return TrainLoop(init, task, KEY, n_steps=n_steps, stdout=False, **options)


def evaluated(checkpoint, apply, **options):
    metrics = {"loss": cross_entropy, "largest": whole_set(lambda logits, _: logits.max())}
    return EvalLoop(EvalTask(apply, metrics, HELD_OUT), KEY, **options)(checkpoint)


def outcome(checkpoint):
    metrics = checkpoint.flat_metrics | {"train/seconds_per_step": 0}
    return by_name((checkpoint.variables, checkpoint.eval_variables)), metrics


@functools.cache
def on_one_device(name):
    init, apply = init_and_apply("plain")
    return evaluated(last(loop_of(init, apply, name, devices=1)), apply)


def assert_shards(checkpoint, expected):
    params = shard_shapes(checkpoint.model_params)
    assert [params[name] for name in MATRICES] == expected
    trained = by_name(checkpoint.trainable_params)
    mirrors = [
        (leaf.sharding.shard_shape(leaf.shape), params[name])
        for path, leaf in by_name(checkpoint.optimizer_state).items()
        for name in trained
        if path.endswith(name) and leaf.shape == trained[name].shape
    ]
    assert len(mirrors) >= len(trained)
    assert all(found == wanted for found, wanted in mirrors), mirrors


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "kind", "axes", "how", "strategy", "name"),
    [
        ((2, 2), "linen", "auto", "given", "jit", "sgd"),
        ((2, 2), "nnx", "explicit", "set", "fsdp", "sgd"),
        slow((2, 2), "logical", "explicit", "given", "fsdp", "singd"),
        slow((2, 2), "sharded", "auto", "set", "jit", "singd parts"),
        slow((1, 4), "sharded", "explicit", "set", "fsdp", "parts"),
        slow((1, 4), "logical", "auto", "set", "jit", "parts"),
        slow((4, 1), "linen", "explicit", "set", "fsdp", "sgd"),
        slow((4, 1), "nnx", "auto", "given", "jit", "singd"),
        slow((2, 2), "linen", "explicit", "set", "fsdp", "bfloat16"),
        slow((1, 4), "nnx", "explicit", "given", "jit", "float16"),
    ],
)
def test_a_mesh_equals_one_device(shape, kind, axes, how, strategy, name):
    expected, mesh = on_one_device(name), mesh_of(*shape, explicit=axes == "explicit")
    options = {"strategy": strategy} | ({"devices": mesh} if how == "given" else {})
    with jax.set_mesh(mesh) if how == "set" else contextlib.nullcontext():
        init, apply = init_and_apply(kind, mesh)
        with nn.logical_axis_rules(RULES):
            loop = loop_of(init, apply, name, **options)
        checkpoint = evaluated(last(loop), apply)
        # Each device rounds its own partial sums, to 8 or 11 bits.
        tolerance = {"bfloat16": 2**-6, "float16": 2**-9}.get(name, 1e-5)
        assert_close(outcome(checkpoint), outcome(expected), tolerance)
    assert_shards(checkpoint, SHARDS[shape, strategy])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["average", "schedule-free"])
def test_stages_and_a_resume_under_a_mesh_with_explicit_axes(name, tmp_path):
    expected, (init, apply) = on_one_device(name), init_and_apply("linen")
    tokens = HELD_OUT[0][0]
    logits = jax.jit(apply)(expected.eval_variables, tokens)
    with jax.set_mesh(mesh_of(2, 2, explicit=True)), CheckpointFileWriter(tmp_path) as write:
        write(last(loop_of(init, apply, name, n_steps=2)))
        checkpoint = write(last(loop_of(CheckpointFileReader(tmp_path, init), apply, name)))
        assert_close(outcome(evaluated(checkpoint, apply)), outcome(expected))
        assert_close(predict(apply, checkpoint, tokens), logits)
        stored = CheckpointFileReader(tmp_path).read()
        assert_close(outcome(evaluated(stored, apply)), outcome(expected))
        assert_close(predict(apply, stored, tokens, devices=1), logits)
        save_weights(tmp_path / "weights.safetensors", checkpoint.eval_variables)
    saved = load_weights(tmp_path / "weights.safetensors")
    assert_close(by_name(saved), by_name(expected.eval_variables))
    assert_shards(checkpoint, SHARDS[(2, 2), "jit"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linen", "sharded"])
def test_a_stored_run_keeps_its_splits_without_a_target(kind, tmp_path):
    mesh, other = mesh_of(2, 2), mesh_of(1, 4)
    init, apply = init_and_apply(kind, mesh)
    with CheckpointFileWriter(tmp_path) as write:
        write(next(loop_of(init, apply, devices=mesh, strategy="fsdp")))
        checkpoint = write(next(loop_of(CheckpointFileReader(tmp_path), apply, devices=other)))
    assert_shards(checkpoint, SHARDS[(1, 4), "jit"])
    stored = CheckpointFileReader(tmp_path).read()
    checkpoint = last(loop_of(stored, apply, devices=mesh, strategy="fsdp"))
    assert_shards(checkpoint, SHARDS[(2, 2), "fsdp"])
    assert_close(by_name(checkpoint.variables), by_name(on_one_device("sgd").variables))

    seen = []

    @objective
    def spy(model, tokens, labels):
        kernel = by_name(model.params)["up/kernel"]
        jax.debug.inspect_array_sharding(kernel, callback=seen.append)
        return cross_entropy(model(tokens), labels)

    EvalLoop(EvalTask(apply, {"loss": spy}, HELD_OUT), KEY, devices=other)(stored)
    assert [sharding.shard_shape((8, 16)) for sharding in seen] == [(8, 4)]
    evaluated(stored, apply)  # Without a mesh the splits mean nothing, so there is no warning.


def test_a_step_of_the_users_own():
    init, apply = init_and_apply("linen")

    def step(state, batch, key, number):
        def loss_of(params):
            return cross_entropy(apply({"params": params}, *batch[0]), *batch[1])[0]

        loss, grads = jax.value_and_grad(loss_of)(state.params)
        updates, moments = MOMENTUM.update(grads, state.optimizer_state)
        params = optax.apply_updates(state.params, updates)
        return state._replace(params=params, optimizer_state=moments), {"loss": loss}

    task = StepTask(step, [((x,), (y,)) for x, y in DATA], init_optimizer=MOMENTUM.init)
    options = {"devices": mesh_of(2, 2, explicit=True), "strategy": "fsdp", "stdout": False}
    checkpoint = last(TrainLoop(init, task, KEY, **options))
    assert_shards(checkpoint, SHARDS[(2, 2), "fsdp"])
    assert_close(by_name(checkpoint.variables), by_name(on_one_device("sgd").variables))


class ByHand(Linen):
    """Splits its outputs itself, and sums the parts again."""

    @nn.compact
    def __call__(self, tokens):
        logits = jax.lax.with_sharding_constraint(super().__call__(tokens), P("data"))
        halves = jnp.stack([logits / 2] * 2)
        total = functools.partial(jax.lax.psum, axis_name="model")
        return jax.shard_map(total, in_specs=P("model", "data"), out_specs=P(None, "data"))(halves)[
            0
        ]


def test_a_model_can_constrain_and_map_over_the_mesh():
    model, mesh = ByHand("linen"), mesh_of(2, 2, explicit=True)
    checkpoint = evaluated(last(loop_of(model.init, model.apply, devices=mesh)), model.apply)
    assert_close(outcome(checkpoint), outcome(on_one_device("sgd")))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "pmap"])
def test_several_axes_can_split_the_batch(strategy):
    (init, apply), mesh = init_and_apply("plain"), mesh_of(2, 2, names=("node", "local"))
    loop = loop_of(init, apply, devices=mesh, strategy=strategy, axis_name=("node", "local"))
    checkpoint = evaluated(last(loop), apply)
    assert_close(outcome(checkpoint), outcome(on_one_device("sgd")))
    quarters = [(7, 2), (8, 4), (4, 7)]
    assert_shards(checkpoint, quarters if strategy == "fsdp" else SHARDS[(4, 1), "jit"])
    assert checkpoint.layout == (mesh, strategy, ("node", "local"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("another axis", "params/down/kernel names the axis 'tensor', which is not in use"),
        slow("no mesh", "params/down/kernel names the axis 'tensor', which is not in use"),
        slow("three devices", "params/down/kernel splits 16 over 'tensor'"),
    ],
)
def test_an_annotation_that_cannot_be_followed_gets_one_warning(where, message):
    model = Linen("linen", axis="tensor")
    devices = {
        "another axis": mesh_of(2, 2),
        "no mesh": 4,
        "three devices": jax.sharding.Mesh([jax.devices()[:3]], ("data", "tensor")),
    }[where]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop = loop_of(model.init, model.apply, devices=devices)
        checkpoint = evaluated(last(loop), model.apply)
        predict(model.apply, checkpoint, HELD_OUT[0][0])
    assert [message in str(warning.message) for warning in caught] == [True]
    assert_shards(checkpoint, SHARDS[(4, 1), "jit"])
    assert_close(outcome(checkpoint), outcome(on_one_device("sgd")))


def test_logical_names_without_rules_get_a_warning():
    with pytest.warns(UserWarning, match="down/kernel has logical names, but no nn.logical_axis"):
        loop_of(*init_and_apply("logical"), devices=mesh_of(2, 2))


def test_the_axis_named_batch_splits_the_batch_wherever_it_stands():
    (init, apply), mesh = init_and_apply("linen"), mesh_of(2, 2, names=("model", "batch"))
    checkpoint = next(loop_of(init, apply, devices=mesh, strategy="fsdp"))
    assert checkpoint.layout.axis_name == "batch"
    assert checkpoint.model_params["up"]["kernel"].value.sharding.spec == P("batch", "model")


def test_no_mesh_is_in_scope_unless_one_is_given():
    (init, apply), seen = init_and_apply("plain"), []

    def watched(variables, tokens):
        seen.append(jax.sharding.get_abstract_mesh().empty)
        return apply(variables, tokens)

    loop_of(init, watched, devices=4).trace_step()
    assert seen
    assert all(seen)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "pmap"}, "also has the axis 'model'"),
        ({"axis_name": "rows"}, "axis_name 'rows': choose one of 'data', 'model'"),
        ({"axis_name": ("data", "data")}, "axis_name must name distinct axes"),
        ({"axis_name": ("data", "model"), "devices": 4}, "pass a mesh as devices"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        loop_of(*init_and_apply("plain"), **{"devices": mesh_of(2, 2)} | options)


@pytest.mark.slow
def test_a_dropout_mask_does_not_depend_on_the_mesh():
    model = nn.Sequential([Linen("linen"), nn.Dropout(0.5, deterministic=False)])
    one, four = (next(loop_of(model.init, model.apply, devices=d)) for d in (1, mesh_of(2, 2)))
    np.testing.assert_allclose(four.loss, one.loss, atol=1e-5)
