"""What to train."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import jax.numpy as jnp
import optax

from flax_extra._internal.checks import one_of, whole_number
from flax_extra.data import check_iterable
from flax_extra.optimizer import dynamic_loss_scale, is_loss_scaled
from flax_extra.precision import Policy, as_policy
from flax_extra.step import check_function, check_metrics

_LOOP_METRICS = (
    "seconds_per_step",
    "gradients_l2norm",
    "weights_l2norm",
    "loss",
    "loss_scale",
    "skipped_steps",
)


@dataclass(frozen=True, eq=False)
class TrainTask:
    """A model, an optimizer, a loss and the data to train on.

    Attributes:
        apply: The model's `apply`, in training mode. It gets the variables and `*inputs`.
        optimizer: Any optax transformation. Its `update` gets `params` and `value=loss`.
        loss: Gets `(*outputs, *targets)`. Returns the mean over the batch, or `(mean, weight)`
            where the terms counted are not the rows, as with padded tokens.
        data: Yields `(inputs, targets)` batches.
        metrics: Names and functions, called as the loss is, to report on the training batches.
        precision: A `Policy` or a dtype's name. `"float16"` brings dynamic loss scaling, unless
            the optimizer has a loss scale of its own.
        n_micro_batches: Cuts each batch into this many parts, which take turns to save memory.
            There is still one optimizer step for the whole batch.
        reduction: `"sum"` declares a summed loss, whose parts are added and not averaged.
    """

    apply: Callable[..., Any]
    optimizer: optax.GradientTransformation
    loss: Callable[..., Any]
    data: Iterable[Any] = field(repr=False)
    _: KW_ONLY
    metrics: Mapping[str, Callable[..., Any]] | None = None
    precision: Policy | str | None = None
    n_micro_batches: int = 1
    reduction: str = "mean"
    _compiled: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        check_function("apply", self.apply)
        check_function("loss", self.loss)
        check_iterable(self.data)
        check_metrics(self.metrics or {})
        whole_number("n_micro_batches", self.n_micro_batches)
        one_of("reduction", self.reduction, ("mean", "sum"))
        as_policy(self.precision)
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise ValueError(
                "optimizer must be an optax transformation, such as optax.adam(1e-3), "
                f"but got {self.optimizer!r}"
            )
        for name in self.metrics or {}:
            if name in _LOOP_METRICS:
                raise ValueError(f"the loop reports {name!r} itself: rename that metric")

    def with_data(self, data: Iterable[Any]) -> Self:
        """Returns this task on other data. Loops over the two share what they compile."""
        check_iterable(data)
        task = copy.copy(self)
        object.__setattr__(task, "data", data)
        return task


def full_optimizer(task: TrainTask) -> optax.GradientTransformationExtraArgs:
    """Returns the task's optimizer, under the loss scale that its precision needs."""
    policy = as_policy(task.precision)
    needs_scale = policy is not None and policy.compute_dtype == jnp.float16
    if needs_scale and not is_loss_scaled(task.optimizer):
        return dynamic_loss_scale(task.optimizer)
    return optax.with_extra_args_support(task.optimizer)
