"""Trains Flax NNX models, by giving them the `init` and `apply` of a Linen module."""

from flax_extra.nnx._adapter import Adapter, adapt
from flax_extra.nnx._variables import Loss

__all__ = ["Adapter", "Loss", "adapt"]
