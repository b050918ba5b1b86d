"""Evaluation as a stage, and predictions for new inputs."""

from flax_extra.evaluation._loop import EvalLoop, EvalTask
from flax_extra.evaluation._predict import predict

__all__ = ["EvalLoop", "EvalTask", "predict"]
