"""Finds a model's switch between training and evaluation."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from flax import linen as nn

# The usual names of the switch, with the value that means training.
_SWITCHES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class Modes(NamedTuple):
    init: Callable[..., Any]
    train_apply: Callable[..., Any]
    eval_apply: Callable[..., Any]


def modes(model: Any) -> Modes:
    """Returns the functions of a Linen module, or of an adapted NNX model, for each mode."""
    if hasattr(model, "eval_apply"):
        return Modes(model.init, model.apply, model.eval_apply)
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"the model must be an instance of a Linen module, but got {type(model).__name__}: "
            "construct the module, or pass an NNX model through flax_extra.nnx.adapt"
        )
    return Modes(
        _in_mode(model, "init", training=True),
        _in_mode(model, "apply", training=True),
        _in_mode(model, "apply", training=False),
    )


def _in_mode(model: nn.Module, method: str, *, training: bool) -> Callable[..., Any]:
    values = {name: value == training for name, value in _SWITCHES.items()}
    fields = {field.name for field in dataclasses.fields(model)} & values.keys()
    arguments = inspect.signature(model.__call__).parameters.keys() & values.keys()
    # Where a switch is both, Flax's `merge_param` wants exactly one of them set.
    changes = {name: None if name in arguments else values[name] for name in fields}
    switched = model.clone(**changes) if changes else model
    return functools.partial(getattr(switched, method), **{n: values[n] for n in arguments})
