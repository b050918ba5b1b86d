"""The step of a `StepTask`: the user's own function, checked and spread over the devices."""

from collections.abc import Callable, Mapping
from typing import Self

import jax

from flax_extra._internal.batch import Batch, unmarked
from flax_extra._internal.jaxpr import UPDATE_SCOPE
from flax_extra.precision import Policy
from flax_extra.sharding import Peers, Placement
from flax_extra.state import TrainState
from flax_extra.step._contract import LOSS, same_types
from flax_extra.step._freezing import Frozen
from flax_extra.step._model._collections import lasting_state
from flax_extra.step._scores import Mean, Scores, add_metric
from flax_extra.step._tasks import StepTask
from flax_extra.typing import Params, PyTree, Variables


class OwnStep:
    """A `TaskStep`."""

    max_skips = 0
    policy: Policy | None = None
    has_static_loss_scale = False

    def __init__(self, task: StepTask, placement: Placement) -> None:
        self._task = task
        self._placement = placement

    def initial_state(
        self, variables: Variables, inputs: tuple[PyTree, ...] | None, key: jax.Array
    ) -> tuple[TrainState, Frozen]:
        params = variables["params"]
        init = self._task.init_optimizer
        optimizer_state = () if init is None else init(params)
        return TrainState(params, lasting_state(variables, dict), optimizer_state), Frozen()

    def review(self, state: TrainState) -> None:
        """The loop cannot tell what the user's step will do with its state."""

    def on(self, placement: Placement) -> Self:
        return type(self)(self._task, placement)

    def __call__(
        self,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
        number: jax.Array,
        whole: Callable[[Params], Params],
    ) -> tuple[TrainState, Scores]:
        state = state._replace(params=whole(state.params))
        return self._placement.spread(self._on_device, (state, key, number), batch)

    def _on_device(
        self, shared: tuple[TrainState, jax.Array, jax.Array], rows: Batch, peers: Peers
    ) -> tuple[TrainState, Scores]:
        state, key, number = shared
        # A copy of the containers, so that a step which edits them in place can still be checked.
        given = jax.tree.map(lambda leaf: leaf, state)
        inputs, targets = unmarked(rows)
        own_key = peers.own_key(key)
        with jax.named_scope(UPDATE_SCOPE):
            new, metrics = _read(self._task.step(given, (inputs, targets), own_key, number))
        new = same_types(state, new)
        model_state = same_types(state.model_state, new.model_state, peers.agree)
        return new._replace(model_state=model_state), Scores.of(metrics, rows.n_rows).across(peers)


def _read(result: object) -> tuple[TrainState, dict[str, Mean]]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], TrainState)):
        items = result if type(result) is tuple else (result,)
        found = ", ".join(type(item).__name__ for item in items)
        raise ValueError(
            f"the step must return (TrainState, metrics), but returned ({found}): "
            'return state._replace(params=...), {"loss": loss}'
        )
    state, metrics = result
    if not isinstance(metrics, Mapping) or LOSS not in metrics:
        found = str(list(metrics)) if isinstance(metrics, Mapping) else type(metrics).__name__
        raise ValueError(
            f'the step\'s metrics must be a dict with a "loss", but got {found}: '
            'return state, {"loss": loss}'
        )
    named: dict[str, Mean] = {}
    add_metric(named, "", {LOSS: metrics[LOSS], **metrics})
    return state, named
