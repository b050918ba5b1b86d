"""Python values as strict JSON, exactly and without pickle.

What JSON cannot say becomes an object with a `"$type"` key. Large arrays stay outside.
"""

import base64
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from flax_extra._internal.trees import path_name, record, to_host
from flax_extra.typing import PyTree

Json: TypeAlias = Any
Location: TypeAlias = tuple[str, ...]
HostArray: TypeAlias = NDArray[np.generic]
Array: TypeAlias = jax.Array | HostArray
Arrays: TypeAlias = dict[Location, Array]

_TYPE = "$type"


@dataclass(frozen=True)
class Reference:
    """An array that is stored outside the JSON."""

    at: Location
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]


def encode(position: PyTree) -> bytes:
    """Returns a data source's state as bytes, which another process can `decode`."""
    return json.dumps(to_json(position, ("data_state",))).encode()


def decode(message: bytes) -> PyTree:
    """Undoes `encode`."""
    return from_json(json.loads(message))


def to_json(value: object, at: Location, arrays: Arrays | None = None) -> Json:
    """Returns `value` as JSON values.

    Args:
        value: What to encode.
        at: Where `value` stands in the checkpoint.
        arrays: Receives the numeric arrays, which are neither read nor copied. Without it they
            are spelled out in the JSON.
    """
    match value:
        case jax.Array() if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            data = to_json(jax.random.key_data(value), at, arrays)
            return {_TYPE: "key", "impl": str(jax.random.key_impl(value)), "data": data}
        case jax.Array() | np.ndarray():
            return _encode_array(value, at, arrays)
        case np.generic():
            return {_TYPE: "scalar", "array": _encode_array(np.asarray(value), at, arrays)}
        case float() if not math.isfinite(value):
            return {_TYPE: "float", "value": repr(value)}
        case None | bool() | int() | float() | str():
            return value
        case complex():
            return {_TYPE: "complex", "value": repr(value)}
        case bytes():
            return {_TYPE: "bytes", "base64": base64.b64encode(value).decode()}
        case Mapping():
            return _encode_mapping(value, at, arrays)
        case tuple() if hasattr(value, "_asdict"):
            fields = _encode_mapping(value._asdict(), at, arrays)
            return {_TYPE: "record", "name": type(value).__name__, "fields": fields}
        case tuple():
            return {_TYPE: "tuple", "items": to_json(list(value), at, arrays)}
        case list():
            return [to_json(item, (*at, str(i)), arrays) for i, item in enumerate(value)]
    raise _unstorable(at, f"a {type(value).__name__}")


def from_json(value: Json, resolve: Callable[[Reference], object] = lambda found: found) -> PyTree:
    """Undoes `to_json`.

    Args:
        value: What `to_json` returned.
        resolve: Gives an array that is stored outside, or its `jax.ShapeDtypeStruct`. By default
            the `Reference` takes its place.
    """
    if isinstance(value, list):
        return [from_json(item, resolve) for item in value]
    if not isinstance(value, dict):
        return value
    parts = {key: from_json(item, resolve) for key, item in value.items()}
    match parts.get(_TYPE):
        case None:
            return parts
        case "array":
            shape = tuple(parts["shape"])
            dtype = np.dtype(parts["dtype"])
            if "at" in parts:
                return resolve(Reference(tuple(parts["at"]), shape, dtype))
            return np.ndarray(shape, dtype, bytearray(base64.b64decode(parts["base64"])))
        case "key":
            return _as_key(parts["data"], parts["impl"])
        case "scalar":
            array = parts["array"]
            return array[()] if isinstance(array, np.ndarray) else array
        case "float":
            return float(parts["value"])
        case "complex":
            return complex(parts["value"])
        case "bytes":
            return base64.b64decode(parts["base64"])
        case "dict":
            return dict(parts["items"])
        case "record":
            return record(parts["name"], parts["fields"])
        case "tuple":
            return tuple(parts["items"])
    raise ValueError(f"unknown {_TYPE} {parts[_TYPE]!r}")


def _as_key(data: jax.Array | Reference | jax.ShapeDtypeStruct, impl: str) -> object:
    if isinstance(data, Reference):
        return data
    wrap = functools.partial(jax.random.wrap_key_data, impl=impl)
    return jax.eval_shape(wrap, data) if isinstance(data, jax.ShapeDtypeStruct) else wrap(data)


def _encode_mapping(mapping: Mapping[object, object], at: Location, arrays: Arrays | None) -> Json:
    items = [
        [to_json(key, at), to_json(item, (*at, name), arrays)]
        for name, (key, item) in zip(_names(mapping), mapping.items(), strict=True)
    ]
    if all(isinstance(key, str) and key != _TYPE for key, _ in items):
        return dict(items)
    return {_TYPE: "dict", "items": items}


def _names(keys: Iterable[object]) -> list[str]:
    """Spells keys so that Orbax, which joins them with dots, keeps them apart."""
    names = [re.sub(r"[^\w-]", _escape, str(key), flags=re.ASCII) or "%" for key in keys]
    return names if len(set(names)) == len(names) else [str(i) for i in range(len(names))]


def _escape(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))


def _encode_array(array: Array, at: Location, arrays: Arrays | None) -> Json:
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    numeric = array.dtype == bool or jnp.issubdtype(array.dtype, np.number)
    if not numeric and array.dtype.kind not in "SUMm":
        raise _unstorable(at, f"an array of dtype {array.dtype}")
    dtype = array.dtype.name if numeric else array.dtype.str
    header = {_TYPE: "array", "dtype": dtype, "shape": list(array.shape)}
    if arrays is None or not numeric or array.size == 0:
        return {**header, "base64": base64.b64encode(to_host(array).tobytes()).decode()}
    arrays[at] = array
    return {**header, "at": list(at)}


def _unstorable(at: Location, what: str) -> ValueError:
    return ValueError(
        f"cannot store {path_name(at)}, which holds {what}: "
        "use arrays, numbers, strings and bytes, in dicts, lists and tuples"
    )
