"""Polars and Arrow frames give what the same table gives in pandas."""

import datetime
import decimal

import flax.linen as nn
import numpy as np
import optax
import polars as pl
import pyarrow as pa
import pytest
from sklearn.model_selection import KFold

from flax_extra.cross_validation import Learner, cross_validate
from tests.cross_validation.models import blobs

X, Y = blobs(24)
LEARNER = Learner(nn.Dense(3), optax.sgd(0.2), n_epochs=2, batch_size=8)
START = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)


def with_null(values):
    return [None if row == 5 else value for row, value in enumerate(values)]


TABLE = pa.table(
    {
        "size": with_null(np.where(np.arange(24) == 3, np.nan, X[:, 0])),
        "count": with_null(range(24)),
        "flag": with_null((Y == 1).tolist()),
        "price": with_null(decimal.Decimal(k) / 4 for k in range(24)),
        "^kind.*$": with_null("pqr"[k] for k in Y),
        "grade": pa.array(with_null("ab"[k % 2] for k in range(24))).dictionary_encode(),
        "time": with_null(START + datetime.timedelta(hours=k) for k in range(24)),
        "day": with_null(datetime.date(2020, 1, 1 + k) for k in range(24)),
        "wait": with_null(datetime.timedelta(seconds=k * k) for k in range(24)),
        "nothing": pa.nulls(24),
    }
)
LIBRARIES = {
    "pandas": lambda table: table.to_pandas(date_as_object=False),
    "polars": lambda table: pl.DataFrame({name: table[name] for name in table.column_names}),
    "table": lambda table: table,
    "record batch": lambda table: table.combine_chunks().to_batches()[0],
}


@pytest.fixture(params=LIBRARIES.values(), ids=LIBRARIES)
def convert(request):
    return request.param


@pytest.fixture(scope="module")
def from_pandas():
    return LEARNER.fit(LIBRARIES["pandas"](TABLE), Y)


def test_every_library_fits_and_predicts_alike(convert, from_pandas, tmp_path):
    expected = from_pandas.predict_proba(LIBRARIES["pandas"](TABLE))
    LEARNER.fit(convert(TABLE), Y).save(tmp_path)
    reordered = TABLE.select(TABLE.column_names[::-1]).add_column(0, "extra", [[[1, 2]] * 24])
    for fitted in LEARNER.load(tmp_path), from_pandas:
        np.testing.assert_allclose(fitted.predict_proba(convert(reordered)), expected, atol=1e-6)
    only_nulls = from_pandas.predict_proba(convert(TABLE.slice(5, 1)))
    np.testing.assert_allclose(only_nulls, expected[5:6], atol=1e-6)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.rename_columns({"size": "noise"}), "lacks the column 'size'"),
        (TABLE.set_column(7, "day", [Y]), "'day' held dates"),
        (TABLE.set_column(5, "grade", [Y]), "'grade' held categories that are text"),
        (TABLE.set_column(0, "size", [["?"] * 24]), "'size' mixes numbers"),
    ],
)
def test_other_columns_are_refused(convert, from_pandas, table, message):
    with pytest.raises(ValueError, match=message):
        from_pandas.predict(convert(table))


def test_names_count_without_preprocessing(convert):
    table = pa.table(dict(zip("abc", X.T, strict=True)))
    fitted = Learner(nn.Dense(3), n_epochs=1, preprocess=False).fit(convert(table), Y)
    logits = nn.Dense(3).apply(fitted.variables, X)
    found = fitted.predict_proba(convert(table.select(["c", "a", "b"])))
    np.testing.assert_allclose(found, nn.softmax(logits), atol=1e-6)


@pytest.mark.slow
def test_cross_validation_stores_and_tells_frames_apart(convert, tmp_path):
    def run(x, folder):
        return cross_validate(LEARNER, x, Y, KFold(2), output_dir=folder).probabilities

    expected = run(LIBRARIES["pandas"](TABLE), None)
    for _ in "trained", "read":
        np.testing.assert_allclose(run(convert(TABLE), tmp_path), expected, atol=1e-6)
    with pytest.raises(ValueError, match="with changed x"):
        run(convert(TABLE.set_column(4, "^kind.*$", [["p"] * 24])), tmp_path)


def test_an_enum_keeps_a_slot_for_each_category():
    frame = pl.DataFrame({"c": pl.Series(["a", "b"], dtype=pl.Enum(["a", "b", "c"]))})
    fitted = Learner(nn.Dense(2), n_epochs=1).fit(frame, pl.Series(["no", "yes"]))
    assert fitted.variables["params"]["kernel"].shape == (4, 2)
    assert fitted.classes.tolist() == ["no", "yes"]


@pytest.mark.parametrize("name", ["count", "flag", "^kind.*$", "grade"])
def test_a_null_target_is_refused(convert, name):
    with pytest.raises(ValueError, match="missing or infinite in row 5"):
        LEARNER.fit(X, convert(TABLE)[name])
