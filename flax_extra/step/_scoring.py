"""Computes the loss and the metrics of one batch, in training and in evaluation."""

import functools
from collections.abc import Mapping
from typing import Self

import jax

from flax_extra._internal.batch import Batch
from flax_extra.step._model._apply import Forward, as_arguments
from flax_extra.step._objective import BoundModel, is_objective
from flax_extra.step._scores import Mean, add_metric, explaining_host_metric
from flax_extra.typing import Metric, PyTree, Variables


class Scoring:
    """Calls functions on one batch. The plain ones share a single call of the model.

    With `marks_model`, the trace is for analysis, and shows which operations are the model's.

    Attributes:
        sources: For each result so far, the name of the function that gave it.
    """

    def __init__(
        self,
        forward: Forward,
        variables: Variables,
        batch: Batch,
        key: jax.Array,
        step: jax.Array,
        *,
        marks_model: bool = False,
    ) -> None:
        self._bind = functools.partial(BoundModel, forward, variables, key, step, marks_model)
        self._batch = batch
        self._models: list[BoundModel] = []
        self.sources: dict[str, str] = {}

    @property
    def first_model(self) -> BoundModel:
        """The model as the first function left it. Its state and its sown losses count."""
        return self._models[0]

    @property
    def sown_for_first(self) -> jax.Array | None:
        """What the model sowed for the first function, if it has been called."""
        return self.first_model.sown_loss if self._models else None

    @property
    def sown_loss(self) -> jax.Array | None:
        """What the model sowed for the first function under which it sowed anything."""
        return next((m.sown_loss for m in self._models if m.sown_loss is not None), None)

    @functools.cached_property
    def outputs(self) -> PyTree:
        """What `apply(*inputs)` returns."""
        model = self._bind()
        self._models.append(model)
        return model(*self._batch.inputs)

    def with_outputs(self, outputs: PyTree) -> Self:
        """Gives the plain functions these outputs, in place of a call of the model."""
        self.outputs = outputs
        return self

    def call(self, function: Metric, name: str = "") -> object:
        """Returns what a loss or a metric says of the batch."""
        if not is_objective(function):
            self.sources[name] = name
            return function(*as_arguments(self.outputs), *self._batch.targets)
        model = self._bind()
        self._models.append(model)
        result = function(model, *self._batch.inputs, *self._batch.targets)
        self.sources |= dict.fromkeys([name, *model.reports], name)
        return result

    def metrics(self, functions: Mapping[str, Metric]) -> dict[str, Mean]:
        """Returns the results of `functions`, and all that objectives have reported so far."""
        named: dict[str, Mean] = {}
        for name, function in functions.items():
            if is_objective(function):
                result = self.call(function, name)
            else:
                arguments = as_arguments(self.outputs)
                with explaining_host_metric(name, function):
                    result = function(*arguments, *self._batch.targets)
            add_metric(named, name, result)
            self.sources |= dict.fromkeys(result if isinstance(result, Mapping) else [name], name)
        for model in self._models:
            add_metric(named, "", model.reports)
        return named
