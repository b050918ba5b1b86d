"""Arrays on disk. This is the one file that uses Orbax, which is slow to import."""

import contextlib
import functools
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from flax_extra._internal.json_values import Arrays

# Orbax tells its saves apart by one counter for the whole process.
_one_save_at_a_time = threading.Lock()


@functools.cache
def library() -> Any:
    """Imports Orbax, without the warning about its own use of JAX, which users cannot act on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"orbax\.")
        import orbax.checkpoint

    return orbax.checkpoint


def save(folder: Path, arrays: Arrays) -> None:
    """Writes host arrays as one Orbax pytree, and returns when that is done."""
    with _one_save_at_a_time, _checkpointer() as checkpointer, _literal(folder) as path:
        checkpointer.save(path, traverse_util.unflatten_dict(arrays))


def restore(folder: Path) -> Arrays:
    """Reads what `save` wrote."""
    with _checkpointer() as checkpointer, _literal(folder) as path:
        tree = checkpointer.restore(path)
    return {at: np.asarray(array) for at, array in traverse_util.flatten_dict(tree).items()}


@contextlib.contextmanager
def _literal(folder: Path) -> Iterator[Path]:
    """Lends a path to `folder` that means the same as a glob pattern.

    Orbax uses it as one, and under `runs[1]/` leaves an unreadable checkpoint without an error.
    """
    if not re.search(r"[*?[\\]", str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "step")
        link.symlink_to(folder.parent)
        yield link / folder.name


def _checkpointer() -> Any:
    ocp = library()
    # Orbax's barriers are device collectives, which a background thread must not start.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    # Weights hardly compress, and trying takes longer than writing them.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
