"""Random keys, as many as you need."""

import zlib
from collections.abc import Iterable, Iterator

import jax

__all__ = ["into_collection", "into_sequence", "sequence"]


def sequence(seed: int) -> Iterator[jax.Array]:
    """Returns an endless iterator of independent keys.

    Examples:
        >>> keys = sequence(seed=0)
        >>> bool(next(keys) == next(keys))
        False
    """
    return into_sequence(jax.random.key(seed))


def into_sequence(key: jax.Array) -> Iterator[jax.Array]:
    """Turns one key into an endless iterator of independent keys."""
    while True:
        key, drawn = jax.random.split(key)
        yield drawn


def into_collection(key: jax.Array, labels: Iterable[str]) -> dict[str, jax.Array]:
    """Turns one key into a key for each label, as Flax's `rngs` takes them.

    A label's key does not depend on the other labels, so adding a stream changes no other.

    Examples:
        >>> sorted(into_collection(jax.random.key(0), ["params", "dropout"]))
        ['dropout', 'params']
    """
    if isinstance(labels, str):
        raise ValueError(f"labels must be a list of names, such as [{labels!r}], not one string")
    return {label: jax.random.fold_in(key, zlib.crc32(label.encode())) for label in labels}
