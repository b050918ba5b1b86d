"""Compose stages, functions and Linen modules on a stack of values.

A combinator's arguments are the stack, with the first on top. A function pops one value for each
required positional parameter (one, if it has only `*args`) and pushes its result; only a plain
tuple pushes several. The call returns the stack that is left: one value, or a tuple.

Examples:
    >>> from flax_extra import combinator as cb
    >>> cb.serial(cb.dup(), cb.mul(), cb.add())(3, 1)
    10
"""

from flax_extra.combinator._base import Combinator
from flax_extra.combinator._compose import branch, parallel, residual, serial
from flax_extra.combinator._stack import (
    add,
    concatenate,
    div,
    drop,
    dup,
    fold,
    identity,
    mul,
    select,
    sub,
)

__all__ = [
    "Combinator",
    "add",
    "branch",
    "concatenate",
    "div",
    "drop",
    "dup",
    "fold",
    "identity",
    "mul",
    "parallel",
    "residual",
    "select",
    "serial",
    "sub",
]
