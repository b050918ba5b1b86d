"""Cross-validation of a Flax model, for classes or numbers, on arrays or a DataFrame."""

from flax_extra.cross_validation._features import NumpyArray as NumpyArray
from flax_extra.cross_validation._features import Table as Table
from flax_extra.cross_validation._features import as_table as as_table
from flax_extra.cross_validation._fit import Fold as Fold
from flax_extra.cross_validation._fit import train_model as train_model
from flax_extra.cross_validation._fitted import FittedLearner
from flax_extra.cross_validation._learner import Learner
from flax_extra.cross_validation._problems import Classification as Classification
from flax_extra.cross_validation._problems import Regression as Regression
from flax_extra.cross_validation._problems import pose_problem as pose_problem
from flax_extra.cross_validation._result import CrossValidationResult, FoldResult
from flax_extra.cross_validation._run import cross_validate

__all__ = ["CrossValidationResult", "FittedLearner", "FoldResult", "Learner", "cross_validate"]
