"""Trains Flax NNX models, by giving them the `init` and `apply` of a Linen module."""

import inspect
import re
import warnings
import zlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import flax
import jax
import jax.numpy as jnp
from flax import errors, nnx
from flax.core.scope import in_filter
from flax.traverse_util import unflatten_dict

from flax_extra.state import Checkpoint
from flax_extra.step import switches

__all__ = ["Adapter", "Loss", "adapt"]

_Path = tuple[str, ...]

# In earlier releases, `nnx.capture` breaks a model that holds an `nnx.List`.
_CAPTURE_WORKS = tuple(map(int, re.findall(r"\d+", flax.__version__))) >= (0, 12, 12)


class Loss(nnx.Intermediate[Any]):
    """What a module sows as `self.sow(Loss, "name", value)` is added to the loss."""


class Adapter:
    """An NNX model as pure functions of a variables dict. Build one with `adapt`.

    The dict has `"params"`, `"batch_stats"`, and `"state"` for any other variables. Random
    streams are not in it: each call seeds them anew, which is what makes a resume exact.
    """

    def __init__(self, make_model: Callable[[nnx.Rngs], nnx.Module]) -> None:
        if isinstance(make_model, nnx.Module) or not callable(make_model):
            raise ValueError(
                f"adapt takes a function that builds the model, but got a "
                f"{type(make_model).__name__}: pass lambda rngs: Model(..., rngs=rngs)"
            )
        self._make_model = make_model

    def init(self, rngs: Mapping[str, jax.Array] | jax.Array, *_inputs: Any) -> dict[str, Any]:
        """Builds the model, and returns its variables. NNX needs no inputs for that."""
        return self.variables(self._build(rngs if isinstance(rngs, Mapping) else {"params": rngs}))

    def apply(self, variables: Mapping[str, Any], *inputs: Any, **options: Any) -> Any:
        """Calls the model in training mode. Takes `rngs` and `mutable`, as Linen's `apply` does."""
        return self._call(True, variables, *inputs, **options)

    def eval_apply(self, variables: Mapping[str, Any], *inputs: Any, **options: Any) -> Any:
        """Calls the model in evaluation mode."""
        return self._call(False, variables, *inputs, **options)

    def module(self, checkpoint: Checkpoint | Mapping[str, Any]) -> Any:
        """Returns a module in evaluation mode, with a copy of a checkpoint's variables."""
        variables = checkpoint.variables if isinstance(checkpoint, Checkpoint) else checkpoint
        module = self._merge(jax.tree.map(jnp.array, variables), {"params": jax.random.key(0)})
        module.eval()
        return module

    def variables(self, module: nnx.Module) -> dict[str, Any]:
        """Returns the variables of a module that you have, to fine-tune from as `init=`."""
        values = _values(nnx.state(module))
        lasting = {p: v for p, v in values.items() if p[0] not in ("losses", "intermediates")}
        return {"params": {}, **unflatten_dict(lasting)}

    def _build(self, rngs: Mapping[str, jax.Array]) -> nnx.Module:
        default = jax.random.fold_in(next(iter(rngs.values())), 1)
        module = self._make_model(nnx.Rngs(**{"default": default, **rngs}))
        if not isinstance(module, nnx.Module):
            raise ValueError(f"make_model must return an NNX module, but returned {module!r}")
        _mark_arrays_as_data(module)
        return module

    @cached_property
    def _skeleton(self) -> tuple[Any, list[tuple[Any, Any]]]:
        """The model's graph, and each of its leaves with a shape in place of the value."""
        graphs = []

        def state() -> Any:
            key = jax.random.key(0)
            graph, state = nnx.split(self._build({"params": key, "dropout": key}))
            graphs.append(graph)
            return state

        shapes = jax.eval_shape(state)
        return graphs[0], list(nnx.to_flat_state(shapes))

    def _merge(self, variables: Mapping[str, Any], rngs: Mapping[str, jax.Array]) -> Any:
        graph, leaves = self._skeleton
        filled = []
        for path, leaf in leaves:
            value = _value_for(_full_path(path, leaf), leaf, variables, rngs)
            filled.append((path, leaf.replace(value) if isinstance(leaf, nnx.Variable) else value))
        return nnx.merge(graph, nnx.from_flat_state(filled))

    def _call(
        self,
        training: bool,
        variables: Mapping[str, Any],
        *inputs: Any,
        rngs: Mapping[str, jax.Array] | None = None,
        mutable: Any = False,
        **keywords: Any,
    ) -> Any:
        rngs = rngs or ({} if training else {"params": jax.random.key(0)})
        module = self._merge(variables, rngs)
        module.train() if training else module.eval()
        before = _values(nnx.state(module))
        parameters = inspect.signature(module.__call__).parameters
        extras: dict[str, Any] = switches(parameters, training=training)
        if "rngs" in parameters:
            extras["rngs"] = nnx.Rngs(**{"default": _key_for("default", (), rngs), **rngs})
        outputs, *sown = _capturing(module, *inputs, **extras | keywords)
        mutated = _mutated(before, _values(nnx.state(module), *sown), mutable)
        return outputs if mutable is False else (outputs, mutated)


def adapt(make_model: Callable[[nnx.Rngs], nnx.Module]) -> Adapter:
    """Readies an NNX model for the loops, `Learner` and `measure`.

    Args:
        make_model: Builds the module from an `nnx.Rngs`.

    >>> model = adapt(lambda rngs: nnx.Linear(2, 3, rngs=rngs))
    >>> variables = model.init(jax.random.key(0))
    >>> model.eval_apply(variables, jnp.ones((5, 2))).shape
    (5, 3)
    """
    return Adapter(make_model)


def _mark_arrays_as_data(module: nnx.Module) -> None:
    """NNX takes a bare array for data, but files one that is being traced as static."""
    for _, holder in list(nnx.iter_modules(module)):
        for name, value in list(vars(holder).items()):
            if isinstance(value, jax.Array):
                setattr(holder, name, nnx.data(value))


def _capturing(module: Any, /, *inputs: Any, **keywords: Any) -> Any:
    """Calls a module. Returns its outputs, then any states of what it sowed."""
    if _CAPTURE_WORKS:
        call: Any = nnx.capture(module, *_loss_types(), nnx.Intermediate)
        return call(*inputs, **keywords)
    with warnings.catch_warnings():  # Without `capture`, sown values land on the module.
        warnings.filterwarnings("ignore", "Using 'Module.sow", DeprecationWarning)
        return (module(*inputs, **keywords),)


def _loss_types() -> tuple[type, ...]:
    """Ours, and the one behind `self.sow("losses", ...)`."""
    return Loss, nnx.variable_type_from_name("losses", allow_register=True)


def _full_path(path: tuple[Any, ...], leaf: Any) -> _Path:
    """Where a leaf goes in the variables dict."""
    if isinstance(leaf, _loss_types()):
        collection = "losses"
    elif isinstance(leaf, nnx.Param):
        collection = "params"
    elif isinstance(leaf, nnx.BatchStat):
        collection = "batch_stats"
    else:
        collection = "intermediates" if isinstance(leaf, nnx.Intermediate) else "state"
    return (collection, *map(str, path))


def _value_of(leaf: Any) -> Any:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf


def _values(*states: Any) -> dict[_Path, Any]:
    leaves = [leaf for state in states for leaf in nnx.to_flat_state(state)]
    return {
        _full_path(path, leaf): _value_of(leaf)
        for path, leaf in leaves
        if not isinstance(leaf, nnx.RngState) and _value_of(leaf) is not None
    }


def _value_for(path: _Path, leaf: Any, variables: Any, rngs: Mapping[str, jax.Array]) -> Any:
    expected = _value_of(leaf)
    if isinstance(leaf, nnx.RngKey):
        return jax.random.split(_key_for(leaf.tag, path, rngs), expected.shape)
    if isinstance(leaf, nnx.RngState) or path[0] in ("losses", "intermediates") or expected is None:
        return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), expected)
    value = variables
    for name in path:
        if name not in value:
            raise ValueError(f"the variables lack {'/'.join(path)}: are they of another model?")
        value = value[name]
    if hasattr(expected, "shape") and jnp.shape(value) != expected.shape:
        raise ValueError(
            f"{'/'.join(path)} has shape {jnp.shape(value)}, but the model's has {expected.shape}"
        )
    return value


def _key_for(stream: str, path: _Path, rngs: Mapping[str, jax.Array]) -> jax.Array:
    """A key for one holder of a stream. As in NNX, a missing stream falls back on another."""
    if not rngs:
        raise errors.InvalidRngError('the model needs PRNG for "dropout"')
    key = rngs[stream] if stream in rngs else rngs[min(rngs)]
    return jax.random.fold_in(key, zlib.crc32("/".join(path).encode()))


def _mutated(before: dict[_Path, Any], after: dict[_Path, Any], mutable: Any) -> dict[str, Any]:
    """Returns the mutable collections, or raises if the call changed another."""
    for path, value in after.items():
        is_state = path in before and path[0] not in ("losses", "intermediates")
        if is_state and not in_filter(mutable, path[0]) and _differs(before[path], value):
            raise errors.ModifyScopeVariableError(path[0], path[-1], "/".join(path[1:-1]))
    return dict(unflatten_dict({p: v for p, v in after.items() if in_filter(mutable, p[0])}))


def _differs(old: Any, new: Any) -> bool:
    return list(map(id, jax.tree.leaves(old))) != list(map(id, jax.tree.leaves(new)))
