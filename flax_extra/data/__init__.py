"""Batches from arrays, and small data sets to begin with."""

from flax_extra.data._array_data import ArrayData
from flax_extra.data._files import digits, read_idx

__all__ = ["ArrayData", "digits", "read_idx"]
