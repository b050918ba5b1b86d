"""Stages that show a run as it goes, keep its numbers, or say when to stop it."""

from flax_extra.report._early_stopping import EarlyStopping
from flax_extra.report._history import History
from flax_extra.report._plot import LivePlot
from flax_extra.report._progress import ProgressBar
from flax_extra.report._visdom import VisdomPlotter

__all__ = ["EarlyStopping", "History", "LivePlot", "ProgressBar", "VisdomPlotter"]
