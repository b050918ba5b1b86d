"""Checks on arguments and on the environment, shared so that their errors read alike."""

import importlib
import numbers
from collections.abc import Collection
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np


def whole_number(name: str, value: object, *, minimum: int = 1) -> int:
    """Returns `value` as an int, or raises unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, but got {value!r}")
    return int(value)


def is_array(value: object) -> bool:
    """Whether a metric's value is an array, such as a confusion matrix, and not one number."""
    return bool(getattr(value, "ndim", 0))


def one_number(metric: str, value: Any) -> float:
    """Returns a metric's value as a float, or raises."""
    try:
        return float(value)
    except (TypeError, ValueError):
        shape = getattr(value, "shape", None)
        found = repr(value) if shape is None else f"shape {tuple(shape)}"
        raise ValueError(f"the metric {metric} must be one number, but got {found}") from None


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    """Raises unless `value` is among `choices`."""
    if value not in list(choices):
        listed = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"unknown {name} {value!r}: choose one of {listed}")


def check_optimizer(optimizer: object, name: str = "optimizer") -> None:
    """Raises unless `optimizer` is an optax transformation."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(
            f"{name} must be an optax transformation, such as optax.adam(1e-3), "
            f"but got {optimizer!r}"
        )


def floating_dtype(name: str, value: Any) -> np.dtype[Any]:
    """Returns the floating-point type that `value` names, or raises."""
    try:
        dtype: np.dtype[Any] = np.dtype(value)
        if value is not None and jnp.issubdtype(dtype, jnp.floating):
            return dtype
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"{name} must be a floating-point type, such as 'bfloat16', 'float16' or 'float32', "
        f"but got {value!r}"
    )


def optional_import(module: str, *, needed_for: str) -> ModuleType:
    """Imports a package that is not a requirement, or says how to get it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or package).partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{needed_for} needs the package {package}: run `pip install {package}`", name=package
        ) from None
