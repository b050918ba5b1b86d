"""Checkpoints made by hand, and ways to compare and to damage them."""

import contextlib
import os
import resource
import threading

import jax
import numpy as np

from flax_extra.checkpoint import Checkpoint


def sample(step, score=1.0, run="a", **fields):
    """Returns a checkpoint whose weights tell its step."""
    params = {"dense": {"kernel": np.full((2, 3), step, np.float32)}}
    fields = {"model_params": params, "n_completed_steps": 1, "run_id": run, **fields}
    return Checkpoint(step, **fields).with_metrics("eval", {"score": score})


def with_frozen(step, base, score=1.0, **fields):
    """Returns a sample whose parameters also have the frozen leaves in the dict `base`."""
    params = {**sample(step).model_params, "base": base}
    frozen = frozenset(f"base/{name}" for name in base)
    return sample(step, score, model_params=params, frozen_paths=frozen, **fields)


def write_all(writer, steps, **fields):
    with writer:
        for step in steps:
            writer(sample(step, **fields))


def assert_identical(actual, expected):
    """Compares containers, types, dtypes, shapes and bits. A JAX array may have become NumPy's."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert bits(actual) == bits(expected)


def bits(tree):
    return [_bits(leaf) for leaf in jax.tree.leaves(tree)]


def _bits(leaf):
    if not hasattr(leaf, "dtype"):
        return type(leaf), repr(leaf)
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    data = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
    return isinstance(leaf, np.generic), str(leaf.dtype), leaf.shape, data.tobytes()


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def contents(folder):
    """Returns the bytes of all that is stored, without the lock."""
    return {file: file.read_bytes() for file in files(folder) if file.name != ".lock"}


def flip_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def damage_arrays(step_folder):
    flip_bit(max(files(step_folder / "arrays"), key=lambda file: file.stat().st_size))


@contextlib.contextmanager
def files_limited_to(n_bytes):
    """Makes the kernel refuse writes, as it does on a full disk. Python ignores the signal."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def hold_background_saves(patch):
    """Returns an event, until which no thread but the main one can flush a file."""
    gate, fsync = threading.Event(), os.fsync

    def held(descriptor):
        assert threading.current_thread() is threading.main_thread() or gate.wait(60)
        fsync(descriptor)

    patch.setattr(os, "fsync", held)
    return gate


def n_bytes_moved():
    """Returns the bytes that this process has read and written so far, by the kernel's count."""
    with open("/proc/self/io") as counts:
        return np.array([int(line.split()[1]) for line in counts][:2])


def too_large(step):
    return sample(step, model_params=np.ones(2**20, np.float32))
