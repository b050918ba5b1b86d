"""A tiny model's small arrays are joined between steps. A loop that donates never joins them."""

import jax
import numpy as np
import optax
import pytest

from flax_extra.optimizer import static_loss_scale
from flax_extra.training import DivergenceError
from tests.toys import Net, assert_same, batches, last, make_loop

MODEL, DATA = Net(dropout=0.1, batch_norm=True), batches(8, 8, 8, 8)


def state_of(checkpoint):
    return checkpoint.variables, checkpoint.optimizer_state


def n_arguments(loop):
    return len(jax.tree.leaves(loop.trace_step().args_info))


def test_packing_changes_no_bit_and_a_checkpoint_goes_back_in():
    options = {"optimizer": optax.adamw(0.1), "n_steps_per_checkpoint": 2}
    packed = make_loop(MODEL, DATA, **options)
    plain = make_loop(MODEL, DATA, donate_checkpoints=True, **options)
    # The vector, Adam's count, the clock and the batch, against 17 arrays in place of the vector.
    assert (n_arguments(packed), n_arguments(plain)) == (5, 21)

    first, *_, found = packed
    expected = last(plain)
    assert_same(state_of(found), state_of(expected))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state_of(found)))
    packed.continue_from(first)
    assert_same(state_of(last(packed)), state_of(expected))


def test_a_packed_run_is_diagnosed_and_goes_on():
    data = [(x.copy(), y) for x, y in batches(*[8] * 4)]
    data[2][1][5] = np.nan
    loop = make_loop(Net(), data, optimizer=static_loss_scale(optax.adam(0.1), 2.0), n_steps=3)
    assert n_arguments(loop) < 12
    assert last(loop).metric("skipped_steps", "train") == 1

    loop = make_loop(Net(), data, optimizer=optax.adam(0.1))
    first = next(loop)
    with pytest.raises(DivergenceError) as caught:
        next(loop)
    diagnosis = caught.value.diagnose()
    assert (diagnosis.step, diagnosis.phase, diagnosis.rows) == (3, "data", [5])
    data[2][1][5] = 0
    loop.continue_from(first)
    assert last(loop).step == 4
