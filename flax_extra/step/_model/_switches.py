"""Reads and sets the arguments that switch a model between training and evaluation."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from flax import linen as nn

SWITCHES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
"""The usual names of a switch, with the value that means training."""

Mode = bool | None
"""Whether a call trains, or `None` where the user chooses that with an array."""


def switches(names: Collection[str], *, training: bool) -> dict[str, bool]:
    """Returns a value for each of `names` that is a switch between the modes."""
    return {name: value == training for name, value in SWITCHES.items() if name in names}


class _Parameter(NamedTuple):
    position: int | None
    default: object


@dataclass
class MethodCall:
    """A call of a module's method that is about to be made. Setting a switch edits its arguments.

    Attributes:
        method: The function, which takes the module first.
        args: The positional arguments, without the module.
        kwargs: The keyword arguments.
        fields: The switches among a Linen module's fields, unless they are `None`.
    """

    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    fields: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def intercepted(
        cls, context: nn.module.InterceptorContext, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Self:
        """Returns the call that `flax.linen.intercept_methods` has caught."""
        module = context.module
        names = SWITCHES.keys() & module.__dataclass_fields__.keys()
        values = {name: getattr(module, name, None) for name in names}
        fields = {name: value for name, value in values.items() if value is not None}
        method = getattr(context.orig_method, "func", context.orig_method)
        return cls(method, args, dict(kwargs), fields)

    @property
    def parameters(self) -> Mapping[str, _Parameter]:
        """The switches that the method names."""
        return _parameters(self.method)

    def bound(self) -> dict[str, Mode]:
        """Returns the mode that each switch with a value asks for, be it a field or an argument."""
        values = {name: value for name, value in self.fields.items() if _is_flag(value)}
        values |= {name: value for name, value in self.kwargs.items() if name in SWITCHES}
        for name, (position, _) in self.parameters.items():
            if position is not None and position < len(self.args):
                values[name] = self.args[position]
        return {name: _mode(name, value) for name, value in values.items() if value is not None}

    def mode(self, around: Mode, *, training: bool) -> Mode:
        """Returns the mode inside the call: the task's, until a binding asks for another."""
        if around != training:
            return around
        for name, mode in self.bound().items():
            # Fixing the statistics says nothing of the rest of the model.
            if mode != training and name != "use_running_average":
                return mode
        return around

    def set_unbound(self, mode: Mode, *, training: bool, over_defaults: bool = True) -> list[str]:
        """Sets the switches that have no value, and returns them as `name=value`.

        Args:
            mode: The mode inside the call.
            training: The task's mode. A user who has asked for the other one keeps all defaults.
            over_defaults: Whether to set a switch that has a default, too.
        """
        if mode is None or not self.parameters:
            return []
        taken = self.bound().keys() | self.fields.keys()
        changes = []
        for name, value in switches(self.parameters.keys() - taken, training=mode).items():
            default = self.parameters[name].default
            if name == "use_running_average" and not training:
                value = True
            is_needed = default is None or default is inspect.Parameter.empty
            may_differ = over_defaults and mode == training and _is_flag(default)
            if is_needed or (may_differ and default != value):
                self.set(name, value)
                changes.append(f"{name}={value}")
        return changes

    def set(self, name: str, value: bool | None) -> None:
        """Gives one of the `parameters` a value, in place of any that it has."""
        position = self.parameters[name].position
        if position is not None and position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs[name] = value

    @contextlib.contextmanager
    def forcing_evaluation(self, module: nn.Module) -> Iterator[None]:
        """Turns every switch of a Linen module to evaluation, whatever it was given."""
        for name, value in switches(self.parameters, training=False).items():
            # Flax's `merge_param` wants a value from the field or the argument, and not both.
            self.set(name, None if name in self.fields else value)
        vars(module).update(switches(self.fields, training=False))
        try:
            yield
        finally:
            vars(module).update(self.fields)


def _is_flag(value: object) -> bool:
    return isinstance(value, int | np.bool_) and value in (0, 1)


def _mode(name: str, value: object) -> Mode:
    if isinstance(value, int | np.bool_):
        return bool(value) == SWITCHES[name]
    return None


@functools.lru_cache(maxsize=1024)
def _parameters(method: Callable[..., Any]) -> dict[str, _Parameter]:
    found = {}
    # The module itself comes first, and has no position among the arguments.
    for position, parameter in enumerate(inspect.signature(method).parameters.values(), -1):
        if parameter.name not in SWITCHES:
            continue
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            found[parameter.name] = _Parameter(position, parameter.default)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            found[parameter.name] = _Parameter(None, parameter.default)
    return found
