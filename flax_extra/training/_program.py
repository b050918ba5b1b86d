"""Compiles the step, with its keys and its books, for one shape of state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra.precision import Policy, as_policy
from flax_extra.sharding import Placement
from flax_extra.step import Forward, Streams
from flax_extra.training._gradients import TrainState
from flax_extra.training._step import TrainStep, global_norm
from flax_extra.training._tally import empty_tally, record
from flax_extra.training._task import TrainTask


@dataclass(frozen=True)
class Setup:
    """A task with the loop's options: all that decides what gets compiled."""

    task: TrainTask = field(repr=False)
    placement: Placement
    streams: Streams
    mutable: Any
    n_steps_per_dispatch: int

    @property
    def policy(self) -> Policy | None:
        return as_policy(self.task.precision)

    @cached_property
    def forward(self) -> Forward:
        return Forward(self.task.apply, self.policy, self.streams.apply, self.mutable)

    def shared(self, key: Any, build: Callable[[], Any]) -> Any:
        """Builds something once for all the loops over this task with these options."""
        options = (self.placement.layout, self.streams, repr(self.mutable))
        key = (key, options, self.n_steps_per_dispatch)
        if key not in self.task._compiled:
            self.task._compiled[key] = build()
        return self.task._compiled[key]

    def shardings(self, state: TrainState) -> TrainState:
        return TrainState(
            self.placement.weight_shardings(state.params),
            jax.tree.map(lambda _: self.placement.replicated, state.model_state),
            self.placement.weight_shardings(state.optimizer_state),
        )


class Snapshot(NamedTuple):
    leaves: list[jax.Array]
    weights_norm: jax.Array
    is_sound: jax.Array  # For each leaf of the parameters and of the model's state.


class Program:
    """The compiled functions of a loop.

    They take the state as a flat list, which `jit` checks much faster than a tree, and a clock:
    one array with the step number and the bits of the run's key.

    Attributes:
        advance: `(leaves, clock, tally, batch) -> (leaves, clock, tally)`. It consumes the leaves
            and the clock. For several steps a dispatch, `batch` is `(batches, how_many)`.
        snapshot: `leaves -> Snapshot`, whose arrays outlive the next `advance`.
    """

    def __init__(self, setup: Setup, state: TrainState, key_impl: Any) -> None:
        placement = self._placement = setup.placement
        in_loop = setup.n_steps_per_dispatch > 1
        self._step = TrainStep(setup.task, setup.forward, placement, in_loop=in_loop)
        self._key_impl = key_impl
        self.structure: Any = jax.tree.structure(state)
        self.metric_names = list(setup.task.metrics or {})
        self.empty_tally = placement.put(
            empty_tally(len(self.metric_names), setup.n_steps_per_dispatch)
        )
        weights = jax.tree.leaves(setup.shardings(state))
        replicated: Any = placement.replicated
        self.advance = jax.jit(
            self._train_steps if in_loop else self._train_step,
            in_shardings=(weights, replicated, replicated, placement.batch_sharding),
            out_shardings=(weights, replicated, replicated),
            donate_argnums=(0, 1),
        )
        self.snapshot = jax.jit(
            self._snapshot, out_shardings=Snapshot(weights, replicated, replicated)
        )

    @staticmethod
    def of(setup: Setup, state: TrainState, key: jax.Array) -> "Program":
        impl = jax.random.key_impl(key)
        leaves, structure = jax.tree.flatten(setup.shardings(state))
        program: Program = setup.shared(
            (structure, tuple(leaves), str(impl)), lambda: Program(setup, state, impl)
        )
        return program

    def clock(self, step: int, key: jax.Array) -> Any:
        bits = np.asarray(jax.random.key_data(key))
        return self._placement.put(np.array([step, *bits], np.uint32))

    def _train_step(self, leaves: Any, clock: Any, tally: Any, batch: Batch, index: Any = 0) -> Any:
        run_key = jax.random.wrap_key_data(clock[1:], impl=self._key_impl)
        key = jax.random.fold_in(run_key, clock[0] + 1)
        state, report = self._step(self.structure.unflatten(leaves), key, batch)
        tick = np.arange(len(clock)) == 0
        return jax.tree.leaves(state), clock + tick, record(tally, report, index)

    def _train_steps(self, leaves: Any, clock: Any, tally: Any, work: tuple[Batch, Any]) -> Any:
        batches, how_many = work

        def body(index: Any, carry: Any) -> Any:
            batch = jax.tree.map(
                lambda leaf: jax.lax.dynamic_index_in_dim(
                    leaf, index, keepdims=False, allow_negative_indices=False
                ),
                batches,
            )
            leaves, clock, tally = carry
            return self._train_step(leaves, clock, tally, batch, index)

        # The count is an argument, so a short dispatch ahead of a checkpoint compiles nothing.
        return jax.lax.fori_loop(0, how_many, body, (leaves, clock, tally))

    def _snapshot(self, leaves: list[jax.Array]) -> Snapshot:
        state: TrainState = self.structure.unflatten(leaves)
        # A model's state may hold infinities on purpose, such as a running minimum.
        is_sound = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state.params)]
        is_sound += [(leaf == leaf).all() for leaf in jax.tree.leaves(state.model_state)]
        copies = [leaf.copy() for leaf in leaves]
        return Snapshot(copies, global_norm(state.params), jnp.array(is_sound, bool))


def leaf_name(state: TrainState, index: int) -> str:
    """Names the leaf at `index` of a snapshot's `is_sound`."""
    trees: list[Mapping[str, Any]] = [{"params": state.params}, state.model_state]
    paths = [path for tree in trees for path, _ in jax.tree.leaves_with_path(tree)]
    return jax.tree_util.keystr(paths[index], simple=True, separator="/")
