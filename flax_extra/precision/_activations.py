"""Keeps a model's float32 activations out of what its backward pass saves.

Autocast leaves normalisation, softmax and activation functions in float32, and each would save
several arrays of that type. Here each stretch of such operations between two products is computed
again instead, from the product's half-precision result.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from flax_extra._internal import jaxpr as core
from flax_extra._internal.jax_internals import JaxprEqn, Literal, Var

# A backward pass needs nothing of what these were given.
_LINEAR = frozenset(
    {"add", "add_any", "sub", "neg", "convert_element_type", "copy", "name", "stop_gradient"}
    | {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split", "concatenate"}
    | {"pad", "rev", "iota", "reduce_sum", "reduce_window_sum", "sharding_constraint", "pvary"}
)
_CHEAP = _LINEAR | (
    {"mul", "div", "max", "min", "clamp", "abs", "sign", "square", "integer_pow", "pow", "sqrt"}
    | {"rsqrt", "exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc", "sin", "cos"}
    | {"select_n", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite"}
    | {"reduce_max", "reduce_and", "reduce_or", "reduce_window_max", "psum"}
    | {"random_wrap", "random_unwrap", "random_fold_in", "random_split", "random_bits"}
    | {"shift_right_logical", "bitcast_convert_type"}
)
_CALLS = core.CUSTOM_DERIVATIVES | {"jit", "closed_call"}
# A sum is small, and so is a dropout mask, which is the result of a comparison. A maximum is not
# saved: its gradient goes to the equal entry, and the recomputed entries may be rounded otherwise.
_SAVED = frozenset({"reduce_sum", "psum", "lt"})


class _Stretch(NamedTuple):
    """Consecutive equations, in the form of a jaxpr."""

    invars: list[Var]
    eqns: list[JaxprEqn]
    outvars: list[Var]
    constvars: tuple[Var, ...] = ()


def evaluate_saving_products(
    jaxpr: core.Jaxpr, *args: jax.Array, is_in_loop: bool = False
) -> list[jax.Array]:
    """Evaluates a jaxpr, such that a backward pass recomputes what lies between its products."""
    inner = core.opened(jaxpr)
    values = dict(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True))
    values.update(zip(inner.invars, args, strict=True))
    stretches = _stretches(inner)
    for stretch in stretches:
        rules: dict[core.Site, core.Rule] = {
            (index,): _scan_saving_products
            for index, eqn in enumerate(stretch.eqns)
            if eqn.primitive.name == "scan" and core.holds_product(eqn)
        }
        run: core.Rule = functools.partial(core.evaluate, stretch, rules=rules)
        # The backward pass begins with the model's last stretch, so that is needed at once.
        is_last = stretch is stretches[-1] and not is_in_loop
        if not is_last and _pays_to_recompute(stretch):
            run = jax.checkpoint(run, policy=_is_saved, prevent_cse=not is_in_loop)
        results = run([values[var] for var in stretch.invars])
        values.update(zip(stretch.outvars, results, strict=True))
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in inner.outvars]


def _scan_saving_products(eqn: JaxprEqn, *operands: jax.Array) -> Sequence[jax.Array]:
    body = functools.partial(evaluate_saving_products, core.bodies(eqn)[0], is_in_loop=True)
    return core.scan_with_body(eqn, operands, body)


def _stretches(jaxpr: core.Jaxpr) -> list[_Stretch]:
    """Cuts a jaxpr wherever cheap equations begin or end."""
    groups = [list(eqns) for _, eqns in itertools.groupby(jaxpr.eqns, _is_cheap)]
    read_later = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}
    stretches = []
    for eqns in reversed(groups):
        made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
        read = dict.fromkeys(atom for eqn in eqns for atom in eqn.invars if isinstance(atom, Var))
        invars = [var for var in read if var not in made]
        outvars = [var for var in made if var in read_later]
        stretches.append(_Stretch(invars, eqns, outvars))
        read_later.update(invars)
    return stretches[::-1]


def _pays_to_recompute(stretch: _Stretch) -> bool:
    is_linear = all(eqn.primitive.name in _LINEAR for eqn in stretch.eqns)
    return _is_cheap(stretch.eqns[0]) and not is_linear


def _is_cheap(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name in _CALLS:
        return all(map(_is_cheap, core.bodies(eqn)[0].eqns))
    return eqn.primitive.name in _CHEAP


def _is_saved(primitive: Any, *_operands: object, **_params: object) -> bool:
    return primitive.name in _SAVED
