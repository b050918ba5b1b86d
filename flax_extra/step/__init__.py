"""The pure training step, and the calls to a user's model that evaluation shares with it.

The other packages use these names. Users find theirs in `flax_extra.training`.
"""

from flax_extra.step._contract import (
    GRADIENTS_NORM,
    LOSS,
    SKIPPED,
    SOWN_LOSS,
    TaskStep,
    all_finite,
    global_norm,
    strongly_typed,
)
from flax_extra.step._default import DefaultStep
from flax_extra.step._dependence import MODEL_CALL, TraceMismatchError
from flax_extra.step._freezing import Frozen
from flax_extra.step._master_weights import narrowed
from flax_extra.step._memory._blockwise import may_have_large_logits, with_blockwise_logits
from flax_extra.step._model._apply import Forward, as_arguments, check_function, explained
from flax_extra.step._model._call import ModelCall, ModelError, has_effect
from flax_extra.step._model._collections import FP8_SCALES, WRITTEN_PARAMS, mutable_filter
from flax_extra.step._model._init import init_for_training
from flax_extra.step._model._modes import Modes, modes
from flax_extra.step._model._switches import MethodCall, switches
from flax_extra.step._model._watch import watching
from flax_extra.step._objective import is_objective, objective
from flax_extra.step._optimizer import update_optimizer
from flax_extra.step._own import OwnStep
from flax_extra.step._pooling import Planner, Pooling, Scored
from flax_extra.step._scores import Mean, Scores, check_metrics
from flax_extra.step._scoring import Scoring
from flax_extra.step._streams import StreamNames, Streams, as_key
from flax_extra.step._tasks import StepTask, TrainTask

__all__ = [
    "FP8_SCALES",
    "GRADIENTS_NORM",
    "LOSS",
    "MODEL_CALL",
    "SKIPPED",
    "SOWN_LOSS",
    "WRITTEN_PARAMS",
    "DefaultStep",
    "Forward",
    "Frozen",
    "Mean",
    "MethodCall",
    "ModelCall",
    "ModelError",
    "Modes",
    "OwnStep",
    "Planner",
    "Pooling",
    "Scored",
    "Scores",
    "Scoring",
    "StepTask",
    "StreamNames",
    "Streams",
    "TaskStep",
    "TraceMismatchError",
    "TrainTask",
    "all_finite",
    "as_arguments",
    "as_key",
    "check_function",
    "check_metrics",
    "explained",
    "global_norm",
    "has_effect",
    "init_for_training",
    "is_objective",
    "may_have_large_logits",
    "modes",
    "mutable_filter",
    "narrowed",
    "objective",
    "strongly_typed",
    "switches",
    "update_optimizer",
    "watching",
    "with_blockwise_logits",
]
