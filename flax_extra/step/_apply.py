"""Runs a model's `apply`, and turns Flax's errors into advice about the loop's arguments."""

import contextlib
import functools
import inspect
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping

import jax
from flax import errors
from flax import linen as nn
from flax.core.scope import DenyList, Filter, in_filter, subtract_filters
from flax.traverse_util import flatten_dict

from flax_extra.precision import Policy
from flax_extra.random import into_collection
from flax_extra.step._sown import watching_dropped_losses
from flax_extra.typing import Apply, PyTree, Trainable, Variables


class Forward:
    """A model's `apply`, with its precision, random streams and mutable collections.

    Args:
        apply: The model's `apply`, or a wrapper of it.
        policy: The mixed precision, if any.
        streams: The random streams, or `None` for the defaults.
        mutable: The collections that may change, or `None` in evaluation: then none may, and
            sown values are returned where `apply` can do that.
        trainable: The parameters that train, if not all do.
    """

    def __init__(
        self,
        apply: Apply,
        policy: Policy | None,
        streams: tuple[str, ...] | None,
        mutable: Filter | None = False,
        *,
        trainable: Trainable | None = None,
    ) -> None:
        if isinstance(apply, jax.stages.Wrapped):  # Under its own `jit` it cannot take `mutable`.
            apply = getattr(apply, "__wrapped__", apply)
        self._apply = apply if policy is None else policy.autocast(apply)
        self._streams, self._mutable = streams, mutable
        self._takes_rngs = _takes(apply, "rngs")
        self._takes_mutable = _takes(apply, "mutable")
        self._has_warned = False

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
        run = functools.partial(self._with_streams, variables, args, kwargs, key)
        if self._mutable is None:
            return _with_sown_values(run, variables) if self._takes_mutable else (run(False), {})
        if self._mutable is False:
            return run(False), {}
        if not self._takes_mutable:
            with watching_dropped_losses() as dropped:
                outputs = run(False)
            self._warn_of(dropped)
            return outputs, {}
        with watching_dropped_losses() as dropped:
            result = run(subtract_filters(self._mutable, list(fixed)) if fixed else self._mutable)
        if not _has_collections(result):
            raise ValueError(
                "apply must return (outputs, collections) when it is given mutable=..., "
                "as Flax's does: pass its keyword arguments on to model.apply"
            )
        if "losses" not in result[1]:  # A wrapper may pass on a `mutable` of its own.
            self._warn_of(dropped)
        return result[0], result[1]

    def _with_streams(
        self,
        variables: Variables,
        args: tuple[PyTree, ...],
        kwargs: Mapping[str, object],
        key: jax.Array,
        mutable: Filter,
    ) -> PyTree:
        def call(streams: tuple[str, ...]) -> PyTree:
            keywords: dict[str, object] = {"mutable": mutable} if self._takes_mutable else {}
            if self._takes_rngs:
                keywords["rngs"] = into_collection(key, streams)
            return self._apply(variables, *args, **{**keywords, **kwargs})

        if self._streams is not None:
            return call(self._streams)
        # Flax lets "params" stand in for any missing stream, so offer it only on demand.
        try:
            return call(("dropout",))
        except errors.InvalidRngError as error:
            if _missing_stream(error) != "params":
                raise
        return call(("dropout", "params"))

    def _warn_of(self, dropped: list[str]) -> None:
        if dropped and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f'the model sows {dropped[0]!r} into "losses", but apply does not pass mutable= '
                "on, so that term is left out of the loss: pass the keyword arguments on, as in "
                "lambda variables, x, **kwargs: model.apply(variables, x, **kwargs). Under "
                'nn.scan or nn.vmap, also add "losses" to variable_axes',
                stacklevel=2,
            )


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
        with contextlib.suppress(Exception):  # A real fault shows again in the last call.
            result = run(mutable)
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
            f"which may also be spelled collections=dict({phase}=...)"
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


def _takes(function: Apply, keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
