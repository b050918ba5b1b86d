"""A training library for JAX and Flax.

A loop is a generator of checkpoints, and everything else is a stage: a callable that takes a
checkpoint and returns one. Start with `flax_extra.training`.
"""

__version__ = "0.1.0"
