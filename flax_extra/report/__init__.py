"""Stages that show a run as it goes, keep its numbers, or say when to stop it."""

from flax_extra.report._console import SummaryLogger as SummaryLogger
from flax_extra.report._curves import Line as Line
from flax_extra.report._early_stopping import EarlyStopping
from flax_extra.report._events import DIAGNOSTICS as DIAGNOSTICS
from flax_extra.report._events import metrics_of as metrics_of
from flax_extra.report._history import History
from flax_extra.report._plot import LivePlot
from flax_extra.report._plot import draw_spread as draw_spread
from flax_extra.report._profiler import Profiler
from flax_extra.report._progress import ProgressBar
from flax_extra.report._tensorboard import SummaryWriter as SummaryWriter
from flax_extra.report._throughput import Throughput
from flax_extra.report._training import training_of as training_of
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
