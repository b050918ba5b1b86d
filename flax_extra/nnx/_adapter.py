"""Builds an NNX model from its variables at each call, and calls it in the right mode."""

import contextlib
import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
from flax import nnx
from flax.core.scope import Filter, in_filter, union_filters

from flax_extra._internal.trees import path_name
from flax_extra.nnx._layers import (
    check_no_layer_evaluates,
    fix_statistics,
    keep_modes,
    watching_dropout,
)
from flax_extra.nnx._variables import (
    Keys,
    check_none_is_left_over,
    checked,
    full_path,
    key_for,
    loss_types,
    mutated_collections,
    sharded,
    value_for,
    values_of,
    variables_of,
)
from flax_extra.state import Checkpoint
from flax_extra.step import FP8_SCALES, MethodCall, ModelCall, ModelError, narrowed, watching
from flax_extra.typing import PyTree, Variables

# In earlier releases, `nnx.capture` breaks a model that holds an `nnx.List`.
_CAPTURE_WORKS = tuple(map(int, re.findall(r"\d+", flax.__version__))) >= (0, 12, 12)


class _Skeleton(NamedTuple):
    """What is known of a model without its arrays. The `leaves` hold shapes."""

    graph: nnx.GraphDef[nnx.Module]
    leaves: list[tuple[PyTree, PyTree]]
    method: Callable[..., PyTree]
    takes_train: bool


class Adapter:
    """An NNX model as pure functions of a variables dict. Build one with `adapt`.

    The dict has `"params"`, `"batch_stats"`, and `"state"` for any other variables. A variable
    with a sharding annotation, and no mesh yet to apply it on, comes in a `flax.linen.Partitioned`
    box. Random streams are not in the dict: each call seeds them anew, which is what makes a resume
    exact.
    """

    def __init__(
        self, make_model: Callable[[nnx.Rngs], nnx.Module], *, keep_modes: bool | None = None
    ) -> None:
        if isinstance(make_model, nnx.Module) or not callable(make_model):
            raise ValueError(
                f"adapt takes a function that builds the model, but got a "
                f"{type(make_model).__name__}: pass lambda rngs: Model(..., rngs=rngs)"
            )
        self._make_model = make_model
        self._keep_modes = keep_modes

    def __repr__(self) -> str:
        name = getattr(self._make_model, "__name__", self._make_model)
        return f"Adapter({name}, keep_modes={self._keep_modes})"

    def init(
        self, rngs: Keys | jax.Array, *inputs: PyTree, **keywords: PyTree
    ) -> dict[str, PyTree]:
        """Builds the model, and returns its variables. NNX needs no inputs for that."""
        # What `make_model` reads may have changed since the last run, as in a notebook.
        vars(self).pop("_skeleton", None)
        module = self._build(rngs if isinstance(rngs, Mapping) else {"params": rngs})
        return variables_of(module, sharded)

    def apply(self, variables: Variables, *inputs: PyTree, **options: Any) -> PyTree:
        """Calls the model in training mode. Takes `rngs` and `mutable`, as Linen's `apply` does.

        An `EvalTask` and `predict` run it in evaluation mode, unless it is given `train=True`.
        """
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
        params = [(path, x) for path, x in self._skeleton.leaves if isinstance(x, nnx.Param)]
        chosen = tuple(f"{path_name(path)}/" for path, param in params if matches(path, param))
        if not chosen:
            kinds = ", ".join(sorted({type(param).__name__ for _, param in params}))
            examples = ", ".join(path_name(path) for path, _ in params[:3])
            raise ValueError(
                f"the filter {filter!r} matches no parameter: only an nnx.Param or a subclass "
                f"trains, and the model has {kinds or 'none'}, at paths such as {examples}"
            )
        # A parameter may hold a pytree, whose leaves have longer paths.
        return lambda path, _leaf: f"{path}/".startswith(chosen)

    def _build(self, rngs: Keys) -> nnx.Module:
        default = jax.random.fold_in(next(iter(rngs.values())), 1)
        # Otherwise an annotated variable raises, unless a mesh with all of its axes is in scope.
        # No task may switch a bridged layer's `lazy_init`: every build must give the same graph.
        with nnx.use_eager_sharding(False), watching(None):
            module = self._make_model(nnx.Rngs(**{"default": default, **rngs}))
        if not isinstance(module, nnx.Module):
            raise ValueError(f"make_model must return an NNX module, but returned {module!r}")
        _mark_arrays_as_data(module)
        return module

    @cached_property
    def _skeleton(self) -> _Skeleton:
        built = []

        def state() -> PyTree:
            key = jax.random.key(0)
            module = self._build({"params": key, "dropout": key})
            graph, state = nnx.split(module)
            built.append((graph, type(module).__call__, _takes_train(module)))
            return state

        shapes = jax.eval_shape(state)
        graph, method, takes_train = built[0]
        return _Skeleton(graph, list(nnx.to_flat_state(shapes)), method, takes_train)

    def _merge(
        self,
        variables: Variables,
        rngs: Keys,
        *,
        may_have_more: bool = False,
        narrows_params: bool = False,
    ) -> Any:
        leaves = self._skeleton.leaves
        filled = []
        for path, leaf in leaves:
            value = value_for(full_path(path, leaf), leaf, variables, rngs)
            if narrows_params and isinstance(leaf, nnx.Param):
                value = narrowed(value, leaf)
            filled.append((path, leaf.replace(value) if isinstance(leaf, nnx.Variable) else value))
        if not may_have_more:
            check_none_is_left_over(variables, {full_path(path, leaf) for path, leaf in leaves})
        return nnx.merge(self._skeleton.graph, nnx.from_flat_state(filled))

    def _call(
        self,
        training: bool,
        variables: Variables,
        /,
        *inputs: PyTree,
        rngs: Keys | None = None,
        mutable: Filter = False,
        **keywords: object,
    ) -> PyTree:
        task = ModelCall.current()
        call = MethodCall(self._skeleton.method, inputs, keywords)
        is_explicit = any(mode is not False for mode in call.bound().values())
        if "train" in keywords and not self._skeleton.takes_train:
            training = bool(keywords["train"])
        if task is None:
            outputs, mutated = self._run(training, variables, call, rngs, mutable, None)
        else:
            task.note_keys(has_keys=bool(rngs))
            if not (task.rules.training or task.rules.allows_dropout or is_explicit):
                training = False
            outputs, mutated = self._run_for(task, training, variables, call, rngs, mutable)
        asked_for = {name: value for name, value in mutated.items() if in_filter(mutable, name)}
        return outputs if mutable is False else (outputs, asked_for)

    def _run_for(
        self,
        task: ModelCall,
        training: bool,
        variables: Variables,
        call: MethodCall,
        rngs: Keys | None,
        mutable: Filter,
    ) -> tuple[PyTree, Variables]:
        """Runs the model for a task, with what a wrapper in between did not pass on."""
        relay = task.relay
        in_evaluation = not task.rules.training
        is_own = in_evaluation or relay.holds(variables)
        mode = call.mode(training, training=task.rules.training)
        is_direct = bool(rngs) and (in_evaluation or in_filter(mutable, "losses"))
        with task.inside_adapter(mode, is_own=is_own, is_direct=is_direct):
            if not is_own:
                return self._run(training, variables, call, rngs, mutable, None)
            is_relayed = relay.is_in_reach
            if is_relayed and not rngs:
                rngs = relay.keys()
            allowed = union_filters(mutable, relay.collections) if is_relayed else mutable
            if in_evaluation and mode is not False:
                # As for Monte Carlo dropout. BatchNorm then updates statistics, which are dropped.
                allowed = union_filters(allowed, ["batch_stats", "state"])
            latest = relay.latest(variables) if is_relayed else variables
            outputs, mutated = self._run(training, latest, call, rngs, allowed, task)
        if is_relayed and not in_evaluation:
            unasked = {name: v for name, v in mutated.items() if not in_filter(mutable, name)}
            task.check_nothing_is_created(variables, unasked)
            relay.hand_back(variables, unasked)
        return outputs, mutated

    def _run(
        self,
        training: bool,
        variables: Variables,
        call: MethodCall,
        rngs: Keys | None,
        mutable: Filter,
        task: ModelCall | None,
    ) -> tuple[PyTree, Variables]:
        rngs = rngs or ({} if training else {"params": jax.random.key(0)})
        is_lenient = task is not None and task.rules.is_lenient
        narrows = task is not None and task.rules.narrows_params
        module = self._merge(variables, rngs, may_have_more=is_lenient, narrows_params=narrows)
        frozen = _frozen_layers(variables, task)
        if not training:
            module.eval()
        elif self._keep_modes:
            keep_modes(module, call)
        else:
            is_told_to_train = True in call.bound().values()
            if self._keep_modes is None and not (is_told_to_train or is_lenient):
                check_no_layer_evaluates(module, frozen)
            module.train()
        call.set_unbound(training, training=training)
        fix_statistics(module, frozen)
        watch: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if task is not None and not task.rules.training:
            watch = watching_dropout(module, call, task)
        elif task is not None and not is_lenient:
            self._check_no_fp8_scales()
        before = values_of(nnx.state(module))
        if "rngs" in inspect.signature(module.__call__).parameters:
            call.kwargs["rngs"] = nnx.Rngs(**{"default": key_for("default", (), rngs), **rngs})
        if not self._skeleton.takes_train:
            call.kwargs.pop("train", None)
        with watch:
            outputs, *sown = _capturing(module, *call.args, **call.kwargs)
        after = values_of(nnx.state(module), *sown)
        if task is not None:
            after = checked(before, after, mutable, task)
        return outputs, mutated_collections(variables, before, after, mutable)

    def _check_no_fp8_scales(self) -> None:
        fp8_scale = nnx.variable_type_from_name(FP8_SCALES, allow_register=True)
        for path, leaf in self._skeleton.leaves:
            if isinstance(leaf, fp8_scale):
                raise ModelError(
                    f"{path_name(path)} is a scale of an FP8 layer behind nnx.bridge, where it "
                    "would never be updated, so small gradients would round to zero: train the "
                    "Linen model itself, whose scales the loop does update, or build the layer "
                    "without "
                    'FP8 and pass precision="bfloat16"'
                )


def adapt(
    make_model: Callable[[nnx.Rngs], nnx.Module], *, keep_modes: bool | None = None
) -> Adapter:
    """Readies an NNX model for the loops, `Learner` and `measure`.

    Args:
        make_model: Builds the module from an `nnx.Rngs`.
        keep_modes: What training does with a layer that was built in evaluation mode: `True`
            leaves it so, and `False` switches it. By default only `train=True` switches it, and
            the model is otherwise refused.

    Examples:
        >>> model = adapt(lambda rngs: nnx.Linear(2, 3, rngs=rngs))
        >>> variables = model.init(jax.random.key(0))
        >>> model.eval_apply(variables, jnp.ones((5, 2))).shape
        (5, 3)
    """
    return Adapter(make_model, keep_modes=keep_modes)


def _takes_train(layer: Callable[..., PyTree]) -> bool:
    """Whether a model can be called with `train=`."""
    if isinstance(layer, nnx.Sequential) and len(layer.layers) > 0:
        return _takes_train(layer.layers[0])  # Which gets all the arguments.
    if not callable(layer):
        return False
    parameters = inspect.signature(layer).parameters
    return "train" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _frozen_layers(variables: Variables, task: ModelCall | None) -> set[str]:
    """Returns the paths of the layers that must normalise with their stored statistics."""
    if task is None or not task.rules.frozen_statistics:
        return set()
    prefix = task.relay.statistics_prefix(variables, ())
    paths = [f"{path}/" for path in task.rules.frozen_statistics]
    return {
        path.removeprefix(prefix).removesuffix("/") for path in paths if path.startswith(prefix)
    }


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
