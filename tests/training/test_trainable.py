"""Frozen parameters, against a hand-written step that differentiates only the others."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.optimizer import singd
from flax_extra.training import TrainLoop, TrainTask
from tests.toys import (
    LINEAR,
    Net,
    assert_close,
    assert_same,
    batches,
    by_hand,
    last,
    make_loop,
    mse,
    variables_of,
)

DATA, MODEL = batches(8, 8, 8), Net()
HEAD = {"trainable": "Dense_1/*"}


def head_by_hand(params):
    first = params["Dense_0"]
    features = [(np.tanh(x @ first["kernel"] + first["bias"]), y) for x, y in DATA]
    return features, {"params": params["Dense_1"]}


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (
            {"trainable": ["*1/kernel", "*1/bias"], "n_micro_batches": 2},
            {"n_steps_per_dispatch": 2},
        ),
        ({"trainable": lambda path, leaf: leaf.shape[-1] == 2}, {"strategy": "pmap", "devices": 4}),
        (HEAD, {"strategy": "fsdp", "devices": 4}),
    ],
)
def test_only_the_chosen_leaves_train_and_count(task, options, capsys):
    variables, optimizer = variables_of(MODEL), optax.sgd(0.1, momentum=0.9)
    features, head = head_by_hand(variables["params"])
    expected, history = by_hand(LINEAR, head, optimizer, features)
    options |= {"init": variables, "optimizer": optimizer, "stdout": True}
    first, checkpoint = make_loop(MODEL, DATA, task=task, **options)

    assert_close(checkpoint.trainable_params, {"Dense_1": expected["params"]})
    assert_same(checkpoint.model_params["Dense_0"], variables["params"]["Dense_0"])
    assert first.model_params["Dense_0"]["kernel"] is checkpoint.model_params["Dense_0"]["kernel"]
    assert list(checkpoint.optimizer_state[0].trace) == ["Dense_1"]
    assert "trainable weights: 18 " in capsys.readouterr().out
    norms = [checkpoint.metric(f"{name}_l2norm", "train") for name in ("gradients", "weights")]
    assert_close(norms, list(map(optax.tree.norm, (history[-1][1], expected))))


def test_singd_sees_only_the_trainable_layers():
    variables, optimizer = variables_of(MODEL), singd(0.1, update_every=2)
    features, head = head_by_hand(variables["params"])
    expected = last(make_loop(LINEAR, features, init=head, optimizer=optimizer))
    found = last(make_loop(MODEL, DATA, init=variables, optimizer=optimizer, task=HEAD))
    assert_close(found.model_params["Dense_1"], expected.model_params)


def test_a_frozen_leaf_keeps_its_dtype_and_is_no_constant():
    params = jax.tree.map(lambda leaf: np.array(leaf, jnp.bfloat16), variables_of(MODEL)["params"])
    loop = make_loop(MODEL, DATA, init={"params": params}, task=HEAD | {"precision": "bfloat16"})
    kernel = params["Dense_0"]["kernel"].copy()
    params["Dense_0"]["kernel"][:] = 0  # The loop has its own copy.
    assert "tensor<3x8xbf16>" in loop.trace_step().lower().as_text().partition("->")[0]
    found = last(loop).model_params
    assert (found["Dense_0"]["kernel"].dtype, found["Dense_1"]["kernel"].dtype) == (
        "bfloat16",
        "float32",
    )
    assert (found["Dense_0"]["kernel"] == kernel).all()


@pytest.mark.parametrize(("trainable", "moves"), [("Dense_*", False), ("BatchNorm_0/bias", True)])
def test_batch_statistics_are_kept_where_the_module_is_wholly_frozen(trainable, moves):
    checkpoint = last(make_loop(Net(batch_norm=True), DATA, task={"trainable": trainable}))
    assert checkpoint.model_state["batch_stats"]["BatchNorm_0"]["mean"].any() == moves


def test_a_resume_needs_the_same_trainable(tmp_path):
    CheckpointFileWriter(tmp_path)(next(make_loop(MODEL, DATA, task=HEAD)))
    reader = CheckpointFileReader(tmp_path, MODEL.init)
    assert list(reader.read().trainable_params) == ["Dense_1"]
    resumed = last(make_loop(MODEL, DATA, init=reader, task=HEAD))
    assert_same(resumed.variables, last(make_loop(MODEL, DATA, task=HEAD)).variables)
    with pytest.raises(
        ValueError, match=r"Dense_0/bias was frozen and now trains.*unfreeze in stages"
    ):
        make_loop(MODEL, DATA, init=reader)


@pytest.mark.parametrize(
    ("trainable", "message"),
    [
        (["*bias", "kernel"], "'kernel' matches no parameter.*Dense_0/bias, Dense_0/kernel"),
        (lambda path, leaf: False, "selects no parameter.*Dense_1/kernel"),
        ([], "trainable must be a glob"),
        (int, "adapter.select"),
    ],
)
def test_mistakes(trainable, message):
    with pytest.raises(ValueError, match=message):
        make_loop(MODEL, DATA, task={"trainable": trainable})


def test_an_integer_parameter_must_be_frozen():
    variables = {"params": {"kernel": np.ones((3, 2), np.int8), "bias": np.zeros(2)}}
    with pytest.raises(ValueError, match=r"kernel is int8.*trainable="):
        make_loop(LINEAR, DATA, init=variables)


def test_a_frozen_base_of_four_bits_trains_and_resumes(tmp_path):
    base = np.arange(-3, 3).reshape(3, 2)
    extra = np.zeros((3, 2), np.float32)
    data = batches(4, 4, 4)

    def apply(variables, x):
        return x @ (variables["params"]["base"].astype(np.float32) + variables["params"]["extra"])

    def train(init, n_steps):
        task = TrainTask(apply, optax.sgd(0.1), mse, data, trainable="extra")
        return last(TrainLoop(init, task, 0, n_steps=n_steps, stdout=False, memory_limit=2**30))

    narrow = {"params": {"base": base.astype(jnp.int4), "extra": extra}}
    CheckpointFileWriter(tmp_path)(train(narrow, 2))
    found = train(CheckpointFileReader(tmp_path, target=narrow), 3)
    expected = train({"params": {"base": base.astype(np.float32), "extra": extra}}, 3)
    assert found.model_params["base"].dtype == jnp.int4
    assert_close(found.model_params["extra"], expected.model_params["extra"])
