"""Linen models: GPT-2, a recurrent language model, AlexNet, and the small CNNs of the examples."""

from flax_extra.model._alexnet import AlexNet
from flax_extra.model._cnns import DigitsCNN, LeakyCNN, SmallCNN
from flax_extra.model._gpt2 import GPT2
from flax_extra.model._pretrained import load_gpt2
from flax_extra.model._pretrained import model_file as model_file
from flax_extra.model._rnnlm import RNNLM

__all__ = ["GPT2", "RNNLM", "AlexNet", "DigitsCNN", "LeakyCNN", "SmallCNN", "load_gpt2"]
