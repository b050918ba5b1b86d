"""Positions that the release b304279 stored after four batches, and the rows that came next.

Never regenerate released_positions.json.
"""

import json
from pathlib import Path

import pytest

from flax_extra._internal.json_values import from_json
from flax_extra.state import Checkpoint
from tests.data import test_cursor as loaders
from tests.data.cursors import ROWS, Run

pytestmark = loaders.pytestmark

RELEASED = json.loads(Path(__file__).with_name("released_positions.json").read_text())


def released(name):
    return Checkpoint(4, data_state=from_json(RELEASED[name]["data_state"]))


def global_seed():
    pytest.importorskip("torch").manual_seed(1)
    return loaders.torch_data().DataLoader(ROWS, 4, shuffle=True)


@pytest.mark.parametrize("name", [name for name in RELEASED if not name.endswith("_of_two")])
def test_it_resumes_with_the_script_that_wrote_it(name):
    make = global_seed if name == "global_seed" else getattr(loaders, name)
    run = Run(make(), released(name))
    rows = run.rows(1)
    rows += Run(make(), run.checkpoint()).rows(3)
    assert rows == RELEASED[name]["rows"]
    assert "changed" not in run.said


def test_array_data_of_two_processes_resumes_on_one():
    run = Run(loaders.array_data(), released("array_data_of_two"))
    assert run.rows(4) == RELEASED["array_data_of_two"]["rows"]
