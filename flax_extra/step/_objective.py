"""Losses and metrics that call the model themselves."""

import functools
import types
from collections.abc import Callable, Collection, Mapping

import jax
from flax import errors
from flax.core.tracers import current_trace

from flax_extra._internal.trees import with_leaves
from flax_extra._internal.whole_set import PerBatch
from flax_extra.step._dependence import as_model_call
from flax_extra.step._model._apply import Forward
from flax_extra.step._model._collections import WRITTEN_PARAMS, carried_over, sown_loss
from flax_extra.step._scores import Mean, add_metric
from flax_extra.typing import Loss, Metric, Params, PyTree, Score, Variables

# What the step's key is folded with, to give the keys of later calls and of `model.key()`.
_CALL_KEYS = 1
_OWN_KEYS = 2


class Objective:
    """A function that `objective` has marked."""

    def __init__(self, function: Metric) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, *args: PyTree, **kwargs: object) -> PyTree:
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, _: type | None = None) -> "Objective":
        """Lets `@objective` mark a method."""
        return self if instance is None else Objective(types.MethodType(self._function, instance))

    def __repr__(self) -> str:
        return f"objective({getattr(self._function, '__name__', self._function)})"


def objective(fn: Metric) -> Loss:
    """Marks a loss or a metric that calls the model itself, as `fn(model, *inputs, *targets)`.

    `model` is a `flax_extra.typing.Model`. Gradient accumulation, several devices, mixed
    precision, SINGD and `trainable` all apply as they do to a plain loss.

    Examples:
        >>> import optax
        >>> @objective
        ... def penalised(model, x, y):
        ...     error = ((model(x) - y) ** 2).mean()
        ...     model.report("error", error)
        ...     return error + 1e-4 * optax.tree.norm(model.params, squared=True)
    """
    if not callable(fn):
        raise ValueError(f"objective takes a function (model, *inputs, *targets), but got {fn!r}")
    return Objective(fn)


def is_objective(function: Callable[..., object]) -> bool:
    """Whether `function` is an objective, or one with keyword arguments bound."""
    while isinstance(function, functools.partial | PerBatch):
        function = function.function if isinstance(function, PerBatch) else function.func
    return isinstance(function, Objective)


class BoundModel:
    """A `flax_extra.typing.Model`, for one trace of one loss or metric.

    Attributes:
        step: The number of the step.
        state: The collections other than the parameters, as the calls have left them.
        written: What the calls wrote into parameters, by path.
        sown_loss: The sum of what the calls sowed into `losses`, if they sowed any.
        reports: What `report` was given.
    """

    def __init__(
        self,
        forward: Forward,
        variables: Variables,
        key: jax.Array,
        step: jax.Array,
        marks_model: bool = False,
    ) -> None:
        self._forward = forward
        self._key = key
        self._params = variables.get("params", {})
        self._marks_model = marks_model
        self._trace = current_trace()
        self._n_calls = self._n_keys = 0
        self.step = step
        self.state: Variables = {name: v for name, v in variables.items() if name != "params"}
        self.written: dict[str, jax.Array] = {}
        self.sown_loss: jax.Array | None = None
        self.reports: dict[str, Mean] = {}

    def __repr__(self) -> str:
        return f"Model(collections={list(self.variables)})"

    @property
    def params(self) -> Params:
        return self._params

    @property
    def variables(self) -> Variables:
        return {"params": self._params, **self.state}

    def __call__(self, *args: PyTree, **kwargs: object) -> PyTree:
        if "mutable" in kwargs:
            raise ValueError(
                "model(...) takes no mutable=, since it carries the state itself: "
                "choose the collections with the loop's mutable_collections"
            )
        # The first call draws what a plain loss's call would.
        key = self._derived(_CALL_KEYS, self._n_calls) if self._n_calls else self._key
        self._n_calls += 1
        if current_trace() != self._trace:
            return self._call_inside_transformation(args, kwargs, key)
        outputs, mutated = self._run(args, kwargs, key)
        self.state = carried_over(self.state, mutated)
        if written := mutated.get(WRITTEN_PARAMS):
            self.written |= written
            self._params = with_leaves(self._params, written)
        if (sown := sown_loss(mutated)) is not None:
            self.sown_loss = sown if self.sown_loss is None else self.sown_loss + sown
        return outputs

    def key(self) -> jax.Array:
        self._n_keys += 1
        return self._derived(_OWN_KEYS, self._n_keys)

    def report(self, name: str, mean: Score) -> None:
        if current_trace() != self._trace:
            raise ValueError(
                f"model.report({name!r}, ...) was called inside a transformation such as jax.grad "
                "or jax.vmap: return the value from it, and report it outside"
            )
        add_metric(self.reports, name, mean)

    def _run(
        self,
        args: tuple[PyTree, ...],
        kwargs: Mapping[str, object],
        key: jax.Array,
        fixed: Collection[str] = (),
    ) -> tuple[PyTree, Variables]:
        call = functools.partial(self._forward.call, self.variables, args, kwargs, key, fixed)
        return as_model_call(call) if self._marks_model else call()

    def _derived(self, purpose: int, number: int) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(self._key, purpose), number)

    def _call_inside_transformation(
        self, args: tuple[PyTree, ...], kwargs: Mapping[str, object], key: jax.Array
    ) -> PyTree:
        """A value that is made in there cannot be carried out, so no state may change."""
        where = "inside a transformation such as jax.grad, jax.vmap or jax.lax.scan"
        try:
            outputs, mutated = self._run(args, kwargs, key, fixed=self.state)
        except errors.ModifyScopeVariableError as error:
            raise ValueError(
                f"model(...) changes the model's state, such as batch_stats, {where}: call it "
                "there in a mode that changes none, as in model(x, train=False), or call it outside"
            ) from error
        if sown_loss(mutated) is not None:
            raise ValueError(
                f"model(...) sows losses {where}, where they would be lost: call it outside, "
                "or have the model return that term and add it to the loss yourself"
            )
        return outputs
