"""The shapes and shardings of a loop's arrays, and the way from a checkpoint's arrays to them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from flax_extra._internal import eval_weights
from flax_extra._internal.eval_weights import STATISTICS, statistics_of_average, with_statistics
from flax_extra._internal.trees import by_name
from flax_extra.checkpoint import conform
from flax_extra.optimizer import as_current, as_stored
from flax_extra.sharding import Placement
from flax_extra.state import Checkpoint, TrainState
from flax_extra.step import Frozen
from flax_extra.typing import PyTree, Variables

Put = Callable[[jax.Array, Sharding], jax.Array]


class RunArrays(NamedTuple):
    """All that a run holds on the devices: what each step replaces, and what stays."""

    state: TrainState
    frozen: Frozen

    @property
    def variables(self) -> Variables:
        return {"params": self.frozen.merged(self.state.params), **self.state.model_state}

    def as_checkpoint(self, step: int) -> Checkpoint:
        params, model_state, optimizer_state = self.state
        return Checkpoint(step, self.frozen.merged(params), model_state, optimizer_state)


class Template(NamedTuple):
    """`RunArrays` whose leaves are `jax.ShapeDtypeStruct`s with shardings."""

    shapes: RunArrays
    placement: Placement

    @classmethod
    def of(cls, shapes: RunArrays, placement: Placement, shardings_of_variables: Variables) -> Self:
        """Gives each variable its sharding, and the optimizer's state those that follow."""
        state, frozen = shapes
        by_path = by_name(shardings_of_variables)
        params = _picked(state.params, by_path, "params/")
        shardings = RunArrays(
            TrainState(
                params,
                _picked(state.model_state, by_path, ""),
                placement.optimizer_shardings(state.optimizer_state, state.params, params),
            ),
            dataclasses.replace(frozen, leaves=_picked(frozen.leaves, by_path, "params/")),
        )

        def described(leaf: jax.Array, sharding: Sharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return cls(jax.tree.map(described, shapes, shardings), placement)

    @property
    def shardings(self) -> RunArrays:
        shardings: RunArrays = jax.tree.map(lambda leaf: leaf.sharding, self.shapes)
        return shardings

    def to_fit(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the shapes that a checkpoint's arrays must have."""
        self._check_trainable(checkpoint)
        shapes = self.shapes.as_checkpoint(checkpoint.step)
        state = as_stored(shapes.optimizer_state, checkpoint.optimizer_state)
        # `optimizer.init` gives a moving average no batch statistics, and nor does format 2.
        if statistics_of_average(checkpoint.optimizer_state) is None:
            state = with_statistics(state, None)
        return shapes.replace(optimizer_state=state)

    def adopted(self, checkpoint: Checkpoint, put: Put) -> RunArrays:
        """Places a checkpoint's arrays, once they have proved to fit the task."""
        fitted = conform(checkpoint, self.to_fit(checkpoint))
        return self.placed(fitted.variables, self._optimizer_state_for(fitted), put)

    def _optimizer_state_for(self, checkpoint: Checkpoint) -> PyTree:
        """Returns the optimizer's state, in which the weights to evaluate follow any edit."""
        state = as_current(checkpoint.optimizer_state, self.shapes.state.optimizer_state)
        if not eval_weights.has_eval_weights(state):
            return state
        params = checkpoint.trainable_params
        is_edited = eval_weights.is_edited(params, checkpoint.params_checksum)
        if is_edited:
            state = eval_weights.restarted(state, _copied(params))
        if statistics_of_average(self.shapes.state.optimizer_state) is None:
            return state
        statistics = checkpoint.model_state[STATISTICS]
        is_edited = is_edited or eval_weights.is_edited(statistics, checkpoint.statistics_checksum)
        if is_edited or statistics_of_average(state) is None:
            return with_statistics(state, _copied(statistics))
        return state

    def _check_trainable(self, checkpoint: Checkpoint) -> None:
        """Raises unless the checkpoint was trained with the same parameters frozen."""
        then = checkpoint.frozen_paths
        now = self.shapes.frozen.leaves.keys()
        is_same_model = by_name(checkpoint.model_params).keys() == set(self._param_names)
        if is_same_model and (changed := sorted(then ^ now)):
            was, is_now = ("frozen", "trains") if changed[0] in then else ("trained", "is frozen")
            raise ValueError(
                f"the checkpoint of step {checkpoint.step} has another trainable=: {changed[0]} "
                f"was {was} and now {is_now} ({len(changed)} parameters differ), so the "
                "optimizer's state does not fit. Use the same trainable to resume. To unfreeze in "
                "stages, start a new run in another folder, with target=reader.variables()"
            )

    def placed(self, variables: Variables, optimizer_state: PyTree, put: Put) -> RunArrays:
        """Puts arrays on the devices. `put` places those that the next step will consume."""
        named = by_name(variables)
        state, frozen = self.shapes

        def consumed(leaf: jax.Array, wanted: jax.ShapeDtypeStruct) -> jax.Array:
            return put(_in_dtype(leaf, wanted), wanted.sharding)

        def kept(leaf: jax.Array, wanted: jax.ShapeDtypeStruct) -> jax.Array:
            # A JAX array cannot change and is never donated, so it can be shared with its owner.
            place = self.placement.put if isinstance(leaf, jax.Array) else self.placement.put_copy
            return place(_in_dtype(leaf, wanted), wanted.sharding)

        params = jax.tree.map(consumed, _picked(state.params, named, "params/"), state.params)
        others = jax.tree.map(consumed, _picked(state.model_state, named, ""), state.model_state)
        if optimizer_state is not None:
            optimizer_state = jax.tree.map(consumed, optimizer_state, state.optimizer_state)
        leaves = jax.tree.map(kept, _picked(frozen.leaves, named, "params/"), frozen.leaves)
        return RunArrays(
            TrainState(params, others, optimizer_state), dataclasses.replace(frozen, leaves=leaves)
        )

    def with_optimizer_leaves(self, arrays: RunArrays, values: Mapping[int, object]) -> RunArrays:
        """Returns `arrays` with the optimizer state's leaves at some indices replaced."""
        flat, structure = jax.tree.flatten(arrays.state.optimizer_state)
        for index, value in values.items():
            old = flat[index]
            flat[index] = self.placement.put_copy(np.asarray(value, old.dtype), old.sharding)
        state = arrays.state._replace(optimizer_state=jax.tree.unflatten(structure, flat))
        return arrays._replace(state=state)

    @property
    def _param_names(self) -> list[str]:
        return [*by_name(self.shapes.state.params), *self.shapes.frozen.leaves]


def _copied(tree: PyTree) -> PyTree:
    """A step cannot consume a buffer that stands twice in its state."""
    with jax.set_mesh(None):  # A mesh in scope refuses the arrays of any other.
        return jax.tree.map(copy.copy, tree)


def _picked(like: PyTree, named: dict[str, jax.Array], prefix: str) -> PyTree:
    """Returns a tree like `like`, with the leaves that `named` has under `prefix`."""
    leaves = [named[f"{prefix}{name}".removesuffix("/")] for name in by_name(like)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _in_dtype(leaf: jax.Array, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    if isinstance(leaf, jax.Array):
        return leaf if leaf.dtype == wanted.dtype else jnp.asarray(leaf, wanted.dtype)
    return np.asarray(leaf, wanted.dtype)
