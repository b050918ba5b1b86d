"""Linen models: the Llama family, GPT-2, a recurrent language model, AlexNet and small CNNs."""

from flax_extra.model._alexnet import AlexNet
from flax_extra.model._cnns import DigitsCNN, LeakyCNN, SmallCNN
from flax_extra.model._gpt2 import GPT2
from flax_extra.model._llama import Llama
from flax_extra.model._pretrained import load_gpt2, load_pretrained
from flax_extra.model._rnnlm import RNNLM

__all__ = [
    "GPT2",
    "RNNLM",
    "AlexNet",
    "DigitsCNN",
    "LeakyCNN",
    "Llama",
    "SmallCNN",
    "load_gpt2",
    "load_pretrained",
]
