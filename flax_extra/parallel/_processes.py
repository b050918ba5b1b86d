"""Small exchanges between the processes of a `jax.distributed` run.

Every process must make the same calls in the same order.
"""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray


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
