"""SINGD: its optax transformations, its structures, and the curvature that it learns from."""
