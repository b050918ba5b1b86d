"""Linen models: a language model, AlexNet, and the small CNNs of the examples."""

from flax_extra.model._alexnet import AlexNet
from flax_extra.model._cnns import DigitsCNN, LeakyCNN, SmallCNN
from flax_extra.model._rnnlm import RNNLM

__all__ = ["RNNLM", "AlexNet", "DigitsCNN", "LeakyCNN", "SmallCNN"]
