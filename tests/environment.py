"""The environment of a process that runs tests. This module does not import JAX."""

import os

_COUNT = "--xla_force_host_platform_device_count"


def with_cpu_devices(n_devices):
    """Returns this process's variables, with the other flags in XLA_FLAGS kept."""
    flags = [flag for flag in os.environ.get("XLA_FLAGS", "").split() if _COUNT not in flag]
    count = [] if n_devices is None else [f"{_COUNT}={n_devices}"]
    return os.environ | {"XLA_FLAGS": " ".join(flags + count)}
