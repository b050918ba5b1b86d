"""Runs a model's `apply`, and turns Flax's errors into advice about the loop's arguments."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
from flax import errors
from flax import linen as nn

from flax_extra.precision import Policy
from flax_extra.random import into_collection


class Forward:
    """A model's `apply`, with its precision, random streams and mutable collections."""

    def __init__(
        self,
        apply: Callable[..., Any],
        policy: Policy | None,
        streams: tuple[str, ...] | None,
        mutable: Any = False,
    ) -> None:
        if isinstance(apply, jax.stages.Wrapped):  # Under its own `jit` it cannot take `mutable`.
            apply = getattr(apply, "__wrapped__", apply)
        self._apply = apply if policy is None else policy.autocast(apply)
        self._streams = streams
        self._takes_rngs = _takes(apply, "rngs")
        self._takes_mutable = _takes(apply, "mutable")
        self._mutable = mutable if self._takes_mutable else False

    def __call__(
        self, variables: Mapping[str, Any], inputs: tuple[Any, ...], key: jax.Array
    ) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """Returns the outputs as a tuple of arguments, and the collections that may change."""
        result = self._with_streams(variables, inputs, key)
        if self._mutable is False:
            result = (result, {})
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise ValueError(
                "apply must return (outputs, collections) when it is given mutable=..., "
                "as Flax's does: pass its keyword arguments on to model.apply"
            )
        outputs, mutated = result
        return tuple(outputs) if type(outputs) in (tuple, list) else (outputs,), mutated

    def _with_streams(self, variables: Any, inputs: tuple[Any, ...], key: jax.Array) -> Any:
        def call(streams: tuple[str, ...]) -> Any:
            keywords = {"mutable": self._mutable} if self._takes_mutable else {}
            if self._takes_rngs:
                keywords["rngs"] = into_collection(key, streams)
            return self._apply(variables, *inputs, **keywords)

        if self._streams is not None:
            return call(self._streams)
        # Flax lets "params" stand in for any missing stream, so offer it only on demand.
        try:
            return call(("dropout",))
        except errors.InvalidRngError as error:
            if _missing_stream(error) != "params":
                raise
        return call(("dropout", "params"))


def check_function(name: str, function: object) -> None:
    """Raises unless `function` can serve as a task's `apply` or loss."""
    if isinstance(function, nn.Module):
        raise ValueError(f"{name} must be a function, but got a module: pass model.apply")
    if not callable(function):
        raise ValueError(f"{name} must be a function, but got {function!r}")


@contextmanager
def explained(phase: str, *, training: bool = True) -> Iterator[None]:
    """Rewrites the errors that tracing a model's `init` or `apply` commonly ends in."""
    try:
        yield
    except errors.InvalidRngError as error:
        if (name := _missing_stream(error)) is None:
            raise
        raise ValueError(
            f"the model needs the random stream {name!r}: "
            f"name it in collections=dict({phase}=[..., {name!r}])"
        ) from error
    except errors.ModifyScopeVariableError as error:
        match = re.search(r'collection "(.*?)"', str(error))
        name = match[1] if match else "?"
        fix = (
            f"add {name!r} to mutable_collections, and let apply take mutable=..."
            if training
            else "give EvalTask an apply in evaluation mode, such as with train=False"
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


def _takes(function: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
