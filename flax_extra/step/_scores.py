"""Losses and metrics as named, weighted means, so that parts of a batch can be combined."""

import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from flax_extra._internal.trees import as_vector
from flax_extra.sharding import Peers


class Mean(NamedTuple):
    """What a loss or a metric said of a batch. Without a weight it is a mean over the examples."""

    value: jax.Array
    weight: jax.Array | None = None

    @classmethod
    def of(cls, what: str, result: object) -> Self:
        """Reads a mean or a `(mean, weight)` pair. `what` names its source in errors."""
        if isinstance(result, tuple | list) and len(result) == 2 and result[1] is not None:
            weight = _scalar(f"the weight of {what}", result[1])
            return cls(_scalar(what, result[0]), jax.lax.stop_gradient(weight))
        return cls(_scalar(what, result[0] if isinstance(result, cls) else result))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scores:
    """Named means, and the weight behind each.

    Attributes:
        names: The metrics, in the order in which they are reported.
        weighted: Those that gave a weight of their own. The others weigh by their examples.
        means: A value for each name.
        weights: A weight for each name.
        layers: The task's `layer_metrics`, which are of one step and never averaged.
    """

    names: tuple[str, ...] = field(metadata={"static": True})
    weighted: frozenset[str] = field(metadata={"static": True})
    means: jax.Array
    weights: jax.Array
    layers: dict[str, jax.Array] = field(default_factory=dict)

    @classmethod
    def of(cls, named: Mapping[str, Mean], n_rows: int) -> Self:
        return cls(
            tuple(named),
            frozenset(name for name, mean in named.items() if mean.weight is not None),
            as_vector((mean.value for mean in named.values()), float),
            as_vector((n_rows if m.weight is None else m.weight for m in named.values()), float),
        )

    def __getitem__(self, name: str) -> Mean:
        index = self.names.index(name)
        return Mean(self.means[index], self.weights[index])

    def adding(self, values: Mapping[str, jax.Array]) -> Self:
        """Returns these scores with more, which describe the whole step."""
        return replace(
            self,
            names=(*self.names, *values),
            means=jnp.concatenate([self.means, as_vector(values.values(), float)]),
            weights=jnp.concatenate([self.weights, jnp.ones(len(values))]),
        )

    def totals(self) -> Self:
        """Returns weighted sums in place of the means. Those of several parts can be added."""
        # The mean of no terms is usually 0/0, and must not spoil the other parts.
        return replace(self, means=jnp.where(self.weights == 0, 0, self.means * self.weights))

    def from_totals(self) -> Self:
        """Undoes `totals`."""
        return replace(self, means=self.means / self.weights)

    def across(self, peers: Peers) -> Self:
        """Returns the scores of the whole batch, given each device's."""
        return self if peers.size == 1 else peers.sum(self.totals()).from_totals()

    def as_sums(self, names: Collection[str]) -> Self:
        """Gives a weight of one to these metrics, which are sums and so have no terms to count."""
        is_sum = as_vector((name in names for name in self.names), bool)
        means = jnp.where(is_sum & (self.weights == 0), 0, self.means)
        weights = jnp.where(is_sum, 1, self.weights)
        return replace(self, weighted=self.weighted.difference(names), means=means, weights=weights)

    def named(self) -> dict[str, Mean]:
        """Undoes `of`."""
        means = {name: self[name] for name in self.names}
        return {n: mean if n in self.weighted else Mean(mean.value) for n, mean in means.items()}


def add_metric(named: dict[str, Mean], name: object, result: object) -> None:
    """Adds what a metric returned: under `name`, or under its own keys if it is a dict."""
    for key, value in result.items() if isinstance(result, Mapping) else [(name, result)]:
        if not isinstance(key, str):
            raise ValueError(f"a metric's name must be a string, but got {key!r}")
        if key in named:
            raise ValueError(f"two metrics are named {key!r}: rename one")
        named[key] = Mean.of(f"the metric {key!r}", value)


def check_metrics(metrics: object) -> None:
    """Raises unless `metrics` maps names to functions."""
    example = "dict(accuracy=flax_extra.metrics.accuracy)"
    if not isinstance(metrics, Mapping):
        raise ValueError(f"metrics must look like {example}, but got {metrics!r}")
    for name, function in metrics.items():
        if not isinstance(name, str) or not callable(function):
            raise ValueError(
                f"unknown metric {name!r}: {function!r}; give a name and a function, as {example}"
            )


@contextmanager
def explaining_host_metric(name: str, function: Callable[..., object]) -> Iterator[None]:
    """Says what to do about a metric that needs real values, where it is given traced ones."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        frames = traceback.walk_tb(error.__traceback__)
        packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
        needs_values = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        if not (needs_values or packages & {"sklearn", "scipy", "pandas"}):
            raise
        raise ValueError(
            f"the metric {name!r} ({getattr(function, '__name__', 'a function')}) cannot be "
            "compiled, as NumPy and scikit-learn functions cannot: write it with jax.numpy, or "
            "give it to an EvalTask as flax_extra.metrics.whole_set(function)"
        ) from error


def _scalar(what: str, value: object) -> jax.Array:
    shape = () if isinstance(value, int | float) else getattr(value, "shape", None)
    if shape != ():
        found = f"a {type(value).__name__}" if shape is None else f"shape {shape}"
        raise ValueError(
            f"{what} must be a scalar, but it has {found}: "
            "return the mean over the batch (jnp.mean), or a (mean, weight) pair. A metric may "
            "also return a dict of those"
        )
    array = jnp.asarray(value)
    return array.astype(jnp.promote_types(jnp.result_type(array, float), jnp.float32))
