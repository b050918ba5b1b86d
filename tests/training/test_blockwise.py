"""Large logits are never held whole, and every result is that of the whole logits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.metrics import accuracy, cross_entropy, next_token_loss, whole_set
from flax_extra.optimizer import singd
from flax_extra.state import Checkpoint
from flax_extra.step._memory import _blockwise
from flax_extra.training import DivergenceError, TrainLoop, TrainTask, objective
from tests.equations import operand_types
from tests.toys import KEY, assert_close

N_CLASSES, WIDTH = 37, 4
RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(N_CLASSES, size=(8, 11), dtype="int32")
LABELS = np.where(RANDOM.random(TOKENS.shape) < 0.2, -100, RANDOM.permutation(TOKENS) % 30)
WEIGHTS = RANDOM.random(N_CLASSES, "float32") * (np.arange(N_CLASSES) % 3)
PARAMS = {
    "embed": {"embedding": RANDOM.standard_normal((N_CLASSES, WIDTH), "float32")},
    "hidden": {"kernel": RANDOM.standard_normal((WIDTH, WIDTH), "float32")},
    "head": {
        "kernel": RANDOM.standard_normal((WIDTH, N_CLASSES), "float32"),
        "bias": RANDOM.standard_normal(N_CLASSES, "float32"),
    },
}
METRICS = {"accuracy": accuracy, "top_5": partial(accuracy, top_k=5)}


@pytest.fixture(autouse=True)
def blocks_of_seven_rows(monkeypatch):
    monkeypatch.setattr(_blockwise, "_BLOCK_LOGITS", 7 * N_CLASSES)


def dense(params, x):
    return x @ params["head"]["kernel"] + params["head"]["bias"]


def model_with(head):
    def apply(variables, tokens):
        params = variables["params"]
        x = params["embed"]["embedding"][tokens]
        return head(params, jnp.tanh(x @ params["hidden"]["kernel"]))

    return apply


def loop_of(loss=cross_entropy, head=dense, *, optimizer=None, params=PARAMS, task=None, **options):
    data = [(TOKENS, LABELS)]
    task = TrainTask(model_with(head), optimizer or optax.sgd(1.0), loss, data, **(task or {}))
    return TrainLoop({"params": params}, task, KEY, stdout=False, **{"devices": 1} | options)


def most_rows_of_logits(loop):
    """In the program that XLA gets, from which dead code is gone."""
    text = loop.trace_step().lower().as_text()
    results = [line.rpartition("tensor<")[2] for line in text.splitlines() if "dot_general" in line]
    shapes = [[int(size) for size in result.split("x")[:-1]] for result in results]
    return max(np.prod(shape) // N_CLASSES for shape in shapes if N_CLASSES in shape)


def assert_is_the_plain_step(loop, loss=cross_entropy, head=dense, metrics=()):
    def whole(params):
        logits = model_with(head)({"params": params}, TOKENS)
        named = {name: METRICS[name](logits, LABELS)[0] for name in metrics}
        return jax.tree.leaves(loss(logits, LABELS))[0], named

    (value, named), grads = jax.jit(jax.value_and_grad(whole, has_aux=True))(PARAMS)
    checkpoint = next(loop)
    assert_close(checkpoint.model_params, jax.tree.map(np.subtract, PARAMS, grads))
    assert_close(checkpoint.loss, value)
    for name, expected in named.items():
        assert_close(checkpoint.metrics["train"][name], expected)


def slow_but(cases, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in cases]


HEADS = {
    "tied": lambda p, x: jnp.einsum("btd,vd->btv", x, p["embed"]["embedding"]),
    "a row at a time": lambda p, x: jax.vmap(jax.vmap(lambda r: p["embed"]["embedding"] @ r))(x),
    "jitted and capped": jax.jit(lambda p, x: p["head"]["bias"][0] * jnp.tanh(dense(p, x) / 3)),
    "padded": lambda p, x: dense(p, x)[..., :30],
    "masked": lambda p, x: jnp.where(np.arange(N_CLASSES) < 30, dense(p, x), -jnp.inf),
    "time first": lambda p, x: dense(p, x.swapaxes(0, 1)).swapaxes(0, 1),
}


@pytest.mark.parametrize("name", slow_but(HEADS, "tied", "masked"))
def test_any_head_that_is_one_product_goes_in_blocks(name):
    loop = loop_of(head=HEADS[name], task={"metrics": METRICS})
    assert most_rows_of_logits(loop) == 7
    assert_is_the_plain_step(loop, head=HEADS[name], metrics=METRICS)


def with_probabilities(logits, labels):
    probabilities = nn.softmax(nn.one_hot(labels, N_CLASSES))
    return cross_entropy(logits, probabilities, label_smoothing=0.1, class_weights=WEIGHTS)


LOSSES = {
    "next token": next_token_loss,
    "sliced and flat": lambda z, y: cross_entropy(
        z[:, :-1].reshape(-1, N_CLASSES), y[:, 1:].ravel()
    ),
    "last position": lambda z, y: cross_entropy(z[:, -1], y[:, -1]),
    "smoothed and weighted": partial(cross_entropy, label_smoothing=0.2, class_weights=WEIGHTS),
    "probabilities": with_probabilities,
    "two losses": lambda z, y: cross_entropy(z, y)[0] + 0.5 * next_token_loss(z / 2, y)[0],
    "root": lambda z, y: jnp.sqrt(cross_entropy(z, y)[0]),
}


@pytest.mark.parametrize("n_micro_batches", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", slow_but(LOSSES, "next token", "sliced and flat", "probabilities"))
def test_any_use_of_the_losses_goes_in_blocks(name, n_micro_batches):
    loop = loop_of(LOSSES[name], task={"n_micro_batches": n_micro_batches})
    assert most_rows_of_logits(loop) <= 7
    assert_is_the_plain_step(loop, LOSSES[name])


WHOLE = {
    "another reader": (lambda z, y: cross_entropy(z, y)[0] + jnp.mean(z**2), dense),
    "own labels": (lambda z, _: cross_entropy(z, z.argmax(-1)), dense),
    "vmapped": (lambda z, y: jax.vmap(cross_entropy)(z, y)[0].mean(), dense),
    "bias by position": (cross_entropy, lambda p, x: dense(p, x) * np.arange(11.0)[:, None] / 9),
}


@pytest.mark.parametrize("name", slow_but(WHOLE, "another reader"))
def test_the_plain_step_runs_where_the_logits_are_needed_whole(name):
    loop = loop_of(*WHOLE[name])
    assert most_rows_of_logits(loop) == TOKENS.size
    assert_is_the_plain_step(loop, *WHOLE[name])


def test_an_objective_may_call_the_model_twice_and_print(capsys):
    @objective
    def twice(model, tokens, labels):
        loss = cross_entropy(model(tokens), labels)[0] + cross_entropy(model(tokens), labels)[0]
        jax.debug.print("seen")
        return loss / 2

    loop = loop_of(twice, task={"remat": True})
    assert most_rows_of_logits(loop) == 7
    assert_is_the_plain_step(loop)
    jax.effects_barrier()
    assert capsys.readouterr().out == "seen\n"


@pytest.mark.parametrize(("trainable", "expected"), [(None, 3), ("hidden/*", 2)])
def test_no_product_is_computed_twice(trainable, expected):
    loop = loop_of(task={"trainable": trainable, "metrics": METRICS, "remat": True})
    lines = loop.trace_step().lower().as_text().splitlines()
    assert sum("dot_general" in line and f"x{N_CLASSES}x" in line for line in lines) == expected


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["jit", "pmap", "fsdp"])
def test_devices_each_take_their_own_rows(strategy):
    loop = loop_of(devices=4, strategy=strategy, task={"metrics": METRICS})
    assert most_rows_of_logits(loop) <= 4 * 7
    assert_is_the_plain_step(loop, metrics=METRICS)


@pytest.mark.slow
@pytest.mark.devices(4)
def test_the_classes_may_be_split_over_a_mesh():
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("batch", "model"))
    even = jax.tree.map(lambda leaf: leaf[..., :36], PARAMS)
    by_class = NamedSharding(mesh, PartitionSpec(None, "model"))
    head = {**even["head"], "kernel": jax.device_put(even["head"]["kernel"], by_class)}
    loop = loop_of(params={**even, "head": head}, devices=mesh, task={"remat": True})
    assert "x36xf32" in (text := loop.trace_step().lower().as_text())
    assert "8x11x36xf32" not in text
    plain = loop_of(lambda z, y: cross_entropy(z + 0 * z, y), params=even)
    assert_close(next(loop).model_params, next(plain).model_params)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "rounding"), [("bfloat16", 2**-8), ("float16", 2**-11)])
def test_half_precision_is_right_to_its_rounding(precision, rounding):
    loop = loop_of(task={"precision": precision})
    assert most_rows_of_logits(loop) == 7
    assert operand_types(loop.trace_step().jaxpr) == {precision}
    plain = loop_of(lambda z, y: cross_entropy(z + 0 * z, y), task={"precision": precision})
    found = next(loop)
    assert not found.metrics["train"].get("skipped_steps")
    assert_close(found.model_params, next(plain).model_params, rounding)


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "n_rows"), [("hidden", 7), ("head", TOKENS.size)])
def test_singd_keeps_whole_only_a_head_that_it_preconditions(layer, n_rows):
    labels = {name: "singd" if name == layer else "sgd" for name in PARAMS}
    groups = {"singd": singd(0.1, lr_cov=0.5, update_every=1), "sgd": optax.sgd(0.1)}
    options = {"optimizer": optax.partition(groups, labels)}
    loop = loop_of(**options)
    assert (most_rows_of_logits(loop) == TOKENS.size) == (n_rows == TOKENS.size)
    plain = loop_of(lambda z, y: cross_entropy(z + 0 * z, y), **options)
    assert_close(next(loop).model_params, next(plain).model_params)


@pytest.mark.slow
def test_a_divergence_in_a_block_is_diagnosed():
    loop = loop_of(head=lambda p, x: dense(p, x)[..., :20], task={"remat": True})
    with pytest.raises(DivergenceError) as caught:
        next(loop)
    diagnosis = caught.value.diagnose()
    assert list(diagnosis.rows) == list(np.flatnonzero((LABELS >= 20).any(1)))
    assert "cross_entropy" in str(diagnosis)


@pytest.mark.slow
@pytest.mark.parametrize("other", [{}, {"largest": whole_set(lambda z, _: z.max())}])
def test_evaluation_gives_the_whole_sets_values(other):
    metrics = {
        **METRICS,
        "loss": LOSSES["smoothed and weighted"],
        "perplexity": lambda z, y: jnp.exp(next_token_loss(z, y)[0]),
    }
    data = [(TOKENS[:5], LABELS[:5]), (TOKENS[5:], LABELS[5:])]
    task = EvalTask(model_with(dense), metrics | other, data)
    found = EvalLoop(task, KEY, devices=1)(Checkpoint(1, PARAMS)).metrics["eval"]
    logits = jax.jit(model_with(dense))({"params": PARAMS}, TOKENS)
    for name, metric in metrics.items():
        expected = jax.tree.leaves(jax.jit(metric)(logits, LABELS))[0]
        assert found[name] == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.slow
def test_real_logits_are_never_held_in_training_or_in_evaluation(monkeypatch):
    monkeypatch.undo()
    model = nn.Sequential([nn.Embed(32_000, 8), nn.Dense(32_000)])
    data = [(TOKENS.repeat(16, 1), LABELS.repeat(16, 1))]
    n_bytes = 4 * 32_000 * data[0][0].size
    task = TrainTask(model.apply, optax.sgd(0.1), next_token_loss, data, metrics=METRICS)
    loop = TrainLoop(model.init, task, KEY, devices=1, stdout=False)
    checkpoint = next(loop)
    compile_program = jax.stages.Lowered.compile
    temporaries = []

    def recording(lowered):
        compiled = compile_program(lowered)
        temporaries.append(compiled.memory_analysis().temp_size_in_bytes)
        return compiled

    monkeypatch.setattr(jax.stages.Lowered, "compile", recording)
    loop.trace_step().lower().compile()
    EvalLoop(EvalTask(model.apply, {"loss": next_token_loss, **METRICS}, data), KEY)(checkpoint)
    assert len(temporaries) == 2
    assert max(temporaries) < n_bytes / 4
