"""Combinators that run other functions."""

from collections.abc import Sequence
from typing import TypeAlias

from flax_extra.combinator._base import Combinator, Effect, Function, Stack, effect_of, name_of
from flax_extra.combinator._stack import NEED_NO_ARGUMENTS, add, identity

Part: TypeAlias = Function | Sequence["Part"] | None


class _Serial(Combinator):
    def _effect(self, stack: Stack) -> Effect:
        # Only running a function shows how many values it pushes, so count as they go.
        total = Effect(0, ())
        for part in self._parts:
            current = total.pushed + stack[total.n_popped :]
            n_popped, pushed = effect_of(part, current, pass_on_none=True)
            n_from_below = max(0, n_popped - len(total.pushed))
            total = Effect(total.n_popped + n_from_below, pushed + total.pushed[n_popped:])
        return total


class _Parallel(Combinator):
    def _effect(self, stack: Stack) -> Effect:
        total = Effect(0, ())
        for part in self._parts:
            n_popped, pushed = effect_of(part, stack[total.n_popped :])
            total = Effect(total.n_popped + n_popped, total.pushed + pushed)
        return total


class _Branch(Combinator):
    def _effect(self, stack: Stack) -> Effect:
        total = Effect(0, ())
        for part in self._parts:
            n_popped, pushed = effect_of(part, stack)
            total = Effect(max(total.n_popped, n_popped), total.pushed + pushed)
        return total


class _Residual(Combinator):
    def _effect(self, stack: Stack) -> Effect:
        main, shortcut = (effect_of(part, stack) for part in self._parts)
        _, total = add()._effect(main.pushed[:1] + shortcut.pushed[:1])
        n_popped = max(main.n_popped, shortcut.n_popped)
        return Effect(n_popped, total + main.pushed[1:] + shortcut.pushed[1:])

    def __repr__(self) -> str:
        main, shortcut = map(name_of, self._parts)
        return f"residual({main}, shortcut={shortcut})"


def serial(*parts: Part) -> Combinator:
    """Runs each part on the stack that the one before it left: `a -> g(f(a))`.

    A function of one argument that returns `None`, such as `print`, passes its input on.
    Here as in the other combinators, a list of parts is a `serial` of them.

    Examples:
        >>> serial(abs, print, lambda a, b: a * b)(-2, 5)
        2
        10
    """
    return _Serial(*(_callable(part) for part in parts if part is not None))


def parallel(*parts: Part) -> Combinator:
    """Gives each part its own values, in order: `a, b -> f(a), g(b)`.

    `None` or `[]` passes one value through.

    Examples:
        >>> parallel(abs, None, str)(-1, -2, -3)
        (1, -2, '-3')
    """
    return _Parallel(*map(_lane, parts))


def branch(*parts: Part) -> Combinator:
    """Gives every part the top of the same stack: `a, b -> f(a), g(a, b)`.

    `None` or `[]` passes the top value through.

    Examples:
        >>> branch(abs, None, add())(-1, 10)
        (1, -1, 9)
    """
    return _Branch(*map(_lane, parts))


def residual(*parts: Part, shortcut: Part = None) -> Combinator:
    """Adds the input, or `shortcut` of it, to the result of the parts: `a -> g(f(a)) + a`.

    Examples:
        >>> residual(lambda a: 10 * a)(2)
        22
    """
    return _Residual(_lane(parts), _lane(shortcut))


def _lane(part: Part) -> Function:
    is_empty = part is None or (isinstance(part, list | tuple) and not part)
    return identity() if is_empty else _callable(part)


def _callable(part: Part) -> Function:
    if isinstance(part, list | tuple):
        return serial(*part)
    if not callable(part):
        raise ValueError(f"a combinator takes functions, stages or modules, but got {part!r}")
    # Run as it is, `cb.add` without its brackets would push a combinator and add nothing.
    return part() if any(part is factory for factory in NEED_NO_ARGUMENTS) else part
