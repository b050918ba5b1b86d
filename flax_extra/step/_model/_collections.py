"""Tells the state that a model keeps from the values that it sows, which last one step."""

from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
from flax.core import FrozenDict, scope
from flax.traverse_util import flatten_dict, unflatten_dict

from flax_extra.typing import PyTree, Variables

WRITTEN_PARAMS = "_written_params"
"""The collection, by path, of what a call wrote into its own parameters, as NNX allows."""

FP8_SCALES = "_overwrite_with_gradient"
"""The collection as whose gradient FP8 layers return their next scales."""

_NEVER_STATE = ("params", "losses", "intermediates", WRITTEN_PARAMS)


def mutable_filter(mutable_collections: scope.Filter) -> scope.Filter:
    """Returns Flax's filter for a step: sown losses always count, and params never mutate."""
    if not _is_filter(mutable_collections):
        raise ValueError(
            "mutable_collections must be a bool, a name, a list of names or a DenyList, "
            f"but got {mutable_collections!r}"
        )
    wanted = scope.union_filters(mutable_collections, ["losses", WRITTEN_PARAMS])
    return scope.subtract_filters(wanted, "params")


def _is_filter(value: object) -> bool:
    if isinstance(value, scope.DenyList):
        return _is_filter(value.deny)
    if isinstance(value, bool | str):
        return True
    return isinstance(value, Collection) and all(isinstance(name, str) for name in value)


def sown_loss(mutated: Variables) -> jax.Array | None:
    """Returns the sum of the `losses` collection, if it has any."""
    losses = jax.tree.leaves(mutated.get("losses", {}))
    sums = [jnp.sum(loss, dtype=jnp.result_type(loss, jnp.float32)) for loss in losses]
    return sum(sums[1:], sums[0]) if sums else None


def lasting_state(variables: Variables, mutate: Callable[[], Variables]) -> Variables:
    """Returns the collections to carry between steps. `mutate` runs the model once."""
    state = {name: value for name, value in variables.items() if name not in _NEVER_STATE}
    entries = flatten_dict(state)
    if not any(type(value) is tuple for value in entries.values()):
        return state
    # `sow` appends to a tuple, but a variable may be a tuple too. Only the sown ones grow.
    after = flatten_dict(dict(jax.eval_shape(mutate)))
    kept = {
        path: value
        for path, value in entries.items()
        if type(value) is not tuple or len(after.get(path, value)) == len(value)
    }
    return dict(unflatten_dict(kept))


def carried_over(old: PyTree, new: PyTree) -> PyTree:
    """Returns `old` with the values of `new`, less what was sown into `new`."""
    if not isinstance(old, dict | FrozenDict):
        return new
    entries = {
        name: carried_over(value, new[name]) if name in new else value
        for name, value in old.items()
    }
    return type(old)(entries)


def created_paths(given: Variables, mutated: Variables) -> dict[tuple[str, ...], PyTree]:
    """Returns what `mutated` has and `given` lacks, in the collections that hold state."""
    # `perturb` adds zeros, and is right to make them anew.
    names = mutated.keys() - {*_NEVER_STATE, "perturbations"}
    entries = flatten_dict({name: mutated[name] for name in sorted(names)})
    return {path: value for path, value in entries.items() if not _has_path(given, path)}


def _has_path(tree: PyTree, path: tuple[str, ...]) -> bool:
    for name in path:
        if isinstance(tree, Mapping) and name not in tree:
            return False
        if not isinstance(tree, Mapping):  # A variable whose value has changed its structure.
            break
        tree = tree[name]
    return True
