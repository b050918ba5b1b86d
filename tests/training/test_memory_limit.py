"""A step that cannot fit is refused before it runs, with advice that works."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flax_extra.benchmark import estimate_memory
from flax_extra.metrics import mean_squared_error
from flax_extra.training import StepTask, TrainLoop, TrainTask, objective
from tests.toys import KEY, assert_close

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((12, 256, 2), "float32")
SHAPES = [(2, 16), *[(16, 16)] * 8, (16, 2)]
VARIABLES = {"params": [RANDOM.standard_normal(shape, "float32") / 4 for shape in SHAPES]}


def apply(variables, x):
    for kernel in variables["params"]:
        x = jnp.sin(x @ kernel)
    return x


def task_of(x=X, loss=mean_squared_error, **options):
    return TrainTask(apply, optax.sgd(0.1, momentum=0.9), loss, [(x, x)], **options)


def first_step(task, **options):
    return next(TrainLoop(VARIABLES, task, KEY, **{"devices": 1, "stdout": False} | options))


def estimate(task, **options):
    return estimate_memory(VARIABLES, task, **{"devices": 1} | options)


def refusal(task, **options):
    steps = []
    with pytest.raises(MemoryError) as caught:
        first_step(task, on_step=steps.append, **options)
    assert not steps
    return str(caught.value)


@pytest.mark.slow
def test_remat_comes_on_only_when_the_step_would_not_fit():
    plain = estimate(task_of())
    assert not estimate(task_of(), memory_limit=plain.peak_bytes).remat
    limit = plain.peak_bytes - 1
    assert estimate(task_of(), memory_limit=limit).peak_bytes < limit
    loop = TrainLoop(VARIABLES, task_of(), KEY, devices=1, memory_limit=limit, stdout=False)
    usage = loop.trace_step().lower().compile().memory_analysis()
    assert usage.temp_size_in_bytes < plain.temp_bytes
    assert_close(next(loop).model_params, first_step(task_of()).model_params)
    message = refusal(task_of(remat=False), memory_limit=limit)
    assert f"{plain.peak_bytes:,} bytes" in message
    assert "remat=True" in message


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"devices": 2}, {"devices": 2, "strategy": "pmap"}])
def test_the_advised_micro_batches_are_the_fewest_that_fit(options):
    limit = estimate(task_of(remat=True), **options).peak_bytes // 2
    message = refusal(task_of(), memory_limit=limit, **options)
    count = int(re.search(r"n_micro_batches=(\d+)", message)[1])
    found = first_step(task_of(n_micro_batches=count), memory_limit=limit, **options)
    assert_close(found.model_params, first_step(task_of()).model_params)
    fewer = estimate(task_of(n_micro_batches=count - 1), memory_limit=limit, **options)
    assert fewer.peak_bytes > limit


def test_a_state_that_is_too_large_is_refused_before_it_is_allocated():
    def init(*_):
        return {"params": [jnp.zeros((2, 10**6)), jnp.zeros((10**6, 10**6)), jnp.zeros((10**6, 2))]}

    with pytest.raises(MemoryError, match=r'state itself is too large.*donate_checkpoints.*"fsdp"'):
        TrainLoop(init, task_of(), KEY, devices=1, memory_limit=8e9)


def test_donation_makes_room_for_a_state_that_is_too_large_to_copy():
    task = task_of(X[:1, :1])
    limit = estimate(task).peak_bytes_with_donation
    assert "donate_checkpoints=True spares" in refusal(task, memory_limit=limit)
    assert first_step(task, memory_limit=limit, donate_checkpoints=True).step == 1


@pytest.mark.slow
def test_no_micro_batches_are_advised_that_could_not_be_used():
    @objective
    def median_error(model, x, y):
        return jnp.median(jnp.abs(model(x) - y))

    own = StepTask(lambda state, batch, *_: (state, {"loss": jnp.median(batch[0])}), [(X, X)])
    for task in (task_of(loss=median_error), own):
        limit = estimate(task).state_bytes * 3 + 1
        assert "n_micro_batches" not in refusal(task, memory_limit=limit)


@pytest.mark.parametrize("limit", [0, -1, 0.8, "8GB", True, float("nan")])
def test_an_invalid_limit_is_an_error(limit):
    with pytest.raises(ValueError, match=f"memory_limit must be .* but got {limit!r}"):
        first_step(task_of(), memory_limit=limit)


@pytest.mark.parametrize(
    "options",
    [{"devices": 1}, pytest.param({"devices": 4, "strategy": "fsdp"}, marks=pytest.mark.slow)],
)
def test_the_estimate_from_shapes_is_the_compiled_steps_own(options):
    task = task_of(trainable=["8", "9"])
    found = estimate_memory(jax.eval_shape(lambda: VARIABLES), task, **options)
    loop = TrainLoop(VARIABLES, task, KEY, stdout=False, **options)
    usage = loop.trace_step().lower().compile().memory_analysis()
    assert found.temp_bytes == usage.temp_size_in_bytes
    assert found.state_bytes + found.batch_bytes == pytest.approx(
        usage.argument_size_in_bytes, abs=16
    )
    copied = (
        2 * 4 * (16 * 16 + 16 * 2)
    )  # Two kernels and their momenta. The frozen ones are shared.
    assert found.peak_bytes - found.peak_bytes_with_donation == copied / options["devices"]
