"""When the loop steps, yields and stops."""

import itertools
import time

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

from flax_extra.data import ArrayData
from tests.toys import arrays, assert_same, batches, last, linear_loop, make_loop

DATA = batches(4, 4, 4)


def steps(loop):
    return [(c.step, c.n_completed_steps, c.is_last) for c in loop]


def test_checkpoints_come_on_the_grid_and_at_the_end():
    loop = linear_loop(DATA, n_steps=10, n_steps_per_checkpoint=5)
    assert steps(loop) == [(1, 1, False), (6, 5, False), (10, 4, True)]
    assert steps(loop) == []
    loop.n_steps = 16
    assert steps(loop) == [(11, 1, False), (16, 5, True)]


@pytest.mark.parametrize("interval", [1, 2, 5])
@pytest.mark.parametrize(("wrap", "n_steps"), [(list, None), (iter, None), (iter, 99)])
def test_the_end_of_the_data_is_the_last_checkpoint(wrap, n_steps, interval):
    found = steps(linear_loop(wrap(DATA), n_steps=n_steps, n_steps_per_checkpoint=interval))
    assert [step for step, _, is_last in found if is_last] == [3] == [found[-1][0]]


def test_no_batch_is_drawn_past_the_last_step():
    data = iter(batches(*[4] * 5))
    last(linear_loop(data, n_steps=3))
    assert len(list(data)) == 2


def test_on_step_sees_every_step_in_order_a_few_steps_late():
    seen = []

    def on_step(progress):
        seen.append((progress.step, progress.epoch, progress.fold))
        assert loop.step - progress.step <= 6

    loop = linear_loop(DATA, n_steps=30, n_steps_per_checkpoint=20, on_step=on_step)
    for checkpoint in loop:
        assert len(seen) == checkpoint.step
    assert seen == [(n + 1, n // 3, None) for n in range(30)]


def test_next_next_step_and_break_all_go_on_where_it_stopped():
    loop = linear_loop(DATA, n_steps=12, n_steps_per_checkpoint=4)
    assert [next(loop).step, loop.next_step().step, next(loop).step, loop.step] == [1, 2, 5, 5]
    assert steps(itertools.islice(loop, 1)) == [(9, 4, False)]
    assert_same(last(loop).variables, last(linear_loop(DATA, n_steps=12)).variables)
    with pytest.raises(StopIteration):
        loop.next_step()


def test_an_error_in_on_step_loses_no_step():
    seen = []

    def on_step(progress):
        seen.append(progress.step)
        if progress.step == 3:
            raise KeyError

    loop = linear_loop(DATA, n_steps=12, n_steps_per_checkpoint=20, on_step=on_step)
    with pytest.raises(KeyError):
        list(loop)
    assert steps(loop) == [(12, 11, True)]
    assert seen == list(range(1, 13))


def test_one_array_data_serves_several_loops_alike():
    data = ArrayData(*arrays(12), 4, shuffle=True)
    next(iter(data))
    first, second = (last(linear_loop(data, n_steps=7)) for _ in range(2))
    fresh = ArrayData(*arrays(12), 4, shuffle=True)
    by_epoch = itertools.chain.from_iterable(itertools.repeat(fresh))
    assert_same(first.variables, second.variables)
    assert_same(first.variables, last(linear_loop(by_epoch, n_steps=7)).variables)
    assert first.run_id != second.run_id


def test_input_sample_initialises_in_place_of_the_first_batch():
    def init(_, x):
        return {"params": {"kernel": jnp.zeros((3, 2)), "bias": jnp.zeros(2)}, "seen": {"x": x}}

    sample = arrays(1, seed=9)[0]
    assert_same(next(linear_loop(DATA, init, input_sample=sample)).model_state["seen"]["x"], sample)


def test_it_prints_the_size_of_the_model_unless_told_not_to(capsys):
    make_loop(nn.Dense(510), DATA, stdout=True)
    assert "Total number of trainable weights: 2040 ~ 7.9 KB.\n" in capsys.readouterr().out
    list(linear_loop(DATA))
    assert capsys.readouterr() == ("", "")


def test_elapsed_time_spans_the_work_of_the_device_and_not_the_stages():
    moments = []

    def loss(outputs, _):
        jax.debug.callback(lambda: (time.sleep(0.01), moments.append(time.perf_counter())))
        return outputs.mean()

    loop = make_loop(nn.Dense(2), DATA, loss=loss)
    next(loop)
    time.sleep(0.05)
    started, checkpoint, ended = time.perf_counter(), next(loop), time.perf_counter()
    assert moments[2] - moments[1] < checkpoint.elapsed_time <= ended - started


def test_ctrl_c_lets_the_workers_of_a_loader_go_and_loses_no_batch():
    class Loader:
        num_workers, n_open = 1, 0

        def __iter__(self):
            self.n_open += 1
            try:
                yield from DATA
            finally:
                self.n_open -= 1

    def on_step(progress):
        if progress.step == 1:
            raise KeyboardInterrupt

    loader = Loader()
    loop = linear_loop(loader, n_steps=5, on_step=on_step)
    with pytest.raises(KeyboardInterrupt):
        list(loop)
    assert loader.n_open == 0
    assert_same(last(loop).variables, last(linear_loop(DATA, n_steps=5)).variables)
