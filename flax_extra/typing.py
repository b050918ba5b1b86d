"""The contracts between the library and your code.

Nothing has to inherit from these: any function or object of the right shape will do.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, runtime_checkable

import jax
from jax.typing import ArrayLike

if TYPE_CHECKING:
    from flax_extra.state import Checkpoint, TrainState

__all__ = [
    "Apply",
    "Data",
    "Devices",
    "Init",
    "Loss",
    "Metric",
    "Model",
    "Params",
    "PyTree",
    "Reduction",
    "Score",
    "Stage",
    "StatefulData",
    "Step",
    "Strategy",
    "Trainable",
    "Variables",
]


class Stage(Protocol):
    """Anything that is done with a checkpoint: evaluating, logging, plotting or saving it."""

    def __call__(self, checkpoint: "Checkpoint", /) -> "Checkpoint":
        """Returns the checkpoint, or a copy with something added, for the next stage."""


PyTree: TypeAlias = Any
"""Arrays in nested containers. Python's types cannot describe one more closely."""

Params: TypeAlias = PyTree
"""What is under `"params"` in a model's variables."""

Variables: TypeAlias = Mapping[str, PyTree]
"""A model's collections by name, such as `"params"` and `"batch_stats"`."""

Init: TypeAlias = Callable[..., Variables]
"""A model's `init`: `(rngs, *inputs) -> variables`."""

Apply: TypeAlias = Callable[..., PyTree]
"""A model's `apply`: `(variables, *inputs) -> outputs`.

It is given `rngs=` and `mutable=` if it takes them, and then answers as Flax's `apply` does.
"""

Score: TypeAlias = ArrayLike | tuple[ArrayLike, ArrayLike]
"""A mean over the batch, or `(mean, weight)` when averaging over something else, such as tokens."""

Loss: TypeAlias = Callable[..., Score]
"""`(*outputs, *targets) -> score`, or an `objective`."""

Metric: TypeAlias = Callable[..., Score | Mapping[str, Score]]
"""As a `Loss`. It may also return a dict, whose keys name the results."""


class Model(Protocol):
    """What an `objective` is given: the model, with the variables of the current step."""

    @property
    def params(self) -> Params:
        """The parameters. The objective is differentiated with respect to them."""

    @property
    def variables(self) -> Variables:
        """The parameters, and the other collections as the calls so far have left them."""

    @property
    def step(self) -> jax.Array:
        """The traced number of this step, from 1. In evaluation it is the checkpoint's."""

    def __call__(self, *args: PyTree, **kwargs: object) -> PyTree:
        """Runs `apply` with the current variables and fresh random streams."""

    def key(self) -> jax.Array:
        """Returns a new random key."""

    def report(self, name: str, mean: Score) -> None:
        """Adds a metric."""


class Step(Protocol):
    """One training step, as a pure function."""

    def __call__(
        self,
        state: "TrainState",
        batch: tuple[PyTree, PyTree],
        key: jax.Array,
        number: jax.Array,
        /,
    ) -> tuple["TrainState", Mapping[str, Score]]:
        """Returns the next state, and scalar metrics that include a `"loss"`.

        Args:
            state: The state after the previous step.
            batch: `(inputs, targets)`, with the structure that the data gave.
            key: A random key that depends on the run's key and on `number` alone.
            number: The number of this step, from 1, as an int32.
        """


Data: TypeAlias = Iterable[PyTree]
"""Yields `(inputs, targets)` batches. Each iteration is one epoch."""


@runtime_checkable
class StatefulData(Protocol):
    """Data, or its iterator, that can save its position, which makes a resume exact.

    PyTorch's spelling, `state_dict` and `load_state_dict`, works too.
    """

    def get_state(self) -> PyTree:
        """Returns the position after the last batch, as JSON values, bytes and arrays."""

    def set_state(self, state: PyTree, /) -> None:
        """Goes to a position that `get_state` returned."""


Trainable: TypeAlias = str | Sequence[str] | Callable[[str, jax.Array], bool]
"""The parameters to train: a glob, several, or a function of a "/"-joined path and its leaf."""

Devices: TypeAlias = "Sequence[jax.Device] | jax.sharding.Mesh | int | None"
"""Devices, a mesh of them, or how many. `None` is the mesh in scope, or else all devices."""

Strategy: TypeAlias = Literal["jit", "pmap", "fsdp"]
"""How the batch and the state are split among the devices."""

Reduction: TypeAlias = Literal["mean", "sum"]
"""Whether a loss is a mean or a sum over the batch."""
