"""Shares a result or an error among processes, so that one's failure leaves none waiting.

With several processes these functions are collectives: all must call them, in the same order, from
the thread that runs the loop.
"""

import builtins
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from flax_extra.parallel._processes import gather_bytes

T = TypeVar("T")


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
