"""Each recipe of the manual learns, and equals a loop that is written out by hand."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter, read_runs
from flax_extra.training import TrainLoop
from tests.pages import ROOT, run_page
from tests.toys import assert_close, last

pytestmark = pytest.mark.slow
N_STEPS = 6


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: run_page(ROOT / "docs" / "recipes" / f"{name}.md")


def epoch_of(arrays, batch_size):
    """The first epoch's batches, in the order that a shuffling `ArrayData` draws."""
    order = np.random.RandomState(np.random.MT19937([0, 0])).permutation(len(arrays[0]))
    starts = range(0, len(order) - batch_size + 1, batch_size)
    return [[array[order[i : i + batch_size]] for array in arrays] for i in starts]


def step_key(number):
    return jax.random.fold_in(jax.random.key(0), number)


def drawn_key(number, count):
    """What `model.key()` gives when it is called for the `count`th time in a step."""
    return jax.random.fold_in(jax.random.fold_in(step_key(number), 2), count)


def descend(loss, params, optimizer, batches):
    @jax.jit
    def step(params, state, number, batch):
        updates, state = optimizer.update(jax.grad(loss)(params, number, *batch), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for number, batch in enumerate(batches, 1):
        params, state = step(params, state, number, batch)
    return params


def assert_loops_give(expected, task, params, n_steps=N_STEPS):
    """On one device, on four, and when a run on four is resumed on one."""

    def loop(init, n_steps, devices):
        options = {"n_steps": n_steps, "devices": devices, "stdout": False}
        return TrainLoop(init, task, jax.random.key(0), **options)

    assert_close(last(loop({"params": params}, n_steps, 1)).model_params, expected)
    checkpoints = list(loop({"params": params}, n_steps, min(4, jax.device_count())))
    assert_close(checkpoints[-1].model_params, expected)
    CheckpointFileWriter("resumed")(checkpoints[1])
    assert_close(last(loop(CheckpointFileReader("resumed"), n_steps, 1)).model_params, expected)
    moved = optax.tree.norm(optax.tree.sub(expected, params))
    assert moved > 1e-3


def initial(model, *inputs):
    return jax.jit(model.init)(jax.random.key(3), *inputs)["params"]


def distance_to(points, samples):
    return np.linalg.norm(np.asarray(samples)[:, None] - points, axis=-1).min(1)


def test_gan(recipe):
    page = recipe("gan")
    assert np.median(distance_to(page.points, page.samples)) < 0.03
    assert (
        np.histogram(np.arctan2(*page.samples.T), 8)[0].min() > 60
    )  # No part of the ring is left out.

    @jax.jit
    def step(g, d, g_state, d_state, real, key):
        z_d, z_g = (jax.random.normal(k, (128, 8)) for k in jax.random.split(key))

        def loss(g, d, z, label, real=None):
            logits = page.discriminator.apply({"params": d}, page.generator.apply({"params": g}, z))
            value = optax.sigmoid_binary_cross_entropy(logits, label).mean()
            if real is None:
                return value
            logits = page.discriminator.apply({"params": d}, real)
            return value + optax.sigmoid_binary_cross_entropy(logits, 1.0).mean()

        updates, d_state = page.optimizer.update(jax.grad(loss, 1)(g, d, z_d, 0.0, real), d_state)
        d = optax.apply_updates(d, updates)
        updates, g_state = page.optimizer.update(jax.grad(loss)(g, d, z_g, 1.0), g_state)
        return optax.apply_updates(g, updates), d, g_state, d_state

    start = {
        "g": initial(page.generator, np.ones((1, 8))),
        "d": initial(page.discriminator, page.points),
    }
    carry = start["g"], start["d"], page.optimizer.init(start["g"]), page.optimizer.init(start["d"])
    for number, [real] in enumerate(epoch_of([page.points], 128)[:N_STEPS], 1):
        carry = step(*carry, real, step_key(number))
    assert_loops_give({"g": carry[0], "d": carry[1]}, page.task, start)


def plain_cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def test_sharpness_aware_minimisation(recipe):
    page = recipe("sam")
    assert page.checkpoint.loss < 0.2
    assert page.checkpoint.metric("sharpness", "train") > 0

    def loss(params, x, y):
        return plain_cross_entropy(page.model.apply({"params": params}, x), y)

    def at_the_worst_point(params, _, x, y):
        ascent = jax.lax.stop_gradient(jax.grad(loss)(params, x, y))
        length = jnp.sqrt(sum((leaf**2).sum() for leaf in jax.tree.leaves(ascent)))
        return loss(jax.tree.map(lambda p, g: p + 0.05 * g / length, params, ascent), x, y)

    x = page.images.reshape(-1, 64)
    start, batches = initial(page.model, x), epoch_of([x, page.labels], 64)[:N_STEPS]
    assert_loops_give(descend(at_the_worst_point, start, page.optimizer, batches), page.task, start)


def test_vae(recipe):
    page = recipe("vae")
    train, held_out = page.checkpoint.metrics["train"], page.checkpoint.metrics["eval"]
    assert train["loss"] == pytest.approx(train["reconstruction"] + train["kl"] / 2, rel=1e-5)
    assert (train["kl_weight"], held_out["kl_weight"]) == (0.5, 0.5)
    assert held_out["reconstruction"] < 20

    def loss(params, number, x):
        apply = functools.partial(page.model.apply, {"params": params})
        mean, log_variance = apply(x, method="encode")
        z = mean + jnp.sqrt(jnp.exp(log_variance)) * jax.random.normal(
            drawn_key(number, 1), (64, 6)
        )
        error = optax.sigmoid_binary_cross_entropy(apply(z, method="decode"), x).sum() / 64
        kl = -0.5 * jnp.sum(1 + log_variance - mean**2 - jnp.exp(log_variance)) / 64
        return error + number / 1000 * kl

    start, batches = initial(page.model, page.x), epoch_of([page.x[:1536]], 64)[:N_STEPS]
    assert_loops_give(descend(loss, start, page.task.optimizer, batches), page.task, start)


def test_diffusion(recipe):
    page = recipe("diffusion")
    assert np.median(distance_to(page.points, page.samples)) < 0.03

    def loss(params, number, clean):
        t = jax.random.uniform(drawn_key(number, 1), (256, 1)) * np.pi / 2
        noise = jax.random.normal(drawn_key(number, 2), (256, 2))
        noisy, velocity = jax.jvp(
            lambda t: jnp.cos(t) * clean + jnp.sin(t) * noise, [t], [t * 0 + 1]
        )
        return optax.squared_error(page.model.apply({"params": params}, noisy, t), velocity).mean()

    start = initial(page.model, page.points, page.points[:, :1])
    batches = epoch_of([page.points], 256)[:N_STEPS]
    assert_loops_give(descend(loss, start, optax.adam(3e-3, eps=1e-5), batches), page.task, start)


def test_distillation(recipe):
    page = recipe("distillation")
    assert page.checkpoint.metric("accuracy", "train") > 0.9
    start = jax.device_get(page.variables["params"])

    def loss(student, _, x, labels):
        logits = x @ student["kernel"] + student["bias"]
        wanted = nn.softmax(page.networks["teacher"].apply({"params": start["teacher"]}, x) / 2)
        soft = optax.softmax_cross_entropy(logits / 2, wanted).mean()
        return 3.6 * soft + 0.1 * plain_cross_entropy(logits, labels)

    batches = epoch_of([page.x, page.labels], 64)[:N_STEPS]
    student = descend(loss, start["student"], page.task.optimizer, batches)
    assert_loops_give(start | {"student": student}, page.task, start)


def test_physics(recipe):
    page = recipe("physics")
    assert np.abs(page.solution - np.sin(np.pi * page.inside)).max() < 0.02

    def loss(params, _, inside):
        def u(x):
            return page.model.apply({"params": params}, x)

        def slope(x):
            return jax.jvp(u, [x], [jnp.ones_like(x)])[1]

        curvature = jax.jvp(slope, [inside], [jnp.ones_like(inside)])[1]
        residual = curvature / np.pi**2 + jnp.sin(np.pi * inside)
        return (residual**2).mean() + (u(jnp.array([[-1.0], [1.0]])) ** 2).mean()

    start, batches = initial(page.model, page.inside), epoch_of([page.inside], 64)
    expected = descend(loss, start, page.optimizer, batches)
    assert_loops_give(expected, page.task, start, n_steps=len(batches))


def test_graphs(recipe):
    page = recipe("graphs")
    assert page.checkpoint.loss < 0.01

    def loss(params, _, graph, wanted):
        return ((page.model.apply({"params": params}, graph) - wanted) ** 2).mean()

    batches = [(graph.tree, wanted.tree) for graph, wanted in page.data[:N_STEPS]]
    start = initial(page.model, batches[0][0])
    assert_loops_give(descend(loss, start, page.task.optimizer, batches), page.task, start)


def test_rate_finder(recipe):
    page = recipe("rate-finder")
    assert page.rates == pytest.approx(1e-5 * 10 ** (np.arange(len(page.rates)) / 20), rel=1e-4)
    assert len(page.rates) < 140

    def loss_after_training(rate):
        task = dataclasses.replace(page.task, optimizer=optax.inject_hyperparams(optax.adam)(rate))
        return last(
            TrainLoop(page.model.init, task, 0, n_steps=100, n_steps_per_checkpoint=90)
        ).loss

    too_low, found, too_high = (loss_after_training(page.rate * x) for x in (0.01, 1, 100))
    assert found < min(0.3, too_low, too_high)


def test_sweep(recipe):
    pytest.importorskip("optuna")
    page = recipe("sweep")
    table = read_runs("sweep/*").to_pandas()
    assert table.groupby("rate")["step"].max().to_dict() == {
        0.001: 61,
        0.003: 121,
        0.01: 121,
        0.3: 61,
    }
    assert page.study.best_value == table["eval/loss"].min()

    evaluate, calls = page.evaluate, itertools.count()

    def interrupted(checkpoint):
        if next(calls) == 52:  # After a run has been pruned, and in the middle of a later one.
            raise KeyboardInterrupt
        return evaluate(checkpoint)

    page.evaluate = interrupted
    with pytest.raises(KeyboardInterrupt):
        page.sweep("resumed")
    resumed = page.sweep("resumed")
    outcomes = [[(t.state, t.value) for t in study.trials] for study in (resumed, page.study)]
    assert outcomes[0] == outcomes[1]
    columns = ["run", "step", "train/loss", "eval/loss"]
    assert read_runs("resumed/*").history()[columns].equals(read_runs("sweep/*").history()[columns])


def test_plateau(recipe):
    page = recipe("plateau")
    first = page.train("one", n_steps=1, devices=1)

    @jax.jit
    def loss(params, x, y):
        return plain_cross_entropy(x @ params["kernel"] + params["bias"], y)

    held_out = page.x[1536:], page.labels[1536:]
    params, rate, gradient = jax.device_get(first.model_params), 1.0, jax.jit(jax.grad(loss))
    best, epochs = loss(params, *held_out), itertools.chain.from_iterable([page.data] * 3)
    for number, batch in enumerate(itertools.islice(epochs, 1, 201), 2):
        params = optax.tree.add_scale(params, -rate, gradient(params, *batch))
        if number % 20 == 1:
            value = loss(params, *held_out)
            rate, best = (rate / 2, best) if value >= best else (rate, value)
    assert rate <= 0.25

    page.train("one", n_steps=121, devices=1)
    for found in page.checkpoint, page.train("one", n_steps=201, devices=1):
        assert_close(found.model_params, params)
        assert found.optimizer_state.hyperparams["learning_rate"] == rate
