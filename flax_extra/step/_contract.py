"""What the loop needs of a step, whether it is the default one or the user's."""

from collections.abc import Callable
from typing import Protocol, Self

import jax
import jax.numpy as jnp

from flax_extra._internal.batch import Batch
from flax_extra._internal.trees import KeyPath, as_vector, by_name
from flax_extra.precision import Policy
from flax_extra.sharding import Placement
from flax_extra.state import TrainState
from flax_extra.step._freezing import Frozen
from flax_extra.step._scores import Scores
from flax_extra.typing import Params, PyTree, Variables

# The metrics that mean something to the loop.
LOSS = "loss"
SOWN_LOSS = "sown_loss"
GRADIENTS_NORM = "gradients_l2norm"
SKIPPED = "skipped_steps"

# Up to this size, launching a reduction costs more than copying its input.
_SMALL_LEAF = 2**13


class TaskStep(Protocol):
    """A `flax_extra.typing.Step` that also builds its first state.

    Attributes:
        max_skips: How many non-finite steps in a row may be skipped, or 0 for the optimizer to say.
        policy: The mixed precision, if any.
        has_static_loss_scale: Whether the optimizer's state holds a loss scale that never changes.
    """

    max_skips: int
    policy: Policy | None
    has_static_loss_scale: bool

    def initial_state(
        self, variables: Variables, inputs: tuple[PyTree, ...] | None, key: jax.Array
    ) -> tuple[TrainState, Frozen]:
        """Traces the state ahead of the first step, and the parameters that stay beside it."""

    def review(self, state: TrainState) -> None:
        """Prepares for a state of these shapes, or raises if training would go wrong."""

    def on(self, placement: Placement) -> Self:
        """Returns the reviewed step for another placement, outside any compiled loop."""

    def __call__(
        self,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
        number: jax.Array,
        whole: Callable[[Params], Params],
    ) -> tuple[TrainState, Scores]:
        """Traces one step. `whole` adds the frozen parameters, and gathers sharded ones."""


def same_types(
    old: PyTree, new: PyTree, if_changed: Callable[[jax.Array], jax.Array] = lambda leaf: leaf
) -> PyTree:
    """Returns `new` in the dtypes of `old`, so that a step's results fit the next step."""
    if len({jax.tree.structure(new), jax.tree.structure(old)}) > 1:
        raise ValueError(
            f"the step changes the structure of the state ({_difference(old, new)}): return the "
            "structure that it was given, and create all that it keeps in init or init_optimizer"
        )

    def convert(path: KeyPath, before: jax.Array, after: jax.Array) -> jax.Array:
        if after is before:
            return after
        after = jnp.asarray(after)
        was_float, is_float = (jnp.issubdtype(x.dtype, jnp.inexact) for x in (before, after))
        if after.shape != before.shape or (is_float and not was_float):
            raise ValueError(
                f"a step turns {jax.tree_util.keystr(path)} from {before.dtype}{before.shape} into "
                f"{after.dtype}{after.shape}: initialise it with the type and shape that it keeps"
            )
        return if_changed(strongly_typed(after, before.dtype))

    return jax.tree.map_with_path(convert, old, new)


def strongly_typed(array: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Returns `array` in `dtype`, and no longer adapting to other types as a Python number does."""
    is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    return array if is_key else jax.lax.convert_element_type(array, dtype)


def global_norm(tree: PyTree, *, sharded: bool = False) -> jax.Array:
    """Returns the L2 norm over all leaves, summed in at least single precision."""
    squares = (jnp.sum((part * part.conj()).real) for part in _few_arrays(tree, sharded))
    return jnp.sqrt(sum(squares, jnp.zeros(())))


def all_finite(tree: PyTree, *, sharded: bool = False) -> jax.Array:
    """Returns whether no leaf holds NaN or infinity."""
    return as_vector((jnp.isfinite(part).all() for part in _few_arrays(tree, sharded)), bool).all()


def _few_arrays(tree: PyTree, sharded: bool) -> list[jax.Array]:
    """Returns the floating-point leaves in at least single precision, the small ones joined."""
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    wide = [leaf.astype(jnp.float32) if leaf.itemsize < 4 else leaf for leaf in floats]
    if sharded:  # Joining them would send their shards to every device.
        return wide
    small = [leaf.ravel() for leaf in wide if leaf.size <= _SMALL_LEAF]
    large = [leaf for leaf in wide if leaf.size > _SMALL_LEAF]
    return [*large, jnp.concatenate(small)] if small else large


def _difference(old: PyTree, new: PyTree) -> str:
    before = by_name(old)
    after = by_name(new)
    changes = [f"it adds {name}" for name in after if name not in before]
    changes += [f"it drops {name}" for name in before if name not in after]
    return ", ".join(changes[:3]) or f"{jax.tree.structure(old)} became {jax.tree.structure(new)}"
