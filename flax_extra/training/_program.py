"""Compiles a step, with its random keys and its record of metrics, for each shape of batch."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from flax_extra._internal.batch import Batch
from flax_extra._internal.trees import by_name
from flax_extra._runtime.compiled import shapes_of, warn_of_many_shapes
from flax_extra.state import TrainState
from flax_extra.step import (
    DefaultStep,
    TaskStep,
    TrainTask,
    all_finite,
    explained,
    global_norm,
)
from flax_extra.training._hyperparameters import learning_rates
from flax_extra.training._packing import Packing
from flax_extra.training._records import Columns, as_record
from flax_extra.training._template import Template
from flax_extra.typing import Params, PyTree

Leaves = list[jax.Array]

# This pass of the CPU's compiler drops remat's barriers, so the activations are kept after all.
_KEEPING_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}


class CompiledStep(NamedTuple):
    """The step for one shape of batch.

    Attributes:
        run: `(leaves, clock, frozen, batch) -> (leaves, clock, record)`. It consumes the leaves and
            the clock. For several steps a dispatch, `batch` is `(batches, how_many)`, in which
            `None` stands for all.
        columns: What the record holds.
        n_rows: The examples in such a batch.
    """

    run: Callable[..., PyTree]
    columns: Columns
    n_rows: int


class Snapshot(NamedTuple):
    """The state at a checkpoint.

    Attributes:
        copy: The state in buffers of its own, or `None` if it is only lent.
        weights_norm: The norm of the trainable parameters.
        is_sound: Whether the parameters are finite, and the model's state has no NaN.
    """

    copy: TrainState | None
    weights_norm: jax.Array
    is_sound: jax.Array


class Program:
    """The compiled functions of one loop.

    They take the state as a flat list, which JAX checks much faster than a tree, and a clock: one
    array with the number of steps trained and the bits of the run's key. With `may_pack`, small
    arrays may share one entry of the list.
    """

    def __init__(
        self,
        step: TaskStep,
        template: Template,
        key: jax.Array,
        capacity: int,
        *,
        may_pack: bool = False,
    ) -> None:
        self._step = step
        self._template = template
        self._placement = template.placement
        self._key_impl = jax.random.key_impl(key)
        self._key_bits = np.array(jax.random.key_data(key))
        self._capacity = capacity
        self._shardings: Leaves = jax.tree.leaves(template.shardings.state)
        shapes = jax.tree.leaves(template.shapes.state)
        packs = may_pack and capacity == 1 and self._placement.is_single_device
        self._packing = Packing.of_small_leaves(shapes) if packs else Packing()
        self._columns = Columns((), False)  # Those of the latest trace.
        self._snapshots: dict[bool, Callable[..., PyTree]] = {}
        self._traces: dict[Hashable, tuple[jax.stages.Traced, Columns]] = {}
        self._structure = jax.tree.structure(template.shapes.state)
        self._steps: dict[Hashable, CompiledStep] = {}

    @property
    def rematerialises(self) -> bool:
        return isinstance(self._step, DefaultStep) and self._step.rematerialises

    def with_task(self, task: TrainTask) -> Self:
        """Returns a program for the same arguments, whose task saves memory in another way."""
        assert isinstance(self._step, DefaultStep)
        other = copy.copy(self)
        other._step = self._step.with_task(task)
        other._traces = {}
        other._steps = {}
        return other

    def leaves_of(self, state: TrainState) -> Leaves:
        """Returns a state, or its shapes, as the compiled functions take it."""

        def join(small: list[PyTree]) -> PyTree:
            whole = self._placement.replicated
            if isinstance(small[0], jax.ShapeDtypeStruct):
                size = sum(leaf.size for leaf in small)
                return jax.ShapeDtypeStruct((size,), small[0].dtype, sharding=whole)
            return self._placement.put_copy(np.concatenate(small, axis=None), whole)

        return self._packing.packed(jax.tree.leaves(state), join)

    def state_of(self, leaves: Leaves) -> TrainState:
        """Undoes `leaves_of`. The arrays that were packed come back on the host."""
        return self._tree_of(self._packing.unpacked(leaves, _split_on_host))

    def clock(self, step: int) -> jax.Array:
        """Returns the clock of a run that has trained `step` steps."""
        bits = np.array([step, *self._key_bits], np.uint32)
        return self._placement.put_copy(bits, self._placement.replicated)

    def trace(self, *args: PyTree) -> jax.stages.Traced:
        """Traces the step, once for each shape of batch."""
        if (shapes := shapes_of(args[-1])) not in self._traces:
            with explained("apply"):
                traced = self._placement.traced(lambda: self._jitted().trace(*args))
            self._traces[shapes] = traced, self._columns
        return self._traces[shapes][0]

    def compiled(self, n_rows: int, *args: PyTree) -> CompiledStep:
        """Compiles the step, once for each shape of batch."""
        if (shapes := shapes_of(args[-1])) not in self._steps:
            run = self._placement.compiled(self._jitted(), *args, traced=self.trace(*args))
            self._steps[shapes] = CompiledStep(run, self._traces[shapes][1], n_rows)
            warn_of_many_shapes(len(self._steps))
        return self._steps[shapes]

    def snapshot(self, leaves: Leaves, *, copy: bool) -> Snapshot:
        """Checks the state, and with `copy` returns arrays that outlive the next step."""
        if copy not in self._snapshots:
            whole: PyTree = self._placement.replicated
            shardings = Snapshot(self._template.shardings.state if copy else None, whole, whole)
            snapshot = functools.partial(self._snapshot, copy)
            jitted = jax.jit(snapshot, out_shardings=shardings, keep_unused=True)
            self._snapshots[copy] = self._placement.compiled(jitted, leaves)
        taken: Snapshot = self._snapshots[copy](leaves)
        return taken

    def unsound_leaf(self, leaves: Leaves) -> str | None:
        """Names a parameter that is not finite, or else a part of the model's state that is NaN."""
        params, model_state, _ = self.state_of(leaves)
        with jax.set_mesh(None):  # A mesh in scope refuses the arrays of any other.
            for name, leaf in by_name({"params": params}).items():
                if not all_finite(leaf):
                    return name
            for name, leaf in by_name(model_state).items():
                if not _has_no_nan(leaf):
                    return name
        return None

    def _tree_of(self, flat: list[PyTree]) -> TrainState:
        state: TrainState = jax.tree.unflatten(self._structure, flat)
        return state

    def _jitted(self) -> jax.stages.Wrapped:
        whole = self._placement.replicated
        needs_barriers = self.rematerialises and self._placement.is_cpu
        return jax.jit(
            self._train_step if self._capacity == 1 else self._train_steps,
            out_shardings=(self._packing.packed(self._shardings, lambda _: whole), whole, whole),
            donate_argnums=(0, 1),
            keep_unused=True,
            compiler_options=_KEEPING_BARRIERS if needs_barriers else None,
        )

    def _train_step(
        self, leaves: Leaves, clock: jax.Array, frozen: Leaves, batch: Batch
    ) -> tuple[Leaves, jax.Array, jax.Array]:
        run_key = jax.random.wrap_key_data(clock[1:], impl=self._key_impl)
        number = clock[0] + 1
        state, scores = self._step(
            self._tree_of(self._packing.unpacked(leaves)),
            batch,
            jax.random.fold_in(run_key, number),
            number.astype(jnp.int32),
            functools.partial(self._whole_params, frozen),
        )
        tick = np.arange(len(clock)) == 0
        is_finite = all_finite(state.params, sharded=self._placement.may_split_weights)
        leaves = self._packing.packed(jax.tree.leaves(state), _joined)
        self._columns, record = as_record(scores, learning_rates(state.optimizer_state), is_finite)
        return leaves, clock + tick, record

    def _train_steps(
        self, leaves: Leaves, clock: jax.Array, frozen: Leaves, work: tuple[Batch, jax.Array | None]
    ) -> tuple[Leaves, jax.Array, jax.Array]:
        batches, how_many = work

        @functools.partial(jax.jit, inline=True)  # It is traced once, for its shapes and the loop.
        def train_step(leaves: Leaves, clock: jax.Array, index: jax.Array) -> PyTree:
            take = functools.partial(
                jax.lax.dynamic_index_in_dim,
                index=index,
                keepdims=False,
                allow_negative_indices=False,
            )
            return self._train_step(leaves, clock, frozen, jax.tree.map(take, batches))

        def body(index: jax.Array, carry: PyTree) -> PyTree:
            leaves, clock, records = carry
            leaves, clock, record = train_step(leaves, clock, index.astype(jnp.int32))
            records = jax.lax.dynamic_update_slice_in_dim(
                records, record, index, 0, allow_negative_indices=False
            )
            return leaves, clock, records

        first = jnp.zeros((), jnp.int32)
        record = jax.eval_shape(train_step, leaves, clock, first)[2]
        records = jnp.zeros((self._capacity, record.shape[1]), record.dtype)
        start = (leaves, clock, records)
        # As an argument, the count lets short dispatches of any length share one program.
        n_steps = np.int32(self._capacity) if how_many is None else how_many
        leaves, clock, records = jax.lax.fori_loop(np.int32(0), n_steps, body, start)
        return leaves, clock, records

    def _whole_params(self, frozen: Leaves, trainable: Params) -> Params:
        shardings = self._template.shardings
        named = dict(zip(sorted(shardings.frozen.leaves), frozen, strict=True))
        params = dataclasses.replace(shardings.frozen, leaves=named).merged(trainable)
        return self._placement.gathered(params, shardings.variables["params"])

    def _snapshot(self, copy: bool, leaves: Leaves) -> Snapshot:
        state = self._tree_of(self._packing.unpacked(leaves))
        sharded = self._placement.may_split_weights
        checks = [all_finite(state.params, sharded=sharded)]
        checks += map(_has_no_nan, jax.tree.leaves(state.model_state))
        copies = jax.tree.map(lambda leaf: leaf.copy(), state) if copy else None
        norm = global_norm(state.params, sharded=sharded)
        return Snapshot(copies, norm, jnp.array(checks).all())


def _has_no_nan(leaf: jax.Array) -> jax.Array:
    """A model's state may hold infinities on purpose, such as a running minimum."""
    return (leaf == leaf).all()


def _joined(leaves: Leaves) -> jax.Array:
    return jnp.concatenate([leaf.ravel() for leaf in leaves])


def _split_on_host(vector: jax.Array, cuts: list[int]) -> list[PyTree]:
    return np.split(np.array(vector), cuts)
