"""Each module's norms, in which a layer that is dead or exploding stands out."""

import jax

from flax_extra._internal.trees import leaves, path_name
from flax_extra.step._contract import GRADIENTS_NORM, global_norm
from flax_extra.typing import Params


def layer_metrics(
    grads: Params, updates: Params, params: Params, *, sharded: bool
) -> dict[str, jax.Array]:
    """Returns three norms for each module that has parameters of its own, as `module/norm`."""
    trees = {GRADIENTS_NORM: grads, "updates_l2norm": updates, "weights_l2norm": params}
    arrays: dict[str, list[jax.Array]] = {}
    for norm, tree in trees.items():
        for path, leaf in leaves(tree, ()):
            # A parameter that is in no module stands for itself.
            module = path_name(path[:-1] or path or ["params"])
            arrays.setdefault(f"{module}/{norm}", []).append(leaf)
    return {name: global_norm(group, sharded=sharded) for name, group in arrays.items()}
