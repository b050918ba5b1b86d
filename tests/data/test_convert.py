"""What becomes a batch, and what is refused."""

import dataclasses
import datetime
from collections import UserDict
from types import MappingProxyType
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest

from flax_extra.data import ArrayData, as_batch, unsplit

X = np.ones((2, 3), np.float32)


class Graphs(NamedTuple):
    """The fields of jraph's `GraphsTuple`."""

    nodes: object
    edges: object
    receivers: object
    senders: object
    globals: object
    n_node: object
    n_edge: object


GRAPHS = Graphs(
    {"h": np.ones((5, 2))}, None, np.arange(7) % 5, np.zeros(7, int), None, [2, 3], [3, 4]
)


def test_a_graph_is_one_example_and_reaches_the_model_bare():
    batch = as_batch((unsplit(GRAPHS), unsplit([0, 1])), 1)
    (graphs,), (labels,) = batch.inputs, batch.targets
    assert (batch.n_rows, type(graphs), graphs.edges, labels.tolist()) == (1, Graphs, None, [0, 1])
    assert (graphs.nodes["h"].dtype, graphs.n_edge.dtype) == (np.float32, np.int32)


def test_unequal_lengths_name_the_fields_and_unsplit():
    message = r"inputs.nodes\['h'\] has 5 rows but inputs.receivers, inputs.senders have 7.*unsplit"
    with pytest.raises(ValueError, match=message):
        as_batch((GRAPHS, X), 1)
    with pytest.raises(ValueError, match=r"inputs\[1\]\['mask'\] has 3.*unsplit"):
        ArrayData((X, {"mask": np.eye(3)}), X, 1)


def test_array_data_does_not_slice_what_is_unsplit():
    data = ArrayData({"x": np.arange(4), "edge": unsplit((np.arange(4), 2.0))}, (), 3)
    batches = [as_batch(raw, 1) for raw in data]
    assert [batch.inputs[0]["x"].tolist() for batch in batches] == [[0, 1, 2], [3]]
    assert [batch.inputs[0]["edge"][0].tolist() for batch in batches] == [[0, 1, 2, 3]] * 2
    assert len(list(ArrayData(unsplit(GRAPHS), (), 8))) == 1


def test_each_side_keeps_its_structure():
    raw = ([X, {"a": X}], None)
    assert jax.tree.structure(tuple(as_batch(raw, 1))) == jax.tree.structure(raw)


@pytest.mark.parametrize("kind", [UserDict, MappingProxyType, type("Mine", (dict,), {})])
def test_any_mapping_becomes_a_dict(kind):
    side = kind({"ids": [[1, 2], [3, 4]], "inner": kind({"x": X})})
    for raw in (side, ()), next(iter(ArrayData(side, (), 2))):
        (found,) = as_batch(raw, 1).inputs
        assert (type(found), type(found["inner"])) == (dict, dict)
        assert found["ids"].tolist() == [[1, 2], [3, 4]]


def test_a_dataclass_gets_advice_that_works():
    @dataclasses.dataclass
    class Example:
        x: np.ndarray

    with pytest.raises(ValueError, match=r"batch 1: .*Example.*register_dataclass"):
        as_batch((Example(X), ()), 1)
    jax.tree_util.register_dataclass(Example)
    assert as_batch((Example(X), ()), 1).n_rows == 2


@pytest.mark.parametrize(
    "column",
    [
        [2**31 + 1, 2],
        [0, -(2**24) - 1],
        np.uint64([2**63 + 1, 0]),
        pd.array([2**24 + 1, None], "Int64"),
        pd.Series([2**60 + 1, 0.5], dtype=object),
        ["01234", "00501"],
        pd.Series([1, "2"], dtype=object),
        pd.Categorical(["1", "2"]),
        pd.to_datetime(["2024-01-01", None]),
        pd.to_datetime(["2024-01-01", "2024-01-02"], utc=True),
        pd.to_timedelta([1, 2], "s"),
        [datetime.date(2024, 1, 1)] * 2,
    ],
)
@pytest.mark.parametrize("other", [[0.5, 1.5], pd.array([True, None])])
def test_a_column_that_would_change_is_refused_by_name(column, other):
    frame = pd.DataFrame({"size": other, "code": column})
    with pytest.raises(ValueError, match="batch 1: the column 'code'"):
        as_batch((frame, X), 1)
    with pytest.raises(ValueError, match="the column 'code'"):
        ArrayData(frame, X, 1)


def test_columns_that_keep_their_values_pass():
    columns = {"a": [2**24, 2**30], "b": [1e30, 0.5], "c": pd.array([1, None]), "d": [True, False]}
    expected = np.float32([[2**24, 1e30, 1, 1], [2**30, 0.5, np.nan, 0]])
    np.testing.assert_array_equal(as_batch((pd.DataFrame(columns), ()), 1).inputs[0], expected)
    integers = pd.DataFrame({"a": [2**24 + 1], "b": np.int8([1])})
    assert as_batch((integers, ()), 1).inputs[0].tolist() == [[2**24 + 1, 1]]


def test_a_lone_column_of_text_stays_text():
    codes = pd.Series(["01234", "00501"], name="code")
    assert next(iter(ArrayData(codes, (), 2)))[0].tolist() == ["01234", "00501"]
    with pytest.raises(ValueError, match=r"the column 'code' .*'01234'"):
        as_batch((X, codes), 1)


def test_an_arrow_table_is_checked_too():
    table = pytest.importorskip("pyarrow").table
    assert as_batch((table({"a": [1], "b": [0.5]}), ()), 1).inputs[0].tolist() == [[1, 0.5]]
    with pytest.raises(ValueError, match="the column 'a'"):
        as_batch((table({"a": [2**24 + 1], "b": [0.5]}), ()), 1)


@pytest.mark.parametrize(
    "ragged",
    [
        [[1, 2], [1, 2, 3]],
        [np.ones(2), np.ones(3)],
        np.array([np.ones(2), np.ones(3)], object),
        {"tokens": [[1, 2], [1, 2, 3]]},
    ],
)
def test_ragged_examples_are_told_to_be_padded(ragged):
    with pytest.raises(ValueError, match="ragged, so pad"):
        as_batch((ragged, np.zeros(2)), 1)
    with pytest.raises(ValueError, match="ragged, so pad"):
        as_batch(next(iter(ArrayData(ragged, np.zeros(2), 2))), 1)


def test_a_masked_array_does_not_lose_its_mask_in_silence():
    y = np.ma.masked_equal([[1.0, -999.0], [3.0, 4.0]], -999)
    message = r"masked array that hides 1 of its 4 values.*filled\(0\)"
    for raw in (X, y), ({"series": y}, ()), (X, unsplit(y)):
        with pytest.raises(ValueError, match=message):
            as_batch(raw, 1)
        with pytest.raises(ValueError, match=message):
            ArrayData(*raw, 2)
    values, mask = as_batch((X, (y.filled(0), ~np.ma.getmaskarray(y))), 1).targets
    assert (values.tolist(), mask.tolist()) == ([[1, 0], [3, 4]], [[True, False], [True, True]])


@pytest.mark.parametrize("mask", [np.ma.nomask, False])
def test_a_masked_array_that_hides_nothing_is_an_array(mask):
    (targets,) = as_batch((X, np.ma.array([1.0, 2.0], mask=mask)), 1).targets
    assert (type(targets), targets.tolist()) == (np.ndarray, [1, 2])
