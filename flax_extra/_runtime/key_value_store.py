"""The store of JAX's coordination service, through which the processes talk.

It neither uses the devices nor waits for them.
"""

import time
from typing import Any

import jax

from flax_extra._internal.jax_internals import coordination_client

# The service takes far longer over one large value than over its pieces.
_PIECE_BYTES = 2**20
_PIECE_SECONDS = 600
_WHOLE = b"="
_IN_PIECES = b"#"


def put(key: str, value: bytes) -> None:
    """Stores a value of any size."""
    client = _client()
    if len(value) <= _PIECE_BYTES:
        client.key_value_set_bytes(key, _WHOLE + value, allow_overwrite=True)
        return
    starts = range(0, len(value), _PIECE_BYTES)
    for index, start in enumerate(starts):
        client.key_value_set_bytes(_piece_key(key, index), value[start : start + _PIECE_BYTES])
    client.key_value_set_bytes(key, b"%b%d" % (_IN_PIECES, len(starts)))


def get(key: str, seconds: float) -> bytes | None:
    """Returns a value that was `put`, or `None` if it has not come within `seconds`."""
    head = _raw(key, seconds)
    return None if head is None else _whole(key, head)


def get_all(folder: str) -> dict[str, bytes]:
    """Returns the values that have been `put` under `folder`, by their keys."""
    heads = _client().key_value_dir_get_bytes(folder)
    return {key: _whole(key, head) for key, head in heads}


def has(key: str, seconds: float) -> bool:
    """Whether anyone sets `key` within `seconds`."""
    return _raw(key, seconds) is not None


def delete(key: str, *, with_pieces: bool = False) -> None:
    """Deletes a key, or a folder of them."""
    _client().key_value_delete(key)
    if with_pieces:
        _client().key_value_delete(f"pieces/{key}")


def has_pieces(value: bytes) -> bool:
    """Whether `put` stores this value in pieces."""
    return len(value) > _PIECE_BYTES


def _whole(key: str, head: bytes) -> bytes:
    if head.startswith(_WHOLE):
        return head.removeprefix(_WHOLE)
    client = _client()
    keys = [_piece_key(key, index) for index in range(int(head.removeprefix(_IN_PIECES)))]
    return b"".join(client.blocking_key_value_get_bytes(k, 1000 * _PIECE_SECONDS) for k in keys)


def _piece_key(key: str, index: int) -> str:
    return f"pieces/{key}/{index}"


def _raw(key: str, seconds: float) -> bytes | None:
    started = time.monotonic()
    try:
        value: bytes = _client().blocking_key_value_get_bytes(key, int(1000 * seconds))
    except jax.errors.JaxRuntimeError:
        # A time-out has no class of its own, but any other failure comes early.
        if time.monotonic() - started < 0.9 * seconds:
            raise
        return None
    return value


def _client() -> Any:
    client = coordination_client()
    if client is None:
        raise ConnectionError(
            "this run has several processes but no coordination service: call "
            "jax.distributed.initialize() at the start of the script, and shut it down last"
        )
    return client
