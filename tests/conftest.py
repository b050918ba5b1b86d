"""Gives every test four emulated CPU devices, and Hypothesis a fixed seed."""

import os

import hypothesis

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ["JAX_PLATFORMS"] = os.environ.get("FLAX_EXTRA_TEST_PLATFORM", "cpu")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=30
)
hypothesis.settings.load_profile("seeded")
