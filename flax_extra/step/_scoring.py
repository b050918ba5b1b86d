"""Computes the loss and the metrics of one batch, in training and in evaluation."""

import functools
from collections.abc import Mapping

import jax

from flax_extra._internal.batch import Batch
from flax_extra.step._apply import Forward, as_arguments
from flax_extra.step._objective import BoundModel, is_objective
from flax_extra.step._scores import Mean, add_metric, explaining_host_metric
from flax_extra.typing import Metric, PyTree, Variables


class Scoring:
    """Calls functions on one batch. The plain ones share a single call of the model."""

    def __init__(
        self, forward: Forward, variables: Variables, batch: Batch, key: jax.Array, step: jax.Array
    ) -> None:
        self._bind = functools.partial(BoundModel, forward, variables, key, step)
        self._batch = batch
        self._models: list[BoundModel] = []

    @property
    def first_model(self) -> BoundModel:
        """The model as the first function left it. Its state and its sown losses count."""
        return self._models[0]

    @property
    def sown_loss(self) -> jax.Array | None:
        """What the model sowed for the first function under which it sowed anything."""
        return next((m.sown_loss for m in self._models if m.sown_loss is not None), None)

    @functools.cached_property
    def outputs(self) -> PyTree:
        """What `apply(*inputs)` returns."""
        self._models.append(model := self._bind())
        return model(*self._batch.inputs)

    def call(self, function: Metric) -> object:
        """Returns what a loss or a metric says of the batch."""
        if not is_objective(function):
            return function(*as_arguments(self.outputs), *self._batch.targets)
        self._models.append(model := self._bind())
        return function(model, *self._batch.inputs, *self._batch.targets)

    def metrics(self, functions: Mapping[str, Metric]) -> dict[str, Mean]:
        """Returns the results of `functions`, and all that objectives have reported so far."""
        named: dict[str, Mean] = {}
        for name, function in functions.items():
            if is_objective(function):
                result = self.call(function)
            else:
                arguments = as_arguments(self.outputs)
                with explaining_host_metric(name, function):
                    result = function(*arguments, *self._batch.targets)
            add_metric(named, name, result)
        for model in self._models:
            add_metric(named, "", model.reports)
        return named
