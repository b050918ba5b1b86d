"""Builds the state that a loop starts from: a fresh one, or a stored one that fits the task."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from flax_extra.checkpoint import Reader, conform, find_stored
from flax_extra.random import into_collection
from flax_extra.state import Checkpoint
from flax_extra.step import explained
from flax_extra.training._collections import lasting_state
from flax_extra.training._gradients import TrainState, strongly_typed
from flax_extra.training._program import Setup
from flax_extra.training._task import full_optimizer

Init = Callable[..., Any] | Mapping[str, Any]


def look_up(init: Init | Reader, announce: Callable[[str], None]) -> tuple[Checkpoint | None, Any]:
    """Returns the checkpoint to resume from, if any, and what builds the model."""
    if not isinstance(init, Reader):
        _check_init(init)
        return None, init
    if init.target is not None:
        _check_init(init.target)
    found = find_stored(init)
    stored = None if found is None else found.outline
    if stored is not None:
        announce(f"Resuming at step {stored.step} from {init.dir}.")
    elif init.target is None:
        raise ValueError(f"{init.dir} holds no checkpoint: to start a run, pass target=model.init")
    else:
        announce(f"No checkpoint in {init.dir}: starting from scratch.")
    return stored, init.target


def _check_init(init: object) -> None:
    """Raises unless `init` is a model's `init` or its variables."""
    if isinstance(init, Mapping):
        _check_variables(init)
    elif isinstance(init, nn.Module) or not callable(init):
        raise ValueError(
            "init must be a model's init (model.init), its variables (checkpoint.variables) "
            f"or a checkpoint reader, but got a {type(init).__name__}"
        )


def fresh_state(setup: Setup, init: Init, key: jax.Array, inputs: Any) -> TrainState:
    """Initialises the model, or copies the user's variables, and the optimizer."""
    build, variables = _builder(setup, init)
    placement = setup.placement
    variables = placement.put(variables, placement.weight_shardings(variables))
    with explained("apply"):
        state: TrainState = build(variables, placement.put(key), inputs)
    return placement.put(state, setup.shardings(state))


def restored_state(
    setup: Setup, stored: Checkpoint, target: Init | None, key: jax.Array, inputs: Any
) -> TrainState:
    """Places a stored state, once it has proved to have the shapes that the task would build."""
    if target is None or inputs is None:
        target = stored.variables
    build, variables = _builder(setup, target)
    with explained("apply"):
        shapes: TrainState = jax.eval_shape(build, variables, key, inputs)
    fitted = conform(stored, Checkpoint(stored.step, *shapes))
    state = TrainState(fitted.model_params, fitted.model_state, fitted.optimizer_state)
    return setup.placement.put(state, setup.shardings(state))


def _builder(setup: Setup, init: Init) -> tuple[Any, Any]:
    """Returns a compiled `(variables, key, inputs) -> state`, and the variables to give it."""
    function, variables = (None, init) if isinstance(init, Mapping) else (init, None)

    def build(variables: Any, key: jax.Array, inputs: Any) -> TrainState:
        if function is not None:
            variables = _initialise(setup, function, key, inputs)
        # Copies, or the first step would consume the user's own arrays.
        state: TrainState = jax.tree.map(_own_copy, _state_of(setup, variables, key, inputs))
        if setup.placement.layout.strategy == "fsdp":  # The whole may not fit on one device.
            state = jax.lax.with_sharding_constraint(state, setup.shardings(state))
        return state

    return setup.shared(("init", function), lambda: jax.jit(build)), variables


def _initialise(setup: Setup, init: Callable[..., Any], key: jax.Array, inputs: Any) -> Any:
    rngs = into_collection(jax.random.fold_in(key, 0), setup.streams.for_init)
    with explained("init"):
        variables = setup.placement.as_one_device(lambda: init(rngs, *inputs))
    _check_variables(variables)
    return variables


def _state_of(setup: Setup, variables: Any, key: jax.Array, inputs: Any) -> TrainState:
    def mutate() -> Any:
        if inputs is None:
            return {}
        return setup.placement.as_one_device(lambda: setup.forward(variables, inputs, key)[1])

    params, model_state = variables["params"], lasting_state(variables, mutate)
    if setup.policy is not None:
        params, model_state = setup.policy.to_master((params, model_state))
    return TrainState(params, model_state, full_optimizer(setup.task).init(params))


def _own_copy(leaf: Any) -> Any:
    array = jnp.asarray(leaf)
    return strongly_typed(array, array.dtype).copy()


def _check_variables(variables: Any) -> None:
    if isinstance(variables, Mapping) and not variables:
        raise ValueError('init gave no variables: the model has no "params" to train')
    if not isinstance(variables, Mapping) or "params" not in variables:
        found = list(variables) if isinstance(variables, Mapping) else type(variables).__name__
        raise ValueError(
            f'init must give variables with a "params" collection, but gave {found}: '
            'wrap bare parameters as {"params": params}'
        )
