"""The interface through which the `openml` client trains and describes a learner."""

import dataclasses
import platform
import re
import time
from collections import OrderedDict
from typing import Any, NoReturn

import numpy as np
import openml
from flax import linen as nn
from joblib import wrap_non_picklable_objects
from openml import OpenMLFlow, OpenMLTask

from flax_extra.cross_validation import (
    Classification,
    Fold,
    Learner,
    NumpyArray,
    Regression,
    Table,
    as_table,
    pose_problem,
    train_model,
)
from flax_extra.openml._describe import fields_of, shortened
from flax_extra.openml._flow import parameters, to_flow, versions


class _PicklableLearner(Learner):
    """`run.to_filesystem` pickles the model, and plain pickle cannot take an optax optimizer."""

    def __reduce__(self) -> tuple[object, ...]:
        settings = fields_of(self) | {"on_step": None}
        return _learner_with, (wrap_non_picklable_objects(settings, keep_wrapper=False),)


def _learner_with(settings: dict[str, Any]) -> Learner:
    return _PicklableLearner(**settings)


class FlaxExtension(openml.extensions.Extension):
    """Runs a `Learner` or a bare Flax model on OpenML's classification and regression tasks."""

    def __repr__(self) -> str:
        return "FlaxExtension()"

    @classmethod
    def can_handle_flow(cls, flow: OpenMLFlow) -> bool:
        return str(flow.external_version).startswith("flax_extra==")

    @classmethod
    def can_handle_model(cls, model: object) -> bool:
        return isinstance(model, Learner | nn.Module) or hasattr(model, "eval_apply")

    def is_estimator(self, model: object) -> bool:
        return self.can_handle_model(model)

    def check_if_model_fitted(self, model: object) -> bool:
        return False

    def seed_model(self, model: object, seed: int | None = None) -> Learner:
        settings = fields_of(_as_learner(model))
        return _learner_with(settings if seed is None else settings | {"seed": seed})

    def model_to_flow(self, model: object) -> OpenMLFlow:
        return to_flow(_as_learner(model), self)

    def flow_to_model(
        self, flow: OpenMLFlow, initialize_with_defaults: bool = False, strict_version: bool = True
    ) -> NoReturn:
        raise NotImplementedError(
            f"the flow {flow.name} describes a model but holds none of its code: "
            "construct the model yourself, and pass it to run_model_on_task"
        )

    def instantiate_model_from_hpo_class(self, model: object, trace_iteration: object) -> NoReturn:
        raise NotImplementedError("a Learner does not search for hyperparameters")

    def get_version_information(self) -> list[str]:
        # The second entry becomes a tag, which allows few characters.
        found = {"Python": platform.python_version(), **versions()}
        return [re.sub(r"[^\w.-]", "_", f"{name}_{version}") for name, version in found.items()]

    def create_setup_string(self, model: object) -> str:
        return shortened(" ".join(self.get_version_information()), 2048)

    def obtain_parameter_values(
        self, flow: OpenMLFlow, model: object = None
    ) -> list[dict[str, Any]]:
        values = parameters(_as_learner(flow.model if model is None else model))
        return [
            {"oml:name": name, "oml:value": value, "oml:component": flow.flow_id}
            for name, value in values.items()
        ]

    def _run_model_on_fold(
        self,
        model: object,
        task: OpenMLTask,
        X_train: Table,
        rep_no: int,
        fold_no: int,
        y_train: Table = None,
        X_test: Table = None,
    ) -> tuple[NumpyArray, NumpyArray | None, OrderedDict[str, float], None]:
        learner = _as_learner(model)
        problem = _problem(learner, task)
        x, x_test = (as_table(rows, preprocess=learner.preprocess) for rows in (X_train, X_test))
        y, labels = _targets(learner, problem.classes, y_train)
        clock = time.perf_counter()
        cpu = time.process_time()
        outputs = train_model(learner, problem, x, y, Fold(rep_no, fold_no)).outputs(x_test)
        measures = OrderedDict(
            wall_clock_time_millis=1000 * (time.perf_counter() - clock),
            usercpu_time_millis=1000 * (time.process_time() - cpu),
        )
        predictions, probabilities = problem.predictions(outputs)
        if labels is not None and probabilities is not None:
            predictions = labels[probabilities.argmax(axis=1)]
        return predictions, probabilities, measures, None


def register() -> None:
    """Registers the extension once, even after a reload: the client refuses two that match."""
    known = openml.extensions.extensions
    known[:] = [extension for extension in known if extension.__module__ != __name__]
    openml.extensions.register_extension(FlaxExtension)


def _as_learner(model: object) -> Learner:
    return model if isinstance(model, Learner) else Learner(model)


def _problem(learner: Learner, task: OpenMLTask) -> Classification | Regression:
    if isinstance(task, openml.tasks.OpenMLClassificationTask) and learner.task != "regression":
        return Classification(learner, np.array(task.class_labels))
    if isinstance(task, openml.tasks.OpenMLRegressionTask) and learner.task != "classification":
        return Regression(learner, row_shape=())
    raise ValueError(
        f"task {task.task_id} is {task.task_type}, which a Learner with task={learner.task!r} "
        "cannot run: it takes classification and regression tasks, and by default either"
    )


def _targets(
    learner: Learner, labels: NumpyArray | None, y: Table
) -> tuple[NumpyArray, NumpyArray | None]:
    """Returns the targets to train on and, for classes, each label as the client holds it."""
    if labels is None:
        return pose_problem(dataclasses.replace(learner, task="regression"), y, n_rows=len(y))[
            1
        ], None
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
