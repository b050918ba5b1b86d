"""Finds the weights that an optimizer's state says to evaluate.

States are recognised by their class's name, which a stored checkpoint keeps without the class.
"""

import contextlib
import warnings

import jax
import numpy as np
import optax

from flax_extra._internal.trees import by_name, with_leaves
from flax_extra.typing import Params

# For each kind of state, the field that has the structure of the parameters.
_WEIGHTS_FIELD = {"AverageWeightsState": "average", "ScheduleFreeState": "z"}


def evaluation_params(optimizer_state: optax.OptState, params: Params) -> Params:
    """Returns `params`, with each leaf that the optimizer evaluates elsewhere replaced."""
    states = list(filter(_holds_weights, jax.tree.leaves(optimizer_state, is_leaf=_holds_weights)))
    if not states:
        return params
    trained = by_name(params)
    found: dict[str, jax.Array] = {}
    for state in states:
        kind = type(state).__name__
        # Under `optax.partition`, or with frozen leaves, a state covers only some parameters.
        held = by_name(getattr(state, _WEIGHTS_FIELD[kind]))
        if any(
            name not in trained or x.shape != np.shape(trained[name]) for name, x in held.items()
        ):
            warnings.warn(
                f"the optimizer's {kind} does not have the paths and shapes of the model's "
                "parameters, so eval_variables holds the training weights: give that optimizer the "
                "parameters as they are, or choose among them with optax.partition",
                stacklevel=3,
            )
            return params
        if kind == "ScheduleFreeState":
            own = {name: trained[name] for name in held}
            with _outside_any_mesh():
                held = optax.contrib.schedule_free_eval_params(state._replace(z=held), own)
        found |= held
    if others := {name: x for name, x in found.items() if x.dtype != trained[name].dtype}:
        with _outside_any_mesh():
            found |= {name: x.astype(trained[name].dtype) for name, x in others.items()}
    return with_leaves(params, found)


def _outside_any_mesh() -> contextlib.AbstractContextManager[object]:
    """A mesh in scope refuses arrays of another, such as the loop's copy of it with Auto axes."""
    is_set = not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(None) if is_set else contextlib.nullcontext()


def _holds_weights(node: object) -> bool:
    return type(node).__name__ in _WEIGHTS_FIELD
