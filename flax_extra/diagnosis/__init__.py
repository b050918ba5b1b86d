"""Finds the operation and the line at which a step's values stopped being finite.

The loop replays the run up to that step, and uses these names. Users find `Diagnosis` in
`flax_extra.training`.
"""

from flax_extra.diagnosis._diagnosis import Diagnosis, Phase
from flax_extra.diagnosis._inspection import VmappedPlacement, naming_nnx_modules
from flax_extra.diagnosis._non_finite import Blame, Evaluation
from flax_extra.diagnosis._on_host import host_copy
from flax_extra.diagnosis._wording import SMALLER_STEPS, account_of, place_of

__all__ = [
    "SMALLER_STEPS",
    "Blame",
    "Diagnosis",
    "Evaluation",
    "Phase",
    "VmappedPlacement",
    "account_of",
    "host_copy",
    "naming_nnx_modules",
    "place_of",
]
