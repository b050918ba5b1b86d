"""Keeps programs that span several processes' CPUs out of JAX's persistent compilation cache.

On CPUs each process has a key of its own for a program, and only process 0 writes. So on a restart
it loads what the others compile. On JAX 0.12.1 those two executables deadlock if they have several
collectives. Nothing is lost by compiling, since process 0 would wait for the others anyway.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
from jax.experimental.compilation_cache import compilation_cache


@contextmanager
def compiling_alike(devices: Sequence[jax.Device]) -> Iterator[None]:
    """Has every process compile for itself, where the cache would serve only one of them."""
    options = jax.config.values
    is_on = options["jax_enable_compilation_cache"] and options["jax_compilation_cache_dir"]
    spans_processes = len({device.process_index for device in devices}) > 1
    if not (is_on and spans_processes and devices[0].platform == "cpu"):
        yield
        return
    _enable(False)
    try:
        yield
    finally:
        _enable(True)


def _enable(is_enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", is_enabled)
    compilation_cache.reset_cache()  # JAX reads the option only once after a reset.
