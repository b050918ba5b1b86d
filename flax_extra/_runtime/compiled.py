"""Compiles a program once, however often it is traced.

A function is traced anew for each loop, since it may read a variable that has changed since. Folds
and sweeps mostly arrive at the same program again, and then share its executable.
"""

import functools
import hashlib
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field

import jax
import numpy as np

from flax_extra._internal.jax_internals import hidden_constants
from flax_extra.typing import PyTree

_N_EXECUTABLES_KEPT = 64
# An executable keeps its constants alive, which must not outlast the loop if they are weights.
_LARGEST_KEPT_BYTES = 2**24
_MANY_SHAPES = 10


@dataclass(frozen=True)
class _Program:
    fingerprint: Hashable
    lowered: list[jax.stages.Lowered] = field(compare=False)


def executable(lowered: jax.stages.Lowered, devices: Hashable) -> jax.stages.Compiled:
    """Compiles a program for `devices`, or returns the executable of an identical one.

    It must have been traced with `keep_unused=True`, so that its text shows every argument.
    """
    constants = hidden_constants(lowered)
    if constants is None:  # Without them, two programs cannot be shown to be the same.
        return lowered.compile()
    text = lowered.as_text()
    n_bytes = len(text) + sum(constant.nbytes for constant in constants)
    # The text does not say which Python function a callback is.
    if "callback" in text or n_bytes > _LARGEST_KEPT_BYTES or not all(map(_is_plain, constants)):
        return lowered.compile()
    digest = hashlib.sha256(text.encode())
    for constant in constants:
        digest.update(np.asarray(constant).tobytes())
    dtypes = tuple(info.dtype for info in jax.tree.leaves((lowered.args_info, lowered.out_info)))
    trees = lowered.in_tree, lowered.out_tree
    return _compile(_Program((digest.digest(), dtypes, trees, devices), [lowered]))


@functools.lru_cache(_N_EXECUTABLES_KEPT)
def _compile(program: _Program) -> jax.stages.Compiled:
    return program.lowered.pop().compile()


def _is_plain(array: jax.Array) -> bool:
    is_key = jax.numpy.issubdtype(array.dtype, jax.dtypes.extended)
    return not is_key and getattr(array, "is_fully_addressable", True)


def shapes_of(tree: PyTree) -> Hashable:
    """Returns all that a program for `tree` depends on, apart from shardings."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]


def warn_of_many_shapes(n_shapes: int) -> None:
    """Warns, once, when the count of a loop's batch shapes shows that it keeps compiling."""
    if n_shapes == _MANY_SHAPES:
        warnings.warn(
            f"the data has given {n_shapes} distinct batch shapes, and each new one means "
            "recompiling: pad the batches to a few fixed lengths",
            stacklevel=2,
        )
