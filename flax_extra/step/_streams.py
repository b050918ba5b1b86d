"""Checks the random key and the names of the streams that a loop is given."""

import numbers
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from flax_extra._internal.checks import one_of

StreamNames = Mapping[str, Sequence[str]]


class Streams(NamedTuple):
    """The names of the random streams; `None` stands for the defaults."""

    init: tuple[str, ...] | None = None
    apply: tuple[str, ...] | None = None

    @classmethod
    def of(cls, rng_streams: StreamNames | None, collections: StreamNames | None = None) -> Self:
        """Reads a loop's argument, under either of its names."""
        if rng_streams is not None and collections is not None:
            raise ValueError("rng_streams and collections are two names for one argument: pass one")
        name, given = (
            ("collections", collections) if rng_streams is None else ("rng_streams", rng_streams)
        )
        if given is None:
            return cls()
        if not isinstance(given, Mapping) or any(isinstance(v, str) for v in given.values()):
            example = 'dict(init=["params", "dropout"], apply=["dropout"])'
            raise ValueError(f"{name} must look like {example}, but got {given!r}")
        for phase in given:
            one_of(f"key of {name}", phase, cls._fields)
        return cls(**{phase: tuple(names) for phase, names in given.items()})

    @property
    def for_init(self) -> tuple[str, ...]:
        return ("params", "dropout", *(self.apply or ())) if self.init is None else self.init


def as_key(rnkey: jax.Array | int) -> jax.Array:
    """Returns a typed key, given one, an old-style key or a seed."""
    if isinstance(rnkey, numbers.Integral):
        return jax.random.key(int(rnkey))
    dtype = getattr(rnkey, "dtype", None)
    shape = getattr(rnkey, "shape", ())
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and not shape:
        return jnp.asarray(rnkey)
    if dtype == jnp.uint32 and len(shape) == 1:
        return jnp.asarray(jax.random.wrap_key_data(jnp.asarray(rnkey)))
    raise ValueError(f"rnkey must be one key, such as jax.random.key(0), but got {rnkey!r}")
