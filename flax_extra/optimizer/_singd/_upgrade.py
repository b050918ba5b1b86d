"""Resumes a run from when `auto_singd` knew its layers by their names.

Adam's moments go on. The factors were for other arrays, so they start again, on their own count:
they are refreshed at each of the next steps, as at the start of a run.
"""

from collections.abc import Callable

import jax
import numpy as np
import optax

from flax_extra.optimizer._singd._auto import AutoSINGDState
from flax_extra.typing import PyTree


def as_stored(shapes: optax.OptState, stored: optax.OptState) -> optax.OptState:
    """Returns the `shapes` of an optimizer's state, in the earlier form if `stored` has that."""

    def earlier(wanted: AutoSINGDState, found: PyTree) -> PyTree:
        if _is_current(found):
            return wanted
        singd = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), found.singd)
        return AutoSINGDState(singd, wanted.mu, wanted.nu, None)  # type: ignore[arg-type]

    return _paired(shapes, stored, earlier)


def as_current(stored: optax.OptState, shapes: optax.OptState) -> optax.OptState:
    """Returns a state that fits `as_stored(shapes, stored)` in the form of `shapes`."""

    def current(found: AutoSINGDState, wanted: AutoSINGDState) -> AutoSINGDState:
        if _is_current(found):
            return found
        singd = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), wanted.singd)
        singd = singd.replace(refreshes=np.array(True))
        return found._replace(singd=singd, n_steps=found.singd.count)

    return _paired(stored, shapes, current)


def _is_current(state: PyTree) -> bool:
    return getattr(state, "n_steps", None) is not None


def _paired(
    state: optax.OptState, other: optax.OptState, replace: Callable[[PyTree, PyTree], PyTree]
) -> optax.OptState:
    """Replaces the state of each `auto_singd`, given its counterpart in `other`."""

    def is_auto(node: object) -> bool:
        # A state that was read from storage is a stand-in, with only the name of its class.
        return type(node).__name__ == AutoSINGDState.__name__

    counterparts = filter(is_auto, jax.tree.leaves(other, is_leaf=is_auto))

    def visit(node: PyTree) -> PyTree:
        counterpart = next(counterparts, None) if is_auto(node) else None
        return node if counterpart is None else replace(node, counterpart)

    return jax.tree.map(visit, state, is_leaf=is_auto)
