"""Splits the parameters into those that train and those that stay as they are."""

import difflib
import fnmatch
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from flax_extra._internal.trees import by_name, with_leaves, without
from flax_extra.typing import Params, Trainable, Variables

_N_PATHS_SHOWN = 20


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Frozen:
    """The parameters that do not train, and how they fit together with the others.

    Attributes:
        leaves: The frozen arrays, by path.
        names: The paths of all the parameters, in the order of `structure`.
        structure: The tree of all the parameters.
    """

    leaves: dict[str, jax.Array] = field(default_factory=dict)
    names: tuple[str, ...] = field(default=(), metadata={"static": True})
    structure: jax.tree_util.PyTreeDef | None = field(default=None, metadata={"static": True})

    def merged(self, trainable: Params) -> Params:
        """Returns all the parameters, as the model takes them."""
        if self.structure is None:
            return trainable
        every = self.leaves | by_name(trainable)
        return self.structure.unflatten(every[name] for name in self.names)


def check_trainable(trainable: object) -> None:
    """Raises unless this could be a task's `trainable`."""
    globs = [trainable] if isinstance(trainable, str) else trainable
    are_globs = isinstance(globs, Sequence) and globs and all(isinstance(g, str) for g in globs)
    if isinstance(trainable, type) or not (trainable is None or callable(trainable) or are_globs):
        raise ValueError(
            'trainable must be a glob such as "*lora_*", a list of globs, or a function '
            f"(path, leaf) -> bool, but got {trainable!r}; for an NNX filter use adapter.select"
        )


def freeze(params: Params, trainable: Trainable | None) -> tuple[Params, Frozen]:
    """Returns the trainable leaves as nested dicts, and the others."""
    named = by_name(params)
    chosen = set(named) if trainable is None else _chosen(named, trainable)
    for name in sorted(chosen):
        if not jnp.issubdtype(dtype := jnp.result_type(named[name]), jnp.inexact):
            raise ValueError(
                f"the parameter {name} is {dtype}, which has no gradient: "
                "freeze it, by passing a trainable= that leaves it out"
            )
    frozen = {name: leaf for name, leaf in named.items() if name not in chosen}
    if not frozen:
        return params, Frozen()
    return without(params, frozen), Frozen(frozen, tuple(named), jax.tree.structure(params))


def keeping_frozen_statistics(
    old: Variables, new: Variables, names: Collection[str], trainable: Collection[str]
) -> Variables:
    """Returns `new`, with the `batch_stats` of `old` for each module that is wholly frozen."""
    if len(names) == len(trainable) or "batch_stats" not in old:
        return new

    statistics = by_name(old["batch_stats"])
    kept = {path: leaf for path, leaf in statistics.items() if _is_frozen(path, names, trainable)}
    return {**new, "batch_stats": with_leaves(new["batch_stats"], kept)}


def modules_with_frozen_statistics(
    variables: Variables, trainable: Trainable | None
) -> frozenset[str]:
    """Returns the paths of the modules whose `batch_stats` stay as they are."""
    if trainable is None or "batch_stats" not in variables:
        return frozenset()
    named = by_name(variables["params"])
    chosen = _chosen(named, trainable)
    paths = [path for path in by_name(variables["batch_stats"]) if _is_frozen(path, named, chosen)]
    return frozenset(path.rpartition("/")[0] for path in paths)


def _is_frozen(statistic: str, names: Collection[str], trainable: Collection[str]) -> bool:
    module = statistic.rpartition("/")[0]
    while module:
        own = [name for name in names if name.startswith(f"{module}/")]
        if own:
            return not any(name in trainable for name in own)
        # A normalisation with no parameters of its own belongs to the module around it.
        module = module.rpartition("/")[0]
    return False


def _chosen(named: dict[str, jax.Array], trainable: Trainable) -> set[str]:
    if callable(trainable):
        if chosen := {name for name, leaf in named.items() if trainable(name, leaf)}:
            return chosen
        raise ValueError(f"trainable selects no parameter: the paths are {_listed(named, '')}")
    chosen = set()
    for glob in [trainable] if isinstance(trainable, str) else trainable:
        if not (matches := {name for name in named if fnmatch.fnmatchcase(name, glob)}):
            raise ValueError(
                f"trainable={glob!r} matches no parameter: a glob must match a whole path under "
                f'"params", and the paths are {_listed(named, glob)}'
            )
        chosen |= matches
    return chosen


def _listed(names: Collection[str], glob: str) -> str:
    shown = difflib.get_close_matches(glob, names, _N_PATHS_SHOWN, cutoff=0)
    rest = len(names) - len(shown)
    return ", ".join(sorted(shown)) + (f" and {rest} more" if rest else "")
