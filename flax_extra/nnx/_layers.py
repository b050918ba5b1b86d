"""Puts the layers of an NNX model in their modes. The model is a copy, made for one call."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from flax import nnx

from flax_extra._internal.trees import path_name
from flax_extra.step import MethodCall, ModelCall, ModelError, has_effect, switches

# The attributes that `nnx.Module.eval` sets to True, and `train` to False.
_MODE_FLAGS = ("deterministic", "use_running_average")

_Edit = Callable[[Any, MethodCall], None]


def keep_modes(module: nnx.Module, call: MethodCall) -> None:
    """Lets the layers that were built with no mode train, and leaves the others as they are."""
    for _, layer in nnx.iter_modules(module):
        for flag in _MODE_FLAGS:
            if getattr(layer, flag, False) is None:
                setattr(layer, flag, False)
    # An argument that the task set would override the module's own attribute.
    for flag in call.parameters.keys() - call.bound().keys():
        if flag in _MODE_FLAGS and getattr(module, flag, False):
            call.set(flag, True)


def check_no_layer_evaluates(module: nnx.Module, frozen: Collection[str]) -> None:
    """Raises if `module.train()` would change what a layer was built to do."""
    names = []
    for path, layer in nnx.iter_modules(module):
        flags = ("use_running_average",) if _dropout_rate(layer) == 0 else _MODE_FLAGS
        evaluates = any(getattr(layer, flag, None) is True for flag in flags)
        if evaluates and path_name(path) not in frozen:
            names.append(f"the {type(layer).__name__}" + (f" at {path_name(path)}" if path else ""))
    if names:
        more = f" and {len(names) - 1} more" if names[1:] else ""
        raise ModelError(
            f"make_model builds {names[0]}{more} in evaluation mode: pass adapt(..., "
            "keep_modes=True) to keep that mode in training, or keep_modes=False to switch it"
        )


def fix_statistics(module: nnx.Module, frozen: Collection[str]) -> None:
    """Makes the layers at these paths evaluate, whatever arguments the model gives them."""
    for path, layer in nnx.iter_modules(module) if frozen else ():
        if path_name(path) in frozen:
            layer.eval()
            _edit_calls(layer, _evaluate)


@contextlib.contextmanager
def watching_dropout(module: nnx.Module, call: MethodCall, task: ModelCall) -> Iterator[None]:
    """Tells the task of dropout in evaluation: a layer's, or that written by hand."""
    held = [call.kwargs.get("rngs")]
    for _, layer in nnx.iter_modules(module):
        if not isinstance(layer, nnx.Dropout | nnx.MultiHeadAttention):
            held += vars(layer).values()
        elif has_effect(_dropout_rate(layer)):  # The arguments of a call may override its mode.
            _edit_calls(layer, _check_dropout)
    streams = [vars(value).get("dropout") if type(value) is nnx.Rngs else value for value in held]
    counters = [s.count for s in streams if isinstance(s, nnx.RngStream) and s.tag == "dropout"]
    counts = [(counter, counter.get_raw_value()) for counter in counters]
    yield
    has_drawn = any(counter.get_raw_value() is not count for counter, count in counts)
    if has_drawn and not call.parameters:
        task.note_dropout_key(f"the {type(module).__name__}")


def _evaluate(_layer: nnx.Module, call: MethodCall) -> None:
    for name, value in switches(call.parameters, training=False).items():
        call.set(name, value)


def _check_dropout(layer: nnx.Module, call: MethodCall) -> None:
    task = ModelCall.current()
    is_on = "deterministic" in call.parameters and call.bound().get("deterministic") is True
    if is_on and task is not None and not task.check_dropout(f"a {type(layer).__name__}"):
        call.set("deterministic", True)


def _dropout_rate(layer: nnx.Module) -> object:
    return getattr(layer, "rate", getattr(layer, "dropout_rate", None))


def _edit_calls(layer: nnx.Module, edit: _Edit) -> None:
    # NNX has no interceptors, and Python looks `__call__` up on the class.
    if callable(layer):
        object.__setattr__(layer, "__class__", _editing_subclass(type(layer), edit))


@functools.lru_cache(maxsize=128)
def _editing_subclass(layer_class: Any, edit: _Edit) -> Any:
    def call_layer(layer: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = MethodCall(layer_class.__call__, args, kwargs)
        edit(layer, call)
        return layer_class.__call__(layer, *call.args, **call.kwargs)

    members = {"__call__": functools.wraps(layer_class.__call__)(call_layer)}
    return type(layer_class)(layer_class.__name__, (layer_class,), members)
