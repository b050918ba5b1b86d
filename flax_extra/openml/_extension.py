"""The interface through which the `openml` client trains and describes a learner."""

import dataclasses
import platform
import re
import time
from collections import OrderedDict
from typing import Any

import numpy as np
import openml
from flax import linen as nn
from joblib import wrap_non_picklable_objects

from flax_extra.cross_validation import Learner
from flax_extra.cross_validation._features import Array, as_table
from flax_extra.cross_validation._fit import Fitter
from flax_extra.cross_validation._problems import Classification, Regression, pose
from flax_extra.openml._describe import fields_of, shortened
from flax_extra.openml._flow import parameters, to_flow, versions


class _PicklableLearner(Learner):
    """`run.to_filesystem` pickles the model, and plain pickle cannot take an optax optimizer."""

    def __reduce__(self) -> tuple[Any, ...]:
        settings = fields_of(self) | {"on_step": None}
        return _learner_with, (wrap_non_picklable_objects(settings, keep_wrapper=False),)


def _learner_with(settings: dict[str, Any]) -> Learner:
    return _PicklableLearner(**settings)


class FlaxExtension(openml.extensions.Extension):
    """Runs a `Learner` or a bare Flax model on OpenML's classification and regression tasks."""

    def __init__(self) -> None:
        self._fitter: Fitter | None = None
        self._task: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves the compiled functions behind, when `n_jobs` sends this to a worker."""
        return type(self), ()

    @classmethod
    def can_handle_flow(cls, flow: Any) -> bool:
        return str(flow.external_version).startswith("flax_extra==")

    @classmethod
    def can_handle_model(cls, model: Any) -> bool:
        return isinstance(model, Learner | nn.Module) or hasattr(model, "eval_apply")

    def is_estimator(self, model: Any) -> bool:
        return self.can_handle_model(model)

    def check_if_model_fitted(self, model: Any) -> bool:
        return False

    def seed_model(self, model: Any, seed: int | None = None) -> Learner:
        settings = fields_of(_as_learner(model))
        return _learner_with(settings if seed is None else settings | {"seed": seed})

    def model_to_flow(self, model: Any) -> Any:
        return to_flow(_as_learner(model), self)

    def flow_to_model(
        self, flow: Any, initialize_with_defaults: bool = False, strict_version: bool = True
    ) -> Any:
        raise NotImplementedError(
            f"the flow {flow.name} describes a model but holds none of its code: "
            "construct the model yourself, and pass it to run_model_on_task"
        )

    def instantiate_model_from_hpo_class(self, model: Any, trace_iteration: Any) -> Any:
        raise NotImplementedError("a Learner does not search for hyperparameters")

    def get_version_information(self) -> list[str]:
        # The second entry becomes a tag, which allows few characters.
        found = {"Python": platform.python_version(), **versions()}
        return [re.sub(r"[^\w.-]", "_", f"{name}_{version}") for name, version in found.items()]

    def create_setup_string(self, model: Any) -> str:
        return shortened(" ".join(self.get_version_information()), 2048)

    def obtain_parameter_values(self, flow: Any, model: Any = None) -> list[dict[str, Any]]:
        values = parameters(_as_learner(flow.model if model is None else model))
        return [
            {"oml:name": name, "oml:value": value, "oml:component": flow.flow_id}
            for name, value in values.items()
        ]

    def _run_model_on_fold(
        self,
        model: Any,
        task: Any,
        X_train: Any,
        rep_no: int,
        fold_no: int,
        y_train: Any = None,
        X_test: Any = None,
    ) -> tuple[Array, Array | None, OrderedDict[str, float], None]:
        fitter = self._fitter_for(_as_learner(model), task)
        train, test = (as_table(x, preprocess=fitter.learner.preprocess) for x in (X_train, X_test))
        y, labels = _targets(fitter, y_train)
        clock, cpu = time.perf_counter(), time.process_time()
        outputs = fitter.fit(train, y, repeat=rep_no, fold=fold_no)(test)
        measures = OrderedDict(
            wall_clock_time_millis=1000 * (time.perf_counter() - clock),
            usercpu_time_millis=1000 * (time.process_time() - cpu),
        )
        predictions, probabilities = fitter.problem.predictions(outputs)
        if labels is not None and probabilities is not None:
            predictions = labels[probabilities.argmax(axis=1)]
        return predictions, probabilities, measures, None

    def _fitter_for(self, learner: Learner, task: Any) -> Fitter:
        """Every fold of a run brings the same learner and task, and shares one compiled step."""
        if self._fitter is None or self._fitter.learner is not learner or self._task is not task:
            self._fitter, self._task = Fitter(learner, _problem(learner, task)), task
        return self._fitter


def register() -> None:
    """Registers the extension once, even after a reload: the client refuses two that match."""
    known = openml.extensions.extensions
    known[:] = [extension for extension in known if extension.__module__ != __name__]
    openml.extensions.register_extension(FlaxExtension)


def _as_learner(model: Any) -> Learner:
    return model if isinstance(model, Learner) else Learner(model)


def _problem(learner: Learner, task: Any) -> Classification | Regression:
    if isinstance(task, openml.tasks.OpenMLClassificationTask) and learner.task != "regression":
        return Classification(learner, np.array(task.class_labels))
    if isinstance(task, openml.tasks.OpenMLRegressionTask) and learner.task != "classification":
        return Regression(learner, row_shape=())
    raise ValueError(
        f"task {task.task_id} is {task.task_type}, which a Learner with task={learner.task!r} "
        "cannot run: it takes classification and regression tasks, and by default either"
    )


def _targets(fitter: Fitter, y: Any) -> tuple[Array, Array | None]:
    """Returns the targets to train on and, for classes, each label as the client holds it."""
    labels = fitter.problem.classes
    if labels is None:
        return pose(dataclasses.replace(fitter.learner, task="regression"), y)[1], None
    if isinstance(y, np.ndarray) and y.dtype.kind in "iu":  # With dataset_format="array".
        labels = np.arange(len(labels))
    elif isinstance(y.tolist()[0], bool):  # The client parses the labels "true" and "false".
        labels = np.char.lower(labels) == "true"
    indices = {label: index for index, label in enumerate(labels.tolist())}
    if unknown := [label for label in y.tolist() if label not in indices]:
        raise ValueError(
            f"the target {unknown[0]!r} is not among the task's labels {list(indices)}"
        )
    return np.array([indices[label] for label in y.tolist()], np.int32), labels
