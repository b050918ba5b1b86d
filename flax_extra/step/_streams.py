"""Checks the random key and the names of the streams that a loop is given."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from flax_extra._internal.checks import one_of


class Streams(NamedTuple):
    """The names of the random streams; `None` stands for the defaults."""

    init: tuple[str, ...] | None = None
    apply: tuple[str, ...] | None = None

    @classmethod
    def of(cls, collections: Mapping[str, Sequence[str]] | None) -> Self:
        if collections is None:
            return cls()
        example = 'dict(init=["params", "dropout"], apply=["dropout"])'
        if not isinstance(collections, Mapping) or any(
            isinstance(names, str) for names in collections.values()
        ):
            raise ValueError(f"collections must look like {example}, but got {collections!r}")
        for phase in collections:
            one_of("key of collections", phase, cls._fields)
        return cls(**{phase: tuple(names) for phase, names in collections.items()})

    @property
    def for_init(self) -> tuple[str, ...]:
        return ("params", "dropout", *(self.apply or ())) if self.init is None else self.init


def as_key(rnkey: Any) -> jax.Array:
    """Returns a typed key, given one, an old-style key or a seed."""
    if isinstance(rnkey, numbers.Integral):
        return jax.random.key(int(rnkey))
    dtype, shape = getattr(rnkey, "dtype", None), getattr(rnkey, "shape", ())
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and not shape:
        key: jax.Array = rnkey
        return key
    if dtype == jnp.uint32 and len(shape) == 1:
        return jnp.asarray(jax.random.wrap_key_data(rnkey))
    raise ValueError(f"rnkey must be one key, such as jax.random.key(0), but got {rnkey!r}")
