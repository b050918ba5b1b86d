"""Builds the arrays that a loop starts from: fresh ones, or stored ones that fit the task."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from flax_extra._internal import jaxpr
from flax_extra._internal.annotations import PendingPartitioned, asking_for_annotations, unboxed
from flax_extra._internal.trees import by_name, classes_in, with_leaves
from flax_extra.checkpoint import Reader, Stored, find_stored
from flax_extra.precision import allowing_fused_attention
from flax_extra.random import into_collection
from flax_extra.sharding import Placement, Splits, recorded_splits
from flax_extra.state import Checkpoint, TrainState
from flax_extra.step import Streams, TaskStep, explained, init_for_training, strongly_typed
from flax_extra.training._hyperparameters import Hyperparameters
from flax_extra.training._template import RunArrays, Template
from flax_extra.typing import Init, PyTree, Variables

T = TypeVar("T")

# From these counts on, running `init` an operation at a time beats compiling it.
_MANY_ARRAYS = 48
_ARRAYS_OF_A_SHAPE = 8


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
        if checkpoint is None or not checkpoint.run_id:  # One that was built by hand has no run.
            return False
        return checkpoint.step > 0 and checkpoint.n_examples is None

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
        step: The task's step.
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
        self.step = step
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
            return self.template.with_optimizer_leaves(self._fresh(), self.hyperparameter_values)
        if stored is None:
            return self.template.adopted(checkpoint, self._placement.put_copy)
        # What is read from storage is in buffers of its own already.
        restored = stored.restore(self.template.to_fit(checkpoint))
        return self.template.adopted(restored, self._placement.put)

    @property
    def init_call(self) -> dict[str, object] | None:
        """How to call `init` again for the variables' classes, if they have any."""
        inputs = self._inputs
        if inputs is None or not classes_in(self._annotated):
            return None
        if not all(isinstance(argument, jax.Array | np.ndarray) for argument in inputs):
            return None
        shapes = [[list(array.shape), array.dtype.name] for array in inputs]
        return {"streams": list(self._streams.for_init), "inputs": shapes}

    @functools.cached_property
    def hyperparameters(self) -> Hyperparameters:
        """Those that live in the optimizer's state."""
        shapes = self.template.shapes.state.optimizer_state
        return Hyperparameters(shapes, has_static_scale=self.step.has_static_loss_scale)

    @functools.cached_property
    def hyperparameter_values(self) -> dict[int, object]:
        """What the script gives each constant hyperparameter, by its index among the leaves."""
        indices = list(self.hyperparameters.constants.values())
        if not indices:
            return {}

        def pick(key: jax.Array) -> list[jax.Array]:
            shapes = self.template.shapes.variables
            zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
            state, _ = self.step.initial_state(zeros, None, key)
            return [jax.tree.leaves(state.optimizer_state)[index] for index in indices]

        with self._placement.scope():
            values = jaxpr.run_needed(pick, self._key)
        return {index: np.asarray(value) for index, value in zip(indices, values, strict=True)}

    def _fresh(self) -> RunArrays:
        if self._init is None:
            return self._of_given_variables()

        def initial_arrays(key: jax.Array, inputs: tuple[PyTree, ...] | None) -> RunArrays:
            arrays: RunArrays = self._build({}, key, inputs)
            return arrays._replace(state=self._blanked(arrays.state))

        shardings = self.template.shardings
        if not self._is_quicker_uncompiled():
            return self._run(initial_arrays, shardings, self._key, self._inputs)
        with self._placement.scope():
            arrays = jaxpr.run_needed(initial_arrays, self._key, self._inputs)
        return self._placement.put(arrays, shardings)

    def _of_given_variables(self) -> RunArrays:
        def optimizer_state(variables: Variables, key: jax.Array) -> PyTree:
            state, _ = self.step.initial_state(variables, None, key)
            return jax.tree.map(_own_copy, self._blanked(state).optimizer_state)

        for name, leaf in by_name(self._given).items():
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise ValueError(
                    f"init has only the shape of {name}, and training needs its values: pass "
                    "model.init, or fill the shapes with load_weights(path, like=shapes)"
                )
        placed = self.template.placed(self._given, None, self._placement.put_copy)
        wanted = self.template.shardings.state.optimizer_state
        built = self._run(optimizer_state, wanted, placed.variables, self._key)
        return placed._replace(state=placed.state._replace(optimizer_state=built))

    def _blanked(self, state: TrainState) -> TrainState:
        """Leaves the hyperparameters out of a program, which the runs of a sweep then share."""
        leaves, structure = jax.tree.flatten(state.optimizer_state)
        for index in self.hyperparameters.constants.values():
            leaves[index] = jnp.zeros_like(leaves[index])
        return state._replace(optimizer_state=jax.tree.unflatten(structure, leaves))

    def _is_quicker_uncompiled(self) -> bool:
        """Whether the model repeats its layers, and each device holds all of them.

        One program has an initialiser's code for each array. Run alone, it compiles once a shape.
        """
        if self._placement.may_split_weights or jax.process_count() > 1:
            return False
        shapes = [leaf.shape for leaf in jax.tree.leaves(self.template.shapes.variables)]
        return len(shapes) >= max(_MANY_ARRAYS, _ARRAYS_OF_A_SHAPE * len(set(shapes)))

    def _run(self, function: Callable[..., T], shardings: PyTree, *args: PyTree) -> T:
        def initialise(*args: PyTree) -> T:
            return jaxpr.run_needed(function, *args)  # So no blanked value is in the text.

        jitted = jax.jit(initialise, out_shardings=shardings, keep_unused=True)
        result: T = self._placement.compiled(jitted, *args)(*args)
        return result

    def _initial_arrays(
        self, variables: Variables, key: jax.Array, inputs: tuple[PyTree, ...] | None
    ) -> RunArrays:
        if (init := self._init) is not None:
            rngs = into_collection(jax.random.fold_in(key, 0), self._streams.for_init)
            with (
                explained("init"),
                allowing_fused_attention(self.step.policy),
                asking_for_annotations(),
            ):
                variables = self._placement.as_one_device(lambda: init(rngs, *(inputs or ())))
            _check_variables(variables)
        self._annotated: Variables = _abstract(variables)
        variables = unboxed(variables, PendingPartitioned)
        with explained("apply"):
            arrays = RunArrays(*self.step.initial_state(variables, inputs, key))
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
