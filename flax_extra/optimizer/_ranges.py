"""Checks on hyperparameters, which `optax.inject_hyperparams` may have turned into tracers."""

import math
from collections.abc import Callable
from typing import SupportsFloat

import jax
import jax.numpy as jnp


def check(name: str, value: object, wanted: str, accepts: Callable[[float], bool]) -> None:
    """Raises unless `value` is a finite number that `accepts` takes, or cannot be known yet."""
    if isinstance(value, jax.core.Tracer):
        return
    try:
        number = (
            float(value)
            if isinstance(value, SupportsFloat) and not isinstance(value, bool)
            else math.nan
        )
    except (TypeError, ValueError):
        number = math.nan
    if not (math.isfinite(number) and accepts(number)):
        raise ValueError(f"{name} must be a number {wanted}, but got {value!r}")


def non_negative(name: str, value: object) -> None:
    check(name, value, "that is not negative", lambda number: number >= 0)


def fraction(name: str, value: object) -> None:
    check(name, value, "from 0 to 1", lambda number: 0 <= number <= 1)


def rate(name: str, value: object) -> None:
    """Checks a number, or the first value of a schedule."""
    if callable(value):
        with jax.ensure_compile_time_eval():
            non_negative(f"{name} at step 0", value(jnp.zeros((), jnp.int32)))
    else:
        non_negative(name, value)
