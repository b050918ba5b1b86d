"""Evaluates a jaxpr one operation at a time, and follows each NaN and infinity from its cause.

Every non-finite element carries a tag that names the operation which made it. An element that a
`where` discards takes its tag with it, so the tags in the results are of the causes that mattered.
Values are kept on the host, and the devices hold one operation's operands at a time.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from flax_extra._internal import jaxpr as core
from flax_extra._internal.jax_internals import JaxprEqn, Literal, Var
from flax_extra.diagnosis._on_host import host_copy, run_equation, typed
from flax_extra.diagnosis._sources import is_transposed
from flax_extra.typing import PyTree

_Tags: TypeAlias = NDArray[np.int32]

# A tag is twice its cause's index, plus one once it has been through a backward pass. Where tags
# meet, the lowest rank wins, and then the earliest cause. Masks are negative, so those come last.
_RANK = 2**27
_NAN, _POSITIVE, _NEGATIVE, _DELIBERATE, _CONSTANT, _NONE = (rank * _RANK for rank in range(6))

_IDENTITIES = frozenset(
    {"sharding_constraint", "reshard", "device_put", "copy", "name", "optimization_barrier"}
    | {"stop_gradient"}
)
_SHAPINGS = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile"})
# These move elements. Their floating-point operands are the data, and any others are indices.
_MOVES = _SHAPINGS | frozenset(
    {"slice", "dynamic_slice", "dynamic_update_slice", "concatenate", "stack", "unstack", "split"}
    | {"pad", "gather", "scatter"}
)
_REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min", "reduce_prod"})
_ELEMENTWISE = frozenset(
    {"add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"}
    | {"pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log"}
    | {"log1p", "logistic", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh"}
    | {"tanh", "asinh", "acosh", "atanh", "erf", "erfc", "erf_inv", "lgamma", "digamma", "floor"}
    | {
        "ceil",
        "round",
        "real",
        "imag",
        "conj",
        "complex",
        "convert_element_type",
        "one_minus_square",
    }
)


class Cause(NamedTuple):
    """Where a non-finite value began: in an argument, or else in the last of `equations`.

    Attributes:
        value: The first such value.
        argument: The name of the argument that held it.
        equations: The equation that made it, after those that enclose it.
        iterations: The iteration of each loop around it, from 0.
        operands: What an elementwise operation made it from.
        dtype: The type of the array that held it.
        indices_from: The integer arguments that decided on it, as an index out of range does.
    """

    value: str
    argument: str | None = None
    equations: tuple[JaxprEqn, ...] = ()
    iterations: tuple[int, ...] = ()
    operands: tuple[str, ...] = ()
    dtype: str = ""
    indices_from: frozenset[str] = frozenset()


class Blame(NamedTuple):
    """A cause, and whether its effect came by way of a backward pass."""

    cause: Cause
    is_backward: bool


class _Value(NamedTuple):
    """An array, its tags unless all of it is finite, and the arguments that integers come from."""

    array: PyTree
    tags: _Tags | None = None
    sources: frozenset[str] = frozenset()

    def at(self, index: int) -> "_Value":
        tags = None if self.tags is None else np.asarray(self.tags[index])
        return _Value(self.array[index], _unless_empty(tags), self.sources)


class _Context(NamedTuple):
    equations: tuple[JaxprEqn, ...] = ()
    iterations: tuple[int, ...] = ()


class Evaluation:
    """Evaluates `jaxpr` for arguments on the host, given with their names."""

    def __init__(self, jaxpr: core.Jaxpr, arguments: Sequence[tuple[str, PyTree]]) -> None:
        self._causes: list[Cause] = []
        pairs = zip(arguments, core.opened(jaxpr).invars, strict=True)
        with np.errstate(all="ignore"):
            given = [self._argument(name, typed(array, var)) for (name, array), var in pairs]
            self._results = self._run(jaxpr, given, _Context())

    def blame(
        self, result: int, element: tuple[int, ...] = (), *, only_nan: bool = False
    ) -> Blame | None:
        """Says why a result, or one element of it, is not finite, unless it is."""
        tags = self._results[result].tags
        tag = _NONE if tags is None else int(tags[element].min())
        if tag >= (_POSITIVE if only_nan else _CONSTANT):
            return None
        index, is_backward = divmod(tag % _RANK, 2)
        return Blame(self._causes[index], bool(is_backward))

    def _argument(self, name: str, array: PyTree) -> _Value:
        if (is_bad := _non_finite(array)) is None:
            return _Value(array, None, frozenset() if _is_float(array) else frozenset({name}))
        tag = self._new_tag(Cause(_spelled(array[is_bad][0]), name, dtype=str(array.dtype)))
        return _Value(array, np.where(is_bad, tag + _ranks(array), _NONE).astype(np.int32))

    def _new_tag(self, cause: Cause) -> int:
        self._causes.append(cause)
        return 2 * (len(self._causes) - 1)

    def _run(self, jaxpr: core.Jaxpr, args: Sequence[_Value], context: _Context) -> list[_Value]:
        inner = core.opened(jaxpr)
        constants = zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True)
        values = {var: _constant(typed(host_copy(array), var)) for var, array in constants}
        values.update(zip(inner.invars, args, strict=True))
        last_reader = {v: eqn for eqn in inner.eqns for v in eqn.invars if isinstance(v, Var)}
        kept = {var for var in inner.outvars if isinstance(var, Var)}

        def read(atom: Var | Literal) -> _Value:
            return _constant(typed(atom.val, atom)) if isinstance(atom, Literal) else values[atom]

        for eqn in inner.eqns:
            if not eqn.outvars and eqn.primitive.name.startswith("debug"):
                continue
            inside = context._replace(equations=(*context.equations, eqn))
            results = self._equation(eqn, list(map(read, eqn.invars)), inside)
            values.update(zip(eqn.outvars, results, strict=True))
            for var in (*eqn.invars, *eqn.outvars):
                if isinstance(var, Var) and var not in kept and last_reader.get(var, eqn) is eqn:
                    values.pop(var, None)
        return list(map(read, inner.outvars))

    def _equation(self, eqn: JaxprEqn, operands: list[_Value], context: _Context) -> list[_Value]:
        name = eqn.primitive.name
        bodies = core.bodies(eqn)
        if name in _IDENTITIES:
            return operands
        if name == "scan":
            return self._scan(eqn, operands, context)
        if name == "while":
            return self._while(eqn, operands, context)
        if name == "cond":
            return self._run(bodies[int(operands[0].array)], operands[1:], context)
        if bodies or "call_jaxpr" in eqn.params:
            return self._run(bodies[0] if bodies else eqn.params["call_jaxpr"], operands, context)
        arrays = run_equation(eqn, [operand.array for operand in operands])
        return [self._tagged(eqn, operands, i, array, context) for i, array in enumerate(arrays)]

    def _scan(self, eqn: JaxprEqn, operands: list[_Value], context: _Context) -> list[_Value]:
        n_constants, n_carried = core.scan_counts(eqn)
        constants = operands[:n_constants]
        rest = operands[n_constants:]
        carry = rest[:n_carried]
        order = -1 if eqn.params["reverse"] else 1
        outputs: list[list[_Value]] = []
        for index in range(eqn.params["length"])[::order]:
            inside = context._replace(iterations=(*context.iterations, index))
            sliced = [operand.at(index) for operand in rest[n_carried:]]
            results = self._run(core.bodies(eqn)[0], [*constants, *carry, *sliced], inside)
            carry = results[:n_carried]
            outputs.append(results[n_carried:])
        if not outputs:
            types = map(core.type_of, eqn.outvars[n_carried:])
            return [*carry, *(_Value(np.zeros(kind.shape, kind.dtype)) for kind in types)]
        return [*carry, *map(_stacked, zip(*outputs[::order], strict=True))]

    def _while(self, eqn: JaxprEqn, operands: list[_Value], context: _Context) -> list[_Value]:
        test, body = core.bodies(eqn)
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]
        carry = operands[second:]
        index = 0
        while (active := self._run(test, [*operands[:first], *carry], context)[0].array).any():
            inside = context._replace(iterations=(*context.iterations, index))
            stepped = self._run(body, [*operands[first:second], *carry], inside)
            # Under vmap each element has its own condition, and waits once that is false.
            carry = list(map(functools.partial(_where, active), stepped, carry))
            index += 1
        return carry

    def _tagged(
        self, eqn: JaxprEqn, operands: list[_Value], which: int, array: PyTree, context: _Context
    ) -> _Value:
        """Returns one result of an operation, with tags that are inherited or new."""
        name = eqn.primitive.name
        sources = frozenset[str]().union(*(operand.sources for operand in operands))
        if (is_bad := _non_finite(array)) is None:
            return _Value(array, None, frozenset() if _is_float(array) else sources)
        tags = np.where(is_bad, _inherited(eqn, operands, which, array), _NONE)
        is_constant = tags == _CONSTANT
        if (name in _SHAPINGS or name == "convert_element_type") and is_constant[is_bad].all():
            return _Value(array, tags)  # It gets its cause where it is used.
        # An infinity that the program spells out is no fault, until it turns into NaN.
        is_new = is_bad & ((tags == _NONE) | ((tags >= _DELIBERATE) & np.isnan(array)))
        for chosen, rank in (is_new, _NAN), (is_constant & ~is_new, _DELIBERATE):
            if chosen.any():
                at = np.unravel_index(chosen.argmax(), chosen.shape)
                seen = (
                    [np.broadcast_to(x.array, array.shape)[at] for x in operands]
                    if (name in _ELEMENTWISE)
                    else []
                )
                cause = Cause(
                    _spelled(array[at]),
                    None,
                    *context,
                    tuple(map(_spelled, seen)),
                    str(array.dtype),
                    sources if name in ("gather", "select_n") and not rank else frozenset(),
                )
                tags = np.where(chosen, self._new_tag(cause) + rank, tags)
        tags = np.where(tags < _DELIBERATE, tags % _RANK + _ranks(array), tags)
        if any(map(is_transposed, context.equations)):
            tags = np.where(is_bad, tags | 1, tags)
        return _Value(array, tags.astype(np.int32))


def _inherited(eqn: JaxprEqn, operands: list[_Value], which: int, result: PyTree) -> _Tags:
    """Returns, for each element of a result, the foremost tag among what it was computed from."""
    name = eqn.primitive.name
    found = [operand.tags for operand in operands if operand.tags is not None]
    if not found:
        return np.array(_NONE, np.int32)
    tags: PyTree = min(some.min() for some in found)
    if name in _ELEMENTWISE:
        tags = functools.reduce(np.minimum, found)
    elif name == "select_n":
        tags = _NONE
        for index, case in enumerate(operands[1:]):
            tags = np.where(operands[0].array == index, _tags_of(case), tags)
    elif name in _REDUCTIONS:
        tags = found[0].min(tuple(eqn.params["axes"]))
    elif name == "dot_general":
        tags = _through_product(eqn, *map(_tags_of, operands))
    elif name in _MOVES:
        is_alike = all(((some == tags) | (some == _NONE)).all() for some in found)
        if name == "gather" or not is_alike:
            moved = [_tags_of(x) if _is_float(x.array) else x.array for x in operands]
            changes = {"fill_value": _NONE} if name == "gather" else {}
            tags = run_equation(eqn, moved, **changes)[which]
    return np.broadcast_to(tags, result.shape).astype(np.int32)


def _through_product(eqn: JaxprEqn, left: _Tags, right: _Tags) -> _Tags:
    summed, batched = eqn.params["dimension_numbers"]

    def least(tags: _Tags, side: int) -> _Tags:
        rest = [axis for axis in range(tags.ndim) if axis not in (*summed[side], *batched[side])]
        ordered = tags.transpose(*batched[side], *rest, *summed[side])
        return np.asarray(ordered.min(tuple(range(-len(summed[side]), 0)), initial=_NONE))

    rows = least(left, 0)
    columns = least(right, 1)
    n_batched = len(batched[0])
    return np.minimum(
        rows.reshape(rows.shape + (1,) * (columns.ndim - n_batched)),
        np.expand_dims(columns, tuple(range(n_batched, rows.ndim))),
    )


def _constant(array: PyTree) -> _Value:
    is_bad = _non_finite(array)
    return _Value(array, None if is_bad is None else np.where(is_bad, _CONSTANT, np.int32(_NONE)))


def _stacked(values: Sequence[_Value]) -> _Value:
    arrays = [value.array for value in values]
    array = jnp.stack(arrays) if isinstance(arrays[0], jax.Array) else np.stack(arrays)
    has_tags = any(value.tags is not None for value in values)
    return _Value(
        array, np.stack([*map(_tags_of, values)]) if has_tags else None, values[0].sources
    )


def _where(mask: NDArray[np.bool_], new: _Value, old: _Value) -> _Value:
    if mask.all():
        return new
    mask = mask.reshape(mask.shape + (1,) * (new.array.ndim - mask.ndim))
    tags = _unless_empty(np.where(mask, _tags_of(new), _tags_of(old)))
    return _Value(host_copy(jnp.where(mask, new.array, old.array)), tags, new.sources)


def _tags_of(value: _Value) -> _Tags:
    return np.full(value.array.shape, _NONE, np.int32) if value.tags is None else value.tags


def _unless_empty(tags: _Tags | None) -> _Tags | None:
    return None if tags is None or (tags == _NONE).all() else tags


def _ranks(array: PyTree) -> _Tags:
    return np.where(np.isnan(array), _NAN, np.where(array.real > 0, _POSITIVE, _NEGATIVE))


def _is_float(array: PyTree) -> bool:
    return isinstance(array, np.ndarray | np.generic) and jnp.issubdtype(array.dtype, jnp.inexact)


def _non_finite(array: PyTree) -> NDArray[np.bool_] | None:
    """Returns which elements are not finite, unless all are."""
    if not _is_float(array) or (is_finite := np.isfinite(array)).all():
        return None
    return np.asarray(~is_finite)


def _spelled(number: np.generic | NDArray[np.generic]) -> str:
    return f"{number.item():.4g}".replace("nan", "NaN")
