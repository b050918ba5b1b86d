import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flax_extra.report._curves import Curves
from tests.report.events import checkpoint, progress


@given(st.integers(1, 600), st.integers(4, 40))
def test_thinning_keeps_both_ends_and_even_spacing(n_steps, max_points):
    curves = Curves(None, max_points)
    for step in range(1, n_steps + 1):
        curves.add(progress(step))
    ((_, steps, values),) = curves.lines("loss")
    assert min(n_steps, max_points // 2) <= len(steps) <= max_points
    assert (steps[0], steps[-1]) == (1, n_steps)
    assert len(set(np.diff(steps[:-1]))) <= 1
    assert values == [1 / step for step in steps]


def test_many_folds_share_the_budget_fairly():
    curves = Curves(None, 400)
    for fold in range(20):
        for step in range(1, 301):
            curves.add(progress(step, fold=fold, repeat=0))
    sizes = [len(line.steps) for line in curves.lines("loss")]
    assert len(sizes) == 20
    assert sum(sizes) <= 400
    assert min(sizes) >= 10


def test_a_run_that_goes_back_overwrites_its_later_points():
    curves = Curves(None, 100)
    for step, loss in [(1, 1), (2, 2), (3, 3), (2, 4)]:
        curves.add(checkpoint(step, train={"loss": loss}))
    assert curves.lines("loss") == [("train", [1, 2], [1, 4])]


def test_memory_stays_flat():
    curves = Curves(None, 200)

    def memory_after(steps):
        for step in steps:
            curves.add(progress(step))
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = memory_after(range(1, 2000)), memory_after(range(2000, 20_000))
    finally:
        tracemalloc.stop()
    assert late - early < 50_000  # The 18,000 points would take over a megabyte.
