"""Follows one call of a model's `apply`: sets its mode, and refuses what would be lost."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
from flax import errors
from flax import linen as nn
from flax.core.scope import Filter, union_filters

from flax_extra.step._master_weights import narrowed
from flax_extra.step._model._collections import created_paths
from flax_extra.step._model._methods import Wrappers, described, wrapping
from flax_extra.step._model._relay import Relay
from flax_extra.step._model._switches import MethodCall, Mode
from flax_extra.step._model._watch import current_watch, is_watching, watching
from flax_extra.typing import PyTree, Variables

# JAX keeps the trace of a function under `jit`, and with it whichever mode was set inside.
_trace_key = jax.make_user_context()

# Their switches follow the model's, so they do not say what the user has asked of the model.
_FLAX_LAYERS = (nn.Dropout, nn.MultiHeadDotProductAttention, nn.BatchNorm)


class ModelError(ValueError):
    """The model does something that would make a number wrong."""


MISSING_VARIABLE = (
    errors.ScopeParamNotFoundError,
    errors.ScopeVariableNotFoundError,
    errors.ScopeCollectionNotFound,
)
UNMET_NEED = (
    ModelError,
    errors.InvalidRngError,
    errors.ModifyScopeVariableError,
    *MISSING_VARIABLE,
)
"""What a call ends in when it lacks a key, a variable, or leave to change a collection."""


@dataclass(frozen=True)
class Rules:
    """What a task asks of a call.

    Attributes:
        training: The task's mode.
        frozen_statistics: The paths of the modules that must normalise with stored statistics.
        allows_dropout: Whether the user has asked for dropout in evaluation, by giving its key.
        is_lenient: Keeps the defaults of all switches, and refuses nothing.
        narrows_params: Gives each parameter the half-precision type that the model declares for it.
    """

    training: bool
    frozen_statistics: frozenset[str] = frozenset()
    allows_dropout: bool = False
    is_lenient: bool = False
    narrows_params: bool = False


@dataclass(frozen=True)
class _Frame:
    """What holds inside a method. `root` is the module on which `apply` was called."""

    mode: Mode
    root: object = None
    is_own: bool = True
    has_switch: bool = False
    statistics_prefix: str = ""


class ModelCall:
    """One call of `apply`. It intercepts Linen's methods, and an NNX adapter reports to it.

    Attributes:
        rules: What the task asks.
        relay: The way to the task that does not lead through the wrappers of `apply`.
        turns_dropout_off: Whether dropout that was left on is switched off, and not refused.
        changes: The switches that were set, as `name=value`.
        missing_streams: The random streams that the model asked for in vain.
        dropout_suspect: A module with no switch that drew from the stream `dropout` in evaluation.
        has_stored_a_loss: Whether a sown loss went to the caller of the model.
        loss_marker: A value to make each sown loss depend on, to see where those losses go.
    """

    def __init__(self, rules: Rules, relay: Relay, *, takes_rngs: bool) -> None:
        self.rules = rules
        self.relay = relay
        self.turns_dropout_off = False
        self.changes: list[str] = []
        self.missing_streams: set[str] = set()
        self.dropout_suspect: str | None = None
        self.has_stored_a_loss = False
        self.loss_marker: jax.Array | None = None
        self._takes_rngs = takes_rngs
        self._frames = [_Frame(rules.training)]
        self._was_asked_to_train = False
        self._sown: set[tuple[str, str]] = set()
        self._created: set[tuple[str, str]] = set()

    @staticmethod
    def current() -> "ModelCall | None":
        """Returns the call that a task is making, if there is one."""
        watch = current_watch()
        return watch if isinstance(watch, ModelCall) else None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follows the modules that are called in the block."""
        # A trace with a marker in it is of use to nobody else.
        with watching(self), _trace_key(self.rules if self.loss_marker is None else object()):
            yield

    @contextlib.contextmanager
    def inside_adapter(self, mode: Mode, *, is_own: bool, is_direct: bool) -> Iterator[None]:
        """Marks the call of an NNX model, which may hold Linen layers behind `nnx.bridge`."""
        with self._inside(_Frame(mode, object(), is_own), is_direct=is_direct):
            yield

    def note_keys(self, *, has_keys: bool) -> None:
        """A wrapper that takes no keys and gives the model some has asked for its randomness."""
        if has_keys and not self._takes_rngs:
            self.rules = replace(self.rules, allows_dropout=True)

    def check_dropout(self, layer: str) -> bool:
        """Raises if dropout is on in evaluation unasked. Returns whether it may stay on."""
        if self._expects_dropout():
            return True
        if self.turns_dropout_off:
            return False
        raise ModelError(dropout_message(layer))

    def note_dropout_key(self, module: str) -> None:
        """Notes that a module drew from the stream `dropout`, as dropout written by hand does."""
        if not (self._frames[-1].has_switch or self._expects_dropout()):
            self.dropout_suspect = module

    def check_loss_is_kept(self, name: str, *, is_stored: bool) -> None:
        """Raises if a loss is sown in training where it cannot be added."""
        if not self.rules.training or self.rules.is_lenient or not self._frames[-1].is_own:
            return
        if not is_stored:
            raise ModelError(
                f'the model sows {name!r} into "losses", but that term cannot reach the loss. '
                'Under nn.scan, nn.vmap or nn.RNN, add "losses": 0 to variable_axes. Under a '
                "transformation of apply, such as jax.vmap, pass mutable= on and return the "
                "collections. To leave the term out, sow it into another collection"
            )
        self.has_stored_a_loss = True

    def marked(self, loss: PyTree) -> PyTree:
        """Returns a sown loss as the caller of the model is to get it."""
        if self.loss_marker is None:
            return loss
        return jax.tree.map(lambda leaf: leaf + self.loss_marker, loss)

    def check_nothing_is_created(self, given: Variables, mutated: Variables) -> None:
        """Raises if the call made a variable, which the next step would make again."""
        if self.rules.is_lenient:
            return
        for path, value in created_paths(given, mutated).items():
            ends = (path[0], path[-1])
            is_sown = ends in self._sown or type(value) is tuple
            if ends in self._created or not is_sown:
                raise ModelError(
                    f"apply creates {'/'.join(map(str, path))}, which the variables from init "
                    "lack, so it would start anew at every step: create it in init too, or add its "
                    "first value to the variables that the loop starts from. Use sow for a value "
                    "that is meant to last one step"
                )

    def __call__(
        self,
        proceed: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: nn.module.InterceptorContext,
    ) -> Any:
        module = context.module
        if not is_watching(self) or module.scope is None:
            return proceed(*args, **kwargs)
        call = MethodCall.intercepted(context, args, kwargs)
        around = self._frames[-1]
        # The scope of a lifted transformation has no parent either, but it has a `debug_path`.
        is_root = module.scope.parent is None and not module.scope.debug_path
        if around.root is not None and (around.root is module or not is_root):
            sets_switches = context.method_name == "__call__"
            return self._method(module, call, proceed, sets_switches=sets_switches)
        return self._outermost_method(module, context.method_name, call, proceed)

    def _outermost_method(
        self, module: nn.Module, name: str, call: MethodCall, proceed: Callable[..., Any]
    ) -> Any:
        assert module.scope is not None
        around = self._frames[-1]
        # A copy, since the call writes into the mutable collections.
        variables = jax.tree.map(lambda leaf: leaf, dict(module.variables))
        is_own = around.is_own and not module.is_initializing()
        if is_own and self.rules.training:
            is_own = self.relay.holds(variables)
        frame = replace(around, root=module, is_own=is_own)
        if around.root is None:  # Even a bare Dropout is the user's to switch, if it is the model.
            frame = self._with_bindings(frame, call)
        if self.rules.frozen_statistics:
            prefix = self.relay.statistics_prefix(variables, module.path)
            frame = replace(frame, statistics_prefix=prefix)
        if around.root is None:
            self.note_keys(has_keys=bool(module.scope.rngs))
        has_collections = module.is_mutable_collection("losses") or not self.rules.training
        is_direct = has_collections and module.has_rng("dropout")
        with self._inside(frame, is_direct=is_direct):
            try:
                return self._method(module, call, proceed, sets_switches=True)
            except UNMET_NEED:
                is_applied = module.scope.parent is None and name != "setup"
                if not (is_own and is_applied and self._has_more_for(module)):
                    raise
            return self._applied_again(module, name, call, variables)

    def _method(
        self,
        module: nn.Module,
        call: MethodCall,
        proceed: Callable[..., Any],
        *,
        sets_switches: bool,
    ) -> Any:
        frame = self._frames[-1]
        if not frame.is_own:
            return proceed(*call.args, **call.kwargs)
        training = self.rules.training
        if not isinstance(module, _FLAX_LAYERS):
            frame = self._with_bindings(frame, call)
        if sets_switches:
            over_defaults = not self.rules.is_lenient
            changes = call.set_unbound(frame.mode, training=training, over_defaults=over_defaults)
            self.changes += changes
        wrappers: Wrappers = {
            "sow": self._sow,
            "variable": self._variable,
            "make_rng": self._make_rng,
        }
        if self.rules.narrows_params:
            wrappers = {**wrappers, "param": _narrowed_param}
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._inside(frame))
            stack.enter_context(wrapping(module, wrappers))
            if self._must_evaluate(module, call):
                stack.enter_context(call.forcing_evaluation(module))
            return proceed(*call.args, **call.kwargs)

    def _with_bindings(self, frame: _Frame, call: MethodCall) -> _Frame:
        bound = call.bound()
        self._was_asked_to_train |= True in bound.values()
        has_switch = frame.has_switch or bool(bound or call.parameters)
        mode = call.mode(frame.mode, training=self.rules.training)
        return replace(frame, mode=mode, has_switch=has_switch)

    def _must_evaluate(self, module: nn.Module, call: MethodCall) -> bool:
        if self.rules.frozen_statistics:
            path = self._frames[-1].statistics_prefix + "/".join(module.path)
            return path.removesuffix("/") in self.rules.frozen_statistics
        if self.rules.training or not _drops_out(module, call):
            return False
        return not self.check_dropout(described(module))

    def _has_more_for(self, module: nn.Module) -> bool:
        """Whether another call could have a key or a mutable collection that this one lacked."""
        if self.rules.training:
            return self.relay.is_in_reach and not (
                module.has_rng("dropout")
                and all(map(module.is_mutable_collection, self.relay.collections))
            )
        lacks_keys = self.relay.is_in_reach and not module.has_rng("dropout")
        return lacks_keys or self._was_asked_to_train

    def _applied_again(
        self, module: nn.Module, name: str, call: MethodCall, given: Variables
    ) -> Any:
        """Calls the model with the keys and collections that its wrapper did not pass on."""
        assert module.scope is not None
        rngs = self.relay.keys() if self.relay.is_in_reach else {}
        rngs |= {stream: rng.as_jax_rng() for stream, rng in module.scope.rngs.items()}
        more: Filter = self.relay.collections
        if self._was_asked_to_train and not self.rules.training:
            # As Monte Carlo dropout asks for. BatchNorm then updates statistics, which are dropped.
            more = [collection for collection in given if collection != "params"]

        def run(copy: nn.Module) -> Any:
            with self._inside(replace(self._frames[-1], root=copy)):
                return getattr(copy, name)(*call.args, **call.kwargs)

        mutable = union_filters(module.scope.mutable, more)
        outputs, mutated = nn.apply(run, module, mutable)(self.relay.latest(given), rngs=rngs)
        unasked = {}
        for collection, values in mutated.items():
            if module.is_mutable_collection(collection):
                for entry, value in values.items():
                    module.put_variable(collection, entry, value)
            else:
                unasked[collection] = values
        if self.rules.training:
            self.check_nothing_is_created(given, unasked)
            self.relay.hand_back(given, unasked)
        return outputs

    @contextlib.contextmanager
    def _inside(self, frame: _Frame, *, is_direct: bool = False) -> Iterator[None]:
        # With the task's keys and collections, the model's own `jit`s tell the modes apart. All
        # of `jax.numpy` is under `jit` too, and this lets it keep its traces.
        is_altered = self.rules.frozen_statistics or self.rules.narrows_params
        shares_traces = is_direct and not is_altered and self.loss_marker is None
        self._frames.append(frame)
        try:
            with _trace_key(None) if shares_traces else contextlib.nullcontext():
                yield
        finally:
            self._frames.pop()

    def _expects_dropout(self) -> bool:
        frame = self._frames[-1]
        is_asked_for = self.rules.allows_dropout or frame.mode is not False
        return self.rules.training or is_asked_for or not frame.is_own

    def _sow(
        self, module: nn.Module, col: str, name: str, value: PyTree, *args: Any, **kwargs: Any
    ) -> bool:
        if col == "losses":
            value = self.marked(value)
        is_stored: bool = type(module).sow(module, col, name, value, *args, **kwargs)
        self._sown.add((col, name))
        if col == "losses":
            self.check_loss_is_kept(name, is_stored=is_stored)
        return is_stored

    def _variable(self, module: nn.Module, col: str, name: str, *args: Any, **kwargs: Any) -> Any:
        if not module.has_variable(col, name):
            self._created.add((col, name))
        return type(module).variable(module, col, name, *args, **kwargs)

    def _make_rng(self, module: nn.Module, name: str = "params") -> jax.Array:
        if not module.has_rng(name):
            self.missing_streams.add(name)
        if name == "dropout":
            self.note_dropout_key(described(module))
        key: jax.Array = type(module).make_rng(module, name)
        return key


def dropout_message(layer: str) -> str:
    """Says that `layer` applies dropout in evaluation, and what to do about it."""
    return (
        f"dropout is on in {layer}, so evaluation would be random: give the model a `train` "
        "argument that switches it, as in Dropout(rate, deterministic=not train). For Monte Carlo "
        "dropout, bind train=True, or give the key: functools.partial(apply, rngs={'dropout': key})"
    )


def _narrowed_param(
    module: nn.Module,
    name: str,
    init_fn: Callable[..., PyTree],
    *args: Any,
    unbox: bool = True,
    **kwargs: Any,
) -> PyTree:
    value = type(module).param(module, name, init_fn, *args, unbox=unbox, **kwargs)
    return narrowed(value, jax.eval_shape(lambda: init_fn(jax.random.key(0), *args, **kwargs)))


def _drops_out(module: nn.Module, call: MethodCall) -> bool:
    if isinstance(module, nn.Dropout):
        rate = module.rate
    elif isinstance(module, nn.MultiHeadDotProductAttention):
        rate = module.dropout_rate
    else:
        return False
    return has_effect(rate) and call.bound().get("deterministic") is True


def has_effect(dropout_rate: object) -> bool:
    """Whether a rate is known to be above zero."""
    return not isinstance(dropout_rate, jax.core.Tracer) and dropout_rate != 0
