"""The settings that live in an optimizer's state, such as an injected learning rate.

A resume restores them with the rest of that state, which would undo a change made in the script.
So a checkpoint records the script's values, and a resume applies each one that has changed.
"""

from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
import optax

from flax_extra._internal.trees import leaves, path_name

Values = Mapping[str, object]

_WRAPPERS = ("inner_state", "inner_states", "inner_opt_state", "hyperparams")


class Hyperparameters:
    """Finds them once, by their places among the leaves of an optimizer's state.

    Attributes:
        constants: The index of each that no schedule sets, by its path.
    """

    def __init__(self, shapes: optax.OptState, *, has_static_scale: bool) -> None:
        found = list(leaves(shapes, ()))
        injected = {p: i for i, (p, _) in enumerate(found) if p[-2:-1] == ("hyperparams",)}
        scheduled = {
            (*path[:i], "hyperparams", path[i + 1])
            for path, _ in found
            for i in range(len(path) - 1)
            if path[i] == "hyperparams_states"
        }
        self.constants = {path_name(p): i for p, i in injected.items() if p not in scheduled}
        if has_static_scale:
            self.constants["scale"] = [path for path, _ in found].index(("scale",))

    def values(self, arrays: Sequence[object]) -> dict[str, object]:
        """Returns an array for each of the `constants` as JSON values."""
        pairs = zip(self.constants, arrays, strict=True)
        return {name: np.asarray(array).tolist() for name, array in pairs}

    def changes(
        self, state: optax.OptState, then: Values, now: Values, announce: Callable[[str], None]
    ) -> dict[int, object]:
        """Returns, by their indices, the values of the script that differ from those it had."""
        flat = jax.tree.leaves(state)
        held = self.values([flat[index] for index in self.constants.values()])
        changed = [
            name for name in now if now[name] not in (then.get(name, held[name]), held[name])
        ]
        for name in changed:
            what = (
                "the loss scale" if name == "scale" else _group(tuple(name.split("/")), keep=True)
            )
            announce(f"The script has changed {what}: using {now[name]}, and not {held[name]}.")
        return {self.constants[name]: now[name] for name in changed}


def learning_rates(state: optax.OptState) -> dict[str, jax.Array]:
    """Returns the injected rates that the last step used, under their metrics' names."""
    rates = {
        path: leaf
        for path, leaf in leaves(state, ())
        if path[-2:] == ("hyperparams", "learning_rate") and not leaf.shape
    }
    if len(rates) == 1:
        return {"learning_rate": rates.popitem()[1]}
    return {f"learning_rate/{_group(path)}": rate for path, rate in rates.items()}


def _group(path: tuple[object, ...], *, keep: bool = False) -> str:
    """Names a hyperparameter's place in a `chain` or a `partition`, with `keep` itself too."""
    keys = [key for key in (path if keep else path[:-1]) if key not in _WRAPPERS]
    return path_name(keys or path[:-2]) or "outer"
