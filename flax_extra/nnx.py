"""Trains Flax NNX models, by giving them the `init` and `apply` of a Linen module."""

import inspect
import math
import re
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import flax
import jax
import jax.numpy as jnp
from flax import errors, nnx
from flax import linen as nn
from flax.core import spmd
from flax.core.scope import Filter, in_filter
from flax.traverse_util import unflatten_dict
from jax.sharding import NamedSharding, PartitionSpec

from flax_extra._internal.annotations import PendingPartitioned, is_loop_asking
from flax_extra._internal.trees import by_name
from flax_extra.state import Checkpoint
from flax_extra.step import WRITTEN_PARAMS, note_dropped_losses, switches
from flax_extra.typing import PyTree, Variables

__all__ = ["Adapter", "Loss", "adapt"]

_Path: TypeAlias = tuple[str, ...]
Keys: TypeAlias = Mapping[str, jax.Array]

# In earlier releases, `nnx.capture` breaks a model that holds an `nnx.List`.
_CAPTURE_WORKS = tuple(map(int, re.findall(r"\d+", flax.__version__))) >= (0, 12, 12)
_SOWN = ("losses", "intermediates")
# The attributes that `nnx.Module.eval` sets to True, and `train` to False.
_MODE_FLAGS = ("deterministic", "use_running_average")


class Loss(nnx.Intermediate[PyTree]):
    """What a module sows as `self.sow(Loss, "name", value)` is added to the loss."""


class Adapter:
    """An NNX model as pure functions of a variables dict. Build one with `adapt`.

    The dict has `"params"`, `"batch_stats"`, and `"state"` for any other variables. A variable
    with a sharding annotation, and no mesh yet to apply it on, comes in a `flax.linen.Partitioned`
    box. Random streams are not in the dict: each call seeds them anew, which is what makes a resume
    exact.
    """

    def __init__(
        self, make_model: Callable[[nnx.Rngs], nnx.Module], *, keep_modes: bool = False
    ) -> None:
        if isinstance(make_model, nnx.Module) or not callable(make_model):
            raise ValueError(
                f"adapt takes a function that builds the model, but got a "
                f"{type(make_model).__name__}: pass lambda rngs: Model(..., rngs=rngs)"
            )
        self._make_model, self._keep_modes = make_model, keep_modes
        self._has_warned = False

    def __repr__(self) -> str:
        name = getattr(self._make_model, "__name__", self._make_model)
        return f"Adapter({name}, keep_modes={self._keep_modes})"

    def init(self, rngs: Keys | jax.Array, *inputs: PyTree) -> dict[str, PyTree]:
        """Builds the model, and returns its variables. NNX needs no inputs for that."""
        # What `make_model` reads may have changed since the last run, as in a notebook.
        vars(self).pop("_skeleton", None)
        module = self._build(rngs if isinstance(rngs, Mapping) else {"params": rngs})
        return _variables(module, _sharded)

    def apply(self, variables: Variables, *inputs: PyTree, **options: Any) -> PyTree:
        """Calls the model in training mode. Takes `rngs` and `mutable`, as Linen's `apply` does."""
        return self._call(True, variables, *inputs, **options)

    def eval_apply(self, variables: Variables, *inputs: PyTree, **options: Any) -> PyTree:
        """Calls the model in evaluation mode."""
        return self._call(False, variables, *inputs, **options)

    def module(self, checkpoint: Checkpoint | Variables) -> Any:
        """Returns a module in evaluation mode, with a copy of a checkpoint's `eval_variables`."""
        variables = checkpoint.eval_variables if isinstance(checkpoint, Checkpoint) else checkpoint
        module = self._merge(jax.tree.map(jnp.array, variables), {"params": jax.random.key(0)})
        module.eval()
        return module

    def variables(self, module: nnx.Module) -> dict[str, PyTree]:
        """Returns the variables of a module that you have, to fine-tune from as `init=`."""
        return _variables(module, lambda value, *_: value)

    def select(self, filter: nnx.filterlib.Filter) -> Callable[[str, jax.Array], bool]:
        """Returns a value for `trainable=` that picks the parameters which an NNX filter matches.

        Examples:
            >>> model = adapt(lambda rngs: nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs))
            >>> trainable = model.select(nnx.LoRAParam)
            >>> trainable("lora/lora_a", jnp.ones((4, 2))), trainable("kernel", jnp.ones((4, 4)))
            (True, False)
        """
        matches = nnx.filterlib.to_predicate(filter)
        params = [(path, x) for path, x in self._skeleton[1] if isinstance(x, nnx.Param)]
        chosen = tuple(f"{_joined(path)}/" for path, param in params if matches(path, param))
        if not chosen:
            kinds = ", ".join(sorted({type(param).__name__ for _, param in params}))
            examples = ", ".join(_joined(path) for path, _ in params[:3])
            raise ValueError(
                f"the filter {filter!r} matches no parameter: only an nnx.Param or a subclass "
                f"trains, and the model has {kinds or 'none'}, at paths such as {examples}"
            )
        # A parameter may hold a pytree, whose leaves have longer paths.
        return lambda path, _leaf: f"{path}/".startswith(chosen)

    def _build(self, rngs: Keys) -> nnx.Module:
        default = jax.random.fold_in(next(iter(rngs.values())), 1)
        # Otherwise an annotated variable raises, unless a mesh with all of its axes is in scope.
        with nnx.use_eager_sharding(False):
            module = self._make_model(nnx.Rngs(**{"default": default, **rngs}))
        if not isinstance(module, nnx.Module):
            raise ValueError(f"make_model must return an NNX module, but returned {module!r}")
        _mark_arrays_as_data(module)
        return module

    @cached_property
    def _skeleton(self) -> tuple[nnx.GraphDef[nnx.Module], list[tuple[PyTree, PyTree]]]:
        """The model's graph, and each of its leaves with a shape in place of the value."""
        graphs = []

        def state() -> PyTree:
            key = jax.random.key(0)
            graph, state = nnx.split(self._build({"params": key, "dropout": key}))
            graphs.append(graph)
            return state

        shapes = jax.eval_shape(state)
        return graphs[0], list(nnx.to_flat_state(shapes))

    def _merge(self, variables: Variables, rngs: Keys) -> Any:
        graph, leaves = self._skeleton
        filled = []
        for path, leaf in leaves:
            value = _value_for(_full_path(path, leaf), leaf, variables, rngs)
            filled.append((path, leaf.replace(value) if isinstance(leaf, nnx.Variable) else value))
        return nnx.merge(graph, nnx.from_flat_state(filled))

    def _call(
        self,
        training: bool,
        variables: Variables,
        *inputs: PyTree,
        rngs: Keys | None = None,
        mutable: Filter = False,
        **keywords: object,
    ) -> PyTree:
        rngs = rngs or ({} if training else {"params": jax.random.key(0)})
        module = self._merge(variables, rngs)
        self._start_training(module) if training else module.eval()
        before = _values(nnx.state(module))
        parameters = inspect.signature(module.__call__).parameters
        extras: dict[str, object] = {**switches(parameters, training=training)}
        if self._keep_modes:  # An argument would override the module's own attribute.
            extras |= {f: True for f in _MODE_FLAGS if f in extras and getattr(module, f, False)}
        if "rngs" in parameters:
            extras["rngs"] = nnx.Rngs(**{"default": _key_for("default", (), rngs), **rngs})
        outputs, *sown = _capturing(module, *inputs, **extras | keywords)
        mutated = _mutated(variables, before, _values(nnx.state(module), *sown), mutable)
        return outputs if mutable is False else (outputs, mutated)

    def _start_training(self, module: nnx.Module) -> None:
        if self._keep_modes:
            for _, layer in nnx.iter_modules(module):
                for flag in _MODE_FLAGS:
                    if getattr(layer, flag, False) is None:  # It was built with no mode.
                        setattr(layer, flag, False)
            return
        if not self._has_warned and (names := list(_layers_in_evaluation_mode(module))):
            more = f" and {len(names) - 1} more" if names[1:] else ""
            warnings.warn(
                f"training switches {names[0]}{more} out of the evaluation mode that make_model "
                "set: pass adapt(..., keep_modes=True) to keep that mode, or call .train() in "
                "make_model if the switch is what you want",
                stacklevel=4,
            )
            self._has_warned = True
        module.train()


def adapt(make_model: Callable[[nnx.Rngs], nnx.Module], *, keep_modes: bool = False) -> Adapter:
    """Readies an NNX model for the loops, `Learner` and `measure`.

    Args:
        make_model: Builds the module from an `nnx.Rngs`.
        keep_modes: In training, leave each layer in the mode that it was built in, such as a
            BatchNorm in evaluation mode. By default every layer is switched to training mode.

    Examples:
        >>> model = adapt(lambda rngs: nnx.Linear(2, 3, rngs=rngs))
        >>> variables = model.init(jax.random.key(0))
        >>> model.eval_apply(variables, jnp.ones((5, 2))).shape
        (5, 3)
    """
    return Adapter(make_model, keep_modes=keep_modes)


def _layers_in_evaluation_mode(module: nnx.Module) -> Iterator[str]:
    """Names the layers that would act differently after `module.train()`."""
    for path, layer in nnx.iter_modules(module):
        has_no_dropout = getattr(layer, "rate", getattr(layer, "dropout_rate", None)) == 0
        flags = ("use_running_average",) if has_no_dropout else _MODE_FLAGS
        if any(getattr(layer, flag, None) is True for flag in flags):
            yield f"the {type(layer).__name__}" + (f" at {_joined(path)}" if path else "")


def _mark_arrays_as_data(module: nnx.Module) -> None:
    """NNX takes a bare array for data, but files one that is being traced as static."""
    for _, holder in list(nnx.iter_modules(module)):
        for name, value in list(vars(holder).items()):
            if isinstance(value, jax.Array):
                setattr(holder, name, nnx.data(value))


def _capturing(module: Any, /, *inputs: PyTree, **keywords: object) -> PyTree:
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


def _joined(path: tuple[object, ...]) -> str:
    return "/".join(map(str, path))


def _full_path(path: tuple[object, ...], leaf: object) -> _Path:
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


def _value_of(leaf: object) -> PyTree:
    """What a leaf stores, which is what NNX trains. `get_value` may compute something from it."""
    stored = leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf
    return jax.tree.map(lambda x: x[...] if isinstance(x, jax.Ref) else x, stored)


def _leaves(*states: PyTree) -> dict[_Path, object]:
    return {
        _full_path(path, leaf): leaf
        for state in states
        for path, leaf in nnx.to_flat_state(state)
        if not isinstance(leaf, nnx.RngState) and _value_of(leaf) is not None
    }


def _values(*states: PyTree) -> dict[_Path, PyTree]:
    return {path: _value_of(leaf) for path, leaf in _leaves(*states).items()}


def _variables(module: nnx.Module, place: Callable[..., jax.Array]) -> dict[str, PyTree]:
    """A module's variables. An annotated one is passed through `place`, or else boxed."""

    def boxed(leaf: object) -> PyTree:
        value = _value_of(leaf)
        metadata = leaf.get_metadata() if isinstance(leaf, nnx.Variable) else {}
        if not (metadata.get("out_sharding") and hasattr(value, "shape")):
            return value
        # With logical names resolved, this is a PartitionSpec, a NamedSharding or a Format.
        resolved = spmd.get_pspec(metadata["out_sharding"], metadata.get("sharding_rules"))
        sharding = getattr(resolved, "sharding", resolved)
        spec = getattr(sharding, "spec", sharding)
        mesh = getattr(sharding, "mesh", metadata.get("mesh"))
        has_mesh = mesh is not None or not jax.sharding.get_abstract_mesh().empty
        value = place(value, spec, mesh)
        is_placed = has_mesh or isinstance(getattr(value, "sharding", None), NamedSharding)
        return (
            value if is_placed and not is_loop_asking() else PendingPartitioned(value, tuple(spec))
        )

    leaves = _leaves(nnx.state(module))
    lasting = {path: boxed(leaf) for path, leaf in leaves.items() if path[0] not in _SOWN}
    return {"params": {}, **unflatten_dict(lasting)}


def _sharded(
    value: jax.Array, spec: PartitionSpec, own_mesh: jax.sharding.Mesh | None
) -> jax.Array:
    """Shards a new variable as NNX would, if there is a mesh and the annotation fits it."""
    mesh = own_mesh or jax.sharding.get_abstract_mesh()
    groups = [names if isinstance(names, tuple) else (names,) for names in spec]
    # An axis that the mesh lacks has size 0 here.
    sizes = [math.prod(mesh.shape.get(name, 0) for name in group if name) for group in groups]
    divides = (
        size and length % size == 0 for size, length in zip(sizes, value.shape, strict=False)
    )
    if mesh.empty or len(sizes) > value.ndim or not all(divides):
        return value
    if mesh.are_all_axes_explicit:
        value = jax.sharding.reshard(value, NamedSharding(mesh, spec))
    elif mesh.are_all_axes_auto:
        value = jax.lax.with_sharding_constraint(value, NamedSharding(mesh, spec))
    return value


def _value_for(path: _Path, leaf: Any, variables: Variables, rngs: Keys) -> PyTree:
    expected = _value_of(leaf)
    if isinstance(leaf, nnx.RngKey):
        return jax.random.split(_key_for(leaf.tag, path, rngs), expected.shape)
    if isinstance(leaf, nnx.RngState) or path[0] in _SOWN or expected is None:
        return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), expected)
    value = _look_up(variables, path)
    if isinstance(value, nn.Partitioned):
        value = value.value
    if hasattr(expected, "shape") and jnp.shape(value) != expected.shape:
        raise ValueError(
            f"{_joined(path)} has shape {jnp.shape(value)}, but the model's has {expected.shape}"
        )
    return value


def _look_up(variables: Variables, path: _Path) -> PyTree:
    value: PyTree = variables
    for name in path:
        if name not in value:
            raise ValueError(f"the variables lack {_joined(path)}: are they of another model?")
        value = value[name]
    return value


def _key_for(stream: str, path: _Path, rngs: Keys) -> jax.Array:
    """A key for one holder of a stream. As in NNX, a missing stream falls back on another."""
    if not rngs:
        raise errors.InvalidRngError('the model needs PRNG for "dropout"')
    key = rngs[stream] if stream in rngs else rngs[min(rngs)]
    return jax.random.fold_in(key, zlib.crc32(_joined(path).encode()))


def _mutated(
    given: Variables, before: dict[_Path, PyTree], after: dict[_Path, PyTree], mutable: Filter
) -> dict[str, PyTree]:
    """Returns the mutable collections, boxed as in `given`. Raises if the call changed another."""
    mutated, written = {}, {}
    for path, value in after.items():
        is_state = path in before and path[0] not in _SOWN
        if in_filter(mutable, path[0]):
            box = _look_up(given, path) if is_state else None
            mutated[path] = box.replace_boxed(value) if isinstance(box, nn.Partitioned) else value
        elif path[0] == "losses":
            note_dropped_losses(path[-1])
        elif is_state and _differs(before[path], value):
            # SpectralNorm and WeightNorm overwrite a kernel in every call, also in evaluation.
            if path[0] != "params":
                raise errors.ModifyScopeVariableError(path[0], path[-1], _joined(path[1:-1]))
            written[path[1:]] = value
    if written and in_filter(mutable, WRITTEN_PARAMS):
        mutated[WRITTEN_PARAMS,] = by_name(unflatten_dict(written))
    return dict(unflatten_dict(mutated))


def _differs(old: PyTree, new: PyTree) -> bool:
    return list(map(id, jax.tree.leaves(old))) != list(map(id, jax.tree.leaves(new)))
