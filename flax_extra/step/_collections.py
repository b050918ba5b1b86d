"""Tells the state that a model keeps from the values that it sows, which last one step."""

import warnings
from collections.abc import Callable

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
    try:
        wanted = scope.union_filters(mutable_collections, ["losses", WRITTEN_PARAMS])
        return scope.subtract_filters(wanted, "params")
    except Exception as error:  # Flax raises several kinds here.
        raise ValueError(
            "mutable_collections must be a bool, a name, a list of names or a DenyList, "
            f"but got {mutable_collections!r}"
        ) from error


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


def carried_over(old: PyTree, new: PyTree, path: str = "") -> PyTree:
    """Returns `old` with the values of `new`, less what was sown into `new`."""
    if not isinstance(old, dict | FrozenDict):
        return new
    for name in new.keys() - old.keys():
        if path or name not in _NEVER_STATE:
            _warn_unless_sown(new[name], f"{path}{name}")
    entries = {
        name: carried_over(value, new[name], f"{path}{name}/") if name in new else value
        for name, value in old.items()
    }
    return type(old)(entries)


def _warn_unless_sown(value: PyTree, path: str) -> None:
    entries = flatten_dict({path: value})
    created = ["/".join(keys) for keys, entry in entries.items() if type(entry) is not tuple]
    if created:
        warnings.warn(
            f"apply creates {created[0]}, which init did not, so it starts anew at every step: "
            "to keep it, initialise the model in training mode",
            stacklevel=2,
        )
