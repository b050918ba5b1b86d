"""Runs single equations of a jaxpr on arrays that are kept on the host."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal import jaxpr as core
from flax_extra._internal.jax_internals import JaxprEqn, Literal, Var
from flax_extra._internal.trees import to_host
from flax_extra.typing import PyTree


def host_copy(array: PyTree) -> PyTree:
    """Copies an array out of the devices of all processes. A random key stays a JAX array."""
    if not isinstance(array, jax.Array):
        return array
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        bits = host_copy(jax.random.key_data(array))
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(array))
    return to_host(array).copy()


def run_equation(eqn: JaxprEqn, arrays: list[PyTree], **changes: object) -> list[PyTree]:
    """Runs an equation, with `changes` to its parameters, and returns its results on the host."""
    is_numpy = all(isinstance(array, np.ndarray | np.generic) for array in arrays)
    if is_numpy and (moved := _with_numpy(eqn, arrays)) is not None:
        return [np.asarray(moved)]
    bind = functools.partial(core.bind, eqn, **changes)
    with eqn.ctx.manager:
        is_whole_program = eqn.primitive.name == "shard_map"
        return list(map(host_copy, (jax.jit(bind) if is_whole_program else bind)(*arrays)))


def _with_numpy(eqn: JaxprEqn, arrays: list[PyTree]) -> PyTree:
    """Saves a compilation for the commonest operations that do no arithmetic, or gives `None`."""
    params = eqn.params
    shape = getattr(core.type_of(eqn.outvars[0]), "shape", ()) if eqn.outvars else ()
    match eqn.primitive.name:
        case "broadcast_in_dim" if len(arrays) == 1:
            new = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
            return np.broadcast_to(np.expand_dims(arrays[0], new), shape)
        case "reshape" | "squeeze" if eqn.primitive.name == "squeeze" or not params["dimensions"]:
            return arrays[0].reshape(shape)
        case "transpose":
            return arrays[0].transpose(params["permutation"])
        case "concatenate":
            return np.concatenate(arrays, params["dimension"])
        case "select_n" if len(arrays) == 3:
            return np.where(arrays[0], arrays[2], arrays[1])
        case "is_finite":
            return np.isfinite(arrays[0])
    return None


def typed(array: PyTree, atom: Var | Literal) -> PyTree:
    """Returns `array` in the type that the jaxpr gives `atom`."""
    dtype = core.type_of(atom).dtype
    return array if jnp.issubdtype(dtype, jax.dtypes.extended) else np.asarray(array, dtype)
