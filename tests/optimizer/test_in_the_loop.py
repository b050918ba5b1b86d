"""SINGD, loss scaling, mixed precision and micro-batches together, through `TrainLoop`."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

from flax_extra._internal.trees import by_name
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.data import ArrayData, digits
from flax_extra.model import GPT2, RNNLM, SmallCNN
from flax_extra.optimizer import (
    auto_singd,
    average_weights,
    dynamic_loss_scale,
    label_by_layer,
    singd,
    static_loss_scale,
)
from flax_extra.training import TrainLoop, TrainTask, objective
from flax_extra.training._program import Program
from tests.equations import equations, operand_types
from tests.optimizer.cases import assert_close, assert_identical, random_params, train

pytestmark = pytest.mark.usefixtures("quick_compilation")
DIAGONAL = ("diagonal", "diagonal")


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def loop(init, task, n_devices=1, **options):
    return TrainLoop(init, task, jax.random.key(0), devices=n_devices, stdout=False, **options)


def padded_cross_entropy(logits, labels):
    terms = optax.softmax_cross_entropy_with_integer_labels(logits, labels) * (labels > 0)
    return terms.sum() / (labels > 0).sum(), (labels > 0).sum()


def summed_cross_entropy(logits, labels):
    return cross_entropy(logits, labels) * labels.size


TAGGER = nn.Sequential([nn.Conv(3, (2,)), jnp.tanh, nn.Dense(3)])
FAST = {"update_every": 2, "lr_cov": 0.1, "damping": 0.1}
SETUPS = {
    "sgd": (optax.sgd(0.3, 0.9), cross_entropy),
    "sgd, weighted": (optax.sgd(0.3, 0.9), padded_cross_entropy),
    "singd": (singd(0.3, **FAST), cross_entropy),
    "singd, weighted": (singd(0.3, loss_average="batch+sequence", **FAST), padded_cross_entropy),
    "singd, summed": (
        singd(0.01, kfac_like=True, loss_average=None, **FAST | {"lr_cov": 1e-4}),
        summed_cross_entropy,
    ),
}


@functools.cache
def whole_batches(setup, n_rows):
    """The variables and batches of a run, and where a plain loop on one device ends."""
    (optimizer, loss), rng = SETUPS[setup], np.random.default_rng(0)
    batches = [
        (rng.normal(size=(n_rows, 2, 2)), rng.integers(3, size=(n_rows, 2))) for _ in range(3)
    ]
    batches[0][1][:4] = 0  # With padding, a whole part of this batch has no weight.
    params = random_params(TAGGER, batches[0][0])

    def loss_fn(params, batch):
        return loss(TAGGER.apply({"params": params}, batch[0]), batch[1])

    if setup == "singd":  # A task reads from the loss what a plain loop must be told.
        optimizer = singd(0.3, loss_average="batch+sequence", **FAST)
    expected = train(optax.with_extra_args_support(optimizer), loss_fn, params, batches)
    return {"params": params}, batches, expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "n_rows", "n_micro_batches", "n_devices", "strategy"),
    [
        *[
            (setup, 16, *cut)
            for setup in ("sgd", "singd")
            for cut in [(4, 1, "jit"), (1, 4, "jit"), (1, 4, "pmap"), (4, 4, "jit"), (4, 4, "pmap")]
        ],
        ("singd", 16, 2, 2, "fsdp"),
        ("sgd", 11, 4, 1, "jit"),
        ("sgd, weighted", 11, 4, 4, "jit"),
        ("sgd, weighted", 16, 4, 4, "pmap"),
        ("singd, weighted", 16, 2, 4, "pmap"),
        ("singd, summed", 11, 3, 2, "pmap"),
    ],
)
def test_however_a_batch_is_cut_the_step_is_the_whole_batchs(
    float64, setup, n_rows, n_micro_batches, n_devices, strategy
):
    variables, batches, expected = whole_batches(setup, n_rows)
    options = {
        "n_micro_batches": n_micro_batches,
        "reduction": "sum" if "summed" in setup else "mean",
    }
    task = TrainTask(TAGGER.apply, *SETUPS[setup], batches, **options)
    *_, last = loop(variables, task, n_devices, strategy=strategy)
    assert_close(last.model_params, expected, 1e-12)


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=False)(nn.Dense(3)(x))


def guarded_task(batches, **options):
    rate = optax.exponential_decay(0.1, 1, 0.9)
    groups = {"dense": singd(rate, update_every=2, lr_cov=rate), "other": optax.adamw(rate)}
    whole = optax.chain(optax.clip_by_global_norm(1.0), optax.partition(groups, label_by_layer))
    whole = optax.apply_if_finite(whole, 1)  # Else a loss that overflows would raise.
    optimizer = dynamic_loss_scale(whole, init_scale=256.0, growth_interval=3)
    apply = Normalised().apply
    return TrainTask(apply, optimizer, cross_entropy, batches, precision="float16", **options)


def batches_with_an_overflow():
    rng = np.random.default_rng(0)
    batches = [(rng.normal(size=(16, 2)).astype("f4"), rng.integers(3, size=16)) for _ in range(7)]
    batches[2][0][-1] = 1e6  # In one device's share of one micro-batch, on a step that refreshes.
    return batches


def state_of(checkpoint):
    return checkpoint.variables, checkpoint.optimizer_state.inner_state


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["jit", "pmap"])
def test_an_overflow_skips_the_step_on_every_device(strategy):
    task = guarded_task(batches_with_an_overflow(), n_micro_batches=2)
    run = list(loop(Normalised().init, task, 4, strategy=strategy))
    for device in range(4):
        copies = [jax.tree.map(lambda x, i=device: x.addressable_data(i), state_of(c)) for c in run]
        assert_identical(copies[2], copies[1])
    metrics = [checkpoint.metrics["train"] for checkpoint in run]
    assert [m["loss_scale"] for m in metrics] == [256, 256, 128, 128, 128, 256, 256]
    assert [m["skipped_steps"] for m in metrics][:3] == [0, 0, 1]
    counts = optax.tree.get_all_with_path(run[-1].optimizer_state, "count")
    assert {int(count) for _, count in counts} == {6}


def test_resume_is_exact_with_its_loss_scale(tmp_path):
    task = guarded_task(batches_with_an_overflow())
    run = list(loop(Normalised().init, task))
    CheckpointFileWriter(tmp_path)(run[3])
    *_, last = loop(CheckpointFileReader(tmp_path, Normalised().init), task, n_steps=7)
    assert last.step == 7
    assert_identical(last.variables, run[-1].variables)
    assert_identical(last.optimizer_state, run[-1].optimizer_state)


def linear(variables, x):
    return x @ variables["params"]["kernel"]


LINEAR = {"params": {"kernel": np.zeros((2, 2), np.float32)}}


def test_endless_skipping_ends_in_an_error():
    batch = np.full((2, 2), np.nan, np.float32), np.arange(2)
    task = TrainTask(linear, optax.sgd(0.1), cross_entropy, [batch], precision="float16")
    with pytest.raises(ValueError, match="the loss became non-finite at step 1"):
        list(loop(LINEAR, task, n_steps=100, n_steps_per_checkpoint=10))
    task = TrainTask(linear, dynamic_loss_scale(optax.sgd(0.1)), cross_entropy, [batch])
    with pytest.raises(ValueError, match=r"stuck.*not finite"):
        list(loop(LINEAR, task, n_steps=100, n_steps_per_checkpoint=10))


def test_gradients_too_small_for_float16_train_once_scaled():
    def faint(logits, labels):
        return 1e-9 * cross_entropy(logits, labels)

    def kernel(optimizer, precision):
        batch = np.eye(2, dtype=np.float32), np.arange(2)
        task = TrainTask(linear, optimizer, faint, [batch], precision=precision)
        return list(loop(LINEAR, task, n_steps=5))[-1].model_params["kernel"]

    optimizer = singd(1e8, update_every=1)
    expected = kernel(optimizer, None)
    assert abs(expected).min() > 0.1
    assert not kernel(static_loss_scale(optimizer, 1.0), "float16").any()
    np.testing.assert_allclose(
        kernel(static_loss_scale(optimizer, 2.0**30), "float16"), expected, 2e-3
    )


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(7, 16)(jnp.roll(tokens, 1, 1))
        attention = nn.MultiHeadDotProductAttention(2, use_bias=False)
        x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        return nn.Dense(7)(nn.gelu(x))


@functools.cache
def learning_problem(name):
    if name == "cnn":
        images, labels = digits()
        images = np.kron(images[:480], np.ones((1, 3, 3, 1), np.float32))
        images = np.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)])
        model, data = SmallCNN(), ArrayData(images, labels[:480], 48)
        apply, sample, options = functools.partial(model.apply, train=True), images[:2], {}
    else:
        tokens = ((np.arange(7)[:, None] + np.arange(14)) % 7).astype(np.int32)
        model, data = (
            RNNLM(7, 16, n_layers=1) if name == "rnnlm" else Transformer(),
            [(tokens, tokens)],
        )
        apply, sample, options = model.apply, tokens, {"loss_average": "batch+sequence"}
    rate = 0.005 if name == "cnn" else 0.1
    groups = {
        "conv": singd(rate, update_every=1),
        "dense": singd(rate, update_every=1, structures=DIAGONAL, **options),
        "embed": singd(rate, update_every=1, structures=("diagonal", "dense"), **options),
        "other": optax.adamw(1e-3),
    }
    variables = jax.jit(model.init)(jax.random.key(0), sample)
    return variables, apply, optax.partition(groups, label_by_layer), data


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["cnn", "rnnlm", "transformer"])
def test_singd_learns_and_the_state_keeps_its_types(name, precision):
    variables, apply, optimizer, data = learning_problem(name)
    task = TrainTask(apply, optimizer, cross_entropy, data, precision=precision)
    first, *_, last = loop(variables, task, n_steps=41, n_steps_per_checkpoint=10)
    assert last.loss < first.loss / 4
    before, after = (
        [x.dtype for x in jax.tree.leaves((c.variables, c.optimizer_state))] for c in (first, last)
    )
    assert before == after
    assert {dtype.name for dtype in after} <= {"float32", "int32", "bool"}


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["cnn", "rnnlm", "transformer"])
def test_every_product_of_the_step_is_in_half_precision(name, precision):
    variables, apply, _, data = learning_problem(name)
    task = TrainTask(apply, optax.sgd(0.1), cross_entropy, data, precision=precision)
    assert operand_types(loop(variables, task).trace_step().jaxpr) == {precision}


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), singd(0.1)], ids=["sgd", "singd"])
def test_eight_micro_batches_at_least_halve_the_temporary_memory(optimizer):
    model = nn.Sequential([nn.Dense(64), jnp.tanh, nn.Dense(64), jnp.tanh, nn.Dense(2)])
    batch = np.zeros((4096, 2), np.float32), np.zeros(4096, np.int32)
    variables = {"params": random_params(model, batch[0])}

    def memory(n_micro_batches):
        task = TrainTask(
            model.apply, optimizer, cross_entropy, [batch], n_micro_batches=n_micro_batches
        )
        return (
            loop(variables, task)
            .trace_step()
            .lower()
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert memory(8) <= memory(1) / 2


@pytest.mark.parametrize(
    ("optimizer", "precision", "message"),
    [
        (optax.MultiSteps(singd(0.1), 2), None, "n_micro_batches"),
        (optax.chain(optax.clip(1.0), dynamic_loss_scale(optax.sgd(0.1))), None, "outermost"),
        (optax.chain(optax.clip(1.0), dynamic_loss_scale(optax.sgd(0.1))), "float16", "outermost"),
    ],
)
def test_misuse_is_refused(optimizer, precision, message):
    batch = np.eye(2, dtype=np.float32), np.arange(2)
    task = TrainTask(linear, optimizer, cross_entropy, [batch], precision=precision)
    with pytest.raises(ValueError, match=message):
        next(loop(LINEAR, task))


def run_on(devices, init, task, **options):
    *_, last = TrainLoop(init, task, jax.random.key(0), devices=devices, stdout=False, **options)
    return jax.device_get(last.eval_variables["params"])


@pytest.mark.slow
@pytest.mark.parametrize("trainable", [None, "*lora_*"])
@pytest.mark.devices(4)
def test_auto_singd_trains_an_annotated_transformer_alike_on_a_mesh(float64, trainable):
    model = GPT2(vocab_size=7, d_model=4, n_layers=1, n_heads=2, max_length=4, lora_rank=2)
    tokens = np.random.default_rng(0).integers(7, size=(3, 4, 5))
    variables = {"params": random_params(model, tokens[0, :, 1:])}
    optimizer = average_weights(auto_singd(0.05, update_every=2), decay=0.5)
    batches = [(rows[:, :-1], rows[:, 1:]) for rows in tokens]
    task = TrainTask(model.apply, optimizer, cross_entropy, batches, trainable=trainable)
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("batch", "model"))
    alone, sharded = (run_on(devices, variables, task) for devices in (1, mesh))
    assert_close(sharded, alone, 1e-6)
    before, after = (by_name(params) for params in (variables["params"], alone))
    moved = {name for name in before if (before[name] != after[name]).any()}
    assert moved == {name for name in before if trainable is None or "lora_" in name}


@pytest.mark.slow
def test_auto_singd_under_pmap_exchanges_statistics_only_on_a_refresh(float64, monkeypatch):
    @objective
    def with_slope(model, x, labels):
        slope = jax.grad(lambda x: model(x).sum())(x)
        return cross_entropy(model(x), labels) + jnp.square(slope).mean()

    def trace(*args):
        traced.append(original(*args))
        return traced[-1]

    variables, batches, _ = whole_batches("sgd", 16)
    task = TrainTask(TAGGER.apply, auto_singd(0.05, update_every=2), with_slope, batches)
    expected, original, traced = run_on(1, variables, task), Program.trace, []
    monkeypatch.setattr(Program, "trace", trace)
    split = dataclasses.replace(task, n_micro_batches=2)
    assert_close(run_on(4, variables, split, strategy="pmap"), expected, 1e-7)

    def sums_of_statistics(jaxpr):  # The convolution's inputs: 2 x 2, and a bias.
        sums = (eqn for eqn in equations(jaxpr) if eqn.primitive.name.startswith("psum"))
        return sum(operand.aval.shape == (5, 5) for eqn in sums for operand in eqn.invars)

    step = traced[-1].jaxpr
    branches = [eqn.params["branches"] for eqn in equations(step) if eqn.primitive.name == "cond"]
    assert len(branches) == 2
    assert sums_of_statistics(step) == sum(sums_of_statistics(taken) for _, taken in branches) == 1
