"""When a tuned path is taken, and how it stays visible to SINGD and to autocast."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flax_extra._internal.jaxpr import transparent

ArrayFunction = Callable[..., jax.Array]


def on_cpu() -> bool:
    """Whether JAX computes on a CPU, the only platform that the paths were tuned for."""
    return jax.default_backend() == "cpu"


def all_float32(tree: Any) -> bool:
    """Whether every array is float32: the only type that the paths were tuned for."""
    return all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(tree))


def with_rules(
    plain: ArrayFunction, forward: Callable[..., Any], backward: Callable[..., Any]
) -> ArrayFunction:
    """Returns `plain` with `jax.custom_vjp` rules that are only a quicker way to its gradient.

    SINGD and autocast look for ordinary uses of the parameters, so they get `plain` instead.
    """
    function = jax.custom_vjp(transparent(plain))
    function.defvjp(forward, backward)
    return function
