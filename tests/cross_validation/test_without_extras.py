import subprocess
import sys

import pytest

_SCRIPT = """
import sys
for extra in ["matplotlib", "openml", "pandas", "sklearn", "visdom", "IPython"]:
    sys.modules[extra] = None

import importlib, flax.linen as nn, numpy as np
from flax_extra.cross_validation import Learner, cross_validate
from flax_extra.report import History, LivePlot, ProgressBar

history, bar = History(), ProgressBar()
learner = Learner(nn.Dense(2), n_epochs=1, on_step=lambda progress: bar(history(progress)))
print(cross_validate(learner, np.eye(8), [0, 1] * 4, 2).scores["accuracy"].shape, len(history.rows))
for use in (LivePlot, history.to_pandas, lambda: importlib.import_module("flax_extra.openml")):
    try:
        use()
    except ModuleNotFoundError as error:
        print(error)
"""


@pytest.mark.slow
def test_trains_without_the_extras_and_names_the_missing_package():
    output = subprocess.check_output([sys.executable, "-c", _SCRIPT], text=True)
    assert output.splitlines() == [
        "(1, 2) 2",
        "LivePlot needs the package matplotlib: run `pip install matplotlib`",
        "History.to_pandas needs the package pandas: run `pip install pandas`",
        "flax_extra.openml needs the package openml: run `pip install openml`",
    ]
