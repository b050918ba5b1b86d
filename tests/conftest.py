"""Chooses the devices that the tests run on, and gives Hypothesis a fixed seed.

FLAX_EXTRA_TEST_PLATFORM is JAX's platform, "cpu" by default. FLAX_EXTRA_TEST_DEVICES is the number
of CPU devices to emulate, 4 by default. A test that needs more devices than there are is skipped:
one with the mark `devices(n)`, and one that passes such a count to a loop.
"""

import gc
import os
import re
from importlib import metadata

import hypothesis
import pytest

from tests.environment import with_cpu_devices

_PLATFORM = os.environ.get("FLAX_EXTRA_TEST_PLATFORM", "cpu")
_MOST_DEVICES_NEEDED = 4

# Nearly all of a test's time is compilation, which these make two to four times as fast.
_QUICK_COMPILATION = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it has dropped.
    _QUICK_COMPILATION.append("--xla_cpu_use_fusion_emitters=false")
if _PLATFORM == "cpu":  # The user's own flags come last, and so win.
    os.environ["XLA_FLAGS"] = " ".join([*_QUICK_COMPILATION, os.environ.get("XLA_FLAGS", "")])
os.environ.update(with_cpu_devices(os.environ.get("FLAX_EXTRA_TEST_DEVICES", _MOST_DEVICES_NEEDED)))
# The first platform is the default. Callbacks run on the CPU's back end, so that is always there.
os.environ["JAX_PLATFORMS"] = ",".join(dict.fromkeys([*_PLATFORM.split(","), "cpu"]))
# Tests start processes that share the accelerator, of which JAX would reserve most for the first.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if _PLATFORM != "cpu":  # An accelerator rounds the operands of a float32 product by default.
    os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=30
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "devices(n): skipped unless JAX has at least n devices")


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk all the imports' again.
    gc.freeze()
    gc.set_threshold(10_000, 20, 20)


def pytest_runtest_setup(item):
    import jax  # It reads the variables above when it is imported.

    for mark in item.iter_markers("devices"):
        if jax.device_count() < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} devices")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except (ValueError, AssertionError) as error:  # The latter, if another error was expected.
        found = re.search(r"devices=(\d+), but JAX has (\d+)", str(error))
        if found and int(found[2]) < int(found[1]) <= _MOST_DEVICES_NEEDED:
            pytest.skip(f"needs {found[1]} devices")
        raise
