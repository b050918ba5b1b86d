"""Evaluation as a stage, predictions for new inputs, and a model as one file."""

from flax_extra.evaluation._export import export
from flax_extra.evaluation._loop import EvalLoop, EvalTask
from flax_extra.evaluation._predict import predict

__all__ = ["EvalLoop", "EvalTask", "export", "predict"]
