"""Losses and metrics as weighted means, so that parts of a batch can be combined."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from flax_extra._internal.batch import Batch
from flax_extra.sharding import Peers


class Scores(NamedTuple):
    """Means, and the weight behind each."""

    means: jax.Array
    weights: jax.Array

    @classmethod
    def of(
        cls, metrics: Mapping[str, Callable[..., Any]], outputs: tuple[Any, ...], batch: Batch
    ) -> "Scores":
        pairs = [score(f"the metric {name!r}", fn, outputs, batch) for name, fn in metrics.items()]
        return cls(
            jnp.array([mean for mean, _ in pairs], float),
            jnp.array([batch.n_rows if weight is None else weight for _, weight in pairs], float),
        )

    def totals(self) -> jax.Array:
        """Weighted sums over weights, which add up across parts."""
        # The mean of no terms is usually 0/0, and must not spoil the other parts.
        sums = jnp.where(self.weights == 0, 0, self.means * self.weights)
        return jnp.stack([sums, self.weights])

    @classmethod
    def from_totals(cls, totals: jax.Array) -> "Scores":
        return cls(totals[0] / totals[1], totals[1])

    def after(self, mean: Any, weight: Any) -> "Scores":
        """These scores, with one more in front."""
        return Scores(jnp.append(mean, self.means), jnp.append(weight, self.weights))

    def across(self, peers: Peers) -> "Scores":
        return self if peers.size == 1 else self.from_totals(peers.sum(self.totals()))


def score(
    name: str, function: Callable[..., Any], outputs: tuple[Any, ...], batch: Batch
) -> tuple[jax.Array, jax.Array | None]:
    """Returns what a loss or a metric says of a batch: a mean, and its weight if it gives one."""
    result = function(*outputs, *batch.targets)
    if isinstance(result, tuple | list) and len(result) == 2:
        weight = _scalar(f"the weight of {name}", result[1])
        return _scalar(name, result[0]), jax.lax.stop_gradient(weight)
    return _scalar(name, result), None


def check_metrics(metrics: object) -> None:
    """Raises unless `metrics` maps names to functions."""
    example = "dict(accuracy=lambda logits, labels: (logits.argmax(-1) == labels).mean())"
    if not isinstance(metrics, Mapping):
        raise ValueError(f"metrics must look like {example}, but got {metrics!r}")
    for name, function in metrics.items():
        if not isinstance(name, str) or not callable(function):
            raise ValueError(
                f"unknown metric {name!r}: {function!r}; give a name and a function, as {example}"
            )


def _scalar(name: str, value: Any) -> jax.Array:
    is_number = isinstance(value, int | float) or hasattr(value, "shape")
    if not is_number or jnp.shape(value):
        found = f"shape {jnp.shape(value)}" if is_number else f"a {type(value).__name__}"
        raise ValueError(
            f"{name} must be a scalar, but it has {found}: "
            "return the mean over the batch (jnp.mean), or a (mean, weight) pair"
        )
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value, float), jnp.float32))
