"""The values that a loop hands to the user's code."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias

import jax
import optax

from flax_extra._internal.checks import is_array, one_number
from flax_extra._internal.eval_weights import (
    STATISTICS,
    evaluation_params,
    has_eval_weights,
    is_edited,
    statistics_of_average,
)
from flax_extra._internal.output import html_table
from flax_extra._internal.trees import without
from flax_extra.typing import Params, PyTree, Strategy, Variables

__all__ = ["Checkpoint", "Interval", "Layout", "Progress", "Repeat", "TrainState"]

_ARRAY_FIELDS = frozenset({"model_params", "model_state", "optimizer_state"})

Repeat: TypeAlias = Literal["unfinished", "stopped", "ended"]
"""Why a loop yields a step that the stages have seen before.

- `"unfinished"`: preemption may have kept a stage from its work on this step.
- `"stopped"`: the run has resumed from a checkpoint with `should_stop`, so that it can stop again.
- `"ended"`: no further step could be trained, so this one has turned out to be the last.
"""


class TrainState(NamedTuple):
    """What a training step takes and returns.

    Attributes:
        params: What is under `"params"` in the model's variables.
        model_state: The model's other collections, such as `"batch_stats"`.
        optimizer_state: Any pytree of arrays, such as an optax state.
    """

    params: Params
    model_state: Variables
    optimizer_state: optax.OptState

    def __repr__(self) -> str:
        parts = (f"{name}={_size(tree)}" for name, tree in self._asdict().items())
        return f"TrainState({', '.join(parts)})"


class Layout(NamedTuple):
    """Where and how a checkpoint was trained, so that evaluation can do the same.

    Attributes:
        devices: The devices, or the mesh if one was given.
        strategy: How the batch and the state were split among them.
        axis_name: The axis, or the axes, that split the batch.
    """

    devices: "tuple[jax.Device, ...] | jax.sharding.Mesh"
    strategy: Strategy
    axis_name: str | tuple[str, ...]

    def __repr__(self) -> str:
        devices = self.devices
        where = f"mesh {dict(devices.shape)}" if hasattr(devices, "shape") else len(devices)
        return f"Layout(devices={where}, strategy={self.strategy!r}, axis_name={self.axis_name!r})"


class Interval(NamedTuple):
    """What a loop did since its previous checkpoint.

    Attributes:
        previous_step: The step of the previous checkpoint that an undisturbed run has too.
        n_examples: The examples, over all processes. `None` for a step trained before a resume.
        n_terms: The sum of the loss's weights, if it returns `(mean, weight)`.
        data_wait_time: The seconds of `elapsed_time` in which training waited for the data.
        end_time: `time.monotonic()` at its end. It tells a checkpoint that was kept for later
            from one that was trained after a rollback.
    """

    previous_step: int | None = None
    n_examples: int | None = None
    n_terms: float | None = None
    data_wait_time: float | None = None
    end_time: float | None = None


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A run as it stands after one step.

    Its arrays have no device axis, and stay valid for as long as you hold them, unless the loop
    was given `donate_checkpoints=True`.

    Attributes:
        step: The number of steps trained since the run began.
        model_params: What is under `"params"` in the model's variables.
        model_state: The model's other collections, such as `"batch_stats"`.
        optimizer_state: The optax state.
        loss: The mean loss since the previous checkpoint.
        n_completed_steps: The steps trained since the previous checkpoint.
        elapsed_time: The seconds that those steps took, without the time spent in stages.
        is_last: Whether the loop ends here.
        metrics: Python floats, as `metrics[group][name]`. A `whole_set` metric may be an array.
        run_id: Names the run. A resumed loop keeps it, and a fresh loop draws a new one.
        data_state: Where the training data stands after `step`: JSON values and bytes.
        stage_state: JSON values that a stage adds ahead of the writer, and finds again on the
            checkpoints of a resumed loop. `StatefulStage` looks after them.
        n_steps: The step at which the loop will stop, where it is known. It is not stored.
        layout: The devices and strategy of the loop. It is not stored.
        epoch: The pass over the data that `step` belongs to, from 0.
        is_preempted: Whether preemption caused this checkpoint, or made a stage give up on it.
        should_stop: Whether a stage has decided that the run is over. It is False from the loop.
        n_examples: The examples trained on since the run began, over all processes, if known.
        n_terms: The sum of the loss's weights since the run began, such as tokens, if known.
        interval: The work since the previous checkpoint. It is not stored.
        repeat_reason: Why this step is yielded again, or `None` for a new step. It is not stored.
        is_saved: Whether a `CheckpointFileWriter` has taken this checkpoint from its loop, so that
            it is too late to change `stage_state`. It is not stored.
        loop_state: JSON values that only a resumed loop reads.
        frozen_paths: The "/"-joined paths in `model_params` that do not train.
        params_checksum: Of the weights that the optimizer produced, where it keeps others to
            evaluate. It tells a copy of `model_params` from an edit.
        statistics_checksum: The same for `"batch_stats"`.
    """

    step: int
    model_params: Params = field(default_factory=dict, repr=False)
    model_state: Variables = field(default_factory=dict, repr=False)
    optimizer_state: optax.OptState = field(default=None, repr=False)
    loss: float = math.nan
    n_completed_steps: int = 0
    elapsed_time: float = 0.0
    is_last: bool = False
    metrics: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    run_id: str = ""
    data_state: PyTree = field(default=None, repr=False)
    stage_state: Mapping[str, Any] = field(default_factory=dict, repr=False)
    n_steps: int | None = field(default=None, repr=False)
    layout: Layout | None = field(default=None, repr=False)
    epoch: int = 0
    is_preempted: bool = False
    should_stop: bool = False
    n_examples: int | None = None
    n_terms: float | None = None
    interval: Interval | None = None
    repeat_reason: Repeat | None = None
    is_saved: bool = False
    loop_state: Mapping[str, PyTree] = field(default_factory=dict)
    frozen_paths: frozenset[str] = frozenset()
    params_checksum: int | None = None
    statistics_checksum: int | None = None

    if not TYPE_CHECKING:  # A type checker would take any misspelt attribute for a valid one.

        def __getattribute__(self, name: str) -> object:
            value = object.__getattribute__(self, name)
            # JAX's own error would come later, and would not say why the array is gone.
            is_loops = name in _ARRAY_FIELDS and self.layout is not None
            if is_loops and any(map(_is_deleted, jax.tree.leaves(value))):
                raise ValueError(
                    f"{name} of step {self.step} was donated, as it is to the next training step "
                    "under donate_checkpoints=True: use a checkpoint before the loop goes on, "
                    "copy what you need from it, or read the stored one"
                )
            return value

    @property
    def variables(self) -> dict[str, Any]:
        """The parameters and the other collections, as `model.apply` takes them."""
        return {"params": self.model_params, **self.model_state}

    @property
    def trainable_params(self) -> Params:
        """The part of `model_params` that the task's `trainable` selects."""
        return without(self.model_params, self.frozen_paths)

    @property
    def eval_variables(self) -> dict[str, Any]:
        """The weights to evaluate and to ship.

        They are the moving average under `average_weights`, with batch statistics of its own, the
        evaluation point under optax's schedule-free optimizers, and otherwise `variables`. Copying
        or moving `model_params` changes nothing, but edited weights are evaluated as they are.
        """
        state = self.optimizer_state
        if not has_eval_weights(state) or is_edited(self.trainable_params, self.params_checksum):
            return self.variables
        variables = self.variables
        variables["params"] = evaluation_params(state, self.model_params, self.trainable_params)
        statistics = statistics_of_average(state)
        trained = self.model_state.get(STATISTICS)
        if statistics is not None and not is_edited(trained, self.statistics_checksum):
            variables[STATISTICS] = statistics
        return variables

    @property
    def flat_metrics(self) -> dict[str, float]:
        """The metrics as `{"group/name": number}`, which trackers take. Arrays are left out."""
        return {
            f"{group}/{name}": value
            for group, values in self.metrics.items()
            for name, value in values.items()
            if not is_array(value)
        }

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with the given fields changed.

        Raises:
            ValueError: If the writer has saved the checkpoint, and would miss a new `stage_state`.
        """
        if not _ARRAY_FIELDS.isdisjoint(changes):  # That is no longer what was saved.
            changes.setdefault("is_saved", False)
        if "stage_state" in changes and changes.get("is_saved", self.is_saved):
            _refuse_late_state(self.stage_state, changes["stage_state"])
        return dataclasses.replace(self, **changes)

    def with_metrics(self, group: str, values: Mapping[str, Any]) -> Self:
        """Returns a copy with the scalars in `values` added to `metrics[group]`."""
        added = {name: one_number(f"{group}/{name}", value) for name, value in values.items()}
        merged = {**self.metrics.get(group, {}), **added}
        return self.replace(metrics={**self.metrics, group: merged})

    def metric(self, name: str, group: str = "eval") -> Any:
        """Returns `metrics[group][name]`, or raises a `ValueError` that lists what there is."""
        if name in self.metrics.get(group, {}):
            return self.metrics[group][name]
        if self.is_preempted and group in self.metrics and group != "train":
            return math.nan  # A metric that returns a dict may not have shown its names yet.
        known = ", ".join(f"{g}/{name}" for g, values in self.metrics.items() for name in values)
        raise ValueError(
            f"step {self.step} has no metric {group}/{name} (it has {known or 'none'}): "
            "check the name and the group, and put the stage that computes it earlier"
        )

    def __repr__(self) -> str:
        names = ("is_last", "is_preempted", "should_stop")
        flags = "".join(f", {name}=True" for name in names if getattr(self, name))
        metrics = ", ".join(f"{name!r}: {x:.4g}" for name, x in self.flat_metrics.items())
        return f"Checkpoint(step={self.step}, epoch={self.epoch}{flags}, metrics={{{metrics}}})"

    def _repr_html_(self) -> str:
        ending = ", preempted" if self.is_preempted else ", last" if self.is_last else ""
        rows = [(name, f"{value:.6g}") for name, value in self.flat_metrics.items()]
        caption = f"Checkpoint at step {self.step}, epoch {self.epoch}{ending}"
        return html_table(("metric", "value"), rows, caption)


@dataclass(frozen=True)
class Progress:
    """What `on_step` learns about one step.

    Attributes:
        step: The step, from 1.
        epoch: The pass over the data, from 0.
        loss: The loss on this step's batch.
        metrics: The task's metrics on this step's batch, and its injected `learning_rate`.
        fold: The fold, from 0, or `None` outside cross-validation.
        repeat: The repeat, from 0, or `None` outside cross-validation.
        n_steps: The step at which the loop will stop, where it is known.
        run_id: Names the run, as a checkpoint's does.
    """

    step: int
    epoch: int
    loss: float
    metrics: Mapping[str, float] = field(default_factory=dict)
    fold: int | None = None
    repeat: int | None = None
    n_steps: int | None = None
    run_id: str = field(default="", repr=False, compare=False)


def _is_deleted(leaf: object) -> bool:
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_concrete and leaf.is_deleted()  # type: ignore[attr-defined]


def _refuse_late_state(saved: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    for key, value in new.items():
        if key not in saved or saved[key] is not value:
            raise ValueError(
                f"a stage sets stage_state[{key!r}] after the checkpoint writer, so a resumed run "
                "would have lost it: put that stage ahead of the CheckpointFileWriter. If the "
                "state need not be stored, give the stage checkpoint.replace(is_saved=False)"
            )


def _size(tree: PyTree) -> str:
    sizes = [getattr(leaf, "size", 1) for leaf in jax.tree.leaves(tree)]
    if not sizes:
        return "<empty>"
    return f"<{sum(sizes):,} values in {len(sizes)} array{'s' * (len(sizes) != 1)}>"
