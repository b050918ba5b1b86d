"""The names that JAX may move in any release: those of `jax.extend`, and a few private ones.

A name that is gone gets a stand-in, which raises when it is used. So the feature that needs it
stops with a clear error, while every module still imports, and a plain loop still runs.
"""

import importlib
from typing import TYPE_CHECKING, Any, NoReturn

import jax

__all__ = [
    "MISSING",
    "ClosedJaxpr",
    "JaxprEqn",
    "Literal",
    "Var",
    "coordination_client",
    "current_name_stack",
    "dce_jaxpr",
    "hidden_constants",
    "jaxprs_in_params",
    "new_name_stack",
    "transform_name_stack",
    "user_context",
]

MISSING: list[str] = []
"""The names for reading jaxprs that this JAX lacks. A mere optimisation is skipped if any is."""


class _StandIn(type):
    """Makes a stand-in a class, so that annotations such as `Var | Literal` still evaluate."""

    def __call__(cls, *_args: object, **_kwargs: object) -> NoReturn:
        raise _moved(cls.__name__, "reading or rewriting a traced model")

    def __instancecheck__(cls, _instance: object) -> NoReturn:
        cls()


def _moved(name: str, feature: str) -> ImportError:
    return ImportError(
        f"{feature} needs {name}, which JAX {jax.__version__} does not have: install a version of "
        "JAX that flax_extra's requirements allow (`pip check` names them)"
    )


def _imported(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        MISSING.append(f"{module}.{name}")
        return _StandIn(f"{module}.{name}", (), {})


if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxprs_in_params  # noqa: TID251
    from jax.extend.source_info_util import (  # noqa: TID251
        current_name_stack,
        new_name_stack,
        transform_name_stack,
        user_context,
    )
    from jax.interpreters.partial_eval import dce_jaxpr
else:
    ClosedJaxpr = _imported("jax.extend.core", "ClosedJaxpr")
    JaxprEqn = _imported("jax.extend.core", "JaxprEqn")
    Literal = _imported("jax.extend.core", "Literal")
    Var = _imported("jax.extend.core", "Var")
    jaxprs_in_params = _imported("jax.extend.core", "jaxprs_in_params")
    current_name_stack = _imported("jax.extend.source_info_util", "current_name_stack")
    new_name_stack = _imported("jax.extend.source_info_util", "new_name_stack")
    transform_name_stack = _imported("jax.extend.source_info_util", "transform_name_stack")
    user_context = _imported("jax.extend.source_info_util", "user_context")
    dce_jaxpr = _imported("jax.interpreters.partial_eval", "dce_jaxpr")


def coordination_client() -> Any:
    """Returns the client of `jax.distributed`'s service, or `None` if that is not running."""
    if not jax.distributed.is_initialized():
        return None
    try:
        return importlib.import_module("jax._src.distributed").global_state.client
    except (ImportError, AttributeError) as error:
        name = "jax._src.distributed.global_state.client"
        raise _moved(name, "a run on several processes") from error


def hidden_constants(lowered: jax.stages.Lowered) -> list[Any] | None:
    """Returns the closed-over arrays that a program's text leaves out, or `None` if unknown."""
    try:
        return list(lowered._lowering.const_args)
    except AttributeError:
        return None
