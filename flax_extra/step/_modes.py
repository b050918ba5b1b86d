"""Finds a model's switch between training and evaluation."""

import dataclasses
import functools
import inspect
from collections.abc import Collection
from typing import Any, NamedTuple

from flax import linen as nn

from flax_extra.typing import Apply, Init

# The usual names of the switch, with the value that means training.
_SWITCHES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class Modes(NamedTuple):
    init: Init
    train_apply: Apply
    eval_apply: Apply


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


def init_for_training(init: Init) -> Init:
    """Returns a model's `init` as a loop calls it."""
    return init


def switches(names: Collection[str], *, training: bool) -> dict[str, bool]:
    """Returns a value for each of `names` that is a switch between the modes."""
    return {name: value == training for name, value in _SWITCHES.items() if name in names}


def _in_mode(model: nn.Module, method: str, *, training: bool) -> Apply:
    fields = switches([field.name for field in dataclasses.fields(model)], training=training)
    arguments = switches(inspect.signature(model.__call__).parameters, training=training)
    # Where a switch is both, Flax's `merge_param` wants exactly one of them set.
    changes: dict[str, Any] = {
        name: None if name in arguments else value for name, value in fields.items()
    }
    switched = model.clone(**changes) if changes else model
    return functools.partial(getattr(switched, method), **arguments)
