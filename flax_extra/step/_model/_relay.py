"""Carries keys and collections past a wrapper of `apply` that does not pass them on."""

from collections.abc import Mapping

import jax
from flax.core.scope import Filter, in_filter
from flax.core.tracers import current_trace

from flax_extra._internal.trees import by_name, with_leaves
from flax_extra.step._model._collections import WRITTEN_PARAMS
from flax_extra.typing import PyTree, Variables


class Relay:
    """What the task has for one call of `apply`, and what the model hands back directly.

    A wrapper may give the model a part of the task's variables, so an array is known by its
    identity first, and only then by its path.

    Attributes:
        collections: The names of those that the model may hand back.
    """

    def __init__(
        self, variables: Variables, rngs: Mapping[str, jax.Array], mutable: Filter
    ) -> None:
        self._variables = variables
        self._rngs = rngs
        self._trace = current_trace()
        names = dict.fromkeys([*variables, "losses", WRITTEN_PARAMS])
        self.collections = [name for name in names if name != "params" and in_filter(mutable, name)]
        self._n_calls = 0
        self._updates: dict[str, jax.Array] = {}
        self._losses: list[PyTree] = []
        self._written: dict[str, jax.Array] = {}

    @property
    def is_in_reach(self) -> bool:
        """No value can pass into or out of a transformation such as `jax.jit` this way."""
        return bool(current_trace() == self._trace)

    def holds(self, variables: Variables) -> bool:
        """Whether a model that is given `variables` is the task's, and not, say, a teacher."""
        leaves = jax.tree.leaves(variables)
        if not leaves:
            return True
        if not set(map(id, leaves)).isdisjoint(map(id, jax.tree.leaves(self._variables))):
            return True
        # The task's arrays are being traced, and so is all that a wrapper computes from them.
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return False
        if self.is_in_reach:
            return True
        # A transformation traces any model's arrays.
        own = by_name(self._variables.get("params", {}))
        return by_name(variables.get("params", {})).keys() == own.keys()

    def statistics_prefix(self, variables: Variables, path: tuple[str, ...]) -> str:
        """Returns what precedes a module's `path` in the task's `batch_stats`."""
        own = by_name(self._variables.get("batch_stats", {}))
        names = {id(leaf): name for name, leaf in own.items()}
        for name, leaf in by_name(variables.get("batch_stats", {})).items():
            if id(leaf) in names:
                return names[id(leaf)].removesuffix("/".join([*path, name]))
        return ""

    def keys(self) -> dict[str, jax.Array]:
        """Returns keys for one call of the model. The first gets those that `apply` was offered."""
        number = self._n_calls
        self._n_calls += 1
        if number == 0:
            return dict(self._rngs)
        return {name: jax.random.fold_in(key, number) for name, key in self._rngs.items()}

    def latest(self, variables: Variables) -> Variables:
        """Returns `variables` with what earlier calls of the model have handed back."""
        if not self._updates:
            return variables
        names = self._own_names(variables)
        updates = {name: self._updates[own] for name, own in names.items() if own in self._updates}
        updated: Variables = with_leaves(variables, updates)
        return updated

    def hand_back(self, given: Variables, mutated: Variables) -> None:
        """Takes the collections that a call changed. `given` is what the wrapper gave that call."""
        if "losses" in mutated:
            self._losses.append(mutated["losses"])
        self._written |= mutated.get(WRITTEN_PARAMS, {})
        names = self._own_names(given)
        for name, leaf in by_name(mutated).items():
            if name in names:
                self._updates[names[name]] = leaf

    def completed(self, mutated: Variables) -> Variables:
        """Returns the collections that `apply` returned, with those that were handed back."""
        completed = dict(mutated)
        for collection in {name.partition("/")[0] for name in self._updates}:
            values = {collection: mutated.get(collection, self._variables[collection])}
            completed |= with_leaves(values, self._updates)
        if self._losses:
            completed["losses"] = [mutated.get("losses", {}), *self._losses]
        if self._written:
            completed[WRITTEN_PARAMS] = {**mutated.get(WRITTEN_PARAMS, {}), **self._written}
        return completed

    def _own_names(self, variables: Variables) -> dict[str, str]:
        """Maps the paths of the state in `variables` to the paths that the task has for it."""
        own = by_name({name: self._variables.get(name, {}) for name in self.collections})
        by_identity = {id(leaf): name for name, leaf in own.items()}
        names = {}
        for name, leaf in by_name(variables).items():
            if id(leaf) in by_identity and own.get(name) is not leaf:
                names[name] = by_identity[id(leaf)]
            elif name in own:
                names[name] = name
        return names
