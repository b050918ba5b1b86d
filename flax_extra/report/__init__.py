"""Stages that show a run as it goes, keep its numbers, or say when to stop it."""

from flax_extra.report._console import SummaryLogger as SummaryLogger
from flax_extra.report._early_stopping import EarlyStopping
from flax_extra.report._history import History
from flax_extra.report._plot import LivePlot
from flax_extra.report._profiler import Profiler
from flax_extra.report._progress import ProgressBar
from flax_extra.report._tensorboard import SummaryWriter as SummaryWriter
from flax_extra.report._throughput import Throughput
from flax_extra.report._visdom import VisdomPlotter

__all__ = [
    "EarlyStopping",
    "History",
    "LivePlot",
    "Profiler",
    "ProgressBar",
    "Throughput",
    "VisdomPlotter",
]
