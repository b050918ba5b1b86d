"""Whether a device has room for what is to be measured."""

import os

import jax

ADVICE = "use a smaller batch or smaller inputs"


def check_memory(what: str, n_bytes: int, platform: str) -> None:
    """Raises if `n_bytes` cannot fit, since on a CPU the process would be killed without a word."""
    limit = _capacity(platform)
    if limit is not None and n_bytes > limit:
        raise ValueError(
            f"{what} does not fit in memory: it needs {n_bytes / 1e9:,.1f} GB, "
            f"and the {platform} has {limit / 1e9:,.1f} GB; {ADVICE}"
        )


def _capacity(platform: str) -> int | None:
    """Returns the bytes that a device of this process has, if that is known."""
    if platform != "cpu":
        device = jax.local_devices(backend=platform)[0]  # Another process's cannot be asked.
        limit: int | None = (device.memory_stats() or {}).get("bytes_limit")
        return limit
    if not hasattr(os, "sysconf"):  # Windows.
        return None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
