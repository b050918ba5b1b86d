"""Keeps half-precision parameters in float32 while they train.

bfloat16 has eight bits of precision, so it would round away an update below 0.4% of its weight.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from flax_extra._internal.trees import by_name, with_leaves
from flax_extra.typing import Params, PyTree

_HALF_TYPES = (jnp.bfloat16, jnp.float16)


class MasterWeights:
    """Widens a task's parameters, and narrows them again for a model that takes no other type."""

    def __init__(self) -> None:
        self._narrow_types: dict[str, jnp.dtype] = {}

    def widened(self, params: Params, run_model: Callable[[Params], object]) -> Params:
        """Returns `params` with none in half precision."""
        named = by_name(params)
        half = {path: x for path, x in named.items() if jnp.result_type(x) in _HALF_TYPES}
        if not half:
            return params
        masters = with_leaves(params, {path: x.astype(jnp.float32) for path, x in half.items()})
        # `lax.conv` and the carry of a scan, for example, do not promote types.
        if not _has_fitting_types(run_model, masters) and _has_fitting_types(run_model, params):
            self._narrow_types = {path: leaf.dtype for path, leaf in half.items()}
        return masters

    def for_model(self, masters: Params) -> Params:
        """Returns the parameters in the types that the model takes."""
        if not self._narrow_types:
            return masters
        named = by_name(masters)
        narrow = {path: named[path].astype(dtype) for path, dtype in self._narrow_types.items()}
        return with_leaves(masters, narrow)


def narrowed(param: PyTree, declared: PyTree) -> PyTree:
    """Returns a parameter with each leaf in its `declared` type, where that is half precision."""
    leaves, structure = jax.tree.flatten(param)
    for index, like in enumerate(jax.tree.leaves(declared)):
        if like.dtype in _HALF_TYPES:
            leaves[index] = leaves[index].astype(like.dtype)
    return jax.tree.unflatten(structure, leaves)


def _has_fitting_types(run_model: Callable[[Params], object], params: Params) -> bool:
    try:
        jax.eval_shape(run_model, params)
    except (TypeError, ValueError):  # Under an objective, `apply` may take other arguments too.
        return False
    return True
