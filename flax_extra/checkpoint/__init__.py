"""Stages that save and report checkpoints, and the readers that resume from them."""

from flax_extra.checkpoint._best import HighestCheckpointFileWriter, LowestCheckpointFileWriter
from flax_extra.checkpoint._every import every
from flax_extra.checkpoint._integrity import DamagedCheckpointError
from flax_extra.checkpoint._listing import runs_as_json as runs_as_json
from flax_extra.checkpoint._listing import runs_as_text as runs_as_text
from flax_extra.checkpoint._reader import (
    CheckpointFileReader,
    HighestCheckpointFileReader,
    LowestCheckpointFileReader,
)
from flax_extra.checkpoint._reader import Reader as Reader
from flax_extra.checkpoint._reader import Stored as Stored
from flax_extra.checkpoint._reader import find_stored as find_stored
from flax_extra.checkpoint._run import Run
from flax_extra.checkpoint._runs import Runs, read_runs
from flax_extra.checkpoint._structure import conform as conform
from flax_extra.checkpoint._writer import CheckpointFileWriter
from flax_extra.report import SummaryLogger, SummaryWriter
from flax_extra.state import Checkpoint

__all__ = [
    "Checkpoint",
    "CheckpointFileReader",
    "CheckpointFileWriter",
    "DamagedCheckpointError",
    "HighestCheckpointFileReader",
    "HighestCheckpointFileWriter",
    "LowestCheckpointFileReader",
    "LowestCheckpointFileWriter",
    "Run",
    "Runs",
    "SummaryLogger",
    "SummaryWriter",
    "every",
    "read_runs",
]
