"""With `donate_checkpoints=True` the devices hold the state once, and every stage still works."""

import contextlib
import gc
import math

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

from flax_extra import report
from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    LowestCheckpointFileReader,
    LowestCheckpointFileWriter,
    SummaryLogger,
    SummaryWriter,
    every,
)
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.optimizer import average_weights
from flax_extra.training._program import Program
from tests.toys import KEY, assert_same, batches, linear_loop, make_loop, mse

WIDTH = 52  # No other array in the process has this length.
MODEL, DATA = nn.Sequential([nn.Dense(WIDTH), nn.Dense(2)]), batches(4, 4, 4, 4)
OPTIMIZER = average_weights(optax.sgd(0.01, momentum=0.9))
N_ARRAYS = 3  # A kernel, its momentum and its average.


def loop_of(init=None, **options):
    options = {"n_steps": 4, "n_steps_per_checkpoint": 1, "donate_checkpoints": True} | options
    return make_loop(MODEL, DATA, init=init, optimizer=OPTIMIZER, **options)


def buffers(arrays=None):
    """The addresses of these, or of all device arrays, that have the shape of the first kernel."""
    gc.collect()
    return {a.unsafe_buffer_pointer() for a in arrays or jax.live_arrays() if a.shape == (3, WIDTH)}


@pytest.mark.slow
def test_every_stage_works_and_the_state_stays_in_the_same_buffers(tmp_path):
    evaluate = EvalLoop(EvalTask(MODEL.apply, {"loss": mse}, DATA[:1]), KEY)
    expected = [
        jax.tree.map(np.array, (c.variables, c.optimizer_state[1], c.metric("loss")))
        for c in evaluate.run(loop_of(donate_checkpoints=False))
    ]
    loop = loop_of()
    assert len(at_start := buffers()) == N_ARRAYS
    history = report.History()
    with contextlib.ExitStack() as stack:
        writers = [
            CheckpointFileWriter(tmp_path, keep=None, background=True),
            LowestCheckpointFileWriter(tmp_path, metric="loss", background=True),
            SummaryWriter(tmp_path / "events"),
        ]
        stages = [
            evaluate,
            report.Throughput(),
            report.EarlyStopping("loss", mode="min", patience=9),
            SummaryLogger(),
            every(history, steps=1),
            *map(stack.enter_context, writers),
        ]
        for checkpoint in loop:
            writers[-1].histogram("weights", checkpoint.model_params, checkpoint)
            for stage in stages:
                checkpoint = stage(checkpoint)
            # A view that a stage kept would make the next step write to new buffers.
            state = jax.tree.leaves((checkpoint.variables, checkpoint.optimizer_state))
            assert buffers(state) == at_start
    del state
    assert buffers() == at_start  # On a CPU, a save under way has its copy in JAX arrays too.
    reader = CheckpointFileReader(tmp_path, MODEL.init)
    for step, (variables, inner, loss) in enumerate(expected, 1):
        stored = reader.read(step)
        assert_same((stored.variables, stored.metric("loss")), (variables, loss))
        assert_same(jax.tree.leaves(stored.optimizer_state[1]), jax.tree.leaves(inner))
    best = LowestCheckpointFileReader(tmp_path, metric="loss").read()
    assert_same(best.variables, min(expected, key=lambda found: found[2])[0])

    del loop, checkpoint
    assert not buffers()
    loop = loop_of(reader, n_steps=6)
    assert len(buffers()) == N_ARRAYS
    # On a CPU a restored array may be a view of host memory, which the first step cannot reuse.
    first, second = [buffers() for _ in loop]
    assert len(first) == N_ARRAYS
    assert second == first


def test_a_checkpoint_that_was_donated_says_so():
    loop = linear_loop(batches(4, 4, 4), donate_checkpoints=True)
    first = next(loop)
    derived = first.with_metrics("own", {"x": 1})
    assert np.isfinite(first.model_params["kernel"]).all()
    *_, final = loop
    for name in ("model_params", "optimizer_state", "variables", "eval_variables"):
        for checkpoint in (first, derived):
            with pytest.raises(ValueError, match=r"step 1 was donated.*donate_checkpoints=True"):
                getattr(checkpoint, name)
    assert math.isfinite(first.loss)
    assert "step=1" in repr(first)
    *_, copied = linear_loop(batches(4, 4, 4))
    assert_same(final.variables, copied.variables)  # The last one stays valid.


@pytest.mark.parametrize("method", ["snapshot", "compiled"])
@pytest.mark.parametrize("donates", [False, True])
def test_running_out_of_memory_names_the_option_unless_it_is_on(monkeypatch, method, donates):
    def fail(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes.")

    loop = linear_loop(batches(4), donate_checkpoints=donates)
    monkeypatch.setattr(Program, method, fail)
    with pytest.raises(jax.errors.JaxRuntimeError, match="run out of memory") as caught:
        next(loop)
    assert ("donate_checkpoints=True" in str(caught.value)) is not donates
    assert "8 bytes" in str(caught.value.__cause__)
