"""Measures a model's speed and memory, on the very step that `TrainLoop` would run."""

from flax_extra.benchmark._fit import check_memory as check_memory
from flax_extra.benchmark._measure import measure
from flax_extra.benchmark._measurement import Measurement

__all__ = ["Measurement", "measure"]
