"""Keeps a loss or a metric from broadcasting one output a row against the targets.

Outputs `[n, 1]` and targets `[n]` broadcast to `[n, n]`, which scores each output against every
target. Squeezing the outputs would break a function that takes `outputs[:, 0]`. So a function gets
them as they are unless it is seen to broadcast, and then in shapes with which it does not.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from flax_extra._internal.jaxpr import Jaxpr
from flax_extra._internal.whole_set import WholeSet
from flax_extra.cross_validation._features import NumpyArray
from flax_extra.typing import PyTree

_Function = Callable[..., PyTree]
# What a function raises for shapes that it was not written for. Chex asserts.
_SHAPE_ERRORS = (AssertionError, IndexError, TypeError, ValueError)


class _Shapes(NamedTuple):
    outputs: tuple[int, ...]
    targets: tuple[int, ...]

    def call(self, function: _Function, outputs: PyTree, targets: PyTree) -> PyTree:
        return function(outputs.reshape(self.outputs), targets.reshape(self.targets))


def call_row_by_row(name: str, function: _Function, outputs: PyTree, targets: PyTree) -> PyTree:
    """Calls a user's loss or metric so that each output meets its own target. Errors use `name`."""
    n_rows = len(targets)
    given = _Shapes(outputs.shape, targets.shape)
    if n_rows == 1 or not set(given) <= {(n_rows,), (n_rows, 1)}:
        return function(outputs, targets)
    if isinstance(function, WholeSet):
        shapes = _shapes_by_trial(function, given, targets.dtype)
    else:
        shapes = _shapes_by_tracing(name, function, given, outputs, targets)
    return shapes.call(function, outputs, targets)


def _alternatives(given: _Shapes) -> Iterator[_Shapes]:
    """The targets change first, since a function may pair the outputs with each other."""
    flat = given.targets[:1]
    other = {flat: (*flat, 1), (*flat, 1): flat}
    yield _Shapes(given.outputs, other[given.targets])
    yield _Shapes(other[given.outputs], given.targets)
    yield _Shapes(other[given.outputs], other[given.targets])


def _shapes_by_tracing(
    name: str, function: _Function, given: _Shapes, outputs: PyTree, targets: PyTree
) -> _Shapes:
    def broadcasts(shapes: _Shapes) -> bool:
        arguments = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (outputs, targets)]
        traced = jax.make_jaxpr(functools.partial(shapes.call, function))(*arguments)
        sources = [frozenset({"outputs"}), frozenset({"targets"})]
        return any("crossed" in found for found in _follow(traced.jaxpr, sources, len(targets)))

    def suits(shapes: _Shapes) -> bool:
        try:
            return not broadcasts(shapes)
        except _SHAPE_ERRORS:
            return False

    try:
        if not broadcasts(given):
            return given
    except _SHAPE_ERRORS:
        # It may insist on one shape for both. If not, the call itself will show what is wrong.
        alike = _Shapes(given.outputs, given.outputs)
        return alike if suits(alike) else given
    for shapes in _alternatives(given):
        if suits(shapes):
            return shapes
    raise ValueError(
        f"{name} broadcasts outputs of shape {given.outputs} against targets of shape "
        f"{given.targets}, so each output meets every row's target: start it with "
        "outputs = outputs.ravel() and targets = targets.ravel(), and keep both flat. To compare "
        "all pairs on purpose, expand both to [rows, rows] first, with jnp.tile"
    )


def _follow(jaxpr: Jaxpr, sources: Sequence[frozenset[str]], n_rows: int) -> list[frozenset[str]]:
    """Returns the marks of each result, given those of the arguments.

    A value is marked with what it comes from: "outputs", "targets" or both. It is marked "pairs"
    once two rows have been combined in it, and "crossed" if those were an output and a target.
    """
    marks = {id(var): source for var, source in zip(jaxpr.invars, sources, strict=True)}
    for equation in jaxpr.eqns:
        operands = [marks.get(id(var), frozenset()) for var in equation.invars]
        inner = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
        inner = getattr(inner, "jaxpr", inner)
        if inner is not None and len(inner.invars) == len(operands):
            marks.update(
                zip(map(id, equation.outvars), _follow(inner, operands, n_rows), strict=True)
            )
            continue
        for var in equation.outvars:
            joined = frozenset[str]().union(*operands)
            is_square = getattr(var.aval, "shape", ()).count(n_rows) > 1
            if (
                is_square
                and "pairs" not in joined
                and equation.primitive.name != "broadcast_in_dim"
            ):
                joined |= {"pairs"}
                if {"targets"} in operands and "outputs" in joined:
                    joined |= {"crossed"}
            marks[id(var)] = joined
    return [marks.get(id(var), frozenset()) for var in jaxpr.outvars]


def _numbers(scores: PyTree) -> NumpyArray:
    return np.concatenate(jax.tree.leaves(scores), axis=None)


def _shapes_by_trial(function: _Function, given: _Shapes, dtype: np.dtype[np.generic]) -> _Shapes:
    """For a function that cannot be traced. One that broadcasts is blind to the targets' order."""
    n_rows = given.targets[0]
    if dtype.kind == "f":
        targets = np.linspace(1, 2, n_rows)
        outputs = targets + 0.01
    else:
        targets = (np.arange(n_rows) >= n_rows // 2).astype(dtype)
        outputs = 8.0 * targets - 4

    def sees_order(shapes: _Shapes) -> NumpyArray | None:
        """Returns a flag for each score, or `None` if the function does not take these shapes."""
        try:
            with warnings.catch_warnings(action="ignore"):
                matched = shapes.call(function, outputs.copy(), targets.copy())
                reversed_ = shapes.call(function, outputs.copy(), targets[::-1].copy())
            scores = np.array([_numbers(matched), _numbers(reversed_)], float)
        except (*_SHAPE_ERRORS, ArithmeticError):
            return None
        is_same: NumpyArray = np.isclose(scores[0], scores[1], rtol=1e-4, equal_nan=True)
        return ~is_same

    as_given = sees_order(given)
    if as_given is None or as_given.all():
        return given
    for shapes in _alternatives(given):
        found = sees_order(shapes)
        if found is not None and found.sum() > as_given.sum() and found[as_given].all():
            return shapes
    return given
