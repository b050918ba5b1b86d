import flax.linen as nn
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from flax_extra.cross_validation import Learner, cross_validate

LEARNER = Learner(nn.Dense(2), n_epochs=1)
Y = np.arange(40) % 2
MEASURED = [f"{value:.3f}" for value in np.random.RandomState(0).normal(size=40)]
AGES = [str(age) for age in range(20, 60)]


def spoiled(cells, *placeholders):
    return [*cells[: -len(placeholders)], *placeholders]


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    "cells",
    [
        *(spoiled(MEASURED, text) for text in ["?", " ?", "NA", "n/a", "-", "", "<0.1", "#DIV/0!"]),
        spoiled(AGES, None, "?"),
        spoiled(AGES, *["?"] * 20),
        spoiled(["0.5", "1e3"] * 20, "null"),
        MEASURED,
    ],
)
def test_numbers_read_as_text_are_refused(make_frame, cells):
    frame = make_frame({"weight": cells})
    with pytest.raises(ValueError, match=r"column 'weight'.*to_numeric.*categorical"):
        LEARNER.fit(frame, Y)
    with pytest.raises(ValueError, match="column 'weight'"):
        cross_validate(LEARNER, frame, Y)


def test_number_objects_among_placeholders_are_refused():
    with pytest.raises(ValueError, match=r"mixes numbers with cells such as '\?'"):
        LEARNER.fit(pd.DataFrame({"n": spoiled([1, 2] * 20, "?")}), Y)


def test_text_and_codes_stay_categories():
    columns = {
        "words": spoiled(["red", "green"] * 20, "?"),
        "few codes": spoiled(["1", "2", "3", "4"] * 10, "?"),
        "doors": ["2", "3", "4", "5more"] * 10,
        "padded": spoiled([f"{k:05}" for k in range(40)], "?"),
        "identifiers": AGES,
        "versions": ["1.1", "1.10"] * 20,
        "diagnoses": spoiled(MEASURED, "V57", "E888", "V58", "E909"),
        "declared": pd.Categorical(spoiled(MEASURED, "?")),
    }
    kernel = LEARNER.fit(pd.DataFrame(columns), Y).variables["params"]["kernel"]
    assert len(kernel) == sum(len(set(cells)) + 1 for cells in columns.values())
