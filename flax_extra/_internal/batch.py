"""A batch as the loops hold it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax

from flax_extra.typing import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unsplit:
    """Arrays that have no example axis."""

    tree: PyTree


@jax.tree_util.register_pytree_with_keys_class
class Keywords(dict[str, PyTree]):
    """Inputs that reach the model as keyword arguments. Until then they travel as one argument."""

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], tuple[str, ...]]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[PyTree]) -> Self:
        return cls(zip(names, values, strict=True))


class Batch(NamedTuple):
    """Both sides of a batch, as arrays in the structure that the data gave."""

    given_inputs: PyTree
    given_targets: PyTree

    @property
    def inputs(self) -> tuple[PyTree, ...]:
        """The arguments of the model."""
        return arguments(self.given_inputs)

    @property
    def targets(self) -> tuple[PyTree, ...]:
        """The arguments that the loss gets after the model's outputs."""
        return arguments(self.given_targets)

    @property
    def n_rows(self) -> int:
        """The number of examples. A batch with no example axis counts as one."""
        if getattr(self.given_inputs, "ndim", 0):  # The usual case, at every step.
            return len(self.given_inputs)
        return next(map(len, row_arrays(self)), 1)

    def map_rows(
        self,
        function: Callable[[jax.Array], PyTree],
        otherwise: Callable[[jax.Array], PyTree] = lambda leaf: leaf,
    ) -> "Batch":
        """Maps the arrays that have an example axis, and `otherwise` scalars and unsplit ones."""

        def convert(node: PyTree) -> PyTree:
            return function(node) if _has_rows(node) else jax.tree.map(otherwise, node)

        batch: Batch = jax.tree.map(convert, self, is_leaf=is_unsplit)
        return batch


def is_unsplit(node: object) -> bool:
    """Whether a node of a batch was marked by `unsplit`."""
    return isinstance(node, Unsplit)


def row_arrays(tree: PyTree) -> list[jax.Array]:
    """Returns the arrays that have an example axis."""
    return list(filter(_has_rows, jax.tree.leaves(tree, is_leaf=is_unsplit)))


def unmarked(tree: PyTree) -> PyTree:
    """Returns `tree` without its `unsplit` marks."""
    return jax.tree.map(
        lambda node: unmarked(node.tree) if is_unsplit(node) else node, tree, is_leaf=is_unsplit
    )


def arguments(side: PyTree) -> tuple[PyTree, ...]:
    """Returns one side of a batch as the arguments of a call."""
    if side is None:
        return ()
    items: tuple[PyTree, ...] = unmarked(tuple(side) if type(side) in (tuple, list) else (side,))
    return items


def call_on_inputs(
    function: Callable[..., PyTree],
    first: PyTree,
    inputs: tuple[PyTree, ...],
    options: Mapping[str, object],
) -> PyTree:
    """Calls a model's `init` or `apply`, with any `Keywords` among the inputs spread out."""
    if not (inputs and isinstance(inputs[0], Keywords)):
        return function(first, *inputs, **options)
    try:
        return function(first, *inputs[1:], **{**inputs[0], **options})
    except TypeError as error:
        error.add_note(
            f"The model was given the batch's entries {sorted(inputs[0])} as keyword arguments. "
            "Name any that is a target in targets=, and leave out any that it does not take."
        )
        raise


def _has_rows(node: PyTree) -> bool:
    return not is_unsplit(node) and bool(node.ndim)
