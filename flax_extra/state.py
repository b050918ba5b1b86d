"""The values that a loop hands to the user's code."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import optax

from flax_extra._internal.eval_weights import evaluation_params
from flax_extra._internal.origin import Origin
from flax_extra._internal.output import html_table
from flax_extra._internal.trees import without
from flax_extra.typing import Params, PyTree, Strategy, Variables

__all__ = ["Checkpoint", "Layout", "Progress", "TrainState"]

_ARRAY_FIELDS = frozenset({"model_params", "model_state", "optimizer_state"})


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
        metrics: Python floats, as `metrics[group][name]`.
        run_id: Names the run. A resumed loop keeps it, and a fresh loop draws a new one.
        data_state: Where the training data stands after `step`: JSON values and bytes.
        stage_state: JSON values that a stage adds ahead of the writer, and finds again on the
            checkpoints of a resumed loop.
        n_steps: The step at which the loop will stop, where it is known. It is not stored.
        layout: The devices and strategy of the loop. It is not stored.
        epoch: The pass over the data that `step` belongs to, from 0.
        is_preempted: Whether SIGTERM caused this checkpoint, or cut its evaluation short.
    """

    step: int
    model_params: Params = field(default_factory=dict, repr=False)
    model_state: Variables = field(default_factory=dict, repr=False)
    optimizer_state: optax.OptState = field(default=None, repr=False)
    loss: float = math.nan
    n_completed_steps: int = 0
    elapsed_time: float = 0.0
    is_last: bool = False
    metrics: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    run_id: str = ""
    data_state: PyTree = field(default=None, repr=False)
    stage_state: Mapping[str, Any] = field(default_factory=dict, repr=False)
    n_steps: int | None = field(default=None, repr=False)
    layout: Layout | None = field(default=None, repr=False)
    epoch: int = 0
    is_preempted: bool = False
    _origin: Origin = field(default_factory=Origin, repr=False)

    def __post_init__(self) -> None:
        # Replaced weights must not be kept alive by the record of which ones were trained.
        if self._origin.trained_leaves and not self._origin.has_trained(vars(self)["model_params"]):
            object.__setattr__(
                self, "_origin", dataclasses.replace(self._origin, trained_leaves=())
            )

    if not TYPE_CHECKING:  # A type checker would take any misspelt attribute for a valid one.

        def __getattribute__(self, name: str) -> object:
            if name in _ARRAY_FIELDS and (loan := self._origin.loan) and loan.has_ended:
                raise ValueError(
                    f"{name} of step {self.step} was donated to the next training step, because "
                    "the loop has donate_checkpoints=True: use a checkpoint before the loop goes "
                    "on, copy what you need from it, or read the stored one"
                )
            return object.__getattribute__(self, name)

    @property
    def variables(self) -> dict[str, Any]:
        """The parameters and the other collections, as `model.apply` takes them."""
        return {"params": self.model_params, **self.model_state}

    @property
    def trainable_params(self) -> Params:
        """The part of `model_params` that the task's `trainable` selects."""
        return without(self.model_params, self._origin.frozen)

    @property
    def eval_variables(self) -> dict[str, Any]:
        """The weights to evaluate and to ship.

        They are the moving average under `average_weights`, the evaluation point under optax's
        schedule-free optimizers, and otherwise `variables`, as they also are once `model_params`
        has been replaced.
        """
        if not self._origin.has_trained(self.model_params):
            return self.variables
        params = evaluation_params(self.optimizer_state, self.model_params)
        return {"params": params, **self.model_state}

    @property
    def flat_metrics(self) -> dict[str, float]:
        """The metrics as `{"group/name": value}`, which is what experiment trackers take."""
        groups = self.metrics.items()
        return {f"{group}/{name}": x for group, values in groups for name, x in values.items()}

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with the given fields changed."""
        return dataclasses.replace(self, **changes)

    def with_metrics(self, group: str, values: Mapping[str, Any]) -> Self:
        """Returns a copy with the scalars in `values` added to `metrics[group]`."""
        added = {name: _scalar(f"{group}/{name}", value) for name, value in values.items()}
        merged = {**self.metrics.get(group, {}), **added}
        return self.replace(metrics={**self.metrics, group: merged})

    def metric(self, name: str, group: str = "eval") -> float:
        """Returns `metrics[group][name]`, or raises a `ValueError` that lists what there is."""
        if name in self.metrics.get(group, {}):
            return self.metrics[group][name]
        if self.is_preempted and group in self.metrics and group != "train":
            return math.nan  # A metric that returns a dict may not have shown its names yet.
        known = ", ".join(self.flat_metrics)
        raise ValueError(
            f"step {self.step} has no metric {group}/{name} (it has {known or 'none'}): "
            "check the name and the group, and put the stage that computes it earlier"
        )

    def __repr__(self) -> str:
        flags = "".join(f", {n}=True" for n in ("is_last", "is_preempted") if getattr(self, n))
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
        metrics: The task's metrics on this step's batch.
        fold: The fold, from 0, or `None` outside cross-validation.
        repeat: The repeat, from 0, or `None` outside cross-validation.
        n_steps: The step at which the loop will stop, where it is known.
    """

    step: int
    epoch: int
    loss: float
    metrics: Mapping[str, float] = field(default_factory=dict)
    fold: int | None = None
    repeat: int | None = None
    n_steps: int | None = None


def _size(tree: PyTree) -> str:
    sizes = [getattr(leaf, "size", 1) for leaf in jax.tree.leaves(tree)]
    if not sizes:
        return "<empty>"
    return f"<{sum(sizes):,} values in {len(sizes)} array{'s' * (len(sizes) != 1)}>"


def _scalar(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        shape = getattr(value, "shape", None)
        found = repr(value) if shape is None else f"shape {tuple(shape)}"
        raise ValueError(f"the metric {name} must be one number, but got {found}") from None
