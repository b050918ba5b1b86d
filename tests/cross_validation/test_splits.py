import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import GroupKFold, RepeatedStratifiedKFold

from flax_extra.cross_validation._splits import make_splits

Y = np.arange(12) % 2


def rows_tested(splits, y=Y, groups=None, n_repeats=1, seed=0):
    plan = make_splits(splits, y, y, groups, stratify=True, n_repeats=n_repeats, seed=seed)
    return [[split.test.tolist() for split in repeat] for repeat in plan]


@given(st.lists(st.integers(0, 4), min_size=6, max_size=60), st.integers(2, 6))
def test_folds_partition_the_rows_and_share_each_class(labels, n_folds):
    y = np.array(labels)
    (splits,) = make_splits(n_folds, y, y, None, stratify=True, n_repeats=1, seed=0)
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(len(y)))
    assert all(sorted(np.concatenate(split)) == list(range(len(y))) for split in splits)
    counts = np.array([np.bincount(y[split.test], minlength=5) for split in splits])
    assert np.ptp(counts, axis=0).max() <= 1
    assert np.ptp(counts.sum(axis=1)) <= 1


def test_the_seed_and_the_repeat_shuffle():
    first, second = rows_tested(3, n_repeats=2)
    assert [first] == rows_tested(3)
    assert first != second
    assert [first] != rows_tested(3, seed=1)


def test_a_repeated_splitter_gives_its_repeats():
    splitter = RepeatedStratifiedKFold(n_splits=3, n_repeats=2, random_state=0)
    expected = [test.tolist() for _, test in splitter.split(Y, Y)]
    assert rows_tested(splitter) == [expected[:3], expected[3:]]


def test_groups():
    (folds,) = rows_tested(GroupKFold(2), groups=np.arange(12) // 6)
    assert sorted(folds) == [list(range(6)), list(range(6, 12))]
    with pytest.raises(ValueError, match="groups needs a splitter"):
        rows_tested(2, groups=Y)


def test_a_generator_of_masks_serves_every_repeat():
    pairs = ((label != Y, label == Y) for label in [1])
    assert rows_tested(pairs, n_repeats=2) == [[[1, 3, 5, 7, 9, 11]]] * 2


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        (1, "at least 2"),
        ("5", "must be an integer"),
        (13, "only 12 rows"),
        ([], "splits is empty"),
        ([[0, 1, 2]], r"split 0 must be a \(train, test\) pair"),
        ([([0, 1], [1])], "both trains and tests on row 1"),
        ([([0], [])], "test rows of split 0 are empty"),
        ([([0], [-1])], "from 0 to 11, but include -1"),
        ([([0.5], [1])], "list of integers"),
    ],
)
def test_bad_splits(splits, message):
    with pytest.raises(ValueError, match=message):
        rows_tested(splits)
