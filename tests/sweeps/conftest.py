import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """These programs are tiny, so optimising their machine code would be most of the cost."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
