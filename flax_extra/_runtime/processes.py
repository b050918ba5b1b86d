"""Small exchanges between the processes of a `jax.distributed` run.

Every process must make the same calls in the same order, from the thread that runs the loop.
Each message says where it was sent from, so a call that only some processes make is an error.
"""

import builtins
import contextlib
import inspect
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from flax_extra._runtime import key_value_store as store
from flax_extra._runtime.watchdog import name_processes, watchdog

T = TypeVar("T")
Scalar = TypeVar("Scalar", bound=np.generic)

# Python handles no signal during a wait, so a long wait is made of short ones.
_WAIT_SECONDS = 1.0
_SAME_CALLS = (
    "call it on every process, in the same order, with no `if jax.process_index() == 0` around it. "
    "Checkpoint writers and evaluations need all the processes, and only process 0 prints"
)

_exchange_numbers = itertools.count()
_had_pieces: set[int] = set()


def gather_bytes(message: bytes) -> list[bytes]:
    """Returns each process's `message`."""
    if jax.process_count() == 1:
        return [message]
    number = next(_exchange_numbers)
    place = _place()
    letters = _exchanged(f"flax_extra/{number}", place, b"%b\n%b" % (place.encode(), message))
    if jax.process_index() == 0:
        _delete_earlier(number, letters)

    messages = []
    for process, letter in enumerate(letters):
        their_place, _, their_message = letter.partition(b"\n")
        if their_place != place.encode():
            raise RuntimeError(
                f"process {jax.process_index()} is in {place}, but process {process} is in "
                f"{their_place.decode()}: {_SAME_CALLS}"
            )
        messages.append(their_message)
    return messages


def meet() -> None:
    """Raises unless every process has come to this same point."""
    gather_bytes(b"")


def waiting_for_devices() -> contextlib.AbstractContextManager[object]:
    """Marks a wait for a program in which the other processes take part."""
    if jax.process_count() == 1:
        return contextlib.nullcontext()
    return watchdog().watching("a compiled step", missing=None)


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


def on_every(action: Callable[[], T]) -> list[T]:
    """Runs `action` everywhere, and returns each process's JSON result. All raise if one does."""
    if jax.process_count() == 1:
        return [action()]
    try:
        with watchdog().watching(_place(), missing=()):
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


def _exchanged(folder: str, place: str, letter: bytes) -> list[bytes]:
    """Posts this process's letter, and waits for all the others."""
    keys = [f"{folder}/{process}" for process in range(jax.process_count())]
    own_key = keys[jax.process_index()]
    store.put(own_key, letter)
    found = {own_key: letter}
    missing = [process for process, key in enumerate(keys) if key not in found]
    with watchdog().watching(place, missing) as wait:
        while missing:
            # Read first: a process that posts its letter and then ends is not at fault.
            has_ended = missing[0] in watchdog().ended()
            awaited = store.get(keys[missing[0]], _WAIT_SECONDS)
            if awaited is None:
                watchdog().raise_if_failed()
                if has_ended:
                    raise RuntimeError(
                        f"{name_processes(missing[:1])} has ended without coming to {place}: "
                        f"{_SAME_CALLS}"
                    )
            else:
                found[keys[missing[0]]] = awaited
            if len(missing) > 1:  # One request for all that have arrived, not one for each.
                found |= store.get_all(folder)
            missing = [process for process in missing if keys[process] not in found]
            wait.missing = missing
    return [found[key] for key in keys]


def _delete_earlier(number: int, letters: list[bytes]) -> None:
    """All have come to this exchange, so all have read the one before."""
    if number > 0:
        store.delete(f"flax_extra/{number - 1}", with_pieces=number - 1 in _had_pieces)
    _had_pieces.clear()
    if any(map(store.has_pieces, letters)):
        _had_pieces.add(number)


def _place() -> str:
    """Names the library's class or function that the user's code has called, such as a stage."""
    frame = inspect.currentframe()
    entry = frame
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("flax_extra.combinator"):  # It only passes the call on.
            break
        if module.startswith("flax_extra."):
            entry = frame
        elif module != "contextlib":
            break
        frame = frame.f_back
    assert entry is not None
    owner = entry.f_locals.get("self")
    return entry.f_code.co_name if owner is None else type(owner).__name__
