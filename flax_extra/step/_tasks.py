"""What to train."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import get_args

import optax

from flax_extra._internal.checks import check_optimizer, one_of, whole_number
from flax_extra._internal.describe import describe_call
from flax_extra._internal.whole_set import WholeSet
from flax_extra.data import check_iterable, split_by
from flax_extra.precision import Policy, as_policy
from flax_extra.step._freezing import check_trainable
from flax_extra.step._model._apply import check_function
from flax_extra.step._scores import check_metrics
from flax_extra.typing import Apply, Data, Loss, Metric, Params, Reduction, Step, Trainable

_LOOP_METRICS = (
    "seconds_per_step",
    "gradients_l2norm",
    "weights_l2norm",
    "loss",
    "loss_scale",
    "skipped_steps",
)


@dataclass(frozen=True, eq=False, repr=False)
class TrainTask:
    """A model, an optimizer, a loss and the data to train on.

    Attributes:
        apply: The model's `apply`, which gets the variables and `*inputs`. A switch such as `train`
            that is unbound is set to training.
        optimizer: An optax transformation. Its `update` gets `params` and `value=loss`, and a line
            search also gets `grad` and `value_fn`.
        loss: Gets `(*outputs, *targets)`, or is an `objective`. It returns the mean over the batch,
            or `(mean, weight)` when averaging over something other than examples, such as tokens.
        data: Yields `(inputs, targets)` batches.
        targets: A key, or a tuple of keys, if each batch is one `Mapping`. Those entries are the
            targets, and the others reach `init` and `apply` as keyword arguments.
        metrics: Names and functions, called as the loss is, to report on the training batches.
        precision: A `Policy` or a dtype's name, for mixed precision. `"float16"` brings dynamic
            loss scaling, unless the optimizer has a loss scale of its own.
        n_micro_batches: Accumulates gradients over this many micro-batches, to save memory. There
            is still one optimizer step for the whole batch.
        reduction: `"sum"` declares a summed loss, whose parts are added and not averaged.
        trainable: The parameters to train, as a glob over their paths, a list of globs, or a
            function `(path, leaf) -> bool`. The others are frozen. By default all train.
        skip_non_finite: How many steps in a row may be skipped because their loss or gradients
            are not finite. A skipped step uses up its batch, and changes no state.
        remat: Whether the backward pass computes most activations again, in place of keeping them.
            By default it does only if the step would not fit the loop's `memory_limit` otherwise.
        layer_metrics: Whether checkpoints have the group `"layers"`: the norms of each trainable
            module's gradients, updates and weights at their step.
    """

    apply: Apply
    optimizer: optax.GradientTransformation
    loss: Loss
    data: Data
    _: KW_ONLY
    targets: str | Sequence[str] | None = None
    metrics: Mapping[str, Metric] | None = None
    precision: Policy | str | None = None
    n_micro_batches: int = 1
    reduction: Reduction = "mean"
    trainable: Trainable | None = None
    skip_non_finite: int = 0
    remat: bool | None = None
    layer_metrics: bool = False

    def __post_init__(self) -> None:
        check_function("apply", self.apply)
        check_function("loss", self.loss)
        check_iterable(self.data)
        split_by(self.targets)
        check_metrics(self.metrics or {})
        check_metric_names(self.metrics or {})
        whole_number("n_micro_batches", self.n_micro_batches)
        whole_number("skip_non_finite", self.skip_non_finite, minimum=0)
        one_of("reduction", self.reduction, get_args(Reduction))
        if not isinstance(self.remat, bool | None):
            raise ValueError(f"remat must be True, False or None, but got {self.remat!r}")
        if not isinstance(self.layer_metrics, bool):
            raise ValueError(f"layer_metrics must be True or False, but got {self.layer_metrics!r}")
        as_policy(self.precision)
        check_optimizer(self.optimizer)
        check_trainable(self.trainable)
        for name, function in {"loss": self.loss, **(self.metrics or {})}.items():
            if isinstance(function, WholeSet):
                raise ValueError(f"{name} is a whole_set metric: give it to an EvalTask")

    def __repr__(self) -> str:
        return describe_call(self)


@dataclass(frozen=True, eq=False, repr=False)
class StepTask:
    """A training step of your own, and the data to run it on.

    The loop compiles, donates, shards, reports and resumes it as it does its own step. Under
    `"pmap"` the step runs on each device with a key of its own, and averages its gradients itself.

    Attributes:
        step: A `flax_extra.typing.Step`: `(state, batch, key, number) -> (state, metrics)`.
        data: Yields `(inputs, targets)` batches.
        init_optimizer: Builds `state.optimizer_state`, which may be any pytree of arrays, from the
            parameters. By default that state is `()`.
    """

    step: Step
    data: Data
    _: KW_ONLY
    init_optimizer: Callable[[Params], optax.OptState] | None = None

    def __post_init__(self) -> None:
        check_function("step", self.step)
        check_iterable(self.data)
        if not (self.init_optimizer is None or callable(self.init_optimizer)):
            raise ValueError(
                "init_optimizer must be a function of the parameters, such as optimizer.init, "
                f"but got a {type(self.init_optimizer).__name__}"
            )

    def __repr__(self) -> str:
        return describe_call(self)


def check_metric_names(names: Iterable[str]) -> None:
    """Raises if a training metric would hide one of the loop's own."""
    for name in names:
        if name in _LOOP_METRICS:
            raise ValueError(f"the loop reports {name!r} itself: rename that metric")
