"""Calling a user's model, loss and metrics: what training and evaluation have in common."""

from flax_extra._forward._apply import Forward, check_function, explained
from flax_extra._forward._modes import Modes, modes
from flax_extra._forward._scores import Scores, check_metrics, score
from flax_extra._forward._streams import Streams, as_key

__all__ = [
    "Forward",
    "Modes",
    "Scores",
    "Streams",
    "as_key",
    "check_function",
    "check_metrics",
    "explained",
    "modes",
    "score",
]
