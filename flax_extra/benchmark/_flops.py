"""Counts floating-point operations. XLA's own count takes every loop to run once."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flax_extra._internal import jaxpr as _jaxpr

_ELEMENTWISE = frozenset(
    {"add", "add_any", "sub", "mul", "div", "neg", "abs", "max", "min", "square", "integer_pow"}
    | {"pow", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc"}
    | {"sin", "cos"}
)
_REDUCTIONS = frozenset({"reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "cumsum"})


def count_flops(function: Callable[..., Any], *args: Any) -> int:
    """Counts a scan's body for each step, a `while` loop's once, and a branch at its dearest."""
    return flops_of(jax.make_jaxpr(function)(*args))


def without_tuned_paths(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `apply` as it is plainly written, so that a shortcut does not change the count."""

    def choose(eqn: Any) -> _jaxpr.Rule | None:
        # Rebuilding the products inlines the transparent rules around them.
        is_product = eqn.primitive.name in _jaxpr.PRODUCTS
        return _jaxpr.bind if is_product or _jaxpr.is_opaque(eqn) else None

    return lambda *args, **kwargs: _jaxpr.rewrite(lambda: apply(*args, **kwargs), choose)


def flops_of(jaxpr: Any) -> int:
    """As `count_flops`, for a function that is traced already."""
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(eqn: Any) -> int:
    name = eqn.primitive.name
    if bodies := [flops_of(body) for body in _jaxpr.bodies(eqn)]:
        return max(bodies) if name == "cond" else sum(bodies) * int(eqn.params.get("length", 1))
    if name in ("dot_general", "conv_general_dilated"):
        return _of_product(eqn)
    if name in _ELEMENTWISE or name in _REDUCTIONS:
        values = (eqn.outvars if name in _ELEMENTWISE else eqn.invars)[0].aval
        return int(values.size) if jnp.issubdtype(values.dtype, jnp.inexact) else 0
    return 0


def _of_product(eqn: Any) -> int:
    """A multiplication and an addition for each term of each result."""
    left, right = (operand.aval.shape for operand in eqn.invars)
    numbers = eqn.params["dimension_numbers"]
    if eqn.primitive.name == "dot_general":
        n_terms = math.prod(left[axis] for axis in numbers[0][0])
    else:
        window = math.prod(right[axis] for axis in numbers.rhs_spec[1:])
        # The holes of a dilated input hold no work.
        n_terms = window / math.prod(eqn.params["lhs_dilation"])
    return int(2 * n_terms * eqn.outvars[0].aval.size)
