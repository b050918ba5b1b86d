"""Measures a model's speed and memory, on the very step that `TrainLoop` would run."""

from flax_extra.benchmark._measure import measure
from flax_extra.benchmark._measurement import Measurement
from flax_extra.benchmark._memory import check_memory as check_memory
from flax_extra.training import MemoryEstimate, estimate_memory

__all__ = ["Measurement", "MemoryEstimate", "estimate_memory", "measure"]
