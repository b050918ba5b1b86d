"""Small exchanges between the processes of a `jax.distributed` run.

Every process must make the same calls in the same order, from the thread that runs the loop.
"""

import builtins
import json
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray

T = TypeVar("T")


class StopRequest(Protocol):
    """A request to stop, which takes effect once the processes have exchanged it."""

    @property
    def requested(self) -> bool:
        """Whether this process has been asked to stop."""

    @property
    def agreed(self) -> bool:
        """Whether to stop now. All processes get the same answer at the same point."""

    def agree(self) -> None:
        """Records that an exchange showed some process to have been asked."""


def gather_numbers(*numbers: int) -> NDArray[np.int32]:
    """Returns a row of `numbers` for each process."""
    return np.asarray(multihost_utils.process_allgather(np.array(numbers, np.int32)))


def gather_rows(rows: NDArray[Any], lengths: NDArray[np.int32]) -> list[NDArray[Any]]:
    """Returns each process's `rows`, given how many each has."""
    padded = np.zeros((lengths.max(), *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    gathered = multihost_utils.process_allgather(padded)
    return [np.asarray(part[:length]) for part, length in zip(gathered, lengths, strict=True)]


def gather_bytes(message: bytes) -> list[bytes]:
    """Returns each process's `message`."""
    if jax.process_count() == 1:
        return [message]
    lengths = gather_numbers(len(message))[:, 0]
    return [part.tobytes() for part in gather_rows(np.frombuffer(message, np.uint8), lengths)]


def on_every(action: Callable[[], T]) -> list[T]:
    """Runs `action` everywhere, and returns each process's JSON result. All raise if one does."""
    if jax.process_count() == 1:
        return [action()]
    try:
        result = action()
    except Exception as error:
        _exchange({"error": _builtin_name(error), "message": str(error)})
        raise
    outcomes = _exchange({"result": result})
    for process, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise getattr(builtins, outcome["error"])(f"process {process}: {outcome['message']}")
    return [outcome["result"] for outcome in outcomes]


def on_first(action: Callable[[], T]) -> T:
    """Runs `action` on process 0, and gives its JSON result or its error to every process."""
    results: list[Any] = on_every(action if jax.process_index() == 0 else lambda: None)
    first: T = results[0]
    return first


def _builtin_name(error: Exception) -> str:
    kinds = (FileExistsError, FileNotFoundError, OSError, ValueError)
    return next((kind for kind in kinds if isinstance(error, kind)), RuntimeError).__name__


def _exchange(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [json.loads(text) for text in gather_bytes(json.dumps(message).encode())]
