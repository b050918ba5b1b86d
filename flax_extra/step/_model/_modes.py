"""Makes a model's functions for training and for evaluation from the model itself."""

import dataclasses
import functools
import inspect
from typing import Any, NamedTuple

from flax import linen as nn

from flax_extra.step._model._call import ModelCall
from flax_extra.step._model._switches import switches
from flax_extra.typing import Apply, Init, PyTree, Variables


class Modes(NamedTuple):
    init: Init
    train_apply: Apply
    eval_apply: Apply


def modes(model: Any) -> Modes:
    """Returns the functions of a Linen module, or of an adapted NNX model, for each mode."""
    if hasattr(model, "eval_apply"):
        return Modes(model.init, model.apply, functools.partial(_without_dropout, model.eval_apply))
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"the model must be an instance of a Linen module, but got {type(model).__name__}: "
            "construct the module, or pass an NNX model through flax_extra.nnx.adapt"
        )
    return Modes(
        _in_mode(model, "init", training=True),
        _in_mode(model, "apply", training=True),
        functools.partial(_without_dropout, _in_mode(model, "apply", training=False)),
    )


def _without_dropout(apply: Apply, variables: Variables, *args: PyTree, **kwargs: Any) -> PyTree:
    """One model serves for both modes here, so a Dropout with no switch is meant for training."""
    call = ModelCall.current()
    if call is not None:
        call.turns_dropout_off = True
    return apply(variables, *args, **kwargs)


def _in_mode(model: nn.Module, method: str, *, training: bool) -> Apply:
    fields = switches([field.name for field in dataclasses.fields(model)], training=training)
    arguments = switches(inspect.signature(model.__call__).parameters, training=training)
    # Where a switch is both, Flax's `merge_param` wants exactly one of them set.
    changes: dict[str, Any] = {
        name: None if name in arguments else value for name, value in fields.items()
    }
    switched = model.clone(**changes) if changes else model
    return functools.partial(getattr(switched, method), **arguments)
