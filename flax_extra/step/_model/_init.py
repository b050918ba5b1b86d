"""Calls a model's `init` so that it creates all the variables that training will use."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.core.scope import Variable
from flax.core.tracers import current_trace
from flax.traverse_util import flatten_dict

from flax_extra._internal.batch import call_on_inputs
from flax_extra.step._model._apply import without_jit
from flax_extra.step._model._methods import Wrappers, wrapping
from flax_extra.step._model._switches import MethodCall, Mode
from flax_extra.step._model._watch import is_watching, watching
from flax_extra.typing import Init, PyTree, Variables


def init_for_training(init: Init, stored: Variables | None = None) -> Init:
    """Returns a model's `init` as a loop calls it.

    It gives the variables of `init` as it stands, and those that only training mode creates, such
    as an auxiliary head. No variable has been advanced by a step.

    Args:
        init: The model's `init`, or a wrapper of it.
        stored: The variables of the run that goes on, or their shapes. None is added to those.
    """
    init = without_jit(init)

    def initialise(rngs: PyTree, *inputs: PyTree) -> Variables:
        in_training = _InitWatch(training=True)
        with watching(in_training):
            variables: Variables = call_on_inputs(init, rngs, inputs, {})
        if not (in_training.has_set_a_switch and isinstance(variables, Mapping)):
            return variables
        has_more = stored is not None and flatten_dict(variables).keys() - flatten_dict(stored)
        if not (has_more or in_training.has_skipped_a_write or _has_own_state(variables)):
            return variables  # Most models need no second trace.
        with watching(_InitWatch(training=False)):
            as_it_stands = call_on_inputs(init, rngs, inputs, {})
        completed: Variables = _completed(as_it_stands, variables, stored)
        return completed

    return initialise


class _InitWatch:
    """Sets the unbound switches during `init`: all for training, else those with no default."""

    def __init__(self, *, training: bool) -> None:
        self._training = training
        self._modes: list[Mode] = [training]
        self._trace = current_trace()
        self.has_set_a_switch = False
        self.has_skipped_a_write = False

    def __call__(
        self,
        proceed: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: nn.module.InterceptorContext,
    ) -> Any:
        module = context.module
        if not is_watching(self) or module.scope is None or not module.is_initializing():
            return proceed(*args, **kwargs)
        call = MethodCall.intercepted(context, args, kwargs)
        mode = call.mode(self._modes[-1], training=self._training)
        # Under a `jit` of the model's own, a change would stay in JAX's cache for other callers.
        may_change = self._training and current_trace() == self._trace
        is_outermost = len(self._modes) == 1
        if is_outermost or context.method_name == "__call__":
            changes = call.set_unbound(mode, training=self._training, over_defaults=may_change)
            self.has_set_a_switch |= bool(changes)
        wrappers: Wrappers = {}
        if may_change and self.has_set_a_switch:
            wrappers = {"variable": self._variable, "sow": self._sow}
        self._modes.append(mode)
        try:
            with wrapping(module, wrappers):
                return proceed(*call.args, **call.kwargs)
        finally:
            self._modes.pop()

    def _variable(self, module: nn.Module, *args: Any, **kwargs: Any) -> Variable[PyTree]:
        return _Unwritten(type(module).variable(module, *args, **kwargs), self)

    def _sow(self, module: nn.Module, col: str, *_args: object, **_kwargs: object) -> bool:
        self.has_skipped_a_write |= col != "losses" and module.is_mutable_collection(col)
        return False


class _Unwritten(Variable[PyTree]):
    """A variable that keeps its first value, since `init` in training mode is no step."""

    def __init__(self, variable: Variable[PyTree], watch: _InitWatch) -> None:
        super().__init__(variable.scope, variable.collection, variable.name, variable.unbox)
        self._variable = variable
        self._watch = watch

    @property
    def value(self) -> PyTree:
        return self._variable.value

    @value.setter
    def value(self, _: PyTree) -> None:
        self._watch.has_skipped_a_write = True


def _has_own_state(variables: Variables) -> bool:
    """Whether there is state besides BatchNorm's, which is the same in either mode."""
    state = {name: value for name, value in variables.items() if name != "params"}
    return any(
        path[0] != "batch_stats" or path[-1] not in ("mean", "var") for path in flatten_dict(state)
    )


def _completed(own: PyTree, more: PyTree, stored: PyTree) -> PyTree:
    """Returns `own` with what only `more` has, unless the run is `stored` without that."""
    if not (isinstance(own, Mapping) and isinstance(more, Mapping)):
        return own
    completed = dict(own)
    for name, value in more.items():
        if stored is not None and name not in stored:
            continue
        if isinstance(value, Mapping):
            part = None if stored is None else stored[name]
            completed[name] = _completed(own.get(name, {}), value, part)
        elif name not in own and jax.tree.leaves(value):
            completed[name] = value
    return completed
