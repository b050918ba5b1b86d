"""The settings of a learner, apart from what it does, for the code that carries them out."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import optax

from flax_extra._internal.checks import check_optimizer, one_of, whole_number
from flax_extra.precision import Policy, as_policy
from flax_extra.state import Progress
from flax_extra.step import check_metrics, is_objective, modes
from flax_extra.typing import Loss, Metric


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """The fields of a `Learner`, which describes them."""

    model: Any
    optimizer: optax.GradientTransformation = optax.adam(1e-3)
    _: KW_ONLY
    n_epochs: int = 10
    batch_size: int = 64
    task: Literal["classification", "regression"] | None = None
    loss: Loss | None = None
    metrics: Mapping[str, Metric] | None = None
    preprocess: bool = True
    precision: Policy | str | None = None
    on_step: Callable[[Progress], object] | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        modes(self.model)
        as_policy(self.precision)
        check_optimizer(self.optimizer)
        whole_number("n_epochs", self.n_epochs)
        whole_number("batch_size", self.batch_size)
        whole_number("seed", self.seed, minimum=0)
        one_of("task", self.task, (None, "classification", "regression"))
        for name, function in {"loss": self.loss, "on_step": self.on_step}.items():
            if function is not None and not callable(function):
                raise ValueError(f"{name} must be a function or None, but got {function!r}")
        if self.loss is not None and is_objective(self.loss):
            raise ValueError(
                "a Learner scores its loss on stored outputs, so loss cannot be an objective: pass "
                "a function of (outputs, targets), or train with a TrainLoop"
            )
        if self.metrics is not None:
            check_metrics(self.metrics)
            if "loss" in self.metrics:
                raise ValueError("metrics has the name 'loss', which is taken: choose another")
