"""Autocast's rules: which products are cast to the compute dtype, and how."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from flax_extra._internal import jaxpr as core
from flax_extra._internal.jax_internals import JaxprEqn, Var, transform_name_stack
from flax_extra.precision._activations import evaluate_saving_products
from flax_extra.precision._fused_attention import fused_attention_in
from flax_extra.typing import PyTree

_T = TypeVar("_T")
_DType: TypeAlias = np.dtype[np.generic]

# In an equation's name stack, says that an inner autocast has already chosen its dtype.
_DECIDED = "autocast"
_DEFAULT_PRECISIONS = (None, (lax.Precision.DEFAULT, lax.Precision.DEFAULT))
# These move the values of their first operand without changing any, whatever their dtype.
_MOVES = frozenset(
    {"transpose", "reshape", "squeeze", "broadcast_in_dim", "slice", "rev", "copy", "name"}
    | {"sharding_constraint", "reshard", "pvary"}
)

# The caller's `jax_default_matmul_precision`, while a model is traced without it. Unlike a context
# variable, this is part of the key of JAX's tracing caches.
_hidden_precision = jax.make_user_context(None)


def call(dtype: _DType, fn: Callable[..., _T], /, *args: object, **kwargs: object) -> _T:
    """Calls `fn` with its products in `dtype`. Every other value keeps the dtype that it had."""
    if dtype == jnp.float32 and not jax.enable_x64.value:
        # Nothing needs casting down. Left untraced, a block can create and update Flax variables.
        with (
            fused_attention_in(dtype),
            jax.default_matmul_precision(_default_precision()),
            transform_name_stack(_DECIDED),
        ):
            return fn(*args, **kwargs)
    return _rewritten(dtype, lambda: fn(*args, **kwargs))


def call_saving_products(dtype: _DType, fn: Callable[[], _T]) -> _T:
    """As `call`. In half precision, a backward pass saves little but the products' arrays."""
    if dtype.itemsize > 2:
        return call(dtype, fn)
    jaxpr, rebuild = core.trace(lambda: call(dtype, fn))
    result: _T = rebuild(evaluate_saving_products(jaxpr))
    return result


def _rewritten(dtype: _DType, fn: Callable[[], _T], *, is_tangent: bool = False) -> _T:
    # A global default would make every product look as if it had been given a `precision`.
    with (
        fused_attention_in(dtype),
        _hidden_precision(_default_precision()),
        jax.default_matmul_precision(None),
    ):
        jaxpr, rebuild = core.trace(fn)
    result: _T = rebuild(_evaluate(dtype, jaxpr, is_tangent=is_tangent))
    return result


def _evaluate(
    dtype: _DType, jaxpr: core.Jaxpr, *args: jax.Array, is_tangent: bool = False
) -> list[jax.Array]:
    needless = set(_needless_upcasts(dtype, jaxpr))

    def choose(eqn: JaxprEqn) -> core.Rule | None:
        name = eqn.primitive.name
        if _is_decided(eqn):
            return core.bind
        if name in core.PRODUCTS:
            return functools.partial(_product, dtype, is_tangent=is_tangent)
        if needless.intersection(eqn.outvars):
            return functools.partial(core.bind, new_dtype=dtype, weak_type=False)
        if name == "shard_map" and core.holds_product(eqn):
            return functools.partial(_shard_map, dtype)
        if core.is_opaque(eqn) and core.holds_product(eqn):
            rule = _custom_jvp if name == "custom_jvp_call" else _custom_vjp
            return functools.partial(rule, dtype)
        return None

    return core.evaluate(jaxpr, args, core.rules_for(jaxpr, choose))


def _is_cast(eqn: JaxprEqn) -> bool:
    """Whether the equation is a product whose operands go to the compute dtype."""
    if eqn.primitive.name not in core.PRODUCTS:
        return False
    operands = [core.type_of(atom).dtype for atom in eqn.invars[:2]]
    return (
        jnp.issubdtype(core.type_of(eqn.outvars[0]).dtype, jnp.floating)
        # A product of integers or of float8 values is the model's own quantisation.
        and any(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1 for dtype in operands)
        and eqn.params["precision"] in _DEFAULT_PRECISIONS
        # An outer product gains no speed, and often holds positions, which need every bit.
        and _n_terms(eqn) > 1
        # JAX can differentiate only a plain matrix product whose result is wider than its operands.
        and (eqn.primitive.name == "dot_general" or not _names_result_type(eqn))
    )


def _is_decided(eqn: JaxprEqn) -> bool:
    # The mark is a transformation in the name stack, which tells it from a module of the same name.
    return core.is_under(eqn, _DECIDED)


def _n_terms(eqn: JaxprEqn) -> int:
    """How many terms a product adds up for each element of its result."""
    left, right = (core.type_of(atom).shape for atom in eqn.invars[:2])
    if eqn.primitive.name == "conv_general_dilated":
        return math.prod(right[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:])
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
    else:
        (contracted, _), _ = eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return math.prod(left[axis] for axis in contracted)


def _names_result_type(eqn: JaxprEqn) -> bool:
    """Whether the product has a `preferred_element_type`, which its result must then keep.

    `jax.numpy` always fills one in, and a jaxpr does not tell that from one the model asked for.
    """
    return eqn.params["preferred_element_type"] is not None


def _product(
    dtype: _DType, eqn: JaxprEqn, *operands: jax.Array, is_tangent: bool
) -> Sequence[jax.Array]:
    # The model was traced without the global default, so it is put back here.
    precision = eqn.params["precision"] or _global_precision()

    def multiply(left: jax.Array, right: jax.Array, result_type: _DType | None) -> jax.Array:
        options = {"precision": precision, "preferred_element_type": result_type}
        with transform_name_stack(_DECIDED):
            return core.bind(eqn, left, right, *operands[2:], **options)[0]

    if not _is_cast(eqn):
        return [multiply(operands[0], operands[1], eqn.params["preferred_element_type"])]
    left, right = (jnp.asarray(operand).astype(dtype) for operand in operands[:2])
    original = core.type_of(eqn.outvars[0]).dtype
    wide = jnp.promote_types(original, dtype)
    # Transposed, a tangent's wide result would be a wide operand of the backward pass.
    if wide != dtype and _names_result_type(eqn) and not is_tangent:
        return [_with_wide_result(multiply, wide, left, right).astype(original)]
    return [multiply(left, right, dtype).astype(original)]


def _default_precision() -> str | None:
    """The value of `jax_default_matmul_precision`, also while `call` hides it."""
    precision: str | None = jax.default_matmul_precision.value or _hidden_precision.value
    return precision


def _global_precision() -> object:
    """`jax_default_matmul_precision`, in the form that a product's equation holds it."""
    precision = _default_precision()
    if precision is None:
        return None
    vector = jax.ShapeDtypeStruct((2,), jnp.float32)
    [eqn] = jax.make_jaxpr(functools.partial(lax.dot, precision=precision))(vector, vector).eqns
    return eqn.params["precision"]


def _with_wide_result(
    multiply: Callable[[jax.Array, jax.Array, _DType], jax.Array],
    wide: _DType,
    left: jax.Array,
    right: jax.Array,
) -> jax.Array:
    """A product with a `wide` result, whose backward pass still multiplies in half precision."""

    @jax.custom_jvp
    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        # The mark goes on a constant, since JAX could not transpose a marked result.
        core.transparent(jnp.zeros)(())
        return multiply(a, b, wide)

    def jvp(
        primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        (a, b) = primals
        (a_dot, b_dot) = tangents
        terms = [
            multiply(x, y, a.dtype).astype(wide)
            for x, y in ((a_dot, b), (a, b_dot))
            if not isinstance(x, SymbolicZero) and not isinstance(y, SymbolicZero)
        ]
        return multiply(a, b, wide), functools.reduce(jnp.add, terms)

    product.defjvp(jvp, symbolic_zeros=True)
    # Marked as a whole, so that an outer autocast keeps the rule.
    with transform_name_stack(_DECIDED):
        return product(left, right)


def _needless_upcasts(dtype: _DType, jaxpr: core.Jaxpr) -> Iterator[Var]:
    """Finds the float32 copies of small dtypes that only a product reads, and casts back down.

    Flax promotes a bfloat16 or int8 kernel to its input's dtype ahead of each product.
    """
    inner = core.opened(jaxpr)
    atoms = [*inner.outvars, *(atom for eqn in inner.eqns for atom in eqn.invars)]
    n_reads = collections.Counter(atom for atom in atoms if isinstance(atom, Var))
    only_cast: set[Var] = set()
    for eqn in reversed(inner.eqns):
        name = eqn.primitive.name
        operands = []
        if _is_decided(eqn):
            continue
        if _is_cast(eqn):
            operands = eqn.invars[:2]
        elif name in _MOVES and eqn.outvars[0] in only_cast:
            operands = eqn.invars[:1]
        elif name == "convert_element_type" and eqn.outvars[0] in only_cast:
            source, copy = (core.type_of(atom).dtype for atom in (*eqn.invars, *eqn.outvars))
            if source.itemsize <= 2 < copy.itemsize and jnp.issubdtype(copy, jnp.floating):
                yield eqn.outvars[0]
        only_cast.update(atom for atom in operands if isinstance(atom, Var) and n_reads[atom] == 1)
        for body in core.bodies(eqn):
            yield from _needless_upcasts(dtype, body)


def _shard_map(dtype: _DType, eqn: JaxprEqn, *operands: jax.Array) -> Sequence[jax.Array]:
    params = eqn.params
    options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}

    def body(*shards: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(_evaluate(dtype, params["jaxpr"], *shards))

    return jax.shard_map(body, axis_names=params["newly_manual_axes"], **options)(*operands)


def _primal(dtype: _DType, eqn: JaxprEqn) -> Callable[..., list[jax.Array]]:
    return lambda *args: _evaluate(dtype, core.bodies(eqn)[0], *args)


def _custom_jvp(dtype: _DType, eqn: JaxprEqn, *operands: jax.Array) -> Sequence[jax.Array]:
    """Casts the products of a function and of its derivative rule, so that the rule is kept."""

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[PyTree, PyTree]:
        results, linear = call(dtype, jax.linearize, functools.partial(core.bind, eqn), *primals)
        return results, _rewritten(dtype, lambda: linear(*tangents), is_tangent=True)

    function = jax.custom_jvp(_primal(dtype, eqn))
    function.defjvp(jvp)
    return function(*operands)


def _custom_vjp(dtype: _DType, eqn: JaxprEqn, *operands: jax.Array) -> Sequence[jax.Array]:
    function = jax.custom_vjp(_primal(dtype, eqn))
    function.defvjp(
        lambda *args: call(dtype, jax.vjp, functools.partial(core.bind, eqn), *args),
        lambda pull_back, cotangents: call(dtype, pull_back, cotangents),
    )
    return function(*operands)
