"""What all combinators share: the stack, and the care of the stages inside them."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import NamedTuple, Self

from flax import serialization

from flax_extra._internal.output import short_name
from flax_extra.typing import PyTree

Stack = tuple[PyTree, ...]
Function = Callable[..., PyTree]


class Effect(NamedTuple):
    """What running something does to a stack."""

    n_popped: int
    pushed: Stack


class Combinator(ABC):
    """A function of a stack, built by `serial`, `branch` and the others.

    As a context manager it enters the stages inside it, and closes them on the way out.
    """

    def __init__(self, *parts: Function) -> None:
        self._parts = parts
        self._entered: list[ExitStack] = []

    def __init_subclass__(cls) -> None:
        # Linen finds the submodules of an attribute set in `setup` through this registry.
        serialization.register_serialization_state(cls, _parts_by_index, _with_parts)

    @abstractmethod
    def _effect(self, stack: Stack) -> Effect: ...

    def __call__(self, *stack: PyTree) -> PyTree:
        n_popped, pushed = self._effect(stack)
        left = pushed + stack[n_popped:]
        return left[0] if len(left) == 1 else left

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            for stage in self._stages():
                if isinstance(stage, AbstractContextManager):
                    exits.enter_context(stage)
                elif hasattr(stage, "close"):
                    exits.callback(stage.close)
            self._entered.append(exits.pop_all())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        return self._entered.pop().__exit__(kind, error, traceback)

    def __repr__(self) -> str:
        name = type(self).__name__.removeprefix("_").lower()
        return f"{name}({', '.join(map(name_of, self._parts))})"

    def close(self) -> None:
        """Closes every stage inside, even if some of them raise."""
        with ExitStack() as exits:
            for stage in self._stages():
                if hasattr(stage, "close"):
                    exits.callback(stage.close)

    def _stages(self) -> list[Function]:
        return list({id(leaf): leaf for leaf in self._leaves()}.values())

    def _leaves(self) -> Iterator[Function]:
        for part in self._parts:
            yield from part._leaves() if isinstance(part, Combinator) else [part]


def effect_of(part: Function, stack: Stack, *, pass_on_none: bool = False) -> Effect:
    """Runs a combinator or a plain function on the top of `stack`."""
    if isinstance(part, Combinator):
        return part._effect(stack)
    arguments = top(stack, _arity(part), getattr(part, "__name__", type(part).__name__))
    result = part(*arguments)
    if result is None and pass_on_none and len(arguments) == 1:
        return Effect(1, arguments)
    return Effect(len(arguments), result if type(result) is tuple else (result,))


def name_of(part: Function) -> str:
    """Names a part inside a combinator's `repr`."""
    return repr(part) if isinstance(part, Combinator) else short_name(part)


def top(stack: Stack, n_values: int, name: str) -> Stack:
    """Returns the top values, or raises in the name of whoever wants them."""
    if len(stack) < n_values:
        raise ValueError(
            f"{name} needs {n_values} value{'s' * (n_values > 1)} but the stack has {len(stack)}: "
            "pass more arguments, or copy a value with cb.dup() or cb.select()"
        )
    return stack[:n_values]


def _arity(function: Function) -> int:
    n_ufunc_inputs = getattr(function, "nin", None)
    if isinstance(n_ufunc_inputs, int):  # A ufunc's signature is a bare `*args`.
        return n_ufunc_inputs
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-ins have no signature.
        return 1
    n_required = sum(
        p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.default is p.empty
        for p in parameters
    )
    return n_required or int(any(p.kind is p.VAR_POSITIONAL for p in parameters))


def _parts_by_index(combinator: Combinator) -> dict[str, PyTree]:
    return serialization.to_state_dict(combinator._parts)


def _with_parts(combinator: Combinator, parts: dict[str, PyTree]) -> Combinator:
    rebuilt = copy.copy(combinator)
    rebuilt._parts = serialization.from_state_dict(combinator._parts, parts)
    return rebuilt
