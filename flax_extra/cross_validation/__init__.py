"""Cross-validation of a Flax model, for classes or numbers, on arrays or a DataFrame."""

from flax_extra.cross_validation._learner import Learner
from flax_extra.cross_validation._result import CrossValidationResult, FoldResult
from flax_extra.cross_validation._run import cross_validate

__all__ = ["CrossValidationResult", "FoldResult", "Learner", "cross_validate"]
