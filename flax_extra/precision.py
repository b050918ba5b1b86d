"""Mixed precision: matrix products in a narrow type, and everything else in a wide one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from flax_extra._internal.checks import floating_dtype
from flax_extra._internal.jaxpr import core as _jaxpr

__all__ = ["Policy", "cast"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


def cast(tree: _T, dtype: DTypeLike) -> _T:
    """Returns `tree` with its floating-point leaves in `dtype`.

    Integers, booleans and random keys are left alone: 257 would become 256 in bfloat16.

    >>> batch = cast({"x": jnp.ones(2), "y": jnp.arange(2)}, "bfloat16")
    >>> batch["x"].dtype.name, batch["y"].dtype.name
    ('bfloat16', 'int32')
    """
    target = floating_dtype("dtype", dtype)

    def cast_leaf(leaf: Any) -> Any:
        if not _is_floating(leaf):
            return leaf
        return leaf.astype(target) if hasattr(leaf, "astype") else jnp.asarray(leaf, target)

    result: _T = jax.tree.map(cast_leaf, tree)
    return result


@dataclass(frozen=True)
class Policy:
    """Which type to multiply matrices in, and which to keep everything else in.

    Attributes:
        compute_dtype: The type of matrix products and convolutions, or its name.
        master_dtype: The type of the weights, and of what a model returns.

    >>> def apply(weights, x):
    ...     return x @ weights
    >>> y = Policy("bfloat16").autocast(apply)(jnp.ones((1, 1)), jnp.array([[257.0]]))
    >>> y.dtype.name, y.item()
    ('float32', 256.0)
    """

    compute_dtype: DTypeLike
    master_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        for name in ("compute_dtype", "master_dtype"):
            object.__setattr__(self, name, floating_dtype(name, getattr(self, name)))

    def to_compute(self, tree: _T) -> _T:
        """Returns `tree` with its floating-point leaves in `compute_dtype`."""
        return cast(tree, self.compute_dtype)

    def to_master(self, tree: _T) -> _T:
        """Returns `tree` with its floating-point leaves in `master_dtype`."""
        return cast(tree, self.master_dtype)

    def autocast(self, apply: Callable[_P, _T]) -> Callable[_P, _T]:
        """Returns `apply` with every matrix product and convolution in `compute_dtype`.

        Call it with the master weights. Each product's operands are narrowed as they enter it
        and its result is widened again, so normalisation, softmax, recurrent state and batch
        statistics keep their precision. Floating-point results are in `master_dtype`.

        Args:
            apply: Any function that JAX can trace, such as a model's `apply`.
        """

        @functools.wraps(apply)
        def mixed(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            return self.to_master(_narrowed(self.compute_dtype, apply, *args, **kwargs))

        return mixed


def as_policy(precision: Policy | DTypeLike | None) -> Policy | None:
    """Reads a `precision=` argument."""
    if precision is None or isinstance(precision, Policy):
        return precision
    dtype = floating_dtype("precision", precision)
    return Policy(dtype, dtype if dtype.itemsize > 4 else jnp.float32)


def _is_floating(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.floating)
    return isinstance(leaf, float)


def _narrowed(dtype: DTypeLike, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    """Calls `fn` with its products in `dtype`. Every other value keeps the type that it had."""

    def choose(eqn: JaxprEqn) -> _jaxpr.Rule | None:
        if eqn.primitive.name in _jaxpr.PRODUCTS:
            return functools.partial(_product, dtype)
        if _jaxpr.is_opaque(eqn) and _jaxpr.holds_product(eqn):
            forward_mode = eqn.primitive.name == "custom_jvp_call"
            return functools.partial(_custom_jvp if forward_mode else _custom_vjp, dtype)
        return None

    return _jaxpr.rewrite(lambda: fn(*args, **kwargs), choose)


def _product(dtype: DTypeLike, eqn: JaxprEqn, *operands: Any) -> Sequence[Any]:
    wide = _jaxpr.type_of(eqn.outvars[0]).dtype
    if not jnp.issubdtype(wide, jnp.floating):
        return _jaxpr.bind(eqn, *operands)
    narrow = [jnp.asarray(operand).astype(dtype) for operand in operands[:2]]
    [result] = _jaxpr.bind(eqn, *narrow, *operands[2:], preferred_element_type=dtype)
    return [result.astype(wide)]


def _primal(dtype: DTypeLike, eqn: JaxprEqn) -> Callable[..., list[Any]]:
    return lambda *args: _narrowed(dtype, _jaxpr.evaluate, _jaxpr.bodies(eqn)[0], args, {})


def _custom_jvp(dtype: DTypeLike, eqn: JaxprEqn, *operands: Any) -> Sequence[Any]:
    """Narrows a function and its derivative rule alike, so that the rule is not lost."""
    call = jax.custom_jvp(_primal(dtype, eqn))
    call.defjvp(functools.partial(_narrowed, dtype, jax.jvp, functools.partial(_jaxpr.bind, eqn)))
    return call(*operands)


def _custom_vjp(dtype: DTypeLike, eqn: JaxprEqn, *operands: Any) -> Sequence[Any]:
    call = jax.custom_vjp(_primal(dtype, eqn))
    call.defvjp(
        lambda *args: _narrowed(dtype, jax.vjp, functools.partial(_jaxpr.bind, eqn), *args),
        lambda pull_back, cotangents: _narrowed(dtype, pull_back, cotangents),
    )
    return call(*operands)
