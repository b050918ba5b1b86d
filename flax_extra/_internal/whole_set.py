"""Marks a metric that needs every example at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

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
