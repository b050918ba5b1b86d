"""Builds the arrays that a loop starts from: fresh ones, or stored ones that fit the task."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from flax_extra._internal.annotations import PendingPartitioned, asking_for_annotations, unboxed
from flax_extra._internal.trees import with_leaves
from flax_extra.checkpoint import Reader, Stored, find_stored
from flax_extra.precision import allowing_fused_attention
from flax_extra.random import into_collection
from flax_extra.sharding import Placement, Splits, recorded_splits
from flax_extra.state import Checkpoint
from flax_extra.step import Streams, TaskStep, explained, init_for_training, strongly_typed
from flax_extra.training._template import RunArrays, Template
from flax_extra.typing import Init, PyTree, Variables


class Source(NamedTuple):
    """What a loop's `init` comes to.

    Attributes:
        target: What builds the model, if anything does.
        checkpoint: The checkpoint to go on from. If it is `stored`, its arrays are not read yet.
        stored: Reads that checkpoint's arrays.
    """

    target: Init | Variables | None
    checkpoint: Checkpoint | None = None
    stored: Stored | None = None

    @property
    def is_old_run(self) -> bool:
        """Whether an earlier release began the run. Those did not count its examples."""
        checkpoint = self.checkpoint
        return checkpoint is not None and checkpoint.step > 0 and checkpoint.n_examples is None

    def sharing(self, arrays: RunArrays) -> "Source":
        """Returns this source with the loop's frozen arrays, so that keeping it costs no copy."""
        if not (isinstance(self.target, Mapping) and arrays.frozen.leaves):
            return self
        params = with_leaves(self.target["params"], arrays.frozen.leaves)
        return self._replace(target={**self.target, "params": params})


def find_source(
    init: Init | Variables | Checkpoint | Reader, announce: Callable[[str], None]
) -> Source:
    """Finds the checkpoint to resume from, if there is one."""
    if isinstance(init, Checkpoint):
        return Source(None, init)
    if not isinstance(init, Reader):
        _check_init(init)
        return Source(init)
    if init.target is not None:
        _check_init(init.target)
    if (stored := find_stored(init)) is not None:
        announce(f"Resuming at step {stored.outline.step} from {init.dir}.")
        return Source(init.target, stored.outline, stored)
    if init.target is None:
        raise ValueError(f"{init.dir} holds no checkpoint: to start a run, pass target=model.init")
    announce(f"No checkpoint in {init.dir}: starting from scratch.")
    return Source(init.target)


class Starter:
    """Traces a task's first state once, and then builds or restores it.

    Attributes:
        template: The shapes and shardings of the state.
        splits: The splits that the variables ask for, which each checkpoint records.
    """

    def __init__(
        self,
        source: Source,
        step: TaskStep,
        placement: Placement,
        streams: Streams,
        key: jax.Array,
        inputs: tuple[PyTree, ...] | None,
    ) -> None:
        self._source = source
        self._step = step
        self._placement = placement
        self._streams = streams
        self._key = placement.put(key)
        self._inputs = inputs
        target = source.target
        recorded: Splits = {}
        if source.checkpoint is not None and (
            target is None or (callable(target) and inputs is None)
        ):
            target = source.checkpoint.variables
            recorded = recorded_splits(source.checkpoint)
        resumed = None if source.checkpoint is None else source.checkpoint.variables
        self._init = init_for_training(target, resumed) if callable(target) else None
        self._given: Variables = {} if target is None or callable(target) else target
        self._build = jax.jit(self._initial_arrays, inline=True)  # It keeps the trace for later.
        given = _abstract(self._given)
        shapes = placement.first_traced(
            lambda: jax.eval_shape(self._build, given, *placement.moved((self._key, inputs)))
        )
        shardings = placement.variable_shardings(self._annotated, self._given, recorded)
        self.template = Template.of(shapes, placement, shardings)
        self._key, self._inputs = placement.moved((self._key, inputs))
        # How an earlier loop's strategy split a checkpoint's arrays is not the model's request.
        placed = self._given if self._given is source.target else {}
        self.splits = {**recorded, **placement.splits(self._annotated, placed)}
        step.review(shapes.state)

    def arrays(self) -> RunArrays:
        """Returns the arrays for the first step, in buffers that it may consume."""
        _, checkpoint, stored = self._source
        if checkpoint is None:
            return self._fresh()
        if stored is None:
            return self.template.adopted(checkpoint, self._placement.put_copy)
        # What is read from storage is in buffers of its own already.
        restored = stored.restore(self.template.to_fit(checkpoint))
        return self.template.adopted(restored, self._placement.put)

    def fresh_optimizer_leaves(self, indices: list[int]) -> list[jax.Array]:
        """Returns some leaves of a fresh optimizer state, without building the others."""

        def pick(key: jax.Array) -> list[jax.Array]:
            shapes = self.template.shapes.variables
            zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
            state, _ = self._step.initial_state(zeros, None, key)
            return [jax.tree.leaves(state.optimizer_state)[index] for index in indices]

        leaves: list[jax.Array] = self._run(pick, self._placement.replicated, self._key)
        return leaves

    def _fresh(self) -> RunArrays:
        shardings = self.template.shardings
        if self._init is not None:
            arrays: RunArrays = self._run(
                lambda key, inputs: self._build({}, key, inputs), shardings, self._key, self._inputs
            )
            return arrays

        def optimizer_state(variables: Variables, key: jax.Array) -> PyTree:
            state, _ = self._step.initial_state(variables, None, key)
            return jax.tree.map(_own_copy, state.optimizer_state)

        state, frozen = placed = self.template.placed(self._given, None, self._placement.put_copy)
        wanted = shardings.state.optimizer_state
        built = self._run(optimizer_state, wanted, placed.variables, self._key)
        return RunArrays(state._replace(optimizer_state=built), frozen)

    def _run(self, function: Callable[..., PyTree], shardings: PyTree, *args: PyTree) -> PyTree:
        def initialise(*args: PyTree) -> PyTree:
            return function(*args)

        jitted = jax.jit(initialise, out_shardings=shardings, keep_unused=True)
        return self._placement.compiled(jitted, *args)(*args)

    def _initial_arrays(
        self, variables: Variables, key: jax.Array, inputs: tuple[PyTree, ...] | None
    ) -> RunArrays:
        if (init := self._init) is not None:
            rngs = into_collection(jax.random.fold_in(key, 0), self._streams.for_init)
            with (
                explained("init"),
                allowing_fused_attention(self._step.policy),
                asking_for_annotations(),
            ):
                variables = self._placement.as_one_device(lambda: init(rngs, *(inputs or ())))
            _check_variables(variables)
        self._annotated: Variables = _abstract(variables)
        variables = unboxed(variables, PendingPartitioned)
        with explained("apply"):
            arrays = RunArrays(*self._step.initial_state(variables, inputs, key))
        copies: RunArrays = jax.tree.map(_own_copy, arrays)
        return copies


def _abstract(tree: PyTree) -> PyTree:
    """Drops the arrays' shardings, which may be of another mesh than the loop's."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), tree
    )


def _own_copy(leaf: jax.Array) -> jax.Array:
    """A step cannot consume a buffer that stands twice in its state."""
    array = jnp.asarray(leaf)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):  # A constant key's `copy` raises in `jit`.
        bits = jax.random.key_data(array).copy()
        return jnp.asarray(jax.random.wrap_key_data(bits, impl=jax.random.key_impl(array)))
    return strongly_typed(array, array.dtype).copy()


def _check_init(init: object) -> None:
    if isinstance(init, Mapping):
        _check_variables(init)
    elif isinstance(init, nn.Module) or not callable(init):
        raise ValueError(
            "init must be a model's init (model.init), its variables, a checkpoint "
            f"or a checkpoint reader, but got a {type(init).__name__}"
        )


def _check_variables(variables: object) -> None:
    if isinstance(variables, Mapping) and not variables:
        raise ValueError('init gave no variables: the model has no "params" to train')
    if not isinstance(variables, Mapping) or "params" not in variables:
        found = list(variables) if isinstance(variables, Mapping) else type(variables).__name__
        raise ValueError(
            f'init must give variables with a "params" collection, but gave {found}: '
            'wrap bare parameters as {"params": params}'
        )
