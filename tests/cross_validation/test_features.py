import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.preprocessing import StandardScaler

from flax_extra.cross_validation._encoders import Encoder
from flax_extra.cross_validation._features import as_table, take_rows


def encode(x, n_train, preprocess=True):
    table = as_table(x, preprocess=preprocess)
    return Encoder.fit(take_rows(table, np.arange(n_train)), preprocess=preprocess)(table)[:]


@pytest.mark.parametrize("wrap", [np.asarray, pd.DataFrame, scipy.sparse.csr_array])
def test_scaling_agrees_with_scikit_learn(wrap):
    x = np.random.RandomState(0).normal(1e6, 3, size=(30, 4))
    x[:20, 1] = 0.1
    x[[3, 25], 2] = np.nan
    expected = np.nan_to_num(StandardScaler().fit(x[:20]).transform(x))
    np.testing.assert_allclose(encode(wrap(x), 20), expected, rtol=1e-5, atol=1e-6)


def test_a_column_missing_throughout_training():
    assert encode(np.array([[np.nan], [np.nan]]), 1).tolist() == [[0], [0]]


@pytest.mark.parametrize("dtype", [object, "string"])
def test_categories_come_from_the_training_rows(dtype):
    frame = pd.DataFrame({"c": pd.Series(["b", "a", None, "unseen"], dtype=dtype)})
    assert encode(frame, 3).tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 1], [0, 0, 0]]


def test_declared_categories_keep_their_slots_but_count_only_once_seen():
    frame = pd.DataFrame({"c": pd.Categorical([7, 5, None], categories=[5, 7])})
    assert encode(frame, 1).tolist() == [[0, 1, 0], [0, 0, 0], [0, 0, 0]]
    assert encode(frame, 3).tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([1, 3, None], dtype="Int64"),
        pd.Series([1, 3.0, None], dtype=object),
        pd.Series([False, True, None], dtype="boolean"),
        pd.Series([1, 3, np.nan], dtype="Sparse[float]"),
        pd.to_datetime(["2020-01-01", "2021-01-01", None]),
        pd.to_datetime(["2020-01-01", "2021-01-01", None], utc=True),
        pd.to_timedelta([1, 3, None], unit="s"),
    ],
)
def test_kinds_of_numbers(column):
    assert encode(pd.DataFrame({"c": column}), 2).tolist() == [[-1], [1], [0]]


def test_identifiers_do_not_become_a_square_matrix():
    assert encode(pd.DataFrame({"id": map(str, range(1500))}), 1500).shape == (1500, 1001)


@pytest.mark.parametrize(
    ("x", "preprocess"),
    [
        (np.arange(6, dtype=np.uint8).reshape(3, 2), True),
        (np.arange(12.0).reshape(3, 2, 2), True),
        (np.arange(6.0).reshape(3, 2), False),
        (pd.DataFrame(np.arange(6, dtype=np.uint8).reshape(3, 2)), False),
    ],
)
def test_what_passes_as_it_is(x, preprocess):
    np.testing.assert_array_equal(encode(x, 2, preprocess), np.asarray(x), strict=True)


@pytest.mark.parametrize(
    ("x", "preprocess", "message"),
    [
        (np.array([["a"]]), True, "pass a DataFrame"),
        (pd.DataFrame({"c": ["a"]}), False, "preprocess=True"),
        (pd.DataFrame({"c": [0, np.inf]}), True, "the column 'c' has inf in row 1"),
        (pd.DataFrame({"c": [0, "?"]}), True, "the column 'c' mixes numbers"),
        (pd.DataFrame({"c": [[0.5, 1], [2, 3]]}), True, "the column 'c' has cells of type list"),
        (pd.DataFrame({"c": list(np.eye(2))}), True, "the column 'c' has cells of type ndarray"),
        (np.full((1, 2, 2), np.nan), True, "x has nan in row 0"),
        (np.full((1, 2), np.nan), False, "x has nan in row 0"),
        (np.zeros((0, 2)), True, "x is empty"),
    ],
)
def test_bad_tables(x, preprocess, message):
    with pytest.raises(ValueError, match=message):
        encode(x, 1, preprocess)
