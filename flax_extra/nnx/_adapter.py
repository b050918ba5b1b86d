"""Builds an NNX model from its variables at each call, and calls it in the right mode."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import flax
import jax
import jax.numpy as jnp
from flax import nnx
from flax.core.scope import Filter

from flax_extra.nnx._variables import (
    Keys,
    full_path,
    joined,
    key_for,
    loss_types,
    mutated_collections,
    sharded,
    value_for,
    values_of,
    variables_of,
)
from flax_extra.state import Checkpoint
from flax_extra.step import FP8_SCALES, switches
from flax_extra.typing import PyTree, Variables

# In earlier releases, `nnx.capture` breaks a model that holds an `nnx.List`.
_CAPTURE_WORKS = tuple(map(int, re.findall(r"\d+", flax.__version__))) >= (0, 12, 12)
# The attributes that `nnx.Module.eval` sets to True, and `train` to False.
_MODE_FLAGS = ("deterministic", "use_running_average")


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
        return variables_of(module, sharded)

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
        return variables_of(module, lambda value, *_: value)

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
        chosen = tuple(f"{joined(path)}/" for path, param in params if matches(path, param))
        if not chosen:
            kinds = ", ".join(sorted({type(param).__name__ for _, param in params}))
            examples = ", ".join(joined(path) for path, _ in params[:3])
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
            value = value_for(full_path(path, leaf), leaf, variables, rngs)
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
        before = values_of(nnx.state(module))
        parameters = inspect.signature(module.__call__).parameters
        extras: dict[str, object] = {**switches(parameters, training=training)}
        if self._keep_modes:  # An argument would override the module's own attribute.
            extras |= {f: True for f in _MODE_FLAGS if f in extras and getattr(module, f, False)}
        if "rngs" in parameters:
            extras["rngs"] = nnx.Rngs(**{"default": key_for("default", (), rngs), **rngs})
        outputs, *sown = _capturing(module, *inputs, **extras | keywords)
        mutated = mutated_collections(
            variables, before, values_of(nnx.state(module), *sown), mutable
        )
        return outputs if mutable is False else (outputs, mutated)

    def _start_training(self, module: nnx.Module) -> None:
        fp8_scale = nnx.variable_type_from_name(FP8_SCALES, allow_register=True)
        if any(isinstance(leaf, fp8_scale) for _, leaf in self._skeleton[1]):
            warnings.warn(
                "the scales of FP8 layers behind nnx.bridge are never updated, so small gradients "
                "round to zero: train the Linen model itself, whose scales the loop does update",
                stacklevel=4,
            )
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
            yield f"the {type(layer).__name__}" + (f" at {joined(path)}" if path else "")


def _mark_arrays_as_data(module: nnx.Module) -> None:
    """NNX takes a bare array for data, but files one that is being traced as static."""
    for _, holder in list(nnx.iter_modules(module)):
        for name, value in list(vars(holder).items()):
            if isinstance(value, jax.Array):
                setattr(holder, name, nnx.data(value))


def _capturing(module: Any, /, *inputs: PyTree, **keywords: object) -> PyTree:
    """Calls a module. Returns its outputs, then any states of what it sowed."""
    if _CAPTURE_WORKS:

        def call(module: Any) -> PyTree:
            for _, layer in nnx.iter_modules(module):
                # The bridge takes each attribute for a Linen variable, and raises on this one.
                if isinstance(layer, nnx.bridge.ToNNX) and "__captures__" in vars(layer):
                    delattr(layer, "__captures__")
            return module(*inputs, **keywords)

        capturing: Any = nnx.capture(call, *loss_types(), nnx.Intermediate)
        return capturing(module)
    with warnings.catch_warnings():  # Without `capture`, sown values land on the module.
        warnings.filterwarnings("ignore", "Using 'Module.sow", DeprecationWarning)
        return (module(*inputs, **keywords),)
