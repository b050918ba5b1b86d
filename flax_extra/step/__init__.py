"""The pure training step, and the calls to a user's model that evaluation shares with it.

The other packages use these names. Users find theirs in `flax_extra.training`.
"""

from flax_extra.step._apply import Forward, check_function, explained
from flax_extra.step._modes import Modes, modes, switches
from flax_extra.step._scores import Scores, check_metrics, score
from flax_extra.step._streams import Streams, as_key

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
    "switches",
]
