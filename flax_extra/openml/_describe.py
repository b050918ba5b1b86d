"""Short ASCII descriptions of models, optimizers and functions, the same in every process.

OpenML tells set-ups apart by these, so two learning rates must not read alike. Optax keeps its
hyperparameters only in closures, which is why those are opened. Descriptions are published, and a
closure may also hold a key or a path: so they show numbers and the names in the code, and only a
hash of anything else.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import re
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

_JAX_WRAPPERS = (jax.stages.Wrapped, jax.custom_jvp, jax.custom_vjp)


def describe(value: object, outer: tuple[int, ...] = ()) -> str:
    """Describes `value`; `outer` identifies the objects that it lies inside, to end cycles."""
    if id(value) in outer:
        return "..."
    outer = (*outer, id(value))
    if isinstance(value, optax.GradientTransformation):
        return describe(value.update, outer)
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OSTU":
        return describe(value.tolist(), outer)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _array(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(describe(item, outer) for item in value)}]"
    if isinstance(value, set | frozenset):
        return f"[{', '.join(sorted(describe(item, outer) for item in value))}]"
    if value is None or type(value) in (bool, int, float, complex):
        return repr(value)
    if isinstance(value, Mapping):
        items = (f"{describe(key, outer)}: {describe(item, outer)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    parts = _parts(value)
    if parts is None:
        return f"{type(value).__name__}#{short_hash(_without_addresses(value).encode())}"
    name, arguments = parts
    listed = ", ".join(f"{key}={describe(item, outer)}" for key, item in arguments)
    return f"{name}({listed})" if listed else name


def fields_of(value: object) -> dict[str, Any]:
    """A dataclass's fields, without the two that Linen adds."""
    added = ("parent", "name") if isinstance(value, nn.Module) else ()
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {f.name: getattr(value, f.name) for f in fields if f.init and f.name not in added}


def shortened(text: str, limit: int) -> str:
    """Returns ASCII of at most `limit` characters. Texts that differ stay different."""
    text = text.encode("ascii", "backslashreplace").decode()
    return text if len(text) <= limit else f"{text[: limit - 15]}...{short_hash(text.encode())}"


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def source_hash(code: type) -> str:
    """Identifies a class by its source, where that can be found."""
    try:
        return short_hash(inspect.getsource(code).encode())
    except (OSError, TypeError, SyntaxError):
        return "unknown"


def _without_addresses(value: object) -> str:
    if isinstance(value, str | bytes):
        return ascii(value)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", ascii(value))


def _parts(value: object) -> tuple[str, Iterable[tuple[str, object]]] | None:
    if isinstance(value, functools.partial):
        return "partial", {"func": value.func, "args": value.args, **value.keywords}.items()
    if dataclasses.is_dataclass(value):
        return type(value).__name__, fields_of(value).items()
    if inspect.ismethod(value):
        return value.__name__, [("self", value.__self__)]
    if inspect.isfunction(value):
        return _function_name(value), _bound_values(value).items()
    if isinstance(value, _JAX_WRAPPERS) and hasattr(value, "__wrapped__"):
        return _parts(value.__wrapped__)
    if inspect.isbuiltin(value):
        return value.__name__, [("self", value.__self__)]
    if isinstance(value, ModuleType | np.ufunc | jnp.ufunc):
        return value.__name__, []  # type: ignore[union-attr, unused-ignore]
    # The reprs of this library are short, and leave out what tells two of its objects apart.
    if type(value).__module__.startswith("flax_extra.") or repr(value) == object.__repr__(value):
        return type(value).__name__, _attributes(value).items()
    return None


def _attributes(value: object) -> dict[str, object]:
    """An object's attributes, without the caches that using it fills."""
    return {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def _is_from_a_library(function: FunctionType) -> bool:
    package = (function.__module__ or "").partition(".")[0]
    return package in ("jax", "flax", "optax", "flax_extra")


def _function_name(function: FunctionType) -> str:
    if _is_from_a_library(function):
        # Their closures are all `update_fn` or `init`: the factory's name says more.
        return str(function.__qualname__.partition(".<locals>")[0])
    code = function.__code__
    return f"{code.co_name.strip('<>')}#{_code_hash(code)}"


def _code_hash(code: CodeType) -> str:
    """Unlike the source, this is known in a REPL, and tells two lambdas on one line apart."""
    constants = [_code_hash(c) if isinstance(c, CodeType) else describe(c) for c in code.co_consts]
    return short_hash(repr((code.co_code, code.co_names, constants)).encode())


def _bound_values(function: FunctionType) -> dict[str, object]:
    """What a function closes over and, if it is a user's, the defaults of its arguments."""
    values = {}
    if not _is_from_a_library(function):
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
            if parameter.default is not parameter.empty:
                values[name] = parameter.default
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # A variable that was never assigned.
            values[name] = cell.cell_contents
    return values


def _array(value: Any) -> str:
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.size <= 8 and array.dtype.names is None:
        return repr(array.tolist())
    return f"array#{short_hash(array.tobytes())}"
