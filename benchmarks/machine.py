"""Names the hardware and the versions that a benchmark ran on."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import jax


def describe_machine(*peers):
    """Returns one line. `peers` are further packages to list, where they are installed."""
    n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    versions = [f"Python {platform.python_version()}"]
    for package in ("jax", "flax", "optax", *peers):
        versions += [f"{package} {found.version}" for found in metadata.distributions(name=package)]
    device = jax.devices()[0].device_kind
    return f"{_processor()}, {n_cores} cores, JAX on {device}; {', '.join(versions)}"


def _processor():
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.processor() or platform.machine()
