"""Runs a model's `apply`, and turns Flax's errors into advice about the loop's arguments."""

import contextlib
import dataclasses
import functools
import inspect
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import errors
from flax import linen as nn
from flax.core.scope import DenyList, Filter, in_filter, subtract_filters
from flax.traverse_util import flatten_dict

from flax_extra._internal.batch import call_on_inputs
from flax_extra._internal.jaxpr import needed_leaves
from flax_extra.precision import Policy
from flax_extra.random import into_collection
from flax_extra.step._freezing import modules_with_frozen_statistics
from flax_extra.step._model._call import (
    MISSING_VARIABLE,
    UNMET_NEED,
    ModelCall,
    ModelError,
    Rules,
    dropout_message,
)
from flax_extra.step._model._relay import Relay
from flax_extra.typing import Apply, PyTree, Trainable, Variables

# What code that was written for bare outputs raises when it is given `(outputs, collections)`.
_WRONG_RESULT = (TypeError, ValueError, AttributeError, LookupError, AssertionError)


class _Request(NamedTuple):
    """All that one attempt to call `apply` depends on, but for its keys."""

    variables: Variables
    args: tuple[PyTree, ...]
    kwargs: Mapping[str, object]
    mutable: Filter
    rules: Rules


class Forward:
    """A model's `apply`, with its mode, precision, random streams and mutable collections.

    Args:
        apply: The model's `apply`, or a wrapper of it.
        policy: The mixed precision, if any.
        streams: The random streams, or `None` for the defaults.
        mutable: The collections that may change in training. `None` means evaluation: none may,
            and sown losses are returned where `apply` can do that.
        trainable: The parameters that train, if not all do.
        is_old_run: Whether an earlier release began the run. Then no refusal may strand it.
    """

    def __init__(
        self,
        apply: Apply,
        policy: Policy | None,
        streams: tuple[str, ...] | None,
        mutable: Filter | None,
        *,
        trainable: Trainable | None = None,
        is_old_run: bool = False,
    ) -> None:
        self._apply = without_jit(apply)
        self._policy = policy
        self._streams = streams
        self._mutable = mutable
        self._trainable = trainable
        self._is_old_run = is_old_run
        self._is_lenient = False
        self._takes_rngs = _takes(self._apply, "rngs")
        self._takes_mutable = _takes(self._apply, "mutable")

    def __call__(
        self, variables: Variables, inputs: tuple[PyTree, ...], key: jax.Array
    ) -> tuple[tuple[PyTree, ...], Variables]:
        """Returns the outputs as a tuple of arguments, and the collections that may change."""
        outputs, mutated = self.call(variables, inputs, {}, key)
        return as_arguments(outputs), mutated

    def call(
        self,
        variables: Variables,
        args: tuple[PyTree, ...],
        kwargs: Mapping[str, object],
        key: jax.Array,
        fixed: Collection[str] = (),
    ) -> tuple[PyTree, Variables]:
        """Returns the outputs, and the collections that may change. Those in `fixed` may not."""
        if self._mutable is None:
            return self._evaluate(variables, args, kwargs, key)
        mutable = subtract_filters(self._mutable, list(fixed)) if fixed else self._mutable
        frozen = modules_with_frozen_statistics(variables, self._trainable)
        rules = Rules(training=True, frozen_statistics=frozen, is_lenient=self._is_lenient)
        request = _Request(variables, args, kwargs, mutable, rules)
        try:
            return self._with_fitting_types(request, key)
        except UNMET_NEED as error:
            if self._is_lenient or not self._is_old_run:
                raise
            refusal = error
        # The release that began this run set no switch, and refused nothing.
        lenient = dataclasses.replace(rules, is_lenient=True)
        result = self._with_fitting_types(request._replace(rules=lenient), key)
        self._is_lenient = True
        warnings.warn(
            "the run goes on with the model as it is written, since it has begun, but a new run "
            f"would be refused: {refusal}",
            stacklevel=2,
        )
        return result

    def _evaluate(
        self,
        variables: Variables,
        args: tuple[PyTree, ...],
        kwargs: Mapping[str, object],
        key: jax.Array,
    ) -> tuple[PyTree, Variables]:
        # In training a bound key would repeat one mask, but here it is how to draw another.
        bound = self._apply.keywords if isinstance(self._apply, functools.partial) else {}
        if bound.get("rngs") is not None:
            kwargs = {"rngs": bound["rngs"], **kwargs}
        has_key = kwargs.get("rngs") is not None or "dropout" in (self._streams or ())
        rules = Rules(training=False, allows_dropout=has_key)

        def run(mutable: Filter) -> PyTree:
            request = _Request(variables, args, kwargs, mutable, rules)
            result, _ = self._with_fitting_types(request, key)
            return result

        if self._takes_mutable:
            return _with_sown_values(run, variables)
        return run(False), {}

    def _with_fitting_types(self, request: _Request, key: jax.Array) -> tuple[PyTree, Variables]:
        """Master weights are float32, which a half-precision carry or `lax.conv` does not take."""
        try:
            return self._with_streams(request, key)
        except TypeError as error:
            first_error = error
        rules = dataclasses.replace(request.rules, narrows_params=True)
        try:
            return self._with_streams(request._replace(rules=rules), key)
        except TypeError:
            pass  # The fault is another, and is best shown as it first came.
        raise first_error

    def _with_streams(self, request: _Request, key: jax.Array) -> tuple[PyTree, Variables]:
        if self._streams is not None:
            return self._checked(request, into_collection(key, self._streams), [])
        # Flax lets "params" stand in for any missing stream, so offer it only on demand.
        calls: list[ModelCall] = []
        try:
            return self._checked(request, into_collection(key, ["dropout"]), calls)
        except errors.InvalidRngError:
            if calls[0].missing_streams - {"dropout", "params"}:
                raise
        return self._checked(request, into_collection(key, ["dropout", "params"]), [])

    def _checked(
        self, request: _Request, rngs: dict[str, jax.Array], calls: list[ModelCall]
    ) -> tuple[PyTree, Variables]:
        """Runs the model in its precision, and adds what followed it to `calls`."""

        def run() -> tuple[PyTree, Variables]:
            calls.append(self._new_call(request, rngs))
            return self._run(request, rngs, calls[-1])

        outputs, mutated = run() if self._policy is None else self._policy.autocast(run)()
        call = calls[-1]
        # Each of these costs one more trace, so a model is put to them only on suspicion.
        if call.dropout_suspect is not None and self._uses_dropout_key(request, rngs):
            raise ModelError(dropout_message(call.dropout_suspect))
        if call.has_stored_a_loss and not self._uses_sown_losses(request, rngs, mutated):
            raise ModelError(
                'the model sows into "losses", but apply takes that collection and drops it: '
                "return it, as in lambda variables, x, **kwargs: model.apply(variables, x, "
                "**kwargs). To leave the term out, sow it into another collection"
            )
        return outputs, mutated

    def _new_call(self, request: _Request, rngs: dict[str, jax.Array]) -> ModelCall:
        relayed = request.mutable if request.rules.training else False
        relay = Relay(request.variables, rngs, relayed)
        return ModelCall(request.rules, relay, takes_rngs=self._takes_rngs)

    def _run(
        self, request: _Request, rngs: dict[str, jax.Array], call: ModelCall
    ) -> tuple[PyTree, Variables]:
        """In evaluation, the first of the pair is whatever `apply` returns."""
        keywords: dict[str, object] = {}
        if self._takes_mutable:
            keywords["mutable"] = request.mutable
        if self._takes_rngs:
            keywords["rngs"] = rngs
        keywords |= request.kwargs
        try:
            with call.following():
                result = call_on_inputs(self._apply, request.variables, request.args, keywords)
        except MISSING_VARIABLE as error:
            if not (request.rules.training and call.changes):
                raise
            raise ModelError(
                f"the task set {call.changes[0]}, which was unbound, and the model then lacks a "
                "variable: initialise it in training mode, as passing model.init to the loop does, "
                f"or bind the other mode with functools.partial. {error}"
            ) from error
        if not request.rules.training:
            return result, {}
        if self._takes_mutable and not _has_collections(result):
            raise ValueError(
                "apply must return (outputs, collections) when it is given mutable=..., "
                "as Flax's does: pass its keyword arguments on to model.apply"
            )
        outputs, mutated = result if self._takes_mutable else (result, {})
        call.check_nothing_is_created(request.variables, mutated)
        return outputs, call.relay.completed(mutated)

    def _uses_dropout_key(self, request: _Request, rngs: dict[str, jax.Array]) -> bool:
        """Drawing a key is not using it: `nn.jit` draws from every stream."""
        stream = "dropout" if "dropout" in rngs else "params"

        def run(key: jax.Array) -> PyTree:
            keys = {**rngs, stream: key}
            return self._run(request, keys, self._new_call(request, keys))

        return needed_leaves(run, rngs[stream]) is not None

    def _uses_sown_losses(
        self, request: _Request, rngs: dict[str, jax.Array], mutated: Variables
    ) -> bool:
        """A wrapper that returns no `losses` may have added them to the outputs itself."""
        if "losses" in mutated:
            return True
        # What `init` sowed may still be there, and a wrapper would read that in place of the new.
        variables = {name: value for name, value in request.variables.items() if name != "losses"}
        request = request._replace(variables=variables)

        def run(marker: jax.Array) -> PyTree:
            call = self._new_call(request, rngs)
            call.loss_marker = marker
            return self._run(request, rngs, call)

        return needed_leaves(run, jnp.zeros((), bool)) is not None


def without_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Takes off a `jit`, under which a function can take no `mutable` and no switch."""
    if isinstance(function, jax.stages.Wrapped):
        return without_jit(getattr(function, "__wrapped__", function.__call__))
    if isinstance(function, functools.partial):
        inner = without_jit(function.func)
        if inner is not function.func:
            return functools.partial(inner, *function.args, **function.keywords)
    return function


def as_arguments(outputs: PyTree) -> tuple[PyTree, ...]:
    """Returns a model's outputs as the first arguments of a loss."""
    return tuple(outputs) if type(outputs) in (tuple, list) else (outputs,)


def _with_sown_values(
    run: Callable[[Filter], PyTree], variables: Variables
) -> tuple[PyTree, Variables]:
    """Calls a wrapper as training does, unless it was written for bare outputs alone."""
    # A wrapper may read a sown collection of its own, which training would have given it.
    attempts: list[Filter] = [["losses"], DenyList(["params", *variables])]
    for mutable in attempts:
        try:
            result = run(mutable)
        except ModelError:
            raise
        except _WRONG_RESULT:  # A real fault shows again in the last call.
            continue
        if _has_collections(result) and _is_all_sown(result[1], mutable):
            return result[0], {"losses": result[1].get("losses", {})}
        break
    return run(False), {}


def _is_all_sown(collections: Variables, mutable: Filter) -> bool:
    """Flax also fills a mutable collection with new variables, where the given ones are missing."""
    others = {name: value for name, value in collections.items() if name != "losses"}
    is_sown = all(type(value) is tuple for value in flatten_dict(others).values())
    return is_sown and all(in_filter(mutable, name) for name in collections)


def _has_collections(result: PyTree) -> bool:
    return isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)


def check_function(name: str, function: object) -> None:
    """Raises unless `function` can serve as a task's `apply` or loss."""
    if isinstance(function, nn.Module):
        raise ValueError(f"{name} must be a function, but got a module: pass model.apply")
    if not callable(function):
        raise ValueError(f"{name} must be a function, but got {function!r}")


@contextlib.contextmanager
def explained(phase: str, *, training: bool = True) -> Iterator[None]:
    """Rewrites the errors that tracing a model's `init` or `apply` commonly ends in."""
    try:
        yield
    except errors.InvalidRngError as error:
        if (name := _missing_stream(error)) is None:
            raise
        raise ValueError(
            f"the model needs the random stream {name!r}: "
            f"name it in rng_streams=dict({phase}=[..., {name!r}]), "
            f"which may also be spelled collections=dict({phase}=...). "
            "A wrapper that transforms the model, as jax.vmap does, must also pass rngs= on"
        ) from error
    except errors.ModifyScopeVariableError as error:
        match = re.search(r'collection "(.*?)"', str(error))
        name = match[1] if match else "?"
        fix = (
            f"add {name!r} to mutable_collections, and let apply take mutable=..."
            if training
            else "give the model a `train` argument that switches it to evaluation mode"
        )
        raise ValueError(
            f"the model updates the collection {name!r}, which is not mutable: {fix}"
        ) from error
    except NameError as error:
        if (match := re.search(r"nbound axis name: (\S+?)\.?(\s|$)", str(error))) is None:
            raise
        raise ValueError(
            f"the model uses a collective over the axis {match[1]!r}: "
            f'pass strategy="pmap" and axis_name={match[1]!r}, or drop the axis from the model, '
            'since under "jit" BatchNorm sees the whole batch anyway'
        ) from error


def _missing_stream(error: Exception) -> str | None:
    match = re.search(r'needs PRNG for "(.*?)"', str(error))
    return match[1] if match else None


def _takes(function: Apply, keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
