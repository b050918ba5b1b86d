"""Marks a metric that needs every example at once, or one that is each batch's own."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from flax_extra.typing import PyTree, Score


@dataclass(frozen=True)
class WholeSet:
    """A metric that an `EvalLoop` calls once, with the whole set's outputs and targets."""

    function: Callable[..., Score | Mapping[str, Score]]

    def __call__(self, *arrays: PyTree) -> Score | Mapping[str, Score]:
        """Calls the function."""
        return self.function(*arrays)

    def __repr__(self) -> str:
        return f"whole_set({getattr(self.function, '__name__', None) or repr(self.function)})"


@dataclass(frozen=True)
class PerBatch:
    """A loss or a metric whose values on the parts of a batch, or of a set, are averaged."""

    function: Callable[..., PyTree]

    def __call__(self, *args: PyTree, **kwargs: object) -> PyTree:
        """Calls the function."""
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"per_batch({getattr(self.function, '__name__', None) or repr(self.function)})"


def value_of(name: str, result: PyTree) -> PyTree:
    """Returns what a metric gave for a whole set as a float, or as a NumPy array of its own."""
    if type(result) is tuple and len(result) == 2 and np.size(result[0]) == 1:
        result = result[0]  # A mean, with its weight.
    try:
        array = np.array(result)
    except ValueError:  # Its parts differ in length.
        array = np.array(None)
    if not np.can_cast(array.dtype, float, "same_kind"):
        raise ValueError(
            f"the metric {name!r} must be a number or an array of numbers, but got {result!r:.80}: "
            "return several of them as a dict"
        )
    return float(array.item()) if array.size == 1 else array


def is_per_batch(function: Callable[..., object]) -> bool:
    """Whether `function` is a `PerBatch`, or one with arguments bound."""
    while isinstance(function, functools.partial):
        function = function.func
    return isinstance(function, PerBatch)
