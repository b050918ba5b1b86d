"""Combinators that rearrange or reduce the top of the stack."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from flax_extra._internal.checks import whole_number
from flax_extra.combinator._base import Combinator, Effect, Stack, name_of, top
from flax_extra.typing import PyTree


class _Operation(Combinator):
    def __init__(
        self, name: str, n_in: int, operate: Callable[[Stack], Stack], *shown: str
    ) -> None:
        super().__init__()
        self._name = name
        self._operate = operate
        self._shown = shown
        self._n_in = whole_number(f"n_in of {name}", n_in, minimum=0)

    def _effect(self, stack: Stack) -> Effect:
        return Effect(self._n_in, self._operate(top(stack, self._n_in, self._name)))

    def __repr__(self) -> str:
        return f"{self._name}({', '.join([*self._shown, f'n_in={self._n_in}'])})"


def select(indices: Sequence[int], n_in: int | None = None) -> Combinator:
    """Pops `n_in` values, by default down to the deepest index, and pushes those at `indices`.

    Examples:
        >>> select([1, 0, 0])("a", "b", "c")
        ('b', 'a', 'a', 'c')
    """
    indices = [whole_number("an index of select", index, minimum=0) for index in indices]
    depth = max(indices, default=-1) + 1
    if n_in is not None and n_in < depth:
        raise ValueError(f"select({indices}) needs n_in of at least {depth}, but got {n_in}")
    n_popped = depth if n_in is None else n_in
    return _Operation(
        "select", n_popped, lambda values: tuple(values[i] for i in indices), str(indices)
    )


def dup(n_in: int = 1) -> Combinator:
    """Copies the top `n_in` values: `a, b -> a, a, b`."""
    return _Operation("dup", n_in, lambda values: values * 2)


def drop(n_in: int = 1) -> Combinator:
    """Discards the top `n_in` values: `a, b -> b`."""
    return _Operation("drop", n_in, lambda _: ())


def identity(n_in: int = 1) -> Combinator:
    """Leaves the top `n_in` values as they are: `a, b -> a, b`."""
    return _Operation("identity", n_in, lambda values: values)


def fold(function: Callable[[PyTree, PyTree], PyTree], n_in: int = 2) -> Combinator:
    """Reduces the top `n_in` values, from the top down: `a, b, c -> f(f(a, b), c)`.

    Examples:
        >>> fold(max, n_in=3)(1, 5, 2, 9)
        (5, 9)
    """
    return _fold("fold", function, n_in, name_of(function))


def add(n_in: int = 2) -> Combinator:
    """Adds the top `n_in` values: `a, b -> a + b`."""
    return _fold("add", operator.add, n_in)


def sub(n_in: int = 2) -> Combinator:
    """Subtracts from the top value those below it: `a, b -> a - b`."""
    return _fold("sub", operator.sub, n_in)


def mul(n_in: int = 2) -> Combinator:
    """Multiplies the top `n_in` values: `a, b -> a * b`."""
    return _fold("mul", operator.mul, n_in)


def div(n_in: int = 2) -> Combinator:
    """Divides the top value by those below it: `a, b -> a / b`."""
    return _fold("div", operator.truediv, n_in)


def concatenate(n_in: int = 2, axis: int = -1) -> Combinator:
    """Joins the top `n_in` arrays along `axis`: `a, b -> jnp.concatenate([a, b], axis)`."""
    whole_number("n_in of concatenate", n_in)
    return _Operation(
        "concatenate", n_in, lambda values: (jnp.concatenate(values, axis),), f"axis={axis}"
    )


def _fold(
    name: str, function: Callable[[PyTree, PyTree], PyTree], n_in: int, *shown: str
) -> Combinator:
    whole_number(f"n_in of {name}", n_in)
    return _Operation(name, n_in, lambda values: (functools.reduce(function, values),), *shown)


NEED_NO_ARGUMENTS = (dup, drop, identity, add, sub, mul, div, concatenate)
