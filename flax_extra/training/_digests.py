"""Hashes what the parts of a trace compute, whatever their names, their order and their devices."""

import contextlib
import enum
import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from flax_extra._internal import jaxpr as jaxprs
from flax_extra._internal.jax_internals import JaxprEqn, Literal, Var

_CALLS = frozenset({"jit", "closed_call", "remat2", *jaxprs.CUSTOM_DERIVATIVES})
_IDENTITIES = frozenset({"name", "sharding_constraint", "reshard", "device_put", "pvary"})
# A larger constant, such as a teacher's weights, counts by its shape alone.
_MAX_HASHED_BYTES = 2**16

PartOf = Callable[[JaxprEqn], str | None]
"""Names the part that an equation begins. With None it is in the part around it."""


class _Value(NamedTuple):
    """The part that computes a value, or None for a constant, and a hash of how it does."""

    part: str | None
    digest: str


def digests(jaxpr: jaxprs.Jaxpr, part_of: PartOf, *, with_rest: bool = False) -> dict[str, str]:
    """Returns a hash for each part, and with `with_rest` one of the other equations under "".

    A part knows only the types of what it takes from another, so a change shows in one part alone.
    """
    found: dict[str, list[str]] = defaultdict(list)

    def walk(body: jaxprs.Jaxpr, arguments: Sequence[_Value], outer: str) -> list[_Value]:
        inner = jaxprs.opened(body)
        values = {var: _Value("", _type(var)) for var in [*inner.constvars, *inner.invars]}
        values.update(
            zip(inner.constvars, map(_constant, getattr(body, "consts", ())), strict=False)
        )
        # Any operand that a body does not take, such as the index of a branch, comes first.
        values.update(zip(reversed(inner.invars), reversed(arguments), strict=False))

        def read(atom: Var | Literal) -> _Value:
            return _constant(atom.val) if isinstance(atom, Literal) else values[atom]

        for eqn in inner.eqns:
            results = results_of(eqn, list(map(read, eqn.invars)), part_of(eqn) or outer)
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, inner.outvars))

    def results_of(eqn: JaxprEqn, operands: list[_Value], part: str) -> list[_Value]:
        name = eqn.primitive.name
        if name in _IDENTITIES:
            return operands
        returned = [value for body in _bodies(eqn) for value in walk(body, operands, part)]
        if name in _CALLS:
            return returned
        if not (part or with_rest):
            return [_Value("", "")] * len(eqn.outvars)
        types = [_type(atom) for atom in eqn.invars] + [""] * len(returned)
        taken = [
            value.digest if value.part in (part, None) else f"{value.part} {kind}"
            for value, kind in zip(operands + returned, types, strict=True)
        ]
        options = sorted((key, repr(x)) for key, x in eqn.params.items() if _is_plain(x))
        results = [
            digest_of_values((name, options, taken, i, _type(v))) for i, v in enumerate(eqn.outvars)
        ]
        found[part] += results
        return [_Value(part, result) for result in results]

    walk(jaxpr, [], "")
    return {part: digest_of_values(sorted(results)) for part, results in found.items()}


def digest_of_values(value: object) -> str:
    """Hashes plain values, alike in every process."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _bodies(eqn: JaxprEqn) -> list[jaxprs.Jaxpr]:
    return jaxprs.bodies(eqn) or [x for x in eqn.params.values() if hasattr(x, "eqns")]


def _type(atom: Var | Literal) -> str:
    kind = jaxprs.type_of(atom)
    return f"{getattr(kind, 'dtype', '')}{getattr(kind, 'shape', '')}"


def _constant(value: object) -> _Value:
    content = b""
    is_here = not isinstance(value, jax.Array) or value.is_fully_addressable
    if is_here and getattr(value, "nbytes", 0) <= _MAX_HASHED_BYTES:
        with contextlib.suppress(TypeError):  # A random key has no form in NumPy.
            array = np.asarray(value)
            content = b"" if array.dtype == object else array.tobytes()
    return _Value(None, digest_of_values((getattr(value, "shape", ()), content)))


def _is_plain(option: object) -> bool:
    """Whether its `repr` is the same in every process, unlike a function's or a sharding's."""
    if isinstance(option, tuple):
        return all(item is None or _is_plain(item) for item in option)
    return isinstance(option, int | float | str | np.dtype | np.generic | enum.Enum)
