"""The types to compute in and to keep weights in."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from flax_extra._internal.checks import floating_dtype
from flax_extra.precision import _autocast as autocast
from flax_extra.precision._fused_attention import fused_attention_in

P = ParamSpec("P")
T = TypeVar("T")


def cast(tree: T, dtype: DTypeLike) -> T:
    """Returns `tree` with its floating-point leaves in `dtype`.

    Integers, booleans and random keys are left alone: 257 would become 256 in bfloat16.

    Examples:
        >>> batch = cast({"x": jnp.ones(2), "y": jnp.arange(2)}, "bfloat16")
        >>> batch["x"].dtype.name, batch["y"].dtype.name
        ('bfloat16', 'int32')
    """
    target = floating_dtype("dtype", dtype)

    def cast_leaf(leaf: object) -> object:
        if isinstance(leaf, jax.Array | np.ndarray | np.generic):
            return leaf.astype(target) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf
        return jnp.asarray(leaf, target) if isinstance(leaf, float) else leaf

    result: T = jax.tree.map(cast_leaf, tree)
    return result


@dataclass(frozen=True)
class Policy:
    """Which type to multiply matrices in, and which to keep everything else in.

    Attributes:
        compute_dtype: The type of matrix products and convolutions, or its name.
        master_dtype: The type of the weights, and of what a model returns.

    Examples:
        >>> def apply(weights, x):
        ...     return x @ weights
        >>> y = Policy("bfloat16").autocast(apply)(jnp.ones((2, 1)), jnp.array([[257.0, 0.0]]))
        >>> y.dtype.name, y.item()
        ('float32', 256.0)
    """

    compute_dtype: DTypeLike
    master_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        for name in ("compute_dtype", "master_dtype"):
            object.__setattr__(self, name, floating_dtype(name, getattr(self, name)))

    def to_compute(self, tree: T) -> T:
        """Returns `tree` with its floating-point leaves in `compute_dtype`."""
        return cast(tree, self.compute_dtype)

    def to_master(self, tree: T) -> T:
        """Returns `tree` with its floating-point leaves in `master_dtype`."""
        return cast(tree, self.master_dtype)

    def autocast(self, apply: Callable[P, T]) -> Callable[P, T]:
        """Returns `apply` with its matrix products and convolutions in `compute_dtype`.

        Call it with the master weights. Each product's operands are cast as they enter it and
        its result is cast back, so normalisation, softmax, recurrent state and batch statistics
        keep their precision. Floating-point results are in `master_dtype`.

        A product is left as it is if it sums nothing (an outer product), if it was given a
        `precision` above the default, or if it is inside another policy's `autocast`. One that
        has a `preferred_element_type`, as every product of `jax.numpy` does, gives its result in
        that type, unrounded. The backward pass computes the float32 operations again, in place of
        saving their activations.

        Args:
            apply: Any function that JAX can trace, such as a model's `apply`.
        """
        dtype = jnp.dtype(self.compute_dtype)

        @functools.wraps(apply)
        def mixed(*args: P.args, **kwargs: P.kwargs) -> T:
            results = autocast.call_saving_products(dtype, lambda: apply(*args, **kwargs))
            return self.to_master(results)

        return mixed


def as_policy(precision: Policy | DTypeLike | None) -> Policy | None:
    """Reads a `precision=` argument."""
    if precision is None or isinstance(precision, Policy):
        return precision
    dtype = floating_dtype("precision", precision)
    return Policy(dtype, dtype if dtype.itemsize > 4 else jnp.float32)


def allowing_fused_attention(policy: Policy | None) -> contextlib.AbstractContextManager[None]:
    """The context for what runs a model outside `autocast`, as `init` does.

    cuDNN's attention refuses float32, so it gets the compute dtype there too.
    """
    if policy is None:
        return contextlib.nullcontext()
    return fused_attention_in(jnp.dtype(policy.compute_dtype))
