import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flax_extra.data import ArrayData


def epoch(data):
    return [inputs.tolist() for inputs, _ in data]


def test_every_epoch_is_a_new_order_of_all_rows_with_their_targets():
    data = ArrayData({"x": np.arange(10)}, -np.arange(10), 4, shuffle=True)
    orders = []
    for _ in range(3):
        inputs, targets = zip(*((x["x"], y) for x, y in data), strict=True)
        assert [len(batch) for batch in inputs] == [4, 4, 2]
        orders.append(tuple(np.concatenate(inputs)))
        assert sorted(orders[-1]) == list(range(10))
        assert orders[-1] == tuple(-np.concatenate(targets))
    assert len(set(orders)) == 3


def test_the_seed_fixes_the_order():
    first, same, other = (ArrayData(range(20), (), 5, shuffle=True, seed=s) for s in (1, 1, 2))
    assert epoch(first) == epoch(same) != epoch(other)


@given(st.integers(4, 12), st.integers(1, 4), st.booleans(), st.integers(0, 2), st.integers(1, 12))
def test_a_state_resumes_anywhere(n_rows, batch_size, drop_remainder, n_epochs, n_batches):
    def make():
        return ArrayData(range(n_rows), (), batch_size, shuffle=True, drop_remainder=drop_remainder)

    original, resumed = make(), make()
    for _ in range(n_epochs):
        assert len(epoch(original)) == len(original)
    iterator = iter(original)
    for _ in range(min(n_batches, len(original))):
        next(iterator)
    resumed.set_state(json.loads(json.dumps(original.get_state())))
    assert epoch(resumed) == epoch(iterator)
    assert epoch(resumed) == epoch(original)


@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_added_at_the_end_come_last_in_the_epoch(shuffle):
    state, rows = None, []
    for n_rows in 6, 9, 9, 14:
        data = ArrayData(range(n_rows), (), 2, shuffle=shuffle)
        if state is not None:
            data.set_state(json.loads(json.dumps(state)))
        batches = iter(data)
        rows += next(batches)[0].tolist()
        state = data.get_state()
    rows += [row for batch in epoch(batches) for row in batch]
    assert sorted(rows) == list(range(14))
    assert sorted(rows[:6]) == list(range(6))
    fresh = ArrayData(range(14), (), 2, shuffle=shuffle)
    epoch(fresh)
    assert epoch(data) == epoch(fresh)


@pytest.mark.parametrize("other", [range(3), range(1, 7)])
def test_a_state_of_other_rows_is_taken_only_between_epochs(other):
    old, new = ArrayData(range(4), (), 2), ArrayData(other, (), 6)
    batches = iter(old)
    next(batches)
    with pytest.raises(ValueError, match=f"4 rows, but this data has {len(other)}"):
        new.set_state(old.get_state())
    next(batches)
    new.set_state(old.get_state())
    assert epoch(new) == [list(other)]


def test_frames_are_taken_by_position():
    frame = pd.DataFrame({"a": [1.5, 2.5, 3.5], "b": [True, False, True]}, index=[7, 5, 6])
    inputs, targets = next(iter(ArrayData(frame, frame["a"], 2)))
    assert (inputs.tolist(), targets.tolist()) == ([[1.5, 1], [2.5, 0]], [1.5, 2.5])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ArrayData(np.ones(3), np.ones(2), 1), "inputs have 3 rows but targets have 2"),
        (lambda: ArrayData(np.ones(0), (), 1), "empty"),
        (lambda: ArrayData([], [], 1), "no rows"),
        (lambda: ArrayData(np.ones(3), (), 0), "batch_size must be"),
        (lambda: ArrayData(np.ones(3), (), 4, drop_remainder=True), "lower batch_size"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_a_batch_of_a_strided_array_copies_only_its_own_rows():
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(10_000), 100)
    batches = iter(ArrayData(windows, (), 2))
    next(batches)
    tracemalloc.start()
    inputs, _ = next(batches)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(inputs, windows[2:4])
    assert peak < windows.nbytes / 10
