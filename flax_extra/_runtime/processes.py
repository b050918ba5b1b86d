"""Small exchanges between the processes of a `jax.distributed` run.

Every process must make the same calls in the same order, from the thread that runs the loop.
Messages go through the key-value store of JAX's coordination service, so they neither use the
devices nor wait for them. That service also ends the other processes when one has been killed.
"""

import builtins
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import distributed  # JAX has no public name for the client. Orbax reads it here too.
from jax.experimental import multihost_utils
from jax.typing import ArrayLike
from numpy.typing import NDArray

T = TypeVar("T")
Scalar = TypeVar("Scalar", bound=np.generic)

# Python handles no signal during a wait, so a long wait is made of short ones.
_WAIT_MILLISECONDS = 1000
_PREEMPTION_KEY = "RECEIVED_PREEMPTION_NOTICE"

_exchange_numbers = itertools.count()


def gather_bytes(message: bytes) -> list[bytes]:
    """Returns each process's `message`."""
    n_processes, own = jax.process_count(), jax.process_index()
    if n_processes == 1:
        return [message]
    if (client := distributed.global_state.client) is None:
        raise RuntimeError(
            f"this run has {n_processes} processes but no coordination service: "
            "call jax.distributed.initialize() at the start of the script"
        )
    number = next(_exchange_numbers)
    keys = [f"flax_extra/{number}/{process}" for process in range(n_processes)]
    client.key_value_set_bytes(keys[own], message)
    found = {keys[own]: message}
    while missing := [key for key in keys if key not in found]:
        if (value := _wait_for(missing[0], _WAIT_MILLISECONDS)) is not None:
            found[missing[0]] = value
            if len(missing) > 1:  # One request for all that have arrived, not one for each.
                found.update(client.key_value_dir_get_bytes(f"flax_extra/{number}"))
    if own == 0 and number:  # All have come to this exchange, so all have read the one before.
        client.key_value_delete(f"flax_extra/{number - 1}")
    return [found[key] for key in keys]


def gather_rows(rows: NDArray[Scalar], lengths: Sequence[int]) -> list[NDArray[Scalar]]:
    """Returns each process's `rows`, given how many each has.

    This is a collective on the devices. Wait until they are idle first: two programs with
    collectives can start in either order, and then deadlock on CPUs.
    """
    padded = np.zeros((max(lengths), *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    gathered = multihost_utils.process_allgather(padded)
    return [np.asarray(part[:length]) for part, length in zip(gathered, lengths, strict=True)]


def gather_json(message: T) -> list[T]:
    """Returns each process's `message`, which is made of JSON values."""
    return [json.loads(text) for text in gather_bytes(json.dumps(message).encode())]


def to_host(array: ArrayLike) -> NDArray[np.generic]:
    """Returns a whole array. If other processes hold shards of it, all must call this."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def on_every(action: Callable[[], T]) -> list[T]:
    """Runs `action` everywhere, and returns each process's JSON result. All raise if one does."""
    if jax.process_count() == 1:
        return [action()]
    try:
        outcome: dict[str, Any] = {"result": action()}
    except Exception as error:
        gather_json({"error": describe_error(error)})
        raise
    outcomes = gather_json(outcome)
    for process, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise error_of_peer(process, outcome["error"])
    return [outcome["result"] for outcome in outcomes]


def on_first(action: Callable[[], T]) -> T:
    """Runs `action` on process 0, and gives its JSON result or its error to every process."""
    results: list[Any] = on_every(action if jax.process_index() == 0 else lambda: None)
    first: T = results[0]
    return first


def describe_error(error: BaseException) -> list[str]:
    """Returns an error as JSON values, for `error_of_peer`."""
    kinds = (FileExistsError, FileNotFoundError, PermissionError, OSError, ValueError)
    kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
    prefix = "" if kind is type(error) else f"{type(error).__name__}: "
    return [kind.__name__, f"{prefix}{error}"]


def error_of_peer(process: int, description: Sequence[str]) -> Exception:
    """Returns the error to raise here for one that another process described."""
    kind, message = description
    error: Exception = getattr(builtins, kind)(f"process {process}: {message}")
    return error


def has_preemption_notice(wait_seconds: float) -> bool:
    """Whether the SIGTERM handler that `jax.distributed.initialize` installs has run anywhere."""
    try:
        return _wait_for(_PREEMPTION_KEY, int(1000 * wait_seconds)) is not None
    except jax.errors.JaxRuntimeError:  # The script has shut the service down meanwhile.
        return False


def _wait_for(key: str, milliseconds: int) -> bytes | None:
    if (client := distributed.global_state.client) is None:
        return None
    try:
        value: bytes = client.blocking_key_value_get_bytes(key, milliseconds)
    except jax.errors.JaxRuntimeError as error:
        if "DEADLINE_EXCEEDED" not in str(error):
            raise
        return None
    return value
