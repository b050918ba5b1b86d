"""Finds the weights that an optimizer's state says to evaluate, and tells edited ones from them.

States are recognised by their class's name, which a stored checkpoint keeps without the class.
"""

import contextlib
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

from flax_extra._internal.trees import by_name, with_leaves
from flax_extra.typing import Params, PyTree

STATISTICS = "batch_stats"
"""The collection of which a moving average has a version of its own."""

_AVERAGE = "AverageWeightsState"
_SCHEDULE_FREE = "ScheduleFreeState"


def has_eval_weights(optimizer_state: optax.OptState) -> bool:
    """Whether the optimizer evaluates other weights than it trains."""
    return bool(_states(optimizer_state))


def evaluation_params(optimizer_state: optax.OptState, params: Params, trainable: Params) -> Params:
    """Returns `params`, with each leaf that the optimizer evaluates elsewhere replaced."""
    trained = by_name(trainable)
    found: dict[str, jax.Array] = {}
    with _outside_any_mesh():
        for state in _states(optimizer_state):
            if type(state).__name__ == _AVERAGE:
                found |= _by_parameter(state.average, trained)
            else:
                z = _by_parameter(state.z, trained)
                own = {name: trained[name] for name in z}
                found |= optax.contrib.schedule_free_eval_params(state._replace(z=z), own)
        for name, leaf in found.items():
            dtype = jnp.result_type(trained[name])
            if jnp.result_type(leaf) != dtype:
                found[name] = leaf.astype(dtype)
    return with_leaves(params, found)


def average_state(optimizer_state: optax.OptState) -> PyTree:
    """Returns the state of `average_weights`, or `None` if there is none."""
    averages = [state for state in _states(optimizer_state) if type(state).__name__ == _AVERAGE]
    return averages[0] if averages else None


def statistics_of_average(optimizer_state: optax.OptState) -> PyTree:
    """Returns the batch statistics that fit a moving average, or `None` if there are none."""
    # A state of format 2 has no such field.
    return getattr(average_state(optimizer_state), "statistics", None)


def with_statistics(optimizer_state: optax.OptState, statistics: PyTree) -> optax.OptState:
    """Returns the state with these batch statistics for its moving average, if it has one."""

    def replaced(state: PyTree) -> PyTree:
        if type(state).__name__ == _AVERAGE:
            return state._replace(statistics=statistics)
        return state

    return jax.tree.map(replaced, optimizer_state, is_leaf=_holds_weights)


def restarted(optimizer_state: optax.OptState, trainable: Params) -> optax.OptState:
    """Returns a state that has forgotten all weights from before these, and nothing else."""
    trained = by_name(trainable)

    def as_held(old: Params) -> Params:
        if _is_flattened(old, trained):
            return jnp.concatenate([jnp.ravel(leaf) for leaf in trained.values()])
        return with_leaves(old, trained)

    def restart(state: PyTree) -> PyTree:
        if type(state).__name__ == _SCHEDULE_FREE:
            return state._replace(z=as_held(state.z))
        if type(state).__name__ == _AVERAGE:
            return state._replace(
                n_averaged=np.int32(0),
                average=as_held(state.average),
                inner_state=restarted(state.inner_state, trainable),
            )
        return state

    with _outside_any_mesh():
        return jax.tree.map(restart, optimizer_state, is_leaf=_holds_weights)


def is_edited(weights: PyTree, checksum: int | None) -> bool:
    """Whether `weights` have other values than those of `checksum`, if there is one."""
    return checksum is not None and weights_checksum(weights) != checksum


def weights_checksum(weights: PyTree) -> int:
    """Returns a number that depends on the values alone, wherever and however they are held."""
    named = by_name(weights)
    with _outside_any_mesh():
        sums = {name: _hash_sum(_local(leaf)) for name, leaf in named.items()}
    described = [(name, np.shape(named[name]), int(sums[name])) for name in sorted(named)]
    return zlib.crc32(ascii(described).encode())


@jax.jit
def _hash_sum(leaf: jax.Array) -> jax.Array:
    """Adds up a hash of each value and its place. Integers add exactly, in any sharding."""
    if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        leaf = jnp.stack([leaf.real, leaf.imag])
    bits = jax.lax.bitcast_convert_type(leaf.astype(jnp.float32), jnp.uint32)
    place = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(bits.shape):
        place = place * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis)
    # Odd multipliers and shifts spread every bit, so that two changes do not cancel.
    mixed = bits + place * np.uint32(0x9E3779B9)
    mixed = (mixed ^ (mixed >> 16)) * np.uint32(0x85EBCA6B)
    mixed = (mixed ^ (mixed >> 13)) * np.uint32(0xC2B2AE35)
    return jnp.sum(mixed ^ (mixed >> 16), dtype=jnp.uint32)


def _local(leaf: jax.Array) -> jax.Array:
    """One copy of a replicated array is enough, and needs no other process."""
    if isinstance(leaf, jax.Array) and leaf.is_fully_replicated:
        return leaf.addressable_data(0)
    return leaf


def _by_parameter(held: Params, trained: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Names the weights in a state, which under `optax.partition` covers only some parameters."""
    if _is_flattened(held, trained):
        ends = np.cumsum([np.size(leaf) for leaf in trained.values()])
        parts = zip(trained.items(), jnp.split(held, ends[:-1]), strict=True)
        return {name: part.reshape(np.shape(leaf)) for (name, leaf), part in parts}
    named = by_name(held)
    for name, leaf in named.items():
        if name not in trained or leaf.shape != np.shape(trained[name]):
            raise ValueError(
                f"the optimizer keeps weights to evaluate of shape {leaf.shape} at {name!r}, and "
                "the model has no such parameter: give that optimizer the parameters as they are, "
                "or evaluate the training weights, with checkpoint.replace(optimizer_state=None)"
            )
    return named


def _is_flattened(held: Params, trained: dict[str, jax.Array]) -> bool:
    """`optax.flatten` gives its optimizer all the parameters as one vector."""
    n_values = sum(np.size(leaf) for leaf in trained.values())
    return getattr(held, "shape", None) == (n_values,)


def _outside_any_mesh() -> contextlib.AbstractContextManager[object]:
    """A mesh in scope refuses arrays of another, such as the loop's copy of it with Auto axes."""
    if jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.set_mesh(None)


def _states(optimizer_state: optax.OptState) -> list[PyTree]:
    nodes = jax.tree.leaves(optimizer_state, is_leaf=_holds_weights)
    return [node for node in nodes if _holds_weights(node)]


def _holds_weights(node: object) -> bool:
    return type(node).__name__ in (_AVERAGE, _SCHEDULE_FREE)
