"""Finds the weights that an optimizer's state says to evaluate.

States are recognised by their class's name, which a stored checkpoint keeps without the class.
"""

import jax
import optax

from flax_extra._internal.trees import by_name, with_leaves
from flax_extra.typing import Params


def evaluation_params(optimizer_state: optax.OptState, params: Params) -> Params:
    """Returns `params`, with each leaf that the optimizer evaluates elsewhere replaced."""
    states = list(filter(_holds_weights, jax.tree.leaves(optimizer_state, is_leaf=_holds_weights)))
    if not states:
        return params
    trained = by_name(params)
    found: dict[str, jax.Array] = {}
    for state in states:
        # Under `optax.partition`, or with frozen leaves, a state covers only some parameters.
        others = by_name(state.z)
        own = {name: trained[name] for name in others}
        found |= optax.contrib.schedule_free_eval_params(state._replace(z=others), own)
    return with_leaves(params, {name: x.astype(trained[name].dtype) for name, x in found.items()})


def _holds_weights(node: object) -> bool:
    return type(node).__name__ == "ScheduleFreeState"
