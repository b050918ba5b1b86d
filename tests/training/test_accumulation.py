"""Any loss gives the whole batch's step from micro-batches and devices, at the least cost."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from flax_extra.metrics import (
    accuracy,
    binary_cross_entropy,
    cross_entropy,
    mean_squared_error,
    next_token_loss,
    per_batch,
)
from flax_extra.optimizer import static_loss_scale
from flax_extra.training import TrainLoop, TrainTask, objective
from tests.equations import products_in
from tests.toys import KEY, assert_close

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(16, 5, 3)).astype(np.float32)
LABELS = RANDOM.integers(4, size=(16, 5)).astype(np.int32)
LABELS[:4] = 0  # Padding, for the losses that mask it: a whole part has no terms.
PARAMS = {"kernel": RANDOM.normal(size=(3, 4)).astype(np.float32), "scale": np.float32(1.5)}


def linear(variables, x):
    return x @ variables["params"]["kernel"]


def terms(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def masked_mean(logits, labels):
    return (terms(logits, labels) * (labels > 0)).sum() / (labels > 0).sum()


def weighted_by_outputs(logits, labels):
    is_sure = logits.max(-1) > 1
    return (terms(logits, labels) * is_sure).sum() / jnp.maximum(is_sure.sum(), 1), is_sure.sum()


def indexed(logits, labels):
    return -nn.log_softmax(logits[:, 0])[jnp.arange(len(labels)), labels[:, 0]].mean()


def ctc(logits, labels):
    paddings = jnp.zeros(labels.shape), jnp.zeros((len(labels), 2))
    return optax.ctc_loss(logits, paddings[0], 1 + labels[:, :2] % 3, paddings[1]).mean()


def dice(logits, labels):
    found, wanted = nn.softmax(logits), nn.one_hot(labels, 4)
    return 1 - (2 * (found * wanted).sum((0, 1)) / (found + wanted).sum((0, 1))).mean()


def contrastive(logits, _):
    return -jnp.diag(nn.log_softmax(logits[:, 0] @ logits[:, 1].T)).mean()


def hard_negatives(logits, _):
    return jax.lax.top_k(logits[:, 0] @ logits[:, 1].T, 6)[0].mean()  # No part has six rows.


# The first part's labels have no weight, and smoothing gives it a loss all the same.
SMOOTHED_AND_WEIGHTED = {"label_smoothing": 0.2, "class_weights": [0.0, 0.01, 0.02, 0.005]}
ONE_PASS = {
    "cross_entropy": cross_entropy,
    "next token": lambda z, y: next_token_loss(z, y, ignore_label=0),
    "binary": lambda z, y: binary_cross_entropy(z, nn.one_hot(y, 4)),
    "smoothed and weighted": lambda z, y: cross_entropy(z, y, **SMOOTHED_AND_WEIGHTED),
    "probabilities": lambda z, y: cross_entropy(z, nn.one_hot(y, 4), **SMOOTHED_AND_WEIGHTED),
    "squared error": lambda z, y: mean_squared_error(z, nn.one_hot(y, 4)),
    "optax": lambda z, y: terms(z, y).mean(),
    "flattened": lambda z, y: terms(z.reshape(-1, 4), y.ravel()).mean(),
    "shifted": lambda z, y: cross_entropy(z[:, :-1], y[:, 1:]),
    "focal": lambda z, y: optax.sigmoid_focal_loss(z, nn.one_hot(y, 4)).sum(-1).mean(),
    "vmapped": lambda z, y: jax.vmap(lambda a, b: terms(a, b).max())(z, y).mean(),
    "divided first": lambda z, y: (terms(z, y) / len(y)).sum(),
    "indexed": indexed,
    "ctc": ctc,
    "weighted": lambda z, y: (masked_mean(z, y), (y > 0).sum()),
    "weighted by outputs": weighted_by_outputs,
    "weighted by something else": lambda z, y: (terms(z, y).mean(), (y > 0).sum()),
    "undeclared sum": lambda z, y: terms(z, y).sum() / 10,
    "masked mean": masked_mean,
    "class weights": lambda z, y: cross_entropy(z, y, class_weights=[1, 2, 3, 4]),
    "two masks": lambda z, y: masked_mean(z, y) + jnp.mean(z**2, where=y[..., None] == 2),
}
TWO_PASSES = {
    "root": lambda z, y: jnp.sqrt(terms(z, y).mean()),
    "dice": dice,
    "contrastive": contrastive,
    "hard negatives": hard_negatives,
    "worst": lambda z, y: terms(z, y).max(),
    "variance": lambda z, _: z.var(0).sum(),
    "neighbours": lambda z, _: jnp.square(z[1:] - z[:-1]).mean(),
    "rolled": lambda z, _: (z * jnp.roll(z, 1, 0)).mean(),
    "reshaped across rows": lambda z, _: z.reshape(4, -1).max(0).mean(),
    "by position": lambda z, y: (terms(z, y).mean(1) * jnp.arange(len(y))).mean(),
    "looped": lambda z, y: sum(terms(*row).mean() for row in zip(z, y, strict=True)) / len(y),
    "of one size": lambda z, _: terms(z[:, 0] @ z[:, 1].T, np.arange(14)).mean(),
    "cumulative": lambda z, _: jnp.cumsum(z, 0).mean(),
    "weighted root": lambda z, y: (jnp.sqrt(masked_mean(z, y)), (y > 0).sum()),
}
LOSSES = ONE_PASS | TWO_PASSES


def loop_of(loss, n_rows=16, *, apply=linear, optimizer=None, devices=1, params=PARAMS, **options):
    data = [(X[:n_rows], LABELS[:n_rows])]
    task = TrainTask(apply, optimizer or optax.sgd(1.0), loss, data, **options)
    strategy = "pmap" if devices > 1 else "jit"
    return TrainLoop(
        {"params": params}, task, KEY, devices=devices, strategy=strategy, stdout=False
    )


def value_of(score):
    return score[0] if isinstance(score, tuple) else score


def assert_is_whole_step(checkpoint, whole_loss):
    loss, grads = jax.jit(jax.value_and_grad(whole_loss))(PARAMS)
    assert_close(checkpoint.model_params, jax.tree.map(np.subtract, PARAMS, grads))
    assert checkpoint.loss == pytest.approx(float(loss), rel=1e-5)


def on_whole(loss, n_rows=16):
    return lambda params: value_of(loss(X[:n_rows] @ params["kernel"], LABELS[:n_rows]))


def n_products_with_the_kernel(loop):
    products = products_in(loop.trace_step().jaxpr)
    return sum(any(v.aval.shape == (3, 4) for v in eqn.invars) for eqn in products)


QUICK = ("cross_entropy", "undeclared sum", "masked mean", "dice", "contrastive")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in LOSSES]
)
def test_unequal_micro_batches_give_the_whole_batchs_step_at_the_least_cost(name):
    loop = loop_of(LOSSES[name], 14, n_micro_batches=4, metrics={"accuracy": accuracy})
    n_passes = 1 if name in ONE_PASS else 2
    assert n_products_with_the_kernel(loop) == 2 * n_passes  # For each size of micro-batch.
    assert_is_whole_step(next(loop), on_whole(LOSSES[name], 14))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["undeclared sum", "two masks", "dice", "contrastive", "indexed"])
@pytest.mark.parametrize(
    ("n_rows", "n_micro_batches", "devices"), [(8, 8, 1), (16, 1, 4), (16, 2, 2), (13, 3, 2)]
)
def test_single_rows_and_devices_give_it_too(name, n_rows, n_micro_batches, devices):
    loop = loop_of(LOSSES[name], n_rows, n_micro_batches=n_micro_batches, devices=devices)
    assert_is_whole_step(next(loop), on_whole(LOSSES[name], n_rows))


@pytest.mark.parametrize("options", [{"n_micro_batches": 4}, {"devices": 4}])
def test_metrics_are_the_whole_batchs_with_no_second_pass(options):
    metrics = {name: LOSSES[name] for name in ("dice", "contrastive", "worst", "undeclared sum")}
    metrics["both"] = lambda z, y: {"median": jnp.median(z), "accuracy": accuracy(z, y)}
    loop = loop_of(cross_entropy, metrics=metrics, **options)
    assert n_products_with_the_kernel(loop) == 1
    found, whole = next(loop), next(loop_of(cross_entropy, metrics=metrics))
    untimed = [c.metrics["train"] | {"seconds_per_step": 0} for c in (found, whole)]
    assert untimed[0] == pytest.approx(untimed[1], rel=1e-5)
    assert found.metric("median", "train") == pytest.approx(np.median(X @ PARAMS["kernel"]))


@pytest.mark.parametrize("options", [{"n_micro_batches": 2}, {"devices": 2}])
@pytest.mark.parametrize("name", ["root", "contrastive"])
def test_what_the_loss_does_not_read_is_not_differentiated(name, options):
    def apply(variables, x):
        logits = linear(variables, x)
        return logits, jnp.sqrt(0 * logits)  # Its derivative is infinite.

    def loss(logits, _, labels):
        return LOSSES[name](logits, labels)

    metrics = {"share": lambda logits, zeros, _: zeros.sum() / jnp.abs(logits).sum()}
    checkpoint = next(loop_of(loss, apply=apply, metrics=metrics, **options))
    assert_is_whole_step(checkpoint, on_whole(LOSSES[name]))
    assert checkpoint.metric("share", "train") == 0


@pytest.mark.parametrize("options", [{"n_micro_batches": 3}, {"n_micro_batches": 2, "devices": 2}])
def test_outputs_may_be_time_major_shared_or_pooled(options):
    def apply(variables, x):
        logits = linear(variables, x)
        by_time = logits.swapaxes(0, 1).reshape(-1, 4)
        scale = variables["params"]["scale"]
        return by_time, scale, logits.argmax(-1), logits.sum(), jnp.sqrt(jnp.mean(logits**2))

    def loss(by_time, scale, predicted, total, root, labels):
        logits = scale * by_time.reshape(5, -1, 4).swapaxes(0, 1)
        return contrastive(logits, labels) * (predicted == labels).mean() + total / 100 * root

    checkpoint = next(loop_of(loss, apply=apply, **options))
    assert_is_whole_step(checkpoint, lambda params: loss(*apply({"params": params}, X), LABELS))


def test_a_loss_scale_and_frozen_weights_apply_to_both_passes():
    def apply(variables, x):
        return (variables["params"]["scale"] * linear(variables, x)).astype(jnp.float16)

    def faint(logits, labels):
        return 1e-8 * contrastive(logits.astype(jnp.float32), labels)

    optimizer = static_loss_scale(optax.sgd(1e8), 2.0**26)
    options = {"apply": apply, "optimizer": optimizer, "trainable": "kernel"}
    found = next(loop_of(faint, n_micro_batches=4, **options)).model_params
    grad = jax.grad(lambda kernel: contrastive(1.5 * X @ kernel, None))(PARAMS["kernel"])
    assert found["scale"] == PARAMS["scale"]
    np.testing.assert_allclose(PARAMS["kernel"] - found["kernel"], grad, atol=2e-2)
    assert abs(grad).max() > 1


class Noisy(nn.Module):
    """Its outputs change with its key and with its state, and it keeps them."""

    @nn.compact
    def __call__(self, x):
        history = self.variable("state", "history", jnp.zeros, (2, 8, 5, 4))
        factor = jax.random.uniform(self.make_rng("dropout"), (len(x), 5, 4))
        factor += history.value.mean()
        if len(x) == 8:
            history.value = jnp.stack([history.value[1], factor])
        return factor * (x @ self.param("kernel", lambda _: PARAMS["kernel"]))


def test_both_passes_see_the_same_keys_and_states():
    task = TrainTask(Noisy().apply, optax.sgd(1.0), contrastive, [(X, LABELS)], n_micro_batches=2)
    checkpoint = next(TrainLoop(Noisy().init, task, KEY, devices=1, stdout=False))
    factors = checkpoint.model_state["state"]["history"].reshape(16, 5, 4)
    loss, grad = jax.value_and_grad(lambda k: contrastive(factors * (X @ k), None))(
        PARAMS["kernel"]
    )
    assert checkpoint.loss == pytest.approx(float(loss), rel=1e-5)
    assert_close(checkpoint.model_params["kernel"], PARAMS["kernel"] - grad)


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x):
        kernel = self.param("kernel", lambda _: PARAMS["kernel"])
        scale = self.param("scale", lambda _: PARAMS["scale"])
        self.sow("losses", "penalty", scale**2)
        self.sow("losses", "each", jnp.square(x @ kernel).mean((1, 2)) / 100)
        self.sow("losses", "mean", jnp.abs(x @ kernel).mean())
        return x @ kernel


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optax", {"n_micro_batches": 3}),
        ("weighted", {"n_micro_batches": 4}),
        ("undeclared sum", {"n_micro_batches": 2, "devices": 2, "reduction": "sum"}),
        ("contrastive", {"n_micro_batches": 3}),
    ],
)
def test_sown_losses_count_once(name, options):
    def sown(params):
        logits = X @ params["kernel"]
        return params["scale"] ** 2 + jnp.square(logits).sum() / 2000 + jnp.abs(logits).mean()

    checkpoint = next(loop_of(LOSSES[name], apply=Sowing().apply, **options))
    assert_is_whole_step(checkpoint, lambda params: on_whole(LOSSES[name])(params) + sown(params))
    assert checkpoint.metric("sown_loss", "train") == pytest.approx(float(sown(PARAMS)), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("undeclared sum", {"n_micro_batches": 3, "reduction": "sum"}),
        ("masked mean", {"n_micro_batches": 16}),
        ("dice", {"n_micro_batches": 2, "devices": 2}),
    ],
)
def test_an_objectives_penalty_counts_once(name, options):
    def penalised(params, logits):
        return jnp.exp(-params["scale"]) * LOSSES[name](*logits) + optax.tree.norm(params)

    @objective
    def loss(model, x, labels):
        model.report("root", jnp.sqrt(jnp.mean(x**2)))
        return penalised(model.params, (model(x), labels))

    checkpoint = next(loop_of(loss, **options))
    assert_is_whole_step(checkpoint, lambda p: penalised(p, (X @ p["kernel"], LABELS)))
    assert checkpoint.metric("root", "train") == pytest.approx(np.sqrt(np.mean(X**2)))


@pytest.mark.parametrize("options", [{"n_micro_batches": 4}, {"devices": 4}])
def test_an_objective_that_compares_examples_is_refused_unless_it_is_per_batch(options):
    loss = objective(lambda model, x, labels: contrastive(model(x), labels))
    with pytest.raises(ValueError, match=r"'loss'.*compares examples.*per_batch"):
        next(loop_of(loss, **options))

    def mean_of_parts(params):
        parts = (X @ params["kernel"]).reshape(4, 4, 5, 4)
        return jax.vmap(contrastive, (0, None))(parts, None).mean()

    assert_is_whole_step(next(loop_of(per_batch(loss), **options)), mean_of_parts)


def test_an_objective_may_gather_the_devices_examples_itself():
    @objective
    def loss(model, x, labels):
        return contrastive(jax.lax.all_gather(model(x), "batch", tiled=True), labels)

    assert_is_whole_step(next(loop_of(loss, devices=4)), on_whole(contrastive))


def test_a_declared_sum_that_cannot_be_analysed_is_added_and_its_sown_losses_are_not():
    def of_four_rows(logits, labels):
        return terms(logits.reshape(20, 4), labels.ravel()).sum() / 10

    def whole(params):
        logits = X @ params["kernel"]
        sown = params["scale"] ** 2 + jnp.abs(logits).mean() + jnp.square(logits).sum() / 8000
        return terms(logits, LABELS).sum() / 10 + sown

    loop = loop_of(of_four_rows, apply=Sowing().apply, n_micro_batches=4, reduction="sum")
    assert_is_whole_step(next(loop), whole)


def test_a_metric_named_sown_loss_does_not_hide_the_sown_losses():
    options = {"apply": Sowing().apply, "metrics": {"sown_loss": lambda z, _: 0 * z.mean()}}
    found = next(loop_of(contrastive, n_micro_batches=2, **options))
    assert_close(found.model_params, next(loop_of(contrastive, **options)).model_params)
    assert found.metric("sown_loss", "train") == 0


def test_a_models_callback_runs_once_for_each_part_of_a_masked_mean():
    calls = []

    def apply(variables, x):
        jax.debug.callback(lambda rows: calls.append(len(rows)), x)
        return linear(variables, x)

    next(loop_of(masked_mean, apply=apply, n_micro_batches=2))
    jax.effects_barrier()
    assert calls == [8, 8]


def test_a_batch_may_be_one_mapping():
    data = [{"x": X, "labels": LABELS}]
    task = TrainTask(linear, optax.sgd(1.0), contrastive, data, targets="labels", n_micro_batches=2)
    checkpoint = next(TrainLoop({"params": PARAMS}, task, KEY, devices=1, stdout=False))
    assert_is_whole_step(checkpoint, on_whole(contrastive))
