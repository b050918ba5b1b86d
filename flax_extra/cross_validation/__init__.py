"""Cross-validation of a Flax model, for classes or numbers, on arrays or a DataFrame."""

from flax_extra.cross_validation._features import Array as Array
from flax_extra.cross_validation._features import Table as Table
from flax_extra.cross_validation._features import as_table as as_table
from flax_extra.cross_validation._fit import Fold as Fold
from flax_extra.cross_validation._fit import train as train
from flax_extra.cross_validation._fitted import FittedLearner
from flax_extra.cross_validation._learner import Learner
from flax_extra.cross_validation._problems import Classification as Classification
from flax_extra.cross_validation._problems import Regression as Regression
from flax_extra.cross_validation._problems import pose as pose
from flax_extra.cross_validation._result import CrossValidationResult, FoldResult
from flax_extra.cross_validation._run import cross_validate

__all__ = ["CrossValidationResult", "FittedLearner", "FoldResult", "Learner", "cross_validate"]
